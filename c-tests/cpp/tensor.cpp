// The C++ tensors: each wrapper reaches the right call, and handles, errors and callbacks behave as C++.
#include <unistd.h>

#include <atomic>
#include <sstream>
#include <thread>

#include "check.hpp"

using namespace gpurdma;

COMPILES(is_a_condition, value ? 1 : 0);
COMPILES(rebinds_a_view, value.slice(0, 1) = value);
COMPILES(adds_in_place, value += value);
static_assert(!is_a_condition<Tensor> && !rebinds_a_view<Tensor> && !adds_in_place<Tensor>);
COMPILES(takes_an_axis_for_keep, value.sum(0, 1));
COMPILES(takes_a_size_for_a_type, zeros(value.site(), 3, 4));
COMPILES(takes_keep_for_an_axis, value.sum(true));
static_assert(!takes_an_axis_for_keep<Tensor> && !takes_keep_for_an_axis<Tensor> &&
              !takes_a_size_for_a_type<Tensor>);
static_assert(std::is_nothrow_move_constructible_v<Tensor> && std::is_copy_assignable_v<Tensor>);

static void holds(int line, const Tensor &tensor, const std::vector<double> &expected) {
  auto actual = tensor.cast(GPURDMA_F64).to_vector<double>();
  auto is_near = [](double a, double b) { return std::abs(a - b) <= 1e-5 * (1 + std::abs(b)); };
  if (!std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(), is_near))
    FAIL("line %d: the tensor is %s", line, tensor.to_string().c_str());
}
#define HOLDS(tensor, ...) holds(__LINE__, tensor, {__VA_ARGS__})

static void no_grad_outlives_a_temporary_context() {
  Group group = Group::join();
  Tensor w = parameter(ones(group.context(), 1));
  {
    NoGrad guard(group.context());
    CHECK(!(w * w).requires_grad());
  }
  CHECK((w * w).requires_grad());
}

static void a_write_to_an_exchange_leaves_a_gradient_alone() {
  struct Row {
    float *x;
  };
  Context context = Context::cpu();
  OnHost<Row> host(context, {buffer(&Row::x, 1)});
  Tensor x = from_exchange(context, host, 0, 1, GPURDMA_F32, GPURDMA_SIDE_HOST),
         w = parameter(ones(context, 1));
  host->x[0] = 1;
  (x * w).sum().backward();
  host->x[0] = 5;
  HOLDS(w.grad(), 1);
}

static void an_expression_and_its_gradients() {
  Context context;
  auto a = parameter(from_host(context, {2, 1}, {1, 2})), b = parameter(from_host(context, 3, {10, 20, 30}));
  auto d = (a + b) * a;
  d.backward();
  CHECK(d.shape() == Dims(2, 3) && broadcast_shapes(a.shape(), b.shape()) == d.shape());
  HOLDS(d, 11, 21, 31, 24, 44, 64);
  HOLDS(a.grad(), 66, 72);
  HOLDS(b.grad(), 3, 3, 3);

  a.assign(a - 0.5 * a.grad());
  a.zero_grad();
  flush(context);
  HOLDS(a + a.grad(), -32, -34);

  auto slope = (a * a * a).differentiate({a}, ones_like(a), GPURDMA_GRAD_DIFFERENTIABLE)[0];
  HOLDS(slope.differentiate({a})[0], -192, -204);
  {
    NoGrad guard(context);
    CHECK(!(a * 2).requires_grad());
  }
  CHECK((a * 2).requires_grad() && !a.detach().requires_grad());
  a.set_requires_grad(false);
  THROWS((a * 2).backward(), WRONG_STATE);
}

static void operators_and_functions() {
  auto x = from_host(Context(), 3, {0.25, 1, 4});
  HOLDS(concat({x - 1, 1 - x, 2 / x, -x}), -0.75, 0, 3, 0.75, 0, -3, 8, 2, 0.5, -0.25, -1, -4);
  HOLDS(concat({x<1, x <= 1, x> 1, x >= 1, x == 1, x != 1}), 1, 0, 0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 0, 1, 0, 1,
        0, 1);
  HOLDS(concat({pow(x, 2), maximum(x, 1), minimum(1, x)}), 0.0625, 1, 16, 1, 1, 4, 0.25, 1, 1);
  HOLDS(concat({where(x > 1, x, 0), clamp(x, 0.5, 2), clamp(x, Tensor(), 2)}), 0, 0, 4, 0.5, 1, 2, 0.25, 1,
        2);
  auto v = x.slice(0, 0, 1);
  HOLDS(concat({abs(-v), sign(-v), relu(-v), sqrt(v), rsqrt(v)}), 0.25, -1, 0, 0.5, 2);
  HOLDS(concat({exp(v), log(v), log1p(v), sin(v), cos(v), tanh(v), erf(v), sigmoid(v), gelu(v)}), exp(0.25),
        log(0.25), log1p(0.25), sin(0.25), cos(0.25), tanh(0.25), erf(0.25), 0.5621765, 0.1496766);
  HOLDS(concat({expm1(v), tan(v), atan2(v, -1), erfc(v), softplus(v), silu(v), gelu_tanh(v)}), expm1(0.25),
        tan(0.25), atan2(0.25, -1), erfc(0.25), 0.8259394, 0.1405441, 0.1496754);
  HOLDS(concat({floor(v), ceil(v), round(v * 10), remainder(-v, 1), isnan(v), isfinite(v)}), 0, 1, 2, 0.75, 0,
        1);
  HOLDS(concat({logical_and(v, 0), logical_or(v, 0), logical_xor(v, 1), logical_not(v)}), 0, 1, 0, 0);

  auto whole = from_host(x.site(), 1, std::vector<int64_t>{int64_t{1} << 60});
  CHECK((whole + 1).to_vector<int64_t>()[0] == (int64_t{1} << 60) + 1);
  CHECK((whole * 0.5).dtype() == GPURDMA_F32 && (x > 1).to_vector<uint8_t>()[2] == 1);
}

static void views_and_reductions() {
  Context context;
  size_t rows = 2;
  auto m = arange(context, 0, 6).reshape({rows, -1});
  HOLDS(concat({m.sum(0), m.mean(1), m.max(1), m.min(-1)}), 3, 5, 7, 1, 4, 2, 5, 0, 3);
  HOLDS(concat({m.argmax(1), m.argmin(1)}), 2, 2, 0, 0);
  CHECK(m.sum().item() == 15 && m.sum({0, 1}, true).shape() == Dims(1, 1) && m.count() == 6);
  HOLDS(m.logsumexp(1), 2.407606, 5.407606);
  HOLDS((log(m.softmax(0)) + m.log_softmax(0)).sum_to_shape({2, 1}), -18.291524, -0.291524);
  HOLDS(m.permute({1, 0}).copy(), 0, 3, 1, 4, 2, 5);
  HOLDS(m.slice(1, 0, 3, 2).unsqueeze(0).squeeze(0), 0, 2, 3, 5);
  HOLDS(m.index_select(1, from_host<int32_t>(context, 1, {2})).broadcast_to({2, 2}), 2, 2, 5, 5);
  HOLDS(matmul(m, ones(context, 3)), 3, 12);
}

static void indexing_and_rearranging() {
  Context context;
  Tensor x = from_host(context, {2, 3}, {3, 1, 2, 4, 6, 5}),
         picks = from_host<int64_t>(context, {2, 1}, {2, 0});
  HOLDS(x.gather(1, picks), 2, 4);
  HOLDS(scatter(x, 1, picks, 9), 3, 1, 9, 9, 6, 5);
  HOLDS(scatter_add(x, 1, picks, 9), 3, 1, 11, 13, 6, 5);
  HOLDS(index_add(x, 1, picks.squeeze(1), x.slice(1, 0, 2)), 4, 1, 5, 10, 6, 9);
  HOLDS(embedding(x.permute({1, 0}), picks), 2, 5, 3, 4);
  HOLDS(one_hot(picks, 3), 0, 0, 1, 1, 0, 0);
  HOLDS(slice_update(x, 1, 0, 3, 0, 2), 0, 1, 0, 0, 6, 0);
  HOLDS(stack(x.split(0, {1, 1}), -1), 3, 4, 1, 6, 2, 5);
  HOLDS(pad(x, {1, -2}, GPURDMA_PAD_CONSTANT, 7), 7, 3, 7, 4);
  HOLDS(x.flip(0).roll(1, 1), 5, 4, 6, 2, 3, 1);
  HOLDS(x.tril() - x.triu(1), 3, -1, -2, 4, 6, -5);
  HOLDS(x.cumsum(1), 3, 4, 6, 4, 10, 15);
  HOLDS(x.sort(1, true), 3, 2, 1, 6, 5, 4);
  HOLDS(x.argsort(1), 1, 2, 0, 0, 2, 1);
  auto [values, positions] = x.topk(-1, 1);
  HOLDS(values, 3, 6);
  HOLDS(positions, 0, 1);
}

static void statistics_and_layers() {
  Context context;
  Tensor x = from_host(context, {2, 2}, {1, 7, 2, 2}), row = from_host(context, 2, {2, 3});
  HOLDS(x.prod(1), 7, 4);
  HOLDS(x.var(1), 18, 0);
  HOLDS((x > 2).any(1), 1, 0);
  HOLDS((x > 1).all(1), 0, 1);
  HOLDS(einsum("ij,j", {x, row}), 23, 10);
  HOLDS(layer_norm(x, row, -row, 7), -3.5, -0.75, -2, -3);
  HOLDS(rms_norm(x, row, 0), 0.4, 4.2, 2, 3);
  HOLDS(dropout(ones(context, 99), 0.5, 1).max(), 2);
  Tensor targets = from_host<int64_t>(context, 2, {-100, 1});
  HOLDS(cross_entropy(x, targets), std::log(2));
  HOLDS(cross_entropies(x, targets), 0, std::log(2));
}

static void windows_and_channels() {
  Context context;
  Tensor x = from_host(context, {1, 1, 5}, {1, 2, 3, 4, 5}), w = from_host(context, {1, 1, 2}, {1, 10});
  HOLDS(convolution(x, w, ones(context, 1), ConvolutionOptions().stride(2).padding(1)), 11, 33, 55);
  HOLDS(convolution(x, w, {}, ConvolutionOptions().dilation(3)), 41, 52);
  HOLDS(convolution(w, w, {}, ConvolutionOptions().stride(2).transposed(1)), 1, 10, 10, 100, 0);
  HOLDS(convolution(w, w.reshape({2, 1, 1}), {}, ConvolutionOptions().groups(2).channels_last()), 1, 100);
  HOLDS(max_pool(x, 2, PoolingOptions().round_up()), 2, 4, 5);
  THROWS_WITH(convolution(x, w, {}, ConvolutionOptions().padding({0, 1})), SHAPE, "each spatial axis");
  THROWS_WITH(max_pool(x, 2, PoolingOptions().stride({1, 1, 1})), SHAPE, "each spatial axis");
  THROWS_WITH(PoolingOptions().stride({1, 1}).padding({1, 1, 1}), SHAPE, "differ");
  const Tensor pair = w.reshape({2, 1});
  HOLDS(attention(pair, pair, pair, AttentionOptions().scale(0)), 5.5, 5.5);
  HOLDS(avg_pool(x, 2, PoolingOptions().padding(1).exclude_padding()), 1, 2.5, 4.5);
  Tensor mean = zeros(context, 1), variance = zeros(context, 1);
  HOLDS(batch_norm(x, {}, {}, mean, variance, true, 1, 0.5, 2), -1, -0.5, 0, 0.5, 1);
  HOLDS(concat({mean, variance}), 1.5, 1.25);
}

static void an_optimizer() {
  Context context;
  Tensor w = parameter(from_host(context, 2, {3, 4}));
  Optimizer optimizer = Optimizer::sgd(context, 0, OptimizerOptions().clip(1).scale_loss(8, 1));
  optimizer.add("w", w, 0.5, 2);
  optimizer.backward((w * w).sum());
  optimizer.step(0.5);
  HOLDS(w, 0.9, 1.2);
  gpurdma_optimizer_info info = optimizer.info();
  CHECK(info.steps == 1 && info.gradient_norm == 10 && info.loss_scale == 16 && info.state_bytes == 0);
}

static void making_and_accessing() {
  Context context, cpu = Context::cpu();
  auto t = empty(context, 2);
  t.write(std::vector<float>{1, 2});
  HOLDS(concat({t, zeros(context, 1), full(context, 1, 7), zeros_like(t), full_like(t, 3)}), 1, 2, 0, 7, 0, 0,
        3, 3);
  NEAR(uniform(context, 10000, 2, 4, 1).mean().item(), 3, 0.05);
  NEAR(normal(context, 10000, -1, 0.5, 1).mean().item(), -1, 0.05);
  CHECK(from_dlpack(context, t.to_dlpack()).begin_read() == t.begin_read());
  CHECK(from_dlpack(context, t.to_dlpack_legacy()).begin_read() == t.begin_read());

  auto here = t.to(cpu), doubled = here * 2;
  here.begin_write<float>()[0] = 5;
  eval({here, doubled});
  HOLDS(concat({here, doubled}), 5, 2, 2, 4);
  t.set_name("*/ ../name");
  std::string plan = explain({exp(t)});
  CHECK((plan.find("__global__") != plan.npos) == (t.info().device == GPURDMA_DEVICE_CUDA));
  CHECK(plan.find("step 1") != plan.npos && plan.find("../name") == plan.npos);
  std::ostringstream printed;
  printed << arange(cpu, 0, 500, 1, GPURDMA_I32);
  CHECK(printed.str().find("498, 499]") != std::string::npos);

  auto memory = std::make_shared<std::vector<double>>(std::vector<double>{1, 2, 3, 4});
  HOLDS(from_memory(cpu, {2, 2}, memory->data(), {1, 2}, memory), 1, 3, 2, 4);
  cpu.synchronize();
  CHECK(memory.use_count() == 1);
}

static void files() {
  Context context;
  std::string path = "/tmp/gpurdma-cpp-" + std::to_string(getpid()), long_name(1000, 'n');
  save(path, {{long_name, arange(context, 0, 3)}, {"b", ones(context, {1, 2})}}, {{"step", "7"}});
  Archive archive(path);
  unlink(path.c_str());
  CHECK(archive.names() == std::vector<std::string>({"b", long_name}));
  CHECK(archive.metadata("step") == "7" && archive.find("b").rank == 2);
  HOLDS(archive.load(context, long_name), 0, 1, 2);
  float last;
  archive.read(long_name, 8, sizeof last, &last);
  CHECK(last == 2);
  THROWS(Archive(path), IO);
}

static void a_failure_throws_and_spoils_nothing() {
  Context context;
  auto a = ones(context, {2, 3}), copy = a;
  a.set_name("weights");
  THROWS_WITH(copy + ones(context, 4), SHAPE, "weights");
  THROWS(a.to_vector<int32_t>(), SHAPE);
  THROWS(from_host(context, {2, 2}, {1, 2, 3}), SHAPE);
  THROWS(maximum(1, 2), INVALID_ARGUMENT);
  THROWS(concat({}), INVALID_ARGUMENT);
  THROWS_WITH((parameter(a) * 2).begin_write(), WRONG_STATE, "history");
  THROWS_WITH(check(Error(GPURDMA_ERROR_IO, "our own words").report()), IO, "our own words");
  auto taken = std::move(a);
  THROWS(a + 1, INVALID_HANDLE);
  THROWS(taken + a, INVALID_HANDLE);
  CHECK(!a.defined() && (taken + copy).sum().item() == 12);

  std::thread failing([&] {
    for (int i = 0; i < 2000; i++) THROWS(copy.squeeze(0), SHAPE);
  });
  for (int i = 0; i < 2000; i++) CHECK((copy + i).defined());
  failing.join();
}

static void a_custom_op() {
  Context context;
  auto witness = std::make_shared<int>();
  auto x = parameter(from_host(context, 2, {2, 3})), three = full(context, {}, 3);
  auto forward = [witness](auto &inputs) { return inputs[0] * inputs[0] * inputs[1]; };
  auto backward = [three](auto &inputs, auto &, auto &upstream, auto &wanted) {
    CHECK(wanted[0] && !wanted[1]);
    return std::vector<Tensor>{three * inputs[0] * inputs[0] * upstream, {}};
  };
  auto cube = CustomOp{"cube", forward, backward}({x, x.detach()});
  CHECK(witness.use_count() == 3);
  (2 * cube).backward();
  CHECK(witness.use_count() == 2);
  HOLDS(concat({cube, x.grad()}), 8, 27, 24, 54);

  CustomOp broken{"broken", [](auto &) -> Tensor { throw std::runtime_error("out of luck"); }, backward};
  THROWS_WITH(broken({x}), CALLBACK, "out of luck");
  broken.forward = forward;
  THROWS_WITH(broken({x, three, three}).backward(), CALLBACK, "one gradient for each input");
}

static void a_custom_ops_result_keeps_its_value() {
  Context context;
  auto x = from_host(context, 2, {1, 2}), workspace = zeros(context, 2);
  const void *fresh = nullptr;
  auto backward = [](auto &, auto &, auto &upstream, auto &) { return std::vector<Tensor>{upstream}; };
  auto in_workspace = [&](auto &inputs) { return workspace.assign(inputs[0] * 2), workspace.slice(0, 0); };
  auto in_new_memory = [&](auto &inputs) {
    Tensor output = empty(inputs[0].site(), 2);
    return fresh = output.begin_write(), output;
  };
  CustomOp twice{"twice", in_workspace, backward},
      same{"same", [](auto &inputs) { return inputs[0]; }, backward};
  Tensor first = twice({x}), second = twice({first}), kept = same({x});
  x.assign(x * 0);
  HOLDS(concat({first, second, kept}), 2, 4, 4, 8, 1, 2);
  Tensor made = CustomOp{"fresh", in_new_memory, backward}({x});
  CHECK(made.begin_read() == fresh);
}

static void a_chain_of_custom_ops_is_released_without_recursion() {
  Context context;
  auto y = parameter(ones(context, 1));
  uintptr_t lowest = UINTPTR_MAX, highest = 0;
  auto note_depth = [&](void *) {
    auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
    lowest = std::min(lowest, frame), highest = std::max(highest, frame);
  };
  for (int i = 0; i < 1000; i++) {
    auto backward = [y, witness = std::shared_ptr<void>(nullptr, note_depth)](
                        auto &, auto &, auto &, auto &) { return std::vector<Tensor>{y}; };
    y = CustomOp{"link", [](auto &inputs) { return inputs[0]; }, backward}({y});
  }
  y = Tensor();
  CHECK(lowest <= highest && highest - lowest < 16 << 10);
}

static void no_grad_is_for_one_thread_and_one_context() {
  Context context, other;
  Tensor w = parameter(ones(context, 1));
  NoGrad guard(context);
  std::thread([&] { CHECK((w * 2).requires_grad()); }).join();
  CHECK(!(w * 2).requires_grad() && w.to(other).requires_grad());
}

// The library's own thread-local values may be gone by then, as they are for a program's globals.
static void both_work_while_a_thread_exits() {
  struct Checks {
    static void run() {
      no_grad_is_for_one_thread_and_one_context();
      a_chain_of_custom_ops_is_released_without_recursion();
    }
    ~Checks() { run(); }
  };
  std::thread([] {
    thread_local Checks at_exit;
    at_exit.run();
  }).join();
}

static void a_stream_waits_for_another_past_the_time_out() {
  auto options = sized<gpurdma_context_options>();
  options.timeout_ms = 20;
  Context context(options);
  Stream first(context), second(context);
  std::atomic<int> stage{0};
  first.launch_host([&] { usleep(100000), stage = 1; });
  second.wait_for(first);
  second.launch_host([&] { stage = stage * 2; });
  second.synchronize(Timeout(60000));
  CHECK(stage == 2);
}

static void large_integers_arrive_unrounded() {
  Context context;
  const int64_t large = (int64_t{1} << 60) + 1;
  Tensor filled = full(context, 2, large, GPURDMA_I64);
  filled.assign(filled + full_like(filled, large));
  CHECK(filled.sum().item_integer() == 4 * large);
  CHECK((arange(context, large, large - 5, -2, GPURDMA_I64).to_vector<int64_t>() ==
         std::vector{large, large - 2, large - 4}));
  CHECK(arange(context, large, large, 1, GPURDMA_I64).count() == 0);
  CHECK((ones(context, 1) * UINT64_MAX).item() == 0x1p64);
}

static void positions_compare_with_any_number() {
  Context context;
  const int64_t length = 3001, far = int64_t(1) << 32;
  const std::vector<int64_t> numbers = {INT64_MIN,  -far + 5, -1,      0,        5,
                                        length - 1, length,   far + 5, INT64_MAX};
  const Tensor column = from_host(context, {9, 1}, numbers);
  for (gpurdma_dtype dtype : {GPURDMA_I32, GPURDMA_I64}) {
    const Tensor positions = arange(context, 0, length, 1, dtype),
                 below = (positions < column).cast(GPURDMA_F32);
    HOLDS((column == positions).sum(1), 0, 0, 0, 1, 1, 1, 0, 0, 0);
    HOLDS((column <= positions).sum(1), 3001, 3001, 3001, 3001, 2996, 1, 0, 0, 0);
    // Before and after a row's sum.
    HOLDS((below * below.sum(1, true)).max(1), 0, 0, 0, 0, 5, 3000, 3001, 3001, 3001);
  }
}

static void halves_change_places() {
  Context context;
  const Tensor positions = arange(context, 0, 8).reshape({2, 2, 2}), x = parameter(positions * 10).detach();
  const Tensor swapped = x.slice(1, -1, INT64_MIN, -1);
  HOLDS(swapped * 2 - x + positions, 40, 51, -18, -7, 84, 95, 26, 37);
  x.assign(x + swapped * x.slice(1, 0, 1));
  HOLDS(x, 0, 310, 20, 130, 2440, 3550, 1660, 2570);
}

static void extreme_values() {
  Context context;
  auto halves = full(context, 70000, 0.5, GPURDMA_F16);
  NEAR((halves.sum() / (halves > 0).sum()).item(), 0.5, 1e-3);
  auto small = parameter(from_host(context, 2, {0x1p-10, 0}).cast(GPURDMA_F16));
  auto scale = parameter(full(context, {}, 65536)), scaled = small * scale;
  CHECK(scaled.dtype() == GPURDMA_F16);
  scaled.backward(full(context, 2, 0.25, GPURDMA_F16));
  HOLDS(concat({scaled, small.grad()}), 64, 0, 16384, 16384);
  CHECK(scale.grad().item() == 0x1p-12);

  auto x = parameter(from_host(context, 2, {100, INFINITY})), total = x.logsumexp();
  total.backward();
  auto slopes = x.grad().to_vector<float>();
  CHECK(total.item() == INFINITY && slopes[0] == 0 && std::isnan(slopes[1]));
  CHECK(full(context, 2, -INFINITY).logsumexp().item() == -INFINITY);
  HOLDS(from_host<int64_t>(context, 1, {0}), 0);
}

static void beside_the_c_api() {
  Context context;
  Scope scope(context);
  auto x = ones(context, 2);
  Tensor kept = scope.keep(gpurdma_op_add(scope.get(), x.get(), x.get()));
  gpurdma_op_squeeze(scope.get(), x.get(), 0);
  THROWS(scope.check(), SHAPE);
  THROWS(scope.reset(), SHAPE);
  scope.check();
  HOLDS(kept, 2, 2);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(no_grad_outlives_a_temporary_context),
                             CASE(a_write_to_an_exchange_leaves_a_gradient_alone),
                             CASE(an_expression_and_its_gradients),
                             CASE(operators_and_functions),
                             CASE(views_and_reductions),
                             CASE(indexing_and_rearranging),
                             CASE(statistics_and_layers),
                             CASE(windows_and_channels),
                             CASE(an_optimizer),
                             CASE(making_and_accessing),
                             CASE(files),
                             CASE(a_failure_throws_and_spoils_nothing),
                             CASE(a_custom_op),
                             CASE(a_custom_ops_result_keeps_its_value),
                             CASE(a_chain_of_custom_ops_is_released_without_recursion),
                             CASE(no_grad_is_for_one_thread_and_one_context),
                             CASE(both_work_while_a_thread_exits),
                             CASE(a_stream_waits_for_another_past_the_time_out),
                             CASE(large_integers_arrive_unrounded),
                             CASE(positions_compare_with_any_number),
                             CASE(halves_change_places),
                             CASE(extreme_values),
                             CASE(beside_the_c_api)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
