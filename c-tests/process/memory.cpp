// Host memory: it costs about its size, what is freed goes back, and running out is an error.
#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <atomic>
#include <fstream>
#include <string>
#include <vector>

#include "limit.hpp"
#include "under_valgrind.h"

using namespace gpurdma;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static const char COUNTED[] = "memfd:";  // a sanitizer's heap has many mappings, and keeps freed ones
#else
static const char COUNTED[] = "";
#endif

static size_t count_mappings() {
  size_t count = 0;
  std::ifstream file("/proc/self/maps");
  for (std::string line; getline(file, line);) count += line.find(COUNTED) != line.npos;
  return count;
}

template <class Body>
static void in_a_child(Body body) {
  const pid_t child = fork();
  if (!child) body(), fflush(stdout), _exit(0);
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

// In a child, whose heap has no free memory from earlier cases. So it comes before the first handle.
static void a_full_address_space_is_an_error_until_something_is_freed() {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  for (size_t bytes : {64, 100000, 4 << 20})
    for (bool is_region : {false, true})
      in_a_child([&] {
        // Or the library's thread reserves a heap of its own, perhaps just after the size has been read.
        CHECK(mallopt(M_ARENA_MAX, 1));
        Nic nic;
        Domain domain(nic);
        Context context = Context::cpu();
        gpurdma_scope *s;
        OK(gpurdma_scope_create_unmanaged(context.get(), &s));
        std::vector<void *> made;
        made.reserve(1 << 20);
        auto make = [&]() -> void * {
          gpurdma_region *region;
          int64_t count = bytes;
          if (!is_region) return gpurdma_op_empty(s, GPURDMA_U8, &count, 1);
          return gpurdma_region_allocate(domain.get(), nullptr, bytes, 0, &region), region;
        };
        Limit limit(RLIMIT_AS, status_bytes("VmSize") + (48 << 20));
        while (void *object = make()) made.push_back(object);
        CHECK(made.size() > 4 && gpurdma_last_status() == GPURDMA_ERROR_OUT_OF_MEMORY);
        for (void *object : made)
          OK(is_region ? gpurdma_region_destroy(static_cast<gpurdma_region *>(object))
                       : gpurdma_tensor_destroy(static_cast<gpurdma_tensor *>(object)));
        CHECK(make());
      });
#else
  puts("  left out: a sanitizer needs the address space");
#endif
}

// In a child, for the same reason.
static void a_kernel_without_working_memory_leaves_its_context_usable() {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  in_a_child([] {
    CHECK(mallopt(M_ARENA_MAX, 1));
    // One of each size of reservation: one that lasts, and one that is given back.
    for (int64_t count : {12 << 20, 20 << 20}) {
      const Context context = Context::cpu();
      const Tensor x = parameter(zeros(context, count)), w = parameter(ones(context, {16, 1}));
      // The exponentials are computed once for all rows, in working memory as large as x.
      auto work = [&] { return maximum(exp(x), w).max().item(); };
      auto with_room = [&](size_t bytes, auto call) {
        Limit limit(RLIMIT_AS, status_bytes("VmSize") + bytes);
        call();
      };
      context.synchronize();
      with_room(12 << 20, [&] { THROWS_WITH(work(), OUT_OF_MEMORY, "working memory"); });
      CHECK(w.sum().item() == 16);
      // There is room for the memory that is set aside, and not for a thread's own as well.
      const size_t before = status_bytes("VmSize");
      with_room(4 * count + (12 << 20), [&] { CHECK(work() == 1); });
      if (4 * count > 64 << 20) EVENTUALLY(status_bytes("VmSize") < before + (40 << 20), 5000);
    }
  });
#else
  puts("  left out: a sanitizer needs the address space");
#endif
}

// In a child, since the lock lasts. Looking for a GPU first checks for the 128 MiB that its driver would
// take.
static void a_check_for_room_takes_no_memory_after_mlockall() {
  in_a_child([] {
    if (dlopen("libcuda.so.1", RTLD_LAZY) || mlockall(MCL_FUTURE))
      return (void)puts("  left out: it needs mlockall, and no CUDA driver");
    const size_t peak = status_bytes("VmHWM");
    THROWS_WITH(Context::cuda(), UNAVAILABLE, "libcuda.so.1 was not found");
    CHECK(status_bytes("VmHWM") < peak + (64 << 20));
  });
}

static void regions_cost_their_size_and_give_it_back() {
  Nic nic;
  Domain domain(nic);
  for (size_t bytes : {64, 5000, 300000}) {
    size_t count = std::min<size_t>(20000, (100 << 20) / bytes);
    size_t shared = status_bytes("RssShmem"), mappings = count_mappings();
    std::vector<Region> regions;
    while (regions.size() < count) {
      regions.push_back(Region::allocate(domain, bytes));
      char *first = regions.back().data<char>();
      CHECK(!first[0] && !first[bytes - 1] && regions.back().info().path == GPURDMA_PATH_SHARED);
      memset(first, 1, bytes);
    }
    CHECK(status_bytes("RssShmem") < shared + count * (2 * bytes + 256) + (4 << 20));
    CHECK(count_mappings() < mappings + 100);
    regions.clear();
    CHECK(status_bytes("RssShmem") < shared + (1 << 20) && count_mappings() < mappings + 20);
  }
}

static void a_file_size_limit_caps_only_what_is_shared_at_once() {
  Limit limit(RLIMIT_FSIZE, 256 << 20);
  Nic nic;
  Domain domain(nic);
  Context context = Context::cpu();
  for (int round = 0; round < 100; round++)
    CHECK(Region::allocate(domain, (4 << 20) + round).info().path == GPURDMA_PATH_SHARED);
  Tensor past_the_limit = empty(context, 80 << 20);
  past_the_limit.begin_write<float>()[(80 << 20) - 1] = 1;
  CHECK(Region::over(domain, past_the_limit, GPURDMA_ACCESS_ALL).info().path == GPURDMA_PATH_SERVED);
}

static void a_busy_block_past_the_cache_limit_is_trimmed_when_its_work_ends() {
  static std::atomic<bool> is_stalled;
  gpurdma_context *context = context_or_skip();
  gpurdma_stream *stream;
  gpurdma_exchange *exchange;
  gpurdma_buffer buffer{};
  buffer.bytes = 1 << 20;
  auto cached = [&] {
    gpurdma_pool_info info{};
    info.struct_size = sizeof info;
    return OK(gpurdma_pool_query(context, GPURDMA_POOL_DEVICE, &info)), info.bytes_cached;
  };
  OK(gpurdma_pool_set_cache_limit(context, GPURDMA_POOL_DEVICE, 0));
  OK(gpurdma_context_stream(context, &stream));
  OK(gpurdma_exchange_create(context, sizeof(void *), &buffer, 1, nullptr, &exchange));
  is_stalled = true;
  OK(gpurdma_stream_launch_host(
      stream, [](void *) { EVENTUALLY(!is_stalled, 60000); }, nullptr));
  OK(gpurdma_exchange_to_device_async(exchange, nullptr, 0));
  OK(gpurdma_exchange_destroy(exchange));
  CHECK(cached() >= buffer.bytes);
  is_stalled = false;
  EVENTUALLY(cached() == 0, 60000);
  OK(gpurdma_stream_destroy(stream));
  OK(gpurdma_context_destroy(context));
}

int main(int argc, char **argv) {
  if (RUNNING_ON_VALGRIND) skip("rlimit", "valgrind's own memory counts too");
  const test_case cases[] = {CASE(a_full_address_space_is_an_error_until_something_is_freed),
                             CASE(a_kernel_without_working_memory_leaves_its_context_usable),
                             CASE(a_check_for_room_takes_no_memory_after_mlockall),
                             CASE(regions_cost_their_size_and_give_it_back),
                             CASE(a_file_size_limit_caps_only_what_is_shared_at_once),
                             CASE(a_busy_block_past_the_cache_limit_is_trimmed_when_its_work_ends)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
