// Peers that are killed, stopped and restarted, on every path. TEST_ROUNDS sets the number of random ones.
#include <poll.h>

#include <fstream>
#include <random>

#include "kit.hpp"
#include "leaks.h"

struct Near : Side {
  Near() : Side("near", setting("TEST_LOCAL", "library")) {}
  Memory &memory = buffer.memory;
};

// Posts a write of all the memory, and then writes that repeat it for seconds.
static void keep_busy(Side &side) {
  int count = side.buffer.memory.info().is_on_gpu && uses("shm") ? 10000 : 100;
  Pieces repeated = Pieces::strided(BYTES, 100, 0, 0);
  side.transfers.push_back(side.buffer.memory.write(side.remote));
  for (int i = 0; i < count; i++) side.transfers.push_back(side.buffer.memory.write(side.remote, repeated));
}

static void a_dead_peer_fails_only_its_own_transfers_and_can_come_back() {
  Near near;
  Process doomed, bystander;
  gpurdma_endpoint_address old_address = doomed.start();
  near.meet(old_address);
  Remote safe = near.endpoint.add_peer(bystander.start("bystander")).open("all");
  near.buffer.set(pattern(1));
  doomed.run([] {
    Peer peer = far->endpoint.find_peer("near");
    peer.notify("last words"), peer.flush();
  });
  keep_busy(near);
  Transfer innocent = near.memory.write(safe);
  doomed.kill();
  THROWS_WITH(near.transfers.back().wait(), PEER_LOST, "\"far\"");
  innocent.wait();
  CHECK(bystander.digest() == digest(pattern(1)));
  CHECK(near.endpoint.receive().bytes == "last words");
  Notification loss = near.endpoint.receive();
  CHECK(loss.is_peer_lost && loss.peer_name == "far" && loss.peer_id == near.peer.info().id);
  CHECK(near.peer.info().state == GPURDMA_PEER_LOST && near.endpoint.info().peer_count == 1);

  Process successor;
  Peer again = near.endpoint.add_peer(successor.start());
  Remote fresh = again.open("all");
  THROWS(near.memory.write(near.remote), PEER_LOST);
  THROWS(near.peer.notify("to the old one"), PEER_LOST);
  THROWS_WITH(near.endpoint.add_peer(old_address).open("all"), PEER_LOST, "restarted");
  CHECK(successor.digest() == digest(pattern(0)) &&
        !successor.run([] { return far->endpoint.poll().has_value(); }));
  near.memory.write(fresh).wait();
  CHECK(successor.digest() == digest(pattern(1)) &&
        near.endpoint.find_peer("far").info().id == again.info().id);
}

// It writes to our memory, over and over, from when this returns.
static void start_writing(const Process &writer, Near &near, uint64_t seed) {
  near.published["all"] = {};
  near.published["all"] = near.memory.publish("all", READ_WRITE);
  writer.run([address = near.endpoint.address(), seed] {
    far->transfers.clear(), far->buffer.set(pattern(seed)), far->meet(address);
    keep_busy(*far);
    far->transfers.front().wait();
  });
}

// Revokes while the writer is stopped, and wakes it. Returns whether the revoke did without it.
static bool revoke_from_stopped(const Process &writer, Near &near) {
  writer.stop();
  gpurdma_status status = status_of([&] { near.published["all"].revoke(100ms); });
  CHECK(status == GPURDMA_OK ||
        (status == GPURDMA_ERROR_TIMEOUT && near.memory.info().is_on_gpu && uses("shm")));
  if (status) writer.resume(), near.published["all"].revoke();
  near.buffer.set(pattern(0));
  writer.resume();
  writer.run([] {
    THROWS_WITH(far->transfers.back().wait(), WRONG_STATE, "revoked");
    for (const Transfer &transfer : far->transfers)
      CHECK(status_of([&] { transfer.wait(); }) != GPURDMA_ERROR_TIMEOUT);
  });
  CHECK(near.buffer.get() == pattern(0));
  return !status;
}

static void a_stopped_writer_lands_no_byte_after_a_revoke() {
  Process writer;
  for (uint64_t round = 1; round <= 3; round++) {
    Near near;
    writer.start();
    start_writing(writer, near, round);
    bool is_prompt = revoke_from_stopped(writer, near);
    printf("  the revoke %s\n", is_prompt ? "did not need the writer" : "said that it had to wait");
    // Both sides go on.
    start_writing(writer, near, 9);
    CHECK(near.buffer.get() == pattern(9));
  }
}

// Cancels transfers while the target is stopped, and wakes it.
static void cancel_on_stopped(const Process &target, Near &near, bool writes) {
  target.stop();
  for (int i = 0; i < 30; i++)
    near.transfers.push_back(writes ? near.memory.write(near.remote) : near.memory.read(near.remote));
  status_of([&] { near.transfers[0].wait(2ms); });
  bool is_safe = true;
  for (auto last = near.transfers.rbegin(); last != near.transfers.rend(); last++) {
    gpurdma_status status = status_of([&] { last->cancel(10ms); });
    CHECK(status == GPURDMA_OK || status == GPURDMA_ERROR_TIMEOUT);
    is_safe &= !status;
  }
  gpurdma_path_info path = near.memory.path(near.remote);
  // The target has a part of such a write, and will put it in place when it wakes.
  if (writes && (path.stages_remote || uses("libfabric")) && !near.memory.info().is_on_gpu) CHECK(!is_safe);
  if (!is_safe) target.resume();
  for (const Transfer &transfer : near.transfers) transfer.cancel();
  near.transfers.clear(), near.buffer.set(pattern(2));
  target.resume();
  target.run([] { far->buffer.set(pattern(3)); });
  near.peer.flush();
  CHECK(near.buffer.get() == pattern(2) && target.digest() == digest(pattern(3)));
}

static void a_cancel_says_when_a_stopped_target_may_still_take_bytes() {
  Near near;
  Process target;
  near.meet(target.start());
  near.buffer.set(pattern(1));
  for (bool writes : {true, false}) cancel_on_stopped(target, near, writes);
}

static void memory_is_free_once_it_is_destroyed_although_its_source_is_stopped() {
  auto options = sized<gpurdma_endpoint_options>();
  Process source;
  gpurdma_endpoint_address address = source.start();
  source.run([] { far->buffer.set(pattern(1)); });
  options.timeout_ms = 1000;
  Endpoint endpoint("near", options);
  Buffer buffer(endpoint, "malloc");
  Peer peer = endpoint.add_peer(address);
  Remote remote = peer.open("all", 60s);
  source.stop();
  std::vector<Transfer> transfers;
  for (int i = 0; i < 5000; i++) transfers.push_back(buffer.memory.read(remote));
  status_of([&] { transfers[0].wait(2ms); });
  buffer.memory.destroy();
  std::fill(buffer.heap.begin(), buffer.heap.end(), 0);
  THROWS_WITH(transfers.back().wait(0ms), WRONG_STATE, "destroyed");
  source.resume();
  CHECK(source.digest() == digest(pattern(1)));
  status_of([&] { peer.flush(60s); });
  CHECK(buffer.heap == pattern(0));
}

static void a_read_that_is_given_up_lands_no_byte_and_keeps_its_peer() {
  auto options = sized<gpurdma_endpoint_options>();
  options.timeout_ms = 500;
  Side near("near", setting("TEST_LOCAL", "library"), options);
  Process source;
  near.peer = near.endpoint.add_peer(source.start()), near.remote = near.peer.open("all", 60s);
  source.run([] { far->buffer.set(pattern(1)); });
  for (bool blocks : {true, false}) {
    near.buffer.memory.read(near.remote).wait(60s);
    source.stop();
    if (blocks) {
      gpurdma_status status =
          gpurdma_transfer_read(near.buffer.memory.get(), near.remote.get(), nullptr, nullptr, nullptr);
      CHECK(status == GPURDMA_OK || status == GPURDMA_ERROR_TIMEOUT);
    } else {
      Transfer transfer = near.buffer.memory.read(near.remote);
      status_of([&] { transfer.wait(20ms); });
      transfer.destroy();
    }
    near.buffer.set(pattern(0));
    source.resume();
    near.peer.flush(60s);
    CHECK(source.digest() == digest(pattern(1)) && near.buffer.get() == pattern(0));
  }
}

// An old libfabric corrupts what all connections share when one ends in the middle of a read.
static void sources_that_are_lost_in_the_middle_of_reads_harm_no_other_peer() {
  Near near;
  Process reader;
  reader.start();
  for (uint64_t round = 1; round <= 3; round++) {
    Process source;
    reader.run([address = source.start("source")] {
      far->meet(address);
      far->transfers.push_back(far->buffer.memory.read(far->remote, Pieces::strided(BYTES, 1000, 0, 0)));
      status_of([] { far->transfers.back().wait(20ms); });
    });
    // The socket fills up, so that the source has sent only part of an answer.
    reader.stop(), usleep(50000), source.stop(), reader.resume();
    reader.run([address = near.endpoint.address(), round] {
      status_of([] { far->transfers.back().wait(50ms); });
      far->peer.remove(), far->transfers.clear();
      far->buffer.set(pattern(round)), far->meet(address);
      for (int i = 0; i < 4; i++) far->transfers.push_back(far->buffer.memory.write(far->remote));
      for (const Transfer &write : far->transfers) write.wait();
      far->buffer.set(pattern(0)), far->buffer.memory.read(far->remote).wait();
    });
    CHECK(near.buffer.get() == pattern(round) && reader.digest() == digest(pattern(round)));
  }
}

static void a_write_is_unsettled_until_its_stopped_target_wakes_or_dies() {
  for (bool dies : {false, true}) {
    Near near;
    Process target;
    near.meet(target.start());
    near.buffer.set(pattern(1));
    target.stop();
    Transfer transfer = near.memory.write(near.remote);
    status_of([&] { transfer.wait(20ms); });
    if (dies) {
      target.kill();
      transfer.cancel();
      continue;
    }
    near.memory.destroy();
    bool is_settled = !status_of([&] { transfer.cancel(10ms); });
    target.resume();
    if (!is_settled) transfer.cancel();
    target.run([] { far->buffer.set(pattern(2)); });
    near.peer.flush();
    CHECK(target.digest() == digest(pattern(2)));
  }
}

static void a_staged_write_to_a_stopped_peer_holds_up_no_mapped_one() {
  if (!uses("shm")) return (void)puts("  left out: nothing is mapped");
  Side near("near", "library");
  Process target;
  near.meet(target.start());
  target.run([] {
    static Buffer mapped(far->endpoint, "library"), staged(far->endpoint, "staged");
    far->published["mapped"] = mapped.memory.publish("mapped", READ_WRITE);
    far->published["staged"] = staged.memory.publish("staged", READ_WRITE);
  });
  Remote mapped = near.peer.open("mapped"), staged = near.peer.open("staged");
  target.stop();
  Transfer stuck = near.buffer.memory.write(staged);
  near.buffer.memory.write(mapped).wait();
  target.resume();
  stuck.wait();
}

static void notifications_outlast_a_removal_or_their_loss_is_reported() {
  const std::string message(4000, 'x');
  for (bool is_stopped : {false, true}) {
    auto options = sized<gpurdma_endpoint_options>();
    options.timeout_ms = is_stopped ? 200 : GPURDMA_TIMEOUT_DEFAULT;
    Endpoint endpoint("near", options);
    Process target;
    Peer peer = endpoint.add_peer(target.start());
    peer.flush(60s);
    if (is_stopped) target.stop();
    for (int i = 0; i < 100; i++) peer.notify(message);
    if (is_stopped) {
      peer.destroy();
      THROWS_WITH(endpoint.destroy(), TIMEOUT, "notifications to reach \"far\"");
    } else {
      peer.remove();
      target.run([] {
        for (int i = 0; i < 100; i++) CHECK(far->endpoint.receive().bytes.size() == 4000);
      });
    }
  }
}

static void an_event_loop_wakes_when_there_is_room_for_notifications() {
  Near near;
  Process target;
  near.meet(target.start());
  pollfd news{near.endpoint.fd(), POLLIN, 0};
  int sent = 0;
  while (!status_of([&] { near.peer.notify("x"); })) sent++;
  near.peer.flush();
  CHECK(!near.endpoint.poll() && poll(&news, 1, 0) == 0);
  target.run([sent] {
    for (int i = 0; i < sent; i++) far->endpoint.receive();
  });
  CHECK(poll(&news, 1, PATIENCE_MS) == 1);
  near.peer.notify("x");
}

static void a_peer_can_exit_in_the_middle_without_destroying_anything() {
  Near near;
  Process writer;
  writer.start();
  start_writing(writer, near, 1);
  writer.begin([] {
    static Side *volatile reachable = far.release();  // so that no checker calls it a leak
    exit(!reachable);
  });
  CHECK(near.endpoint.receive().is_peer_lost);
  near.published["all"].revoke();
}

static long mappings_of_peers() {
  long count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; getline(maps, line);) count += line.find("memfd:gpurdma") != line.npos;
  return count;
}

static void peers_are_killed_stopped_and_restarted_at_random() {
  int rounds = atoi(setting("TEST_ROUNDS", getenv("SOFTROCE_GUEST") ? "4" : "12").c_str());
  std::mt19937 random(7);
  Near near;
  long descriptors = 0, mappings = 0, threads = 0;
  // The next process starts up while this one is used.
  auto next = std::make_unique<Process>();
  for (int round = 0; round <= rounds; round++) {
    std::unique_ptr<Process> process = std::exchange(next, std::make_unique<Process>());
    uint64_t seed = round + 1;
    near.meet(process->start());
    switch (round ? random() % 5 : 0) {
      case 0:  // A read that is reported as done has the right bytes, whenever its source dies.
        process->run([seed] { far->buffer.set(pattern(seed)); });
        near.buffer.set(pattern(0));
        near.transfers.push_back(near.memory.read(near.remote));
        usleep(round ? random() % 3000 : 100000);
        process->kill();
        if (gpurdma_status status = status_of([&] { near.transfers[0].wait(); }))
          CHECK(status == GPURDMA_ERROR_PEER_LOST);
        else
          CHECK(near.buffer.get() == pattern(seed));
        break;
      case 1: {  // So has a write whose notification comes, whenever its writer dies.
        near.published["all"] = {};
        near.published["all"] = near.memory.publish("all", READ_WRITE);
        process->run([address = near.endpoint.address(), seed] {
          far->buffer.set(pattern(seed)), far->meet(address);
          far->transfers.push_back(far->buffer.memory.write(far->remote, TransferOptions().notify("done")));
        });
        usleep(random() % 4000);
        process->kill();
        break;
      }
      case 2:
        start_writing(*process, near, seed);
        usleep(random() % 1000);
        revoke_from_stopped(*process, near);
        break;
      case 3:
        cancel_on_stopped(*process, near, random() % 2);
        break;
      default:  // It dies while it is stopped in the middle of a write.
        start_writing(*process, near, seed);
        process->stop();
        status_of([&] { near.published["all"].revoke(0ms); });
    }
    process->kill();
    for (Notification heard = near.endpoint.receive(); !heard.is_peer_lost; heard = near.endpoint.receive())
      CHECK(heard.bytes == "done" && near.buffer.get() == pattern(seed));
    near.published["all"].revoke();
    near.transfers.clear();
    CHECK(near.endpoint.info().peer_count == 0 && !near.endpoint.poll());
    // Memory that was taken from under a stopped peer is shared no longer, so the next round gets other
    // memory.
    near.memory = {}, near.buffer = Buffer(near.endpoint, setting("TEST_LOCAL", "library"));
    long now[] = {entries_in("/proc/self/fd"), mappings_of_peers(), entries_in("/proc/self/task")};
    if (round < 3) descriptors = now[0], mappings = now[1], threads = now[2];
    CHECK(now[0] <= descriptors + 2 && now[1] <= mappings + 4 && now[2] <= threads + 2);
    near.published["all"] = near.memory.publish("all", READ_WRITE);
  }
}

static void nothing_is_left_in_the_pools() { expect_empty_pools(); }

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(a_dead_peer_fails_only_its_own_transfers_and_can_come_back),
      CASE(a_stopped_writer_lands_no_byte_after_a_revoke),
      CASE(a_cancel_says_when_a_stopped_target_may_still_take_bytes),
      CASE(memory_is_free_once_it_is_destroyed_although_its_source_is_stopped),
      CASE(a_read_that_is_given_up_lands_no_byte_and_keeps_its_peer),
      CASE(sources_that_are_lost_in_the_middle_of_reads_harm_no_other_peer),
      CASE(a_write_is_unsettled_until_its_stopped_target_wakes_or_dies),
      CASE(a_staged_write_to_a_stopped_peer_holds_up_no_mapped_one),
      CASE(notifications_outlast_a_removal_or_their_loss_is_reported),
      CASE(an_event_loop_wakes_when_there_is_room_for_notifications),
      CASE(a_peer_can_exit_in_the_middle_without_destroying_anything),
      CASE(peers_are_killed_stopped_and_restarted_at_random),
      CASE(nothing_is_left_in_the_pools),
  };
  return run_transfer_cases(cases, COUNT(cases), argc, argv);
}
