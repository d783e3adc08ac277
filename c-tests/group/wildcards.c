/* Receives from any rank, with any tag or of any length, and batches. */
#include "arrays.h"

enum { ANY = GPURDMA_RECEIVE_ANY_RANK | GPURDMA_RECEIVE_ANY_TAG | GPURDMA_RECEIVE_UP_TO };

static const size_t COUNTS[] = {0, 1, 1009, 30011, 300007};

static gpurdma_payload number_at(int64_t *number) {
  return (gpurdma_payload){.data = number, .count = 1, .dtype = GPURDMA_I64};
}

static void finish(gpurdma_request *request) {
  OK(gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT));
  OK(gpurdma_request_destroy(request));
}

/* The largest goes first, so that the others could overtake it. */
static void a_server_gets_each_ranks_messages_in_order(bool in_background) {
  array messages[COUNT(COUNTS)];
  gpurdma_request *requests[COUNT(COUNTS)];
  for (size_t c = COUNT(COUNTS); rank && c-- > 0;) {
    messages[c] = array_of(GPURDMA_F32, COUNTS[c], c % 2 == 0, digit);
    OK(gpurdma_group_send(group, 0, c, &messages[c].payload, in_background ? &requests[c] : NULL));
  }
  for (size_t c = 0; rank && c < COUNT(COUNTS); c++) {
    if (in_background) finish(requests[c]);
    array_free(&messages[c]);
  }
  size_t taken[MAX_RANKS] = {0};
  for (size_t i = 0; rank == 0 && i < (size - 1) * COUNT(COUNTS); i++) {
    array room = array_of(GPURDMA_F32, COUNTS[COUNT(COUNTS) - 1] + 1, i % 2, NULL);
    gpurdma_envelope got = {.struct_size = sizeof got};
    OK(gpurdma_group_receive_matching(group, 99, 99, ANY, &room.payload, &got, NULL));
    CHECK(got.tag == COUNT(COUNTS) - ++taken[got.peer] && got.count == COUNTS[got.tag]);
    array_fetch(&room);
    CHECK(((uint8_t *)room.host)[4 * got.count] == 0x7b);
    room.count = got.count;
    expect_digits(&room, got.peer);
  }
  OK(gpurdma_group_barrier(group, NULL));
}

static void the_oldest_receive_wins(void) {
  static const struct {
    uint32_t flags;
    uint64_t tag, sent_tag;
  } receives[] = {
      {0, 5, 5}, {GPURDMA_RECEIVE_ANY_TAG, 0, 5}, {GPURDMA_RECEIVE_ANY_RANK, 6, 6}, {0, 5, 5}, {ANY, 0, 7}};
  for (int receives_first = 0; receives_first < 2; receives_first++) {
    int64_t numbers[COUNT(receives)], untouched = -1;
    gpurdma_request *requests[COUNT(receives)], *taken_back;
    gpurdma_envelope got = {.struct_size = sizeof got};
    if (rank == 0 && receives_first) {
      gpurdma_payload payload = number_at(&untouched);
      bool cancelled;
      OK(gpurdma_group_receive_matching(group, 0, 0, ANY, &payload, NULL, &taken_back));
      FAILS(gpurdma_request_envelope(taken_back, &got), WRONG_STATE, "has not ended");
      OK(gpurdma_request_cancel(taken_back, &cancelled));
      CHECK(cancelled && !gpurdma_request_destroy(taken_back));
    }
    if (rank == (uint32_t)receives_first) OK(gpurdma_group_barrier(group, NULL));
    for (size_t i = 0; rank < 2 && i < COUNT(receives); i++) {
      gpurdma_payload payload = number_at(&numbers[i]);
      numbers[i] = rank ? i : 99;
      OK(rank ? gpurdma_group_send(group, 0, receives[i].sent_tag, &payload, &requests[i])
              : gpurdma_group_receive_matching(group, 1, receives[i].tag, receives[i].flags, &payload, NULL,
                                               &requests[i]));
    }
    if (rank != (uint32_t)receives_first) OK(gpurdma_group_barrier(group, NULL));
    for (size_t i = 0; rank < 2 && i < COUNT(receives); i++) {
      OK(gpurdma_request_wait(requests[i], GPURDMA_TIMEOUT_DEFAULT));
      if (rank) FAILS(gpurdma_request_envelope(requests[i], &got), INVALID_ARGUMENT, "one receive");
      if (!rank)
        CHECK(!gpurdma_request_envelope(requests[i], &got) && got.peer == 1 &&
              got.tag == receives[i].sent_tag);
      CHECK(numbers[i] == (int64_t)i && untouched == -1);
      OK(gpurdma_request_destroy(requests[i]));
    }
  }
}

static void a_longer_message_fails_on_both(void) {
  for (size_t c = 1; rank < 2 && c < COUNT(COUNTS); c++) {
    array a = array_of(GPURDMA_F32, COUNTS[c] - !rank, true, digit);
    FAILS(rank ? gpurdma_group_send(group, 0, 0, &a.payload, NULL)
               : gpurdma_group_receive_matching(group, 1, 0, ANY, &a.payload, NULL, NULL),
          MISMATCH, "rank 1 sends");
    expect_digits(&a, rank);
  }
  OK(gpurdma_group_barrier(group, NULL));
}

static void a_batch_swaps_halos(void) {
  uint32_t next = (rank + 1) % size, previous = (rank + size - 1) % size;
  for (size_t c = 0; c < 2 * COUNT(COUNTS); c++) {
    array own = array_of(GPURDMA_F32, COUNTS[c / 2], true, digit);
    array left = array_of(GPURDMA_F32, COUNTS[c / 2], true, NULL),
          right = array_of(GPURDMA_F32, COUNTS[c / 2], false, NULL);
    gpurdma_message batch[] = {{GPURDMA_MESSAGE_SEND, next, 1, own.payload},
                               {GPURDMA_MESSAGE_SEND, previous, 2, own.payload},
                               {GPURDMA_MESSAGE_RECEIVE, next, 2, right.payload},
                               {GPURDMA_MESSAGE_RECEIVE, size, 1, left.payload}};
    FAILS(gpurdma_group_send_receive(group, batch, COUNT(batch), NULL), INVALID_ARGUMENT,
          "message 3: there is no rank");
    batch[3].peer = previous;
    for (int other = 1; other < 3 && COUNTS[c / 2]; other++) {
      batch[3].payload = batch[other].payload;
      FAILS(gpurdma_group_send_receive(group, batch, COUNT(batch), NULL), INVALID_ARGUMENT, "and 3 overlap");
    }
    batch[3].payload = left.payload;
    gpurdma_request *request;
    OK(gpurdma_group_send_receive(group, batch, COUNT(batch), c % 2 ? &request : NULL));
    if (c % 2) finish(request);
    expect_digits(&left, previous), expect_digits(&right, next), array_free(&own);
  }
  OK(gpurdma_group_send_receive(group, NULL, 0, NULL));
}

static void everything(void) {
  a_server_gets_each_ranks_messages_in_order(false);
  a_server_gets_each_ranks_messages_in_order(true);
  the_oldest_receive_wins();
  a_longer_message_fails_on_both();
  a_batch_swaps_halos();
  int64_t number;
  gpurdma_payload payload = number_at(&number);
  if (rank == 0)
    FAILS(gpurdma_group_receive_matching(group, 0, 0, ANY, &payload, NULL, NULL), PEER_LOST, "has left");
}

static void two_ranks(void) { run_group(2, everything); }
static void four_ranks(void) { run_group(4, everything); }

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(two_ranks), CASE(four_ranks)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
