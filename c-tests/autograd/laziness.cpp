// Lazy and deferred work gives what running each call at once would give, in about that much memory.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <random>
#include <thread>

#include "check.hpp"

using namespace gpurdma;
using Floats = std::vector<float>;

static float first(const Tensor &tensor) { return tensor.to_vector<float>()[0]; }

// Memory of the context's device, which a tensor of ours merely lends.
struct Lent {
  Tensor owner;
  float *data;
  Lent(const Context &context, int count, float value)
      : owner(full(context, count, value)), data(owner.begin_write<float>()) {}
};

static void overlapping_imports_see_each_other() {
  Context context, other;
  Lent memory(context, 6, 1);
  Tensor left = from_memory(context, 4, memory.data), right = from_memory(other, 4, memory.data + 2);
  Tensor before = right * 10, owners_before = memory.owner * 10;
  left.assign(left + 1);
  right.assign(right * 3);
  CHECK(memory.owner.to_vector<float>() == (Floats{2, 2, 6, 6, 3, 3}));
  memory.owner.assign(memory.owner + 1);
  CHECK(left.to_vector<float>() == (Floats{3, 3, 7, 7}));
  CHECK(before.to_vector<float>() == Floats(4, 10) && owners_before.to_vector<float>() == Floats(6, 10));

  Tensor recorded = left + 0;
  right.write(Floats(4, 0));
  CHECK(recorded.to_vector<float>()[3] == 7 && left.to_vector<float>()[3] == 0);
}

static void a_round_trip_through_dlpack_shares_writes() {
  Context context;
  Tensor own = ones(context, 3), back = from_dlpack(context, own.to_dlpack()), recorded = back * 2;
  own.assign(own + 4);
  CHECK(first(recorded) == 2 && first(back) == 5);
}

static void an_import_is_left_alone_once_its_tensors_are_gone() {
  Context context = Context::cpu();
  for (int count : {4, 1 << 20}) {
    Floats input(count, 2), output(count);
    Tensor w = parameter(ones(context, count)), doubled, total;
    {
      Tensor view = from_memory(context, count, input.data()).reshape({2, -1});
      doubled = view * 2, total = view.sum();
      (view.reshape(-1) * w).sum().backward();
      from_memory(context, count, output.data()).assign(view.reshape(-1) + 5);
      CHECK(output.back() == 7);
    }
    std::fill(input.begin(), input.end(), -1), output.back() = -1;
    CHECK(first(doubled) == 4 && total.item() == 2.0 * count && first(w.grad()) == 2);
    context.synchronize();
    CHECK(output.back() == -1);
  }
}

static void the_sum_of_an_import_needs_no_copy() {
  Context context = Context::cpu();
  Floats input(1 << 22, 1);
  context.trim_pool(GPURDMA_POOL_DEVICE);
  Tensor total = from_memory(context, input.size(), input.data()).sum();
  CHECK(total.item() == 1 << 22 && context.pool_info(GPURDMA_POOL_DEVICE).peak_bytes_in_use < 1 << 20);
}

static void writes_to_an_exchange_move_beside_marks() {
  struct Pair {
    float *a, *b;
  };
  Context context, cpu = Context::cpu();
  OnHost<Pair> host(context, {buffer(&Pair::a, 500), buffer(&Pair::b, 500)});
  Tensor near = from_exchange(cpu, host, 1, 500, GPURDMA_F32, GPURDMA_SIDE_HOST);
  Tensor far = from_exchange(context, host, 1, 500, GPURDMA_F32);
  host = std::move(host).to_device().to_host();

  near.slice(0, 400, 402).assign(full(cpu, 1, 3));
  near.slice(0, 300, 301).write(Floats{4});
  from_memory(cpu, 1, host->b + 200).assign(full(cpu, 1, 5));
  host->b[100] = 9;
  host.mark_rest_clean();
  OnDevice<Pair> device = std::move(host).to_device();
  Floats arrived = far.to_vector<float>();
  CHECK(arrived[401] == 3 && arrived[300] == 4 && arrived[200] == 5 && arrived[100] == 0);

  device.mark_dirty(1, 0, 4);
  far.slice(0, 499).assign(full(context, 1, 6));
  host = std::move(device).to_host();
  CHECK(host->b[499] == 6);
}

static void evaluate_too_much(const Context &context, const char *words) {
  Tensor line = empty(context, 1 << 21);
  THROWS_WITH(eval({line.unsqueeze(0) + line.unsqueeze(1)}), OUT_OF_MEMORY, words);
}

static void an_assignment_happens_or_its_thread_hears() {
  Context context;
  Tensor w = zeros(context, 4);
  w.assign(w + 5);
  std::thread(evaluate_too_much, std::cref(context), "").join();
  CHECK(first(w) == 5);

  w.assign(w + 1);
  evaluate_too_much(context, "1 deferred assignment(s) were dropped");
  CHECK(first(w) == 5);

  // Its own intermediate result does not fit, and another thread is the one to find that out.
  Tensor column = empty(context, {1 << 21, 1});
  w.assign(matmul(column, column.reshape({1, -1})).sum());
  std::thread([&] { THROWS(flush(context), OUT_OF_MEMORY); }).join();
  std::thread([&] { flush(context); }).join();
  THROWS_WITH(first(w), OUT_OF_MEMORY, "1 deferred assignment(s) were dropped");
  CHECK(first(w) == 5);
}

static void threads_add_up_their_gradients() {
  Context context;
  Tensor w = parameter(zeros(context, 4));
  auto work = [&] {
    Context own;
    for (int pass = 0; pass < 500; pass++) (ones(own, 4) * w).sum().backward();
  };
  std::thread other(work);
  work();
  other.join();
  CHECK(first(w.grad()) == 1000);
}

static void a_step_beside_backward_applies_each_gradient_once() {
  Context context;
  Tensor w = parameter(zeros(context, 1));
  Optimizer optimizer = Optimizer::sgd(context);
  optimizer.add("w", w);
  std::atomic<bool> is_done{false};
  std::thread other([&] {
    for (int pass = 0; pass < 3000; pass++) w.sum().backward();
    is_done = true;
  });
  while (!is_done) optimizer.step(1);
  other.join();
  optimizer.step(1);
  CHECK(first(w) == -3000);
}

static void a_view_of_a_parameter_serves_every_step() {
  Context context;
  Tensor w = parameter(ones(context, {2, 2})), tied = w.permute({1, 0}).slice(0, 0, 1);
  for (int step = 0; step < 2; step++) {
    (tied * tied).sum().backward();
    w.assign(w - w.grad() / 4), w.zero_grad();
  }
  CHECK(w.to_vector<float>() == (Floats{0.25, 1, 0.25, 1}));
  Tensor of_a_result = (w * w).permute({1, 0});
  of_a_result.backward();
  THROWS_WITH(of_a_result.backward(), WRONG_STATE, "freed");
}

template <class Work>
static void takes_at_most(const Context &context, double limit_mib, const char *name, Work work) {
  context.synchronize();
  context.trim_pool(GPURDMA_POOL_DEVICE);
  uint64_t before = context.pool_info(GPURDMA_POOL_DEVICE).bytes_in_use;
  work();
  double mib = (context.pool_info(GPURDMA_POOL_DEVICE).peak_bytes_in_use - before) / 1048576.0;
  if (mib > limit_mib) FAIL("%s took %g MiB", name, mib);
}

// Each of 60 steps makes or overwrites 4 MiB.
template <class Step>
static void stays_flat(const Context &context, Step step) {
  const Floats batch(1 << 20, 2);
  takes_at_most(context, 32, "a loop over batches", [&] {
    for (int number = 0; number < 60; number++) step(number, from_host(context, batch.size(), batch.data()));
  });
}

static void lazy_values_keep_little_memory_alive() {
  Context context;
  Tensor total = zeros(context, {}), average = zeros(context, 1 << 20), table = zeros(context, 60);
  std::vector<Tensor> log;
  stays_flat(context, [&](int, const Tensor &batch) { total = total + batch.mean(); });
  stays_flat(context, [&](int, const Tensor &batch) { average = 0.5 * average + 0.5 * batch; });
  stays_flat(context, [&](int, const Tensor &batch) { log.push_back((batch * batch).max()); });
  stays_flat(context, [&](int at, const Tensor &batch) { table.slice(0, at, at + 1).assign(batch.min()); });
  CHECK(total.item() == 120 && first(average) == 2 && log[0].item() == 4 && table.sum().item() == 120);

  const Tensor weights = ones(context, {128, 1});
  takes_at_most(context, 8, "a total of small products", [&] {
    Tensor sum = zeros(context, {});
    for (int step = 0; step < 8000; step++)
      sum = sum + matmul(from_host(context, {4, 128}, Floats(512, 1)), weights).mean();
    CHECK(sum.item() == 128 * 8000);
  });

  // The first op on each batch also reads what keeps the earlier ones alive.
  Tensor sum = zeros(context, 1 << 20);
  stays_flat(context, [&](int, const Tensor &batch) { sum = sum + batch; });
  CHECK(first(sum) == 120);

  // Each write gives the unevaluated readers a copy.
  Tensor w = zeros(context, 1 << 20);
  stays_flat(context, [&](int, const Tensor &batch) {
    log.push_back(w.max());
    w.assign(w + batch);
    flush(context);
  });
  CHECK(log[60].item() == 0 && log.back().item() == 118);

  stays_flat(context, [&](int, const Tensor &batch) { log.push_back(batch.slice(0, 5, 9).sum()); });
  CHECK(log[120].item() == 8);
}

static Tensor indices(const Context &context, const std::vector<int64_t> &values) {
  return from_host<int64_t>(context, values.size(), values);
}

static void views_that_overlap_share_the_copy_of_what_is_overwritten() {
  Context context;
  const Tensor x = empty(context, {1024, 256});
  x.assign(arange(context, 0., 256.));
  std::vector<Tensor> columns, means;
  for (int column = 0; column < 256; column++) means.push_back(x.slice(1, column, column + 1).mean());
  for (int start : {0, 1}) columns.push_back(x.reshape(-1).slice(0, start, 99).cast(GPURDMA_F32));
  takes_at_most(context, 4, "a write under many views",
                [&] { x.assign(zeros(context, {})), flush(context); });
  columns[0].assign(columns[0] - 7), flush(context);
  CHECK(first(columns[0]) == -7 && first(columns[1]) == 1);
  for (int column : {0, 101, 255}) CHECK(means[column].item() == column);
}

static void a_sort_that_finds_no_room_harms_nothing() {
  Context context = Context::cpu();
  const Tensor x = uniform(context, 1 << 20, 1, 2, 1), w = parameter(ones(context, 4));
  context.set_memory_limit(GPURDMA_POOL_DEVICE,
                           context.pool_info(GPURDMA_POOL_DEVICE).bytes_in_use + (16 << 20));
  w.assign(x.argsort(0).slice(0, 0, 4));
  THROWS(flush(context), OUT_OF_MEMORY);
  context.set_memory_limit(GPURDMA_POOL_DEVICE, SIZE_MAX);
  CHECK(first(w + 1) == 2);
}

static void integers_are_not_rounded_before_they_are_used() {
  Context context;
  auto whole = [&](const std::vector<int64_t> &values) { return from_host(context, -1, values); };
  NEAR((full(context, 1, 60000, GPURDMA_F16) / whole({70000})).item(), 6. / 7, 1e-3);
  CHECK(pow(full(context, 1, -1, GPURDMA_BF16), whole({257})).item() == -1);
  NEAR(whole({16777217, 16777217, 16777218}).var().item(), 1. / 3, 1e-6);
  CHECK((full(context, 1, 2048, GPURDMA_F16) < 2049).item() &&
        !(full(context, 1, 1 << 24) == 16777217).item());
}

static void attention_has_a_gradient_for_a_key_that_dominates() {
  Context context;
  const Tensor keys = parameter(from_host(context, {2, 1}, Floats{20, 0}));
  attention(ones(context, {1, 1}), keys, from_host(context, {2, 1}, Floats{1, 0})).sum().backward();
  NEAR(first(keys.grad()) / std::exp(-20.), 1, 1e-4);
}

// Every table, buffer and term here has just over 1 MiB, too much to be batched, and every loop has 64 steps.
static void loops_take_the_memory_of_a_few_steps() {
  Context context;
  const int steps = 64, side = 520;
  auto gradient_sum = [&](const char *name, double limit_mib, auto loss_of) {
    Tensor w = parameter(ones(context, {side, side}));
    double sum = 0;
    eval({w});
    takes_at_most(context, limit_mib, name, [&] { sum = loss_of(w).differentiate({w})[0].sum().item(); });
    return sum;
  };
  auto total = [&](auto term) {
    Tensor sum = term(0);
    for (int at = 1; at < steps; at++) sum = sum + term(at);
    return sum.sum();
  };
  Tensor column = ones(context, {side, 1}), row = ones(context, {1, side});

  CHECK(gradient_sum("lookups", 6, [&](const Tensor &w) {
          return total([&](int at) { return matmul(embedding(w, indices(context, {at, 7})), column); });
        }) == 2 * steps * side);
  CHECK(gradient_sum("lookups in copies", 16, [&](const Tensor &w) {
          return total([&](int at) { return embedding(w * 2, indices(context, {at, 7})); });
        }) == 4 * steps * side);
  CHECK(gradient_sum("a shared weight", 16, [&](const Tensor &w) {
          return total([&](int) { return matmul(row, w); });
        }) == steps * side * side);
  for (int reads : {0, 1})
    CHECK(gradient_sum("slice updates", 8, [&](const Tensor &w) {
            Tensor buffer = zeros(context, {side, side});
            for (int at = 1; at <= steps; at++) {
              Tensor values = w.slice(0, at, at + 1);
              buffer =
                  slice_update(buffer, 0, at, at + 1, reads ? values + buffer.slice(0, at - 1, at) : values);
            }
            return buffer.sum();
          }) == (reads ? steps * (steps + 1) / 2 : steps) * side);

  for (int64_t axis : {0, 1})
    CHECK(gradient_sum("reading earlier slices", 8, [&](const Tensor &w) {
            Tensor buffer = w * 1;
            for (int at = 2; at < steps; at++)
              buffer = slice_update(buffer, axis, at, at + 1,
                                    buffer.slice(axis, at - 2, at - 1) * buffer.slice(axis, at + 1, at + 2));
            return buffer.sum();
          }) == ((steps / 2) * (steps / 2 + 1) + side - steps) * side);
  takes_at_most(context, 8, "windows of a filled buffer", [&] {
    Tensor buffer = zeros(context, {side, side});
    for (int at = 0; at < steps; at++) buffer = slice_update(buffer, 1, at, at + 1, column);
    CHECK(total([&](int at) { return buffer.slice(1, at, at + 2).sum(); }).item() == (2 * steps - 1) * side);
  });
  takes_at_most(context, 8, "versions that are all held", [&] {
    std::vector<Tensor> versions = {zeros(context, {side, side})};
    for (int at = 0; at < steps; at++) versions.push_back(slice_update(versions.back(), 0, at, at + 1, row));
    CHECK(versions.back().sum().item() == steps * side);
    row.assign(row * 2), flush(context);
    CHECK(versions[9].sum().item() == 9 * side);
    row.assign(row / 2);
  });

  auto filled = [&](const char *name, auto update) {
    return gradient_sum(name, 16, [&](const Tensor &w) {
      Tensor buffer = zeros(context, {side, side});
      for (int at = 0; at < steps; at++) buffer = update(buffer, at, w.slice(0, at, at + 2));
      return buffer.sum();
    });
  };
  CHECK(filled("strided updates", [&](const Tensor &buffer, int at, const Tensor &rows) {
          return slice_update(buffer, 0, at, at + 101, rows, 100);
        }) == 2 * steps * side);
  CHECK(filled("scatters", [&](const Tensor &buffer, int at, const Tensor &rows) {
          return scatter(buffer, 0, indices(context, {at, at + 100}).unsqueeze(1).broadcast_to({2, side}),
                         rows);
        }) == 2 * steps * side);

  takes_at_most(context, 16, "a sum of products", [&] {
    CHECK(total([&](int) { return matmul(column, row); }).item() == steps * side * side);
  });
  takes_at_most(context, 16, "a sum of scans", [&] {
    CHECK(total([&](int) {
            return ones(context, {2, side * side / 2}).cumsum(0);
          }).item() == 1.5 * steps * side * side);
  });
}

// Small integers keep every sum exact.
static void slice_updates_and_lookups_match_their_definitions() {
  Context context;
  std::mt19937 random(5);
  const int64_t side = 6;
  for (int trial = 0; trial < 12; trial++) {
    const unsigned seed = random();
    auto run = [&](bool is_composed) {
      std::mt19937 choices(seed);
      auto below = [&](int64_t limit) { return int64_t(choices() % limit); };
      Tensor w = parameter(arange(context, 0., double(side * side)).reshape({side, side}));
      Tensor buffer = w * 2, loss = zeros(context, {});
      for (int step = 0; step < 8; step++) {
        int64_t axis = trial % 3 == 2 ? below(2) : trial % 3, start = below(side);
        int64_t stop = std::min(side, start + below(3)), from = below(side - (stop - start) + 1);
        Tensor values = (below(4) ? w : buffer).slice(axis, from, from + stop - start);
        buffer = is_composed ? concat({buffer.slice(axis, 0, start), values, buffer.slice(axis, stop)}, axis)
                             : slice_update(buffer, axis, start, stop, values);
        int64_t kind = below(8), across = below(2), at = below(side);
        if (kind == 0) loss = loss + buffer.sum();
        if (kind == 1) loss = loss + buffer.slice(across, at, side, 2).sum();
        if (kind == 2) loss = loss + buffer.reshape(-1).slice(0, at, 20).sum();
        Tensor picked = is_composed ? concat({w.slice(across, at, at + 1), w.slice(across, 1, 2)}, across)
                                    : w.index_select(across, indices(context, {at, 1}));
        loss = loss + (picked * picked).sum() * step;
      }
      loss = loss + (buffer * buffer).slice(0, 0, 1 + below(side)).sum();
      Tensor slope = loss.differentiate({w}, {}, GPURDMA_GRAD_DIFFERENTIABLE)[0];
      return concat({buffer, slope, (slope * w.detach()).sum().differentiate({w})[0]}).to_vector<float>();
    };
    CHECK(run(false) == run(true));
  }
}

static void a_long_chain_of_casts_takes_little_stack() {
  Context context;
  Tensor x = matmul(ones(context, {2, 2}), ones(context, {2, 2}));
  for (int step = 0; step < 8000; step++) x = x.cast(GPURDMA_F64).cast(GPURDMA_F32);
  CHECK(x.index_select(0, indices(context, {1, 0})).to_vector<float>() == Floats(4, 2));
}

static void an_assignment_never_cuts_a_gradient_silently() {
  Context context;
  Tensor w = parameter(ones(context, 1)), pieces = zeros(context, 4).detach();
  for (int at = 0; at < 3; at++) pieces.slice(0, at, at + 1).assign(w * 2);
  THROWS_WITH((pieces.sum() + w).backward(), WRONG_STATE, "gpurdma_op_detach");
  THROWS_WITH(pieces.backward(), WRONG_STATE, "assign");
  THROWS_WITH((exp(pieces.slice(0, 1, 2)) * w).differentiate({w}), WRONG_STATE, "assign");
  THROWS_WITH(pieces.set_requires_grad(), WRONG_STATE, "gpurdma_op_detach");
  THROWS_WITH((pieces * 1).set_requires_grad(), WRONG_STATE, "gpurdma_op_detach");
  Tensor initialised = zeros(context, 4);
  initialised.assign(w * 2);
  for (Tensor leaf : {pieces.detach(), initialised}) {
    leaf.set_requires_grad();
    (leaf * leaf).backward();
    CHECK(first(leaf.grad()) == 4);
  }
  Tensor relayed = zeros(context, 4);
  relayed.assign(pieces + 1);
  THROWS((relayed * w).backward(), WRONG_STATE);
  CHECK(first(w.grad()) == 0 && !(pieces * 2).requires_grad());

  CHECK(first((pieces.detach() * w).sum().differentiate({w})[0]) == 6);
  CHECK(first((pieces.slice(0, 3) * w).differentiate({w})[0]) == 0);
  pieces.assign((w * 3).detach());
  CHECK(first((pieces * w).sum().differentiate({w})[0]) == 12);

  w.assign(w * 2);
  w.detach().assign(w * 2);
  (w * w).backward();
  CHECK(first(w.grad()) == 8);
}

static void a_move_never_cuts_a_gradient_silently() {
  struct Pair {
    float *a, *b;
  };
  Context context, cpu = Context::cpu();
  const Tensor near_w = parameter(ones(cpu, 1)), far_w = parameter(ones(context, 1));
  OnHost<Pair> host(context, {buffer(&Pair::a, 4), buffer(&Pair::b, 4)});
  auto near = [&](int at) { return from_exchange(cpu, host, at, 4, GPURDMA_F32, GPURDMA_SIDE_HOST); };
  auto slope = [](const Tensor &x, const Tensor &w) { return first((x * w).differentiate({w})[0]); };
  near(1).slice(0, 1, 3).assign(near_w * 2);
  OnDevice<Pair> device = std::move(host).to_device();
  const Tensor far_a = from_exchange(context, device, 0, 4, GPURDMA_F32);
  const Tensor far_b = from_exchange(context, device, 1, 4, GPURDMA_F32);
  THROWS_WITH(slope(far_b, far_w), WRONG_STATE, "gpurdma_op_to_device");
  CHECK(slope(far_b.detach(), far_w) == 4 && slope(far_b.slice(0, 3), far_w) == 0 &&
        slope(far_a, far_w) == 0);

  far_a.assign(far_w * 3), far_b.assign(ones(context, 1));
  host = std::move(device).to_host();
  CHECK(slope(near(1), near_w) == 4);
  THROWS(slope(near(0), near_w), WRONG_STATE);
  host.resize(0, 1 << 20);
  THROWS(slope(near(0), near_w), WRONG_STATE);
  host.import_from(0, 0, Floats(4, 5).data(), 16);
  CHECK(slope(near(0), near_w) == 20);
}

static void values_that_only_a_history_holds_keep_little_memory_alive() {
  Context context;
  const Tensor w = parameter(ones(context, {}));
  Tensor total = zeros(context, {});
  stays_flat(context, [&](int, const Tensor &batch) { total = total + w * batch.mean(); });
  stays_flat(context, [&](int, const Tensor &batch) {
    total = total + (w * (batch.slice(0, 0, 2) + 1)).sum();
    eval({total});
  });
  total.backward();
  CHECK(total.item() == 480 && w.grad().item() == 480);
}

static void half_gradients_add_up_without_rounding() {
  Context context;
  for (gpurdma_dtype dtype : {GPURDMA_BF16, GPURDMA_F16}) {
    const Tensor w = parameter(zeros(context, Dims{4}, dtype));
    // Each alone is lost beside 2048 in either type.
    auto add_halves = [&](int passes) {
      for (int pass = 0; pass < passes; pass++) {
        (w * 0.5).backward();
        if (pass % 3 == 0) eval({w.grad()});
      }
    };
    (w * 2048).backward();
    add_halves(36);
    CHECK(w.grad().dtype() == dtype && w.grad().max().item() == (dtype == GPURDMA_F16 ? 2066 : 2064));
    w.grad().assign(full(context, 1, 1024));
    add_halves(32);
    Optimizer optimizer = Optimizer::sgd(context);
    optimizer.add("w", w);
    optimizer.step(1);
    add_halves(2);
    CHECK(w.max().item() == -1040 && w.grad().max().item() == 1);
  }
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(overlapping_imports_see_each_other),
                             CASE(a_round_trip_through_dlpack_shares_writes),
                             CASE(an_import_is_left_alone_once_its_tensors_are_gone),
                             CASE(the_sum_of_an_import_needs_no_copy),
                             CASE(writes_to_an_exchange_move_beside_marks),
                             CASE(an_assignment_happens_or_its_thread_hears),
                             CASE(threads_add_up_their_gradients),
                             CASE(a_step_beside_backward_applies_each_gradient_once),
                             CASE(a_view_of_a_parameter_serves_every_step),
                             CASE(lazy_values_keep_little_memory_alive),
                             CASE(views_that_overlap_share_the_copy_of_what_is_overwritten),
                             CASE(a_sort_that_finds_no_room_harms_nothing),
                             CASE(integers_are_not_rounded_before_they_are_used),
                             CASE(attention_has_a_gradient_for_a_key_that_dominates),
                             CASE(loops_take_the_memory_of_a_few_steps),
                             CASE(slice_updates_and_lookups_match_their_definitions),
                             CASE(a_long_chain_of_casts_takes_little_stack),
                             CASE(an_assignment_never_cuts_a_gradient_silently),
                             CASE(a_move_never_cuts_a_gradient_silently),
                             CASE(values_that_only_a_history_holds_keep_little_memory_alive),
                             CASE(half_gradients_add_up_without_rounding)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
