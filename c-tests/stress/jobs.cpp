#include "jobs.hpp"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <future>

using namespace gpurdma;

// Large enough for memory that is shared by file, and for work that leaves the calling thread.
constexpr size_t ROWS = 512, COLUMNS = 256, ELEMENTS = ROWS * COLUMNS;

static bool all_are(const float *first, size_t count, float value) {
  return std::all_of(first, first + count, [=](float element) { return element == value; });
}

static void expect(const Step &step, const Tensor &tensor, float value) {
  std::vector<float> elements;
  step([&] { elements = tensor.to_vector<float>(); });
  if (!all_are(elements.data(), elements.size(), value))
    FAIL("%s is not %g", tensor.to_string().c_str(), value);
}

static void exchanges(const Step &step) {
  struct Pair {
    float *input, *output;
  };
  std::vector<float> adopted(ELEMENTS, 3);
  Context context;
  OnHost<Pair> host;
  OnDevice<Pair> device;
  Tensor earlier;
  step([&] { host = OnHost<Pair>(context, {buffer(&Pair::input, 1), buffer(&Pair::output, 1)}); });
  step([&] { host.adopt(0, adopted.data(), nullptr, ELEMENTS * sizeof(float)); });
  step([&] { host.resize(1, ELEMENTS * sizeof(float)); });
  step([&] { device = std::move(host).to_device(); });
  step([&] {
    Tensor input = from_exchange(context, device, 0, ELEMENTS, GPURDMA_F32);
    from_exchange(context, device, 1, ELEMENTS, GPURDMA_F32).assign(input * input);
    earlier = input + 1;
    flush(context);
  });
  step([&] { host = std::move(device).to_host(); });
  CHECK(all_are(host->output, ELEMENTS, 9));
  step([&] { host->input[0] = 0; });
  step([&] { device = std::move(host).to_device(); });
  expect(step, earlier, 4);
}

static void gradients(const Step &step) {
  Context context, cpu = Context::cpu();
  Tensor x, w, b, old_w;
  step([&] { x = from_host(cpu, {ROWS, COLUMNS}, std::vector<float>(ELEMENTS, 2)).to(context); });
  step([&] { w = parameter(full(context, COLUMNS, 3)); });
  step([&] { b = parameter(ones(context, {ROWS, 1})); });
  Tensor rows = (x * w + b).softmax(1) * COLUMNS * (x * w + b);
  step([&] { (x * w + b).sum().backward(); });
  expect(step, rows, 7);
  expect(step, w.grad(), 2 * ROWS);
  expect(step, b.grad(), COLUMNS);

  // An assignment that fails is dropped whole, so that making it again does not apply it twice.
  old_w = w + 0;
  step([&] {
    w.assign(w - w.grad() / ROWS);
    flush(context);
  });
  expect(step, w, 1);
  expect(step, old_w, 3);
}

static void rows_and_files(const Step &step) {
  Context context;
  Tensor table, picked;
  step([&] { table = parameter(full(context, {ROWS, COLUMNS}, 2)); });
  step([&] { picked = table.index_select(0, arange(context, 0, ROWS, 1, GPURDMA_I64)); });
  step([&] { concat({picked, table}).sum().backward(); });
  std::string path = "/tmp/gpurdma-job-" + std::to_string(getpid());
  std::shared_ptr<const char> remover(path.c_str(), unlink);
  step([&] { save(path, {{"gradient", table.grad()}}); });
  step([&] { picked = Archive(path).load(context, "gradient"); });
  expect(step, picked, 2);
}

// Calls a C function whose last parameter is a new handle, and owns that.
template <auto Destroy, class Raw, class Function, class... Inputs>
static void make(const Step &step, Handle<Raw, Destroy> &made, Function function, Inputs... inputs) {
  step([&] { made = Handle<Raw, Destroy>(detail::get<Raw *>(function, inputs...)); });
}

static void queue_pairs(const Step &step) {
  constexpr size_t BYTES = ELEMENTS * sizeof(float);
  std::vector<float> own(ELEMENTS);
  Context context;
  Tensor source = ones(context, ELEMENTS) * 5;
  Handle<gpurdma_nic, gpurdma_nic_destroy> nic;
  Handle<gpurdma_domain, gpurdma_domain_destroy> domain;
  Handle<gpurdma_cq, gpurdma_cq_destroy> cq;
  Handle<gpurdma_region, gpurdma_region_destroy> from, between, to;
  Handle<gpurdma_qp, gpurdma_qp_destroy> qps[2];
  make(step, nic, gpurdma_nic_open, nullptr);
  make(step, domain, gpurdma_domain_create, nic.get());
  make(step, cq, gpurdma_cq_create, nic.get(), nullptr);
  make(step, from, gpurdma_region_from_tensor, domain.get(), source.get(), 0);
  make(step, between, gpurdma_region_allocate, domain.get(), context.get(), BYTES, GPURDMA_ACCESS_ALL);
  make(step, to, gpurdma_region_register, domain.get(), nullptr, own.data(), BYTES, GPURDMA_ACCESS_ALL);
  for (auto &qp : qps) make(step, qp, gpurdma_qp_create, domain.get(), cq.get(), nullptr);
  for (int side : {0, 1})
    step([&] {
      auto peer = detail::get<gpurdma_address>(gpurdma_qp_export, qps[1 - side].get());
      check(gpurdma_qp_connect(qps[side].get(), &peer, nullptr));
    });

  auto pass = [&](int side, gpurdma_region *sent, gpurdma_region *received) {
    step([&] { check(gpurdma_qp_receive(qps[1 - side].get(), 0, received, 0, BYTES)); });
    step([&] { check(gpurdma_qp_send(qps[side].get(), 0, sent, 0, BYTES)); });
    for (int ended = 0; ended < 2; ended++) {
      gpurdma_completion completion;
      step([&] { check(gpurdma_cq_wait(cq.get(), 20000, 1, &completion, nullptr)); });
      check(gpurdma_completion_check(&completion));
    }
  };
  pass(0, from.get(), between.get());
  pass(1, between.get(), to.get());
  CHECK(all_are(own.data(), ELEMENTS, 5));
}

// Lets two threads be the ranks of a group.
class Meeting {
 public:
  Group join(uint32_t rank) {
    std::pair seat(this, rank);
    auto bootstrap = sized<gpurdma_bootstrap>();
    bootstrap.rank = rank;
    bootstrap.size = 2;
    bootstrap.user_data = &seat;
    bootstrap.all_gather = [](void *data, const void *own, size_t bytes, void *all) {
      auto [meeting, rank] = *static_cast<decltype(seat) *>(data);
      return meeting->gather(rank, std::string(static_cast<const char *>(own), bytes),
                             static_cast<char *>(all));
    };
    return Group::create(bootstrap);
  }

  void leave() {
    std::lock_guard lock(mutex_);
    one_has_left_ = true;
    changed_.notify_all();
  }

 private:
  int32_t gather(uint32_t rank, std::string own, char *all) {
    std::unique_lock lock(mutex_);
    size_t round = said_[rank].size();
    said_[rank].push_back(own);
    changed_.notify_all();
    changed_.wait(lock, [&] { return one_has_left_ || said_[1 - rank].size() > round; });
    if (said_[1 - rank].size() <= round) return 1;
    (said_[0][round] + said_[1][round]).copy(all, 2 * own.size());
    return 0;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> said_[2];
  bool one_has_left_ = false;
};

static void one_rank(Meeting &meeting, uint32_t rank) {
  std::shared_ptr<Meeting> leaver(&meeting, std::mem_fn(&Meeting::leave));
  Step once = [](auto &work) { work(); };
  Group group = meeting.join(rank);
  Tensor w = parameter(ones(group.context(), ELEMENTS)), received = empty(group.context(), ELEMENTS);
  (w * (rank + 1)).sum().backward();
  group.reduce_gradients({w}, GPURDMA_REDUCE_SUM);
  expect(once, w.grad(), 3);
  Request sending = group.send_async(1 - rank, 0, w + rank);
  group.receive(1 - rank, 0, received);
  sending.wait();
  expect(once, received, 2 - rank);
}

// One rank's failure ends the other's work too, so the whole group is one step.
static void groups(const Step &step) {
  step([] {
    Meeting meeting;
    std::future<void> ranks[2];
    for (uint32_t rank : {0, 1})
      ranks[rank] = std::async(std::launch::async, one_rank, std::ref(meeting), rank);
    std::string messages;
    for (auto &rank : ranks) try {
        rank.get();
      } catch (const Error &error) {
        // A rank that fails before it reaches the rendezvous has no way to say so.
        bool never_met = strstr(error.what(), "to join at") || strstr(error.what(), "rank 0 at");
        if (error.status() == GPURDMA_ERROR_TIMEOUT && !never_met)
          FAIL("a rank was left waiting: %s", error.what());
        messages += std::string(error.what()) + "\n";
      }
    if (!messages.empty()) throw Error(GPURDMA_ERROR_PEER_LOST, messages.c_str());
  });
}

const std::vector<Job> jobs = {CASE(exchanges), CASE(gradients), CASE(rows_and_files), CASE(queue_pairs),
                               CASE(groups)};
