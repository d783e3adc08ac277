// No gradient flows through a payload, and backward says so. It runs as three ranks of scripts/ranks.
#include <gpurdma.hpp>

#include "check.hpp"

using namespace gpurdma;

// What multiplying a parameter by `factor` gives it as a gradient.
static double slope(const Tensor &factor) {
  const Tensor v = parameter(ones_like(factor.sum()));
  return (factor * v).sum().differentiate({v})[0].item();
}
#define IS_CUT(tensor) THROWS_WITH(slope(tensor), WRONG_STATE, "gpurdma_op_all_reduce")

static void collectives(const Group &group, int64_t count) {
  const Context context = group.context();
  const Tensor w = parameter(ones(context, count)), out = zeros(context, count);
  const Tensor plain = full(context, count, 2), all = zeros(context, 3 * count);

  // As for logging: the total can be read, and the loss still has its own gradient.
  const Tensor loss = w * 2;
  group.all_reduce(GPURDMA_REDUCE_SUM, loss, out);
  loss.backward();
  CHECK(out.sum().item() == 6 * count && w.grad().sum().item() == 2 * count);
  IS_CUT(out);
  CHECK(slope(out.detach()) == 6 * count);
  group.all_reduce(GPURDMA_REDUCE_SUM, out);
  IS_CUT(out);
  group.all_reduce(GPURDMA_REDUCE_SUM, plain, out);
  CHECK(slope(out) == 6 * count);

  Request gathering = group.all_gather_async(w, all);
  gathering.precede_stream();
  IS_CUT(all);
  gathering.wait();
  all.set_requires_grad();
  CHECK(slope(all) == 3 * count);

  // Only one rank knows of the history.
  group.all_reduce(GPURDMA_REDUCE_SUM, group.rank() == 2 ? w * 2 : plain, out);
  IS_CUT(out);
  group.broadcast(1, group.rank() == 1 ? w : out);
  if (group.rank() != 1) CHECK(slope(out) == count);
  group.broadcast(1, group.rank() == 1 ? w * 2 : out);
  if (group.rank() != 1) IS_CUT(out);
  {
    NoGrad no_grad(context);
    group.all_reduce(GPURDMA_REDUCE_SUM, w, out);
  }
  CHECK(slope(out) == 3 * count);

  const Tensor alias = w.detach();
  group.all_reduce(GPURDMA_REDUCE_MEAN, w * 2, w);
  CHECK(slope(w) == 2 * count && slope(alias) == 2 * count);
}

static void messages(const Group &group, int64_t count) {
  const Context context = group.context();
  const uint32_t next = (group.rank() + 1) % 3, previous = (group.rank() + 2) % 3;
  const Tensor w = parameter(ones(context, count)), in = zeros(context, count);
  auto pass_on = [&](const Tensor &sent, const Tensor &received) {
    group.send_receive({send_to(next, 1, sent), receive_from(previous, 1, received)});
  };
  pass_on(w * 2, in);
  IS_CUT(in);
  pass_on(w.reshape({1, -1}), in);
  CHECK(slope(in) == count);

  // A pipeline carries the gradient itself.
  const Tensor activation = w * 2, upstream = zeros(context, count);
  pass_on(activation, in);
  in.set_requires_grad();
  (in * in).backward();
  pass_on(in.grad(), upstream);
  activation.backward(upstream);
  CHECK(w.grad().sum().item() == 8 * count);
}

int main() {
  const Group group = Group::join();
  for (int64_t count : {2, 100000}) collectives(group, count), messages(group, count);
  group.barrier();
}
