/* Contexts, and the conventions that every call shares. */
#include "check.h"

static void handles_are_checked(void) {
  gpurdma_context *context = context_or_skip();
  OK(gpurdma_context_synchronize(context, GPURDMA_TIMEOUT_DEFAULT));
  FAILS(gpurdma_context_synchronize(context, -2), INVALID_ARGUMENT, "negative");
  OK(gpurdma_context_destroy(context));
  FAILS(gpurdma_context_destroy(context), INVALID_HANDLE, "gpurdma_context_destroy: the gpurdma_context");
  FAILS(gpurdma_context_synchronize(NULL, 0), INVALID_HANDLE, "null");
  OK(gpurdma_context_destroy(NULL));
}

static void options_may_be_older_or_newer(void) {
  struct {
    gpurdma_context_options known;
    uint64_t newer;
  } options = {.known = {.struct_size = sizeof options, .device = GPURDMA_DEVICE_CPU}};
  gpurdma_context *context;
  OK(gpurdma_context_create(&options.known, &context));
  OK(gpurdma_context_destroy(context));

  options.newer = 1;
  FAILS(gpurdma_context_create(&options.known, &context), UNSUPPORTED, "upgrade");
  CHECK(context == NULL);

  options.known.struct_size = offsetof(gpurdma_context_options, cuda_stream);
  options.known.flags = ~0u;
  OK(gpurdma_context_create(&options.known, &context));
  gpurdma_context_info info = {.struct_size = sizeof info};
  OK(gpurdma_context_query(context, &info));
  CHECK(!strcmp(info.device_name, "cpu"));
  OK(gpurdma_context_destroy(context));

  options.known.struct_size = 0;
  FAILS(gpurdma_context_create(&options.known, &context), INVALID_ARGUMENT,
        "sizeof(gpurdma_context_options)");
}

static void the_device_setting_is_read_as_typed(void) {
  gpurdma_context *context;
  setenv("GPURDMA_DEVICE", " CPU\r", 1);
  OK(gpurdma_context_create(NULL, &context));
  OK(gpurdma_context_destroy(context));
  setenv("GPURDMA_DEVICE", "gpu", 1);
  FAILS(gpurdma_context_create(NULL, &context), INVALID_ARGUMENT, "auto, cpu, cuda");
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(handles_are_checked), CASE(options_may_be_older_or_newer),
                             CASE(the_device_setting_is_read_as_typed)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
