// An optimiser whose state is divided among the ranks, beside one that keeps it all. Run it on three ranks.
#include <unistd.h>

#include <fstream>
#include <iterator>

#include "check.hpp"

using namespace gpurdma;

struct Trainee {
  std::vector<Tensor> weights;
  Optimizer optimizer;

  Trainee(const Group &group, bool is_adam, bool is_sharded) {
    Context context = group.context();
    OptimizerOptions options = OptimizerOptions().clip(1);
    if (is_sharded) options.shard(group);
    optimizer = is_adam ? Optimizer::adamw(context, options) : Optimizer::sgd(context, 0.9, options);
    // An even split, an uneven one, half weights with a master copy, and too few elements to split.
    for (Tensor start :
         {normal(context, {300, 301}, 0, 1, 1), normal(context, {7, 143}, 0, 1, 2),
          normal(context, {1000}, 0, 1, 3).cast(GPURDMA_BF16), normal(context, {2}, 0, 1, 4)}) {
      weights.push_back(parameter(start));
      optimizer.add(std::to_string(weights.size()), weights.back(), 0.1);
    }
  }

  void step(const Group &group) const {
    for (const Tensor &own : weights) optimizer.backward(sin(own * (group.rank() + 1)).sum());
    group.reduce_gradients(weights, GPURDMA_REDUCE_MEAN);
    optimizer.step(0.05);
  }

  std::vector<std::vector<float>> values() const {
    std::vector<std::vector<float>> all;
    for (const Tensor &own : weights) all.push_back(own.cast(GPURDMA_F32).to_vector<float>());
    return all;
  }
};

static std::string contents(const std::string &path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

static void a_weight_that_no_rank_uses_is_not_updated(const Group &group) {
  const Trainee own(group, true, true);
  const auto before = own.values();
  own.optimizer.backward(own.weights[group.rank() == 0].sum());
  group.reduce_gradients(own.weights, GPURDMA_REDUCE_MEAN);
  own.optimizer.step(0.05);
  const auto after = own.values();
  for (size_t i = 0; i < after.size(); i++) CHECK((after[i] != before[i]) == (i < 2));
}

// It breaks the group.
static void ranks_that_update_other_weights_disagree(const Group &group) {
  const Context context = group.context();
  const Optimizer optimizer = Optimizer::adamw(context, OptimizerOptions().shard(group));
  const Tensor weights[] = {parameter(ones(context, 12)), parameter(ones(context, 12))};
  optimizer.add("first", weights[0]), optimizer.add("second", weights[1]);
  optimizer.backward(weights[group.rank() == 0].sum());
  THROWS_WITH(optimizer.step(0.05), MISMATCH, "which weights have gradients");
}

int main() {
  Group group = Group::join();
  std::vector<int32_t> leader{getpid()};
  group.broadcast(0, leader);
  const std::string path = "sharded-" + std::to_string(leader[0]),
                    own_path = "whole-" + std::to_string(getpid());
  for (bool is_adam : {false, true}) {
    Trainee whole(group, is_adam, false), sharded(group, is_adam, true), resumed(group, is_adam, true);
    NEAR(double(sharded.optimizer.info().state_bytes) * group.size() / whole.optimizer.info().state_bytes, 1,
         0.01);
    const auto first = whole.values();
    for (int step = 0; step < 3; step++) whole.step(group), sharded.step(group);
    CHECK(sharded.values() == whole.values() && whole.values() != first);

    whole.optimizer.save(own_path);
    sharded.optimizer.save(path);
    CHECK(contents(path) == contents(own_path));
    resumed.optimizer.load(Archive(path));
    whole.step(group), resumed.step(group);
    CHECK(resumed.values() == whole.values());
    FAILS(gpurdma_optimizer_save(sharded.optimizer.get(), "no/such/folder", nullptr), IO, "no/such/folder");
  }
  a_weight_that_no_rank_uses_is_not_updated(group);
  CHECK(!unlink(own_path.c_str()) && (group.rank() || !unlink(path.c_str())));
  ranks_that_update_other_weights_disagree(group);
}
