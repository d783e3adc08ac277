// No gradient flows through a payload, and backward says so. It runs as three ranks of scripts/ranks.
#include <unistd.h>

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

// Rank 0 alone has a history, and says so only after the others have gone on.
static void in_program_order(const Group &group, int64_t count) {
  const Context context = group.context();
  const Tensor plain = full(context, count, 2), out = zeros(context, count);
  const Tensor own = group.rank() ? plain : parameter(ones(context, count)) * 2;
  auto start = [&] {
    if (group.rank() == 0) usleep(30000);
    return group.all_reduce_async(GPURDMA_REDUCE_SUM, own, out);
  };
  Request first = start();
  const Tensor detached = out.detach();
  first.wait();
  IS_CUT(out);
  CHECK(slope(detached) == 6 * count);

  first = start();
  Request second = group.all_reduce_async(GPURDMA_REDUCE_SUM, plain, out);
  first.wait(), second.wait();
  CHECK(slope(out) == 6 * count);

  first = start();
  out.slice(0, 0, 1).assign(ones(context, 1));
  first.wait();
  IS_CUT(out);
  CHECK(slope(out.slice(0, 0, 1)) == 1);

  group.scatter(1, parameter(ones(context, 3 * count)), out);
  CHECK(slope(out) == count);
}

static void slots_of_one_buffer(const Group &group, int64_t count) {
  const Context context = group.context();
  const uint32_t next = (group.rank() + 1) % 3, previous = (group.rank() + 2) % 3;
  const Tensor sent = parameter(ones(context, count)) * 2, both = zeros(context, 2 * count);
  const Tensor first = both.slice(0, 0, count), second = both.slice(0, count);
  Request receiving = group.receive_async(previous, 2, first);
  const Tensor detached = first.detach();
  group.barrier();
  group.send(next, 2, sent);
  receiving.wait();
  group.send_receive({send_to(next, 3, sent), receive_from(previous, 3, second)});
  CHECK(slope(detached) == 2 * count);
  first.set_requires_grad();
  CHECK(slope(first) == 2 * count);
  IS_CUT(second);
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
  for (int64_t count : {2, 100000})
    for (auto check : {collectives, in_program_order, messages, slots_of_one_buffer}) check(group, count);
  group.barrier();
}
