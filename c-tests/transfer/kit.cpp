#include "kit.hpp"

#include <dlfcn.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "races.h"
#include "under_valgrind.h"

EXPECT_RACES(PEER_ACCESS)

std::unique_ptr<Side> far;

Bytes pattern(uint64_t seed, size_t bytes) {
  Bytes made(bytes + 8);
  auto *words = reinterpret_cast<uint64_t *>(made.data());
  for (size_t i = 0; seed && i <= bytes / 8; i++) words[i] = (i + (seed << 32 | seed)) * 0x9e3779b97f4a7c15;
  made.resize(bytes);
  return made;
}

uint64_t digest(const Bytes &bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char *>(bytes.data()), bytes.size()});
}

std::string setting(const char *name, const char *otherwise) {
  return getenv(name) ? getenv(name) : otherwise;
}

bool uses(const char *transport) { return setting("GPURDMA_TRANSPORT", "shm") == transport; }

// The driver's own copy, so that the library has no part in checking itself.
static void copy(void *to, const void *from, size_t bytes, bool is_on_gpu) {
  if (!is_on_gpu) return (void)memcpy(to, from, bytes);
  static void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
  auto call = [](const char *name, auto... arguments) {
    if (reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(driver, name))(arguments...))
      FAIL("%s failed", name);
  };
  if (!context) call("cuDevicePrimaryCtxRetain", &context, 0);
  call("cuCtxSetCurrent", context);
  call("cuMemcpy", to, from, bytes);
  call("cuStreamSynchronize", nullptr);
}

Buffer::Buffer(const Endpoint &endpoint, const std::string &kind, size_t bytes) {
  uint32_t flags = kind.rfind("staged", 0) == 0 ? GPURDMA_MEMORY_STAGED : 0;
  if (kind.find("gpu") != kind.npos) {
    memory = Memory::allocate(endpoint, Context::cuda(), bytes, flags);
  } else if (kind == "library") {
    memory = Memory::allocate(endpoint, bytes);
  } else {
    heap.resize(bytes);
    memory = Memory::over(endpoint, heap.data(), bytes, flags);
  }
}

void Buffer::set(const Bytes &bytes) const {
  copy(memory.data(), bytes.data(), bytes.size(), memory.info().is_on_gpu);
}

Bytes Buffer::get() const {
  Bytes bytes(memory.info().bytes);
  copy(bytes.data(), memory.data(), bytes.size(), memory.info().is_on_gpu);
  return bytes;
}

Side::Side(const std::string &name, const std::string &kind, gpurdma_endpoint_options options)
    : endpoint(name, options), buffer(endpoint, kind) {
  published["all"] = buffer.memory.publish("all", READ_WRITE);
}

void Side::meet(const gpurdma_endpoint_address &address) {
  peer = endpoint.add_peer(address);
  remote = peer.open("all");
}

namespace {

struct Order {
  ptrdiff_t trampoline;  // from `origin`, since each process has the program at another address
  alignas(16) char closure[Process::ROOM];
};

intptr_t origin() { return reinterpret_cast<intptr_t>(&run_transfer_cases); }

int obey() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (Order order; recv(STDIN_FILENO, &order, sizeof order, MSG_WAITALL) == sizeof order;) {
    char result[Process::ROOM] = {};
    reinterpret_cast<Process::Trampoline>(origin() + order.trampoline)(order.closure, result);
    send(STDIN_FILENO, result, sizeof result, MSG_NOSIGNAL);
  }
  _exit(0);
}

}  // namespace

Process::Process() {
  int ends[2];
  CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  // Under a tool such as valgrind, the link itself leads to the tool.
  char *program = realpath("/proc/self/exe", nullptr), flag[] = "--obey",
       *arguments[] = {program, flag, nullptr};
  CHECK(!posix_spawn(&pid, program, &actions, nullptr, arguments, environ));
  posix_spawn_file_actions_destroy(&actions);
  free(program), close(ends[1]);
  socket_ = ends[0];
}

void Process::send_work(const void *closure, size_t bytes, Trampoline trampoline) const {
  Order order{reinterpret_cast<intptr_t>(trampoline) - origin(), {}};
  memcpy(order.closure, closure, bytes);
  VALGRIND_MAKE_MEM_DEFINED(&order, sizeof order);  // it has padding, and so may the closure
  CHECK(send(socket_, &order, sizeof order, MSG_NOSIGNAL) == sizeof order);
}

void Process::await_result(void *result) const {
  pollfd answer{socket_, POLLIN, 0};
  if (poll(&answer, 1, 2 * PATIENCE_MS) != 1) FAIL("the other process hangs");
  if (recv(socket_, result, ROOM, MSG_WAITALL) != ROOM) FAIL("the other process has ended");
}

gpurdma_endpoint_address Process::start(const char *name) const {
  std::array<char, 64> text{};
  snprintf(text.data(), text.size(), "%s", name);
  return run([text] {
    far.reset();
    far = std::make_unique<Side>(text.data(), setting("TEST_REMOTE", "library"));
    return far->endpoint.address();
  });
}

uint64_t Process::digest() const {
  return run([] { return ::digest(far->buffer.get()); });
}

void Process::stop() const {
  int status;
  CHECK(!::kill(pid, SIGSTOP) && waitpid(pid, &status, WUNTRACED) == pid && WIFSTOPPED(status));
}

void Process::kill() {
  if (socket_ < 0) return;
  int status;
  CHECK(!::kill(pid, SIGKILL) && waitpid(pid, &status, 0) == pid);
  if (status && status != SIGKILL) FAIL("the other process had ended with the status %#x", status);
  close(std::exchange(socket_, -1));
}

int run_transfer_cases(const test_case *cases, size_t count, int argc, char **argv) {
  if (argc == 2 && !strcmp(argv[1], "--obey")) return obey();
  setenv("GPURDMA_LISTEN", "127.0.0.1", 0);
  setenv("GPURDMA_TIMEOUT_MS", std::to_string(PATIENCE_MS).c_str(), 0);
  if (status_of([] { Endpoint("probe"); }) == GPURDMA_ERROR_UNAVAILABLE)
    skip(setting("GPURDMA_TRANSPORT", "").c_str(), gpurdma_last_error());
  return run_cases(cases, count, argc, argv);
}
