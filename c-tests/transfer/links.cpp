// Links that go down. Each case changes the network, so it runs in softroce-vm's guest or in namespaces of
// its own.
#include <sched.h>

#include <functional>

#include "kit.hpp"

static void shell(const std::string &command) {
  if (system(("PATH=/usr/sbin:/sbin:$PATH; " + command).c_str())) FAIL("%s failed", command.c_str());
}

constexpr size_t PARTS = 24, PART = BYTES / PARTS;
using Fault = std::function<void()>;

// Starts each part with its own notification, runs `fault` when the first is done, and waits for the rest.
template <class Post>
static void post_parts(Side &near, const Fault &fault, Post post) {
  near.transfers.clear();
  Pieces part = Pieces::strided(PART / 4, 4, PART / 4, PART / 4);
  for (size_t at = 0; at < BYTES; at += PART) {
    near.transfers.push_back(
        post(near.remote, part, TransferOptions().offsets(at, at).notify(std::to_string(at))));
    if (at == 0) near.transfers[0].wait(), fault();
  }
  for (const Transfer &transfer : near.transfers) transfer.wait();
  near.peer.notify("no more");
}

// In the other process: each part is announced once.
template <class Check>
static void hear_parts(Check check_part) {
  std::map<size_t, int> heard;
  for (size_t i = 0; i < PARTS; i++) {
    size_t at = stoul(far->endpoint.receive().bytes);
    CHECK(!heard[at]++);
    check_part(at);
  }
  CHECK(far->endpoint.receive().bytes == "no more");
}

static void write_through(Side &near, const Process &target, uint64_t seed, const Fault &fault) {
  target.begin([seed] {
    Bytes expected = pattern(seed);
    hear_parts([&](size_t at) { CHECK(!memcmp(far->buffer.memory.data<char>() + at, &expected[at], PART)); });
  });
  near.buffer.set(pattern(seed));
  post_parts(near, fault, [&](const auto &...arguments) { return near.buffer.memory.write(arguments...); });
  target.finish();
}

static void read_through(Side &near, const Process &target, uint64_t seed, const Fault &fault) {
  target.run([seed] { far->buffer.set(pattern(seed)); });
  post_parts(near, fault, [&](const auto &...arguments) { return near.buffer.memory.read(arguments...); });
  CHECK(near.buffer.get() == pattern(seed));
  target.run([] { hear_parts([](size_t) {}); });
}

static void remove_second_link() {
  (void)!system(
      "PATH=/usr/sbin:/sbin:$PATH; tc qdisc del dev veth0 root 2>/dev/null; ip link set veth1 up; ip link "
      "del veth2");
}

static void add_second_link() {
  if (!getenv("SOFTROCE_GUEST")) skip("guest", "it runs only under scripts/softroce-vm");
  static bool is_added;
  if (std::exchange(is_added, true)) return;
  shell("ip link add veth2 type veth peer name veth3");
  atexit(remove_second_link);
  shell(
      "for i in 2 3; do ip addr add 198.51.100.$i/24 dev veth$i && ip link set veth$i mtu 9000 up && rdma "
      "link add rxe$i type rxe netdev veth$i; done");
}

// No port goes down, so only a queue pair's time-out tells. The notifications use this link.
static void lose_packets() { shell("tc qdisc add dev veth0 root netem loss 100%"); }
static void stop_losing_packets() { shell("tc qdisc del dev veth0 root"); }

static void reads_and_staged_transfers_outlast_a_link() {
  add_second_link();
  for (auto [kind, reads] : {std::pair{"library", true}, {"staged", true}, {"staged", false}}) {
    setenv("GPURDMA_NIC", "rxe1,rxe3", 1), setenv("TEST_REMOTE", kind, 1);
    Process target;
    setenv("GPURDMA_NIC", "rxe0,rxe2", 1), unsetenv("TEST_REMOTE");
    Side near("near", kind);
    near.meet(target.start());
    gpurdma_path_info path = near.buffer.memory.path(near.remote);
    bool is_staged = !strcmp(kind, "staged");
    CHECK(path.card_count == 2 && path.stages_local == is_staged && path.stages_remote == is_staged);

    (reads ? read_through : write_through)(near, target, 1, lose_packets);
    gpurdma_transfer_counters counters = near.peer.counters();
    CHECK(counters.errors == 0 && counters.bytes_staged == (is_staged ? BYTES : 0));
    // A staged read starts with a request, so what it loses is a message and no slice.
    CHECK(near.endpoint.card_counters()[0].second.errors > 0 &&
          (counters.retries > 0 || (is_staged && reads)));
    stop_losing_packets();
  }
}

static void transfers_finish_on_the_other_card_when_a_link_fails() {
  add_second_link();
  setenv("GPURDMA_NIC", "rxe1,rxe3", 1);
  Process target;
  setenv("GPURDMA_NIC", "rxe0,rxe2", 1);
  Side near("near", "library");
  near.meet(target.start());
  auto cards = [&] { return near.buffer.memory.path(near.remote).card_count; };
  auto written = [&](int card) { return near.endpoint.card_counters().at(card).second.bytes_written; };

  near.buffer.memory.write(near.remote).wait();
  CHECK(cards() == 2 && written(0) >= BYTES / 4 && written(1) >= BYTES / 4);

  write_through(near, target, 1, lose_packets);
  CHECK(cards() == 1 && near.peer.counters().retries > 0 && near.peer.counters().errors == 0);
  CHECK(near.endpoint.card_counters()[0].second.errors > 0 &&
        near.endpoint.card_counters()[1].second.errors == 0);
  stop_losing_packets();
  EVENTUALLY(cards() == 2, PATIENCE_MS);

  write_through(near, target, 2, [&] {
    for (int i = 0; i < 3; i++) near.transfers.push_back(near.buffer.memory.write(near.remote));
    shell("ip link set veth1 down");
  });
  CHECK(cards() == 1);

  // With no link at all, they wait for one.
  write_through(near, target, 3, [] { shell("ip link set veth3 down; (sleep 2; ip link set veth1 up) &"); });
  CHECK(near.peer.counters().errors == 0);
}

static void enter_own_network() {
  if (unshare(CLONE_NEWNET)) skip("namespaces", "this user may not make network namespaces");
  unsetenv("GPURDMA_LISTEN");
}

static void link_to(const Process &target) {
  target.run([] { CHECK(!unshare(CLONE_NEWNET)); });
  shell("ip link add here type veth peer name there netns " + std::to_string(target.pid));
  shell("ip addr add 192.0.2.1/24 dev here && ip link set here up");
  target.run([] { shell("ip addr add 192.0.2.2/24 dev there && ip link set there up"); });
}

static void the_first_connection_outlasts_a_short_outage() {
  enter_own_network();
  Process target;
  link_to(target);
  auto options = sized<gpurdma_endpoint_options>();
  options.listen = "here";
  Side near("near", "library", options);
  const gpurdma_endpoint_address address = target.start();
  shell("ip link set here down; (sleep 1; ip link set here up) &");
  near.meet(address);
  write_through(near, target, 1, [] {});
}

static void two_hosts_on_plain_ethernet_outlast_a_short_outage() {
  enter_own_network();
  Process target;
  link_to(target);
  auto options = sized<gpurdma_endpoint_options>();
  options.outage_ms = 4000;
  Side near("near", "library", options);
  near.meet(target.start());
  gpurdma_path_info path = near.buffer.memory.path(near.remote);
  CHECK(path.transport == GPURDMA_TRANSPORT_LIBFABRIC && strstr(path.reason, "here (tcp") &&
        strstr(path.reason, "not verbs"));

  write_through(near, target, 1, [] { shell("ip link set here down; (sleep 1; ip link set here up) &"); });
  shell("ip link set here down");
  THROWS(near.buffer.memory.write(near.remote).wait(), PEER_LOST);
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(reads_and_staged_transfers_outlast_a_link),
      CASE(transfers_finish_on_the_other_card_when_a_link_fails),
      CASE(the_first_connection_outlasts_a_short_outage),
      CASE(two_hosts_on_plain_ethernet_outlast_a_short_outage),
  };
  return run_transfer_cases(cases, COUNT(cases), argc, argv);
}
