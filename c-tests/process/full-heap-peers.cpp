// Queues that the program or its peers fill give an error under any `ulimit -v`.
#include <arpa/inet.h>

#include <vector>

#include "squeeze.hpp"

using namespace gpurdma;

static const gpurdma_payload one_byte = [] {
  static char byte;
  gpurdma_payload payload{};
  payload.data = &byte, payload.count = 1, payload.dtype = GPURDMA_U8;
  return payload;
}();

HEAP_CASE(deep_shared_receive_queues) {
  auto options = sized<gpurdma_srq_options>();
  options.depth = 1 << 20;
  Nic nic;
  Domain domain(nic);
  std::vector<SharedReceiveQueue> queues;
  while (queues.size() < 6) queues.emplace_back(domain, options);
  Region region = Region::allocate(domain, 8);
  gpurdma_sge buffer = region.sge();
  gpurdma_receive_request request{};
  request.buffers = &buffer, request.buffer_count = 1;
  SQUEEZE_EACH(6 * options.depth, gpurdma_srq_post_receive(queues[at % 6].get(), &request, 1, nullptr));
}

HEAP_CASE(sends_that_nobody_receives) {
  auto options = sized<gpurdma_qp_options>();
  options.send_depth = options.receive_depth = many;
  Nic nic;
  Domain domain(nic);
  CompletionQueue cq(nic);
  Region region = Region::allocate(domain, 8);
  std::vector<QueuePair> pairs;
  while (pairs.size() < 32) pairs.emplace_back(domain, cq, options);
  for (size_t at = 0; at < 32; at++) pairs[at].connect(pairs[at ^ 1].address());
  SQUEEZE_EACH(16 * many, gpurdma_qp_send(pairs[at % 16 * 2].get(), at, region.get(), 0, 8));
}

struct Link {
  Endpoint near{"near"}, far{"far"};
  Peer peer = near.add_peer(far.address());
  Memory source = Memory::allocate(near, 8), target = Memory::allocate(far, 8);
  Publication publication = target.publish("target", GPURDMA_ACCESS_REMOTE_WRITE);
  Remote remote = peer.open("target");
};

HEAP_CASE(transfers_that_wait_for_a_stream) {
  Link link;
  Stream stream(Context::cpu());
  link.peer.precede(stream, 1);
  std::vector<gpurdma_transfer *> transfers(many);
  gpurdma_transfer_options options = TransferOptions().after(stream).raw();
  SQUEEZE_EACH(
      many, gpurdma_transfer_write(link.source.get(), link.remote.get(), nullptr, &options, &transfers[at]));
  link.far.find_peer("near").notify("go");
  for (gpurdma_transfer *transfer : transfers) OK(gpurdma_transfer_wait(transfer, GPURDMA_TIMEOUT_DEFAULT));
}

HEAP_CASE(many_publications) {
  Link link;
  std::vector<std::string> names;
  while (names.size() < many) names.push_back(std::to_string(names.size()));
  gpurdma_publication *publication;
  SQUEEZE_EACH(many, gpurdma_memory_publish(link.target.get(), names[at].c_str(), 0, 8,
                                            GPURDMA_ACCESS_REMOTE_READ, &publication));
  _exit(0);  // which spares revoking them
}

// A sender is refused for want of room, or else turned away by the receiver.
HEAP_CASE(notifications_that_nobody_takes) {
  Endpoint near("near");
  std::vector<Endpoint> senders;
  std::vector<Peer> peers;
  for (size_t at = 0; at < 16; at++) {
    peers.push_back(senders.emplace_back(std::to_string(at)).add_peer(near.address()));
    peers.back().notify("hello"), near.receive();
  }
  static char text[4096];
  with_room(0, drain);
  gpurdma_status refusal = with_room(8 << 20, [&] {
    for (size_t at = 0;; at++) {
      gpurdma_peer *peer = peers[at % peers.size()].get();
      if (gpurdma_status status = gpurdma_peer_notify(peer, text, sizeof text)) return status;
      if (gpurdma_status status = gpurdma_peer_flush(peer, GPURDMA_TIMEOUT_DEFAULT)) return status;
    }
  });
  CHECK(refusal == GPURDMA_ERROR_OUT_OF_MEMORY || refusal == GPURDMA_ERROR_PEER_LOST);
  CHECK(near.receive().bytes.size() == sizeof text);
}

HEAP_CASE(many_receives_in_a_group) {
  gpurdma_group *group;
  OK(gpurdma_group_join(nullptr, &group));
  std::vector<gpurdma_request *> requests(many);
  SQUEEZE_EACH(many, gpurdma_group_receive(group, 0, at, &one_byte, &requests[at]));
  OK(gpurdma_group_send(group, 0, many - 1, &one_byte, nullptr));
  OK(gpurdma_request_wait(requests.back(), GPURDMA_TIMEOUT_DEFAULT));
}

// Forks, and gives each of the two processes its rank in a group.
static gpurdma_group *join_with_a_child(pid_t *child) {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t length = sizeof address;
  int taken = socket(AF_INET, SOCK_STREAM, 0);
  auto *raw = reinterpret_cast<sockaddr *>(&address);
  CHECK(!bind(taken, raw, length) && !getsockname(taken, raw, &length) && !close(taken));
  setenv("MASTER_PORT", std::to_string(ntohs(address.sin_port)).c_str(), 1);
  setenv("MASTER_ADDR", "127.0.0.1", 1), setenv("WORLD_SIZE", "2", 1);
  setenv("RANK", (*child = fork()) ? "0" : "1", 1);
  gpurdma_group *group;
  return OK(gpurdma_group_join(nullptr, &group)), group;
}

// Rank 1 has little room while it runs `body`, and must end as rank 0 does: with an error that says so.
static void with_a_cramped_rank(gpurdma_status (*body)(gpurdma_group *, bool is_cramped)) {
  on_both_kinds_of_thread([body] {
    pid_t child;
    gpurdma_group *group = join_with_a_child(&child);
    OK(gpurdma_group_context(group, &context));
    OK(gpurdma_scope_create_unmanaged(context, &s));
    if (!body(group, !child) || !strstr(gpurdma_last_error(), "heap")) FAIL("%s", gpurdma_last_error());
    gpurdma_group_destroy(group);
    int status;
    CHECK(!child || (waitpid(child, &status, 0) == child && status == 0));
  });
}

template <class Call>
static gpurdma_status cramped_if(bool is_cramped, Call call) {
  return is_cramped ? with_room(0, drain), with_room(1 << 20, call) : call();
}

static void messages_that_a_rank_has_no_room_for() {
  with_a_cramped_rank([](gpurdma_group *group, bool is_cramped) {
    gpurdma_request *request;
    OK(gpurdma_group_barrier(group, nullptr));
    return cramped_if(is_cramped, [&] {
      if (is_cramped) return gpurdma_group_receive(group, 0, many, &one_byte, nullptr);
      for (size_t tag = 0; tag < many; tag++)
        if (gpurdma_status status = gpurdma_group_send(group, 1, tag, &one_byte, &request)) return status;
      return gpurdma_group_send(group, 1, many, &one_byte, nullptr);
    });
  });
}

static void gradients_that_a_rank_has_no_room_for() {
  with_a_cramped_rank([](gpurdma_group *group, bool is_cramped) {
    int64_t count = 2;
    std::vector<gpurdma_tensor *> weights(many);
    for (auto &own : weights) own = OP(parameter, OP(ones, GPURDMA_F32, &count, 1));
    OK(gpurdma_tensor_backward(s, OP(sum, OP(stack, weights.data(), many, 0), nullptr, 0, false), nullptr,
                               0));
    return cramped_if(is_cramped, [&] {
      return gpurdma_group_reduce_gradients(s, group, weights.data(), many, GPURDMA_REDUCE_SUM, 1);
    });
  });
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(deep_shared_receive_queues),           CASE(sends_that_nobody_receives),
      CASE(transfers_that_wait_for_a_stream),     CASE(many_publications),
      CASE(notifications_that_nobody_takes),      CASE(many_receives_in_a_group),
      CASE(messages_that_a_rank_has_no_room_for), CASE(gradients_that_a_rank_has_no_room_for)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
