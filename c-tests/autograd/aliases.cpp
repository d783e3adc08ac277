// Host memory that the program knows by its address, and that tensors lie over too.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "check.hpp"

using namespace gpurdma;
using Floats = std::vector<float>;

static float first(const Tensor &tensor) { return tensor.to_vector<float>()[0]; }

static void writes_by_address_leave_lazy_values_alone() {
  Context context = Context::cpu();
  Floats memory(4);
  const Tensor imported = from_memory(context, 4, memory.data()), fives = full(context, 4, 5);
  auto check = [&](auto write) {
    imported.write(Floats(4, 1));
    const Tensor before = imported * 10;
    write();
    CHECK(first(before) == 10 && first(imported * 10) == 50);
  };
  check([&] { fives.read(16, memory.data()); });

  const std::string path = "fives-" + std::to_string(getpid());
  save(path, {{"fives", fives}});
  check([&] { Archive(path).read("fives", 0, 16, memory.data()); });
  CHECK(!unlink(path.c_str()));

  struct Job {
    float *values;
  };
  OnHost<Job> job(context, {buffer(&Job::values, 4)});
  job->values[0] = 5;
  check([&] { job.export_to(0, 0, 16, memory.data()); });

  const Nic nic;
  const Domain domain(nic);
  check([&] { Region::over(domain, memory.data(), 16).begin_write(), memory[0] = 5; });

  const Endpoint near("near"), far("far");
  const Memory source = Memory::over(far, fives);
  const Publication publication = source.publish("fives", GPURDMA_ACCESS_REMOTE_READ);
  const Peer peer = near.add_peer(far.address());
  check([&] { Memory::over(near, memory.data(), 16).read(peer.open("fives")).wait(); });
}

static void no_other_import_hides_a_cut_gradient() {
  Context context = Context::cpu();
  Floats memory(3);
  const Tensor w = parameter(ones(context, 1)), earlier = from_memory(context, 3, memory.data());
  from_memory(context, 1, &memory[1]).assign(w * 2);
  for (const Tensor &whole : {earlier, from_memory(context, 3, memory.data())}) {
    THROWS_WITH((whole.sum() + w).backward(), WRONG_STATE, "gpurdma_op_detach");
    CHECK(first((whole.slice(0, 2) + w).differentiate({w})[0]) == 1);
  }
}

static void destroying_an_import_hides_no_failure() {
  Context context = Context::cpu();
  Floats batch(1 << 20, 1);
  const Tensor w = parameter(ones(context, 4));
  Tensor imported = from_memory(context, 1 << 20, batch.data());
  const Tensor total = imported.sum(), line = ones(context, {1 << 24, 1}).copy();
  w.assign(matmul(line, line.permute({1, 0})).max());
  imported = {};
  THROWS_WITH(flush(context), OUT_OF_MEMORY, "1 deferred assignment(s) were dropped");
  CHECK(first(w) == 1 && total.item() == 1 << 20);
}

static void an_import_that_is_still_in_use_is_not_given_back() {
  auto options = sized<gpurdma_context_options>();
  options.device = GPURDMA_DEVICE_CPU, options.timeout_ms = 50;
  const Context context(options);
  const Stream stream = Stream::of(context);
  Floats memory(4);
  const int64_t count = 4;
  Tensor imported = Site(context).record(gpurdma_op_from_memory, GPURDMA_F32, &count, 1, nullptr,
                                         memory.data(), nullptr, nullptr);
  std::atomic<bool> is_free{false};
  stream.launch_host([&] { EVENTUALLY(is_free, 60000); });
  THROWS(imported.assign(full(context, 4, 7)), TIMEOUT);
  FAILS(gpurdma_tensor_destroy(imported.release()), TIMEOUT, "keep that memory");
  is_free = true;
  stream.synchronize(Timeout(60000));
}

static void an_import_whose_destroy_timed_out_is_released_when_its_work_ends() {
  auto options = sized<gpurdma_context_options>();
  options.device = GPURDMA_DEVICE_CPU, options.timeout_ms = 50;
  const Context context(options);
  Floats memory(4);
  std::atomic<bool> is_free{false};
  std::atomic<float> at_release{-1};
  Tensor imported = from_memory(context, 4, memory.data(), {},
                                std::shared_ptr<void>(nullptr, [&](void *) { at_release = memory[3]; }));
  Stream::of(context).launch_host([&] { EVENTUALLY(is_free, 60000); });
  THROWS(imported.assign(full(context, 4, 7)), TIMEOUT);
  FAILS(gpurdma_tensor_destroy(imported.release()), TIMEOUT, "keep that memory");
  CHECK(at_release == -1);
  is_free = true;
  EVENTUALLY(at_release == 7, 20000);
}

static void posts_by_address_leave_lazy_values_alone() {
  Context context = Context::cpu();
  const Nic nic;
  const Domain domain(nic);
  const CompletionQueue cq(nic);
  const QueuePair here(domain, cq), there(domain, cq);
  here.connect(there.address()), there.connect(here.address());
  const Region source = Region::allocate(domain, 16, GPURDMA_ACCESS_ALL);
  source.data<float>()[0] = 5;

  Floats memory(8);
  Region region;
  auto receive = [&] { here.receive(1, region, 16, 16), there.send(2, source, 0, 16), cq.wait(), cq.wait(); };
  auto read = [&] {
    here.batch().read(3, {region.sge(16, 16)}, parse(source.descriptor())).post(), cq.wait();
  };
  // The region is made after the first import, and before the others.
  for (int round = 0; round < 4; round++) {
    memory[4] = 1;
    Tensor imported = from_memory(context, 4, &memory[4]);
    if (round == 0) region = Region::over(domain, memory.data(), 32);
    const Tensor before = imported * 10;
    round % 2 ? read() : receive();
    CHECK(first(before) == 10 && first(imported * 10) == 50);
    imported = {};
    receive();
  }
}

// As dlpack.h lays it out.
struct DLManagedTensorVersioned {
  uint32_t version[2];
  void *manager;
  void (*deleter)(DLManagedTensorVersioned *);
  uint64_t flags;
  float *data;
};

static void views_of_an_export_go_without_a_copy() {
  Context context = Context::cpu();
  const Tensor w = ones(context, {64, 64}), x = ones(context, {1, 64});
  w.begin_read<float>();
  DLManagedTensorVersioned *shared = w.reshape({-1}).to_dlpack();
  const uint64_t copies = context.counters().copies;
  const Tensor product = matmul(x, w.permute({1, 0}));
  CHECK(context.counters().copies == copies && first(product) == 64);
  shared->deleter(shared);
}

static void an_export_is_left_alone_once_its_tensors_are_gone() {
  Context context = Context::cpu();
  for (int count : {4, 1 << 20})
    for (bool exports_a_view : {false, true}) {
      Tensor x = full(context, count, 2), w = parameter(ones(context, count));
      DLManagedTensorVersioned *shared =
          (x.begin_read<float>(), exports_a_view ? x.slice(0, 0, 2) : x).to_dlpack();
      const Tensor doubled = x * 2, total = x.sum(), loss = (x * w).sum();
      x = {};
      shared->data[0] = -1;
      loss.backward();
      CHECK(first(doubled) == 4 && total.item() == 2.0 * count && first(w.grad()) == 2);
      shared->deleter(shared);
    }
}

static void read_only_pages_are_not_opened_to_writers() {
  Context context = Context::cpu();
  void *page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const Tensor imported = from_memory(context, 4, static_cast<float *>(page));
  const Nic nic;
  THROWS_WITH(Region::over(Domain(nic), imported, GPURDMA_ACCESS_ALL), INVALID_ARGUMENT, "read-only");
  const Memory memory = Memory::over(Endpoint("near"), imported);
  THROWS_WITH(memory.publish("page", GPURDMA_ACCESS_REMOTE_WRITE), INVALID_ARGUMENT, "read-only");
}

int main(int argc, char **argv) {
  setenv("GPURDMA_TRANSPORT", "shm", 1);
  const test_case cases[] = {CASE(writes_by_address_leave_lazy_values_alone),
                             CASE(no_other_import_hides_a_cut_gradient),
                             CASE(destroying_an_import_hides_no_failure),
                             CASE(an_import_that_is_still_in_use_is_not_given_back),
                             CASE(an_import_whose_destroy_timed_out_is_released_when_its_work_ends),
                             CASE(posts_by_address_leave_lazy_values_alone),
                             CASE(views_of_an_export_go_without_a_copy),
                             CASE(an_export_is_left_alone_once_its_tensors_are_gone),
                             CASE(read_only_pages_are_not_opened_to_writers)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
