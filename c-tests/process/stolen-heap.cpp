// The heap runs out at each point of a small program in turn, in a process that has not used the library yet.
// So it also does while the library starts its threads, and while each thread first needs its thread-locals.
#define WITH_THIEF
#include "squeeze.hpp"

// Goes on after the step that was refused.
static gpurdma_status train(int &step) {
  static gpurdma_tensor *x, *loss;
  const int64_t shape[] = {300, 300};
  auto is = [](gpurdma_tensor *tensor, double expected) {
    double value;
    gpurdma_status status = tensor ? gpurdma_tensor_item(s, tensor, &value) : gpurdma_last_status();
    CHECK(status || value == expected);
    return status;
  };
  auto sum = [](gpurdma_tensor *tensor) { return tensor ? OP(sum, tensor, nullptr, 0, false) : nullptr; };
  for (gpurdma_status status;; step++) {
    switch (step) {
      case 0:
        status = gpurdma_context_create(nullptr, &context);
        break;
      case 1:
        status = gpurdma_scope_create_unmanaged(context, &s);
        break;
      case 2:
        status = status_of(x = OP(ones, GPURDMA_F64, shape, 2));
        break;
      case 3:
        status = status_of(loss = OP(parameter, x)), x = loss ? loss : x;
        break;
      case 4:
        status = status_of(loss = sum(OP(matmul, x, x)));
        break;
      case 5:
        status = gpurdma_tensor_backward(s, loss, nullptr, 0);
        break;
      case 6:
        status = is(loss, 27e6);
        break;
      case 7:
        status = is(sum(OP(grad, x)), 54e6);
        break;
      default:
        return GPURDMA_OK;
    }
    if (status) return status;
  }
}

static void at_every_allocation() {
  for (long count = 0, was_robbed = true; was_robbed; count++) {
    pid_t child = fork();
    if (!child)
      std::thread([&] {
        int step = 0;
        bool is_robbed = false;
        gpurdma_status status = robbed_after(count, [&] {
          gpurdma_status own = train(step);
          return is_robbed = allocations_left < 0, own;
        });
        if (status && (!is_robbed || status != GPURDMA_ERROR_OUT_OF_MEMORY)) FAIL("%s", gpurdma_last_error());
        OK(train(step));
        _exit(is_robbed ? 0 : 2);
      }).join();
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    was_robbed = status == 0;
    if (!was_robbed && (!WIFEXITED(status) || WEXITSTATUS(status) != 2 || count < 100))
      FAIL("after %ld allocations the status is %#x", count, status);
  }
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(at_every_allocation)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
