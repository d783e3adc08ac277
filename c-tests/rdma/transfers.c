/* Each operation moves the right bytes and gives the right completions. */
#include <pthread.h>

#include "kit.h"

static void sends_on(uint32_t type) {
  open_both(OPTIONS(.qp_type = type), NULL);
  const size_t sizes[] = {0, 1, 8, 63, 64, 65, 1000, 4095, 4096, 4097, 40000};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    fill(a.memory.bytes + 3, sizes[i], (int)i);
    memset(b.memory.bytes, 0, REGION_BYTES);
    OK(gpurdma_qp_receive(b.qp, UINT64_MAX - i, b.memory.region, 5, 50000));
    OK(gpurdma_qp_send(a.qp, i, a.memory.region, 3, sizes[i]));
    gpurdma_completion got = EXPECT(b.cq, UINT64_MAX - i, SUCCESS), sent = EXPECT(a.cq, i, SUCCESS);
    CHECK(got.opcode == GPURDMA_WC_RECEIVE && got.length == sizes[i] &&
          !(got.flags & GPURDMA_WC_HAS_IMMEDIATE));
    CHECK(got.qp_number == qp_info(b.qp).number && sent.qp_number == qp_info(a.qp).number);
    CHECK(sent.opcode == GPURDMA_WC_SEND);
    CHECK(is_zero(b.memory.bytes, 5) && holds(b.memory.bytes + 5, sizes[i], (int)i));
    CHECK(is_zero(b.memory.bytes + 5 + sizes[i], 100));
  }
  close_both();
}

static void sends_of_many_sizes(void) {
  sends_on(GPURDMA_QP_RC);
  sends_on(GPURDMA_QP_UC);
}

static void immediates_on(uint32_t type) {
  open_both(OPTIONS(.qp_type = type), NULL);
  fill(a.memory.bytes, 5000, 1);
  OK(gpurdma_qp_receive(b.qp, 1, b.memory.region, 10000, 5000));
  OK(gpurdma_qp_post_receive(b.qp, (gpurdma_receive_request[]){{.id = 2}, {.id = 3}}, 2, NULL));
  gpurdma_sge data = part(&a.memory, 0, 5000);
  gpurdma_send_request batch[] = {request(1, GPURDMA_WR_SEND_IMMEDIATE, &data),
                                  request(2, GPURDMA_WR_WRITE_IMMEDIATE, &data),
                                  request(3, GPURDMA_WR_WRITE_IMMEDIATE, NULL)};
  for (uint32_t i = 0; i < 3; i++) batch[i].immediate = 0x01020304 + i;
  OK(gpurdma_qp_post_send(a.qp, batch, 3, NULL));
  for (uint32_t i = 0; i < 3; i++) {
    gpurdma_completion got = EXPECT(b.cq, i + 1, SUCCESS);
    CHECK(got.flags & GPURDMA_WC_HAS_IMMEDIATE && got.immediate == 0x01020304 + i);
    CHECK(got.opcode == (i ? GPURDMA_WC_RECEIVE_WRITE_IMMEDIATE : GPURDMA_WC_RECEIVE));
    CHECK(got.length == (i < 2 ? 5000 : 0));
    CHECK(EXPECT(a.cq, i + 1, SUCCESS).opcode == (i ? GPURDMA_WC_WRITE : GPURDMA_WC_SEND));
  }
  CHECK(holds(b.memory.bytes, 5000, 1) && holds(b.memory.bytes + 10000, 5000, 1));
  close_both();
}

static void immediate_data_keeps_its_byte_order(void) {
  immediates_on(GPURDMA_QP_RC);
  immediates_on(GPURDMA_QP_UC);
}

static void writes_and_reads_need_no_call_by_the_target(void) {
  enum { BYTES = (1 << 20) + 13 };
  open_both(NULL, NULL);
  memory here = memory_open(&a, 2 * BYTES, GPURDMA_ACCESS_ALL),
         there = memory_open(&b, BYTES + 2, GPURDMA_ACCESS_ALL);
  fill(here.bytes, BYTES, 2);
  gpurdma_sge source = part(&here, 0, BYTES), target = part(&here, BYTES, BYTES);
  gpurdma_send_request batch[] = {request(1, GPURDMA_WR_WRITE, &source),
                                  request(2, GPURDMA_WR_READ, &target)};
  for (int i = 0; i < 2; i++)
    batch[i].remote_address = there.remote.address + 1, batch[i].remote_key = there.remote.key;
  OK(gpurdma_qp_post_send(a.qp, batch, 2, NULL));
  CHECK(EXPECT(a.cq, 1, SUCCESS).opcode == GPURDMA_WC_WRITE);
  gpurdma_completion read = EXPECT(a.cq, 2, SUCCESS);
  CHECK(read.opcode == GPURDMA_WC_READ && read.length == BYTES);
  CHECK(!there.bytes[0] && holds(there.bytes + 1, BYTES, 2) && !there.bytes[BYTES + 1]);
  CHECK(holds(here.bytes + BYTES, BYTES, 2));
  EXPECT_NOTHING(b.cq);
  memory_close(&here);
  memory_close(&there);
  close_both();
}

static uint64_t atomic(uint32_t opcode, uint64_t compare, uint64_t operand, uint32_t completion) {
  gpurdma_sge old = part(&a.memory, 8, 8);
  gpurdma_send_request change = request(1, opcode, &old);
  change.compare = compare, change.operand = operand;
  post(a.qp, change);
  CHECK(EXPECT(a.cq, 1, SUCCESS).opcode == completion);
  return ((uint64_t *)a.memory.bytes)[1];
}

static void atomics_return_the_old_value(void) {
  open_both(NULL, NULL);
  const uint64_t first = 0x0102030405060708, second = 0x1112131415161718;
  uint64_t *word = (uint64_t *)b.memory.bytes;
  *word = first;
  CHECK(atomic(GPURDMA_WR_COMPARE_SWAP, first + 1, second, GPURDMA_WC_COMPARE_SWAP) == first &&
        *word == first);
  CHECK(atomic(GPURDMA_WR_COMPARE_SWAP, first, second, GPURDMA_WC_COMPARE_SWAP) == first && *word == second);
  CHECK(atomic(GPURDMA_WR_FETCH_ADD, 0, -2, GPURDMA_WC_FETCH_ADD) == second && *word == second - 2);
  close_both();
}

static void lists_gather_and_scatter(void) {
  open_both(OPTIONS(.max_send_buffers = 3, .max_receive_buffers = 2), NULL);
  uint8_t whole[6007];
  fill(whole, sizeof whole, 3);
  gpurdma_sge from[] = {part(&a.memory, 9000, 7), part(&a.memory, 0, 5000), part(&a.memory, 7000, 1000)};
  gpurdma_sge into[] = {part(&b.memory, 20000, 100), part(&b.memory, 10000, 8000)};
  for (size_t i = 0, done = 0; i < 3; done += from[i++].length)
    memcpy((void *)from[i].address, whole + done, from[i].length);
  OK(gpurdma_qp_post_receive(b.qp, &(gpurdma_receive_request){.id = 1, .buffers = into, .buffer_count = 2}, 1,
                             NULL));
  gpurdma_sge back[] = {part(&a.memory, 40000, 6000), part(&a.memory, 30000, 7)};
  gpurdma_send_request batch[] = {request(1, GPURDMA_WR_SEND, from), request(2, GPURDMA_WR_WRITE, from),
                                  request(3, GPURDMA_WR_READ, back)};
  batch[0].buffer_count = batch[1].buffer_count = 3, batch[2].buffer_count = 2;
  OK(gpurdma_qp_post_send(a.qp, batch, 3, NULL));
  for (int id = 1; id <= 3; id++) EXPECT(a.cq, id, SUCCESS);
  CHECK(EXPECT(b.cq, 1, SUCCESS).length == sizeof whole);
  CHECK(!memcmp(b.memory.bytes + 20000, whole, 100) && !memcmp(b.memory.bytes + 10000, whole + 100, 5907));
  CHECK(holds(b.memory.bytes, sizeof whole, 3) && is_zero(b.memory.bytes + sizeof whole, 100));
  CHECK(holds(a.memory.bytes + 40000, 6000, 3) && !memcmp(a.memory.bytes + 30000, whole + 6000, 7));
  close_both();
}

static void inline_data_is_free_again_on_return(void) {
  open_both(OPTIONS(.max_inline = 200, .max_send_buffers = 3), NULL);
  CHECK(qp_info(a.qp).capacity.max_inline >= 200);
  uint8_t data[200];
  fill(data, sizeof data, 4);
  uintptr_t start = (uintptr_t)data;
  gpurdma_sge one = {start, 200, 0}, several[] = {{start, 1, 0}, {start + 1, 150, 0}, {start + 151, 49, 0}};
  gpurdma_send_request batch[] = {request(0, GPURDMA_WR_SEND, &one), request(1, GPURDMA_WR_SEND, several),
                                  request(2, GPURDMA_WR_WRITE, &one)};
  batch[1].buffer_count = 3;
  for (int i = 0; i < 3; i++) batch[i].flags |= GPURDMA_SEND_INLINE;
  OK(gpurdma_qp_post_send(a.qp, batch, 3, NULL));
  /* Nothing can have arrived yet, since there are no receives. */
  memset(data, 0, sizeof data);
  for (int i = 0; i < 2; i++) {
    OK(gpurdma_qp_receive(b.qp, i, b.memory.region, 1000 * (i + 1), 1000));
    CHECK(EXPECT(b.cq, i, SUCCESS).length == 200 && holds(b.memory.bytes + 1000 * (i + 1), 200, 4));
  }
  for (int i = 0; i < 3; i++) EXPECT(a.cq, i, SUCCESS);
  CHECK(holds(b.memory.bytes, 200, 4));
  close_both();
}

static void a_fence_waits_for_an_earlier_read(void) {
  open_both(NULL, NULL);
  fill(b.memory.bytes, 30000, 5);
  gpurdma_sge bounce = part(&a.memory, 0, 30000);
  gpurdma_send_request batch[] = {request(1, GPURDMA_WR_READ, &bounce),
                                  request(2, GPURDMA_WR_WRITE, &bounce)};
  batch[0].flags = 0, batch[1].flags |= GPURDMA_SEND_FENCE, batch[1].remote_address += 30000;
  OK(gpurdma_qp_post_send(a.qp, batch, 2, NULL));
  EXPECT(a.cq, 2, SUCCESS);
  CHECK(holds(b.memory.bytes + 30000, 30000, 5));
  close_both();
}

static void atomic_writes_work_or_are_unsupported(void) {
  a = end_open(0);
  gpurdma_qp_options *options = OPTIONS(.operations = 1 << GPURDMA_WR_ATOMIC_WRITE);
  bool can = a.info.capabilities & GPURDMA_CAN_ATOMIC_WRITE && test_kind() != GPURDMA_KIND_BASIC;
  options->kind = test_kind();
  if (!can) FAILS(gpurdma_qp_create(a.domain, a.cq, options, &a.qp), UNSUPPORTED, "ATOMIC_WRITE");
  end_close(&a);
  if (!can) return;
  open_both(options, NULL);
  gpurdma_send_request store = request(1, GPURDMA_WR_ATOMIC_WRITE, NULL);
  store.operand = 0x0102030405060708;
  post(a.qp, store);
  CHECK(EXPECT(a.cq, 1, SUCCESS).opcode == GPURDMA_WC_ATOMIC_WRITE &&
        *(uint64_t *)b.memory.bytes == store.operand);
  close_both();
}

enum { THREADS = 4, ADDS = 250 };

static void *add_ones(void *unused) {
  gpurdma_sge old = part(&a.memory, 0, 8);
  gpurdma_send_request add = request(0, GPURDMA_WR_FETCH_ADD, &old);
  add.operand = 1;
  for (int posted = 0, polled = 0; polled < ADDS;) {
    gpurdma_status status =
        posted < ADDS ? gpurdma_qp_post_send(a.qp, &add, 1, NULL) : GPURDMA_ERROR_QUEUE_FULL;
    if (status == GPURDMA_OK) {
      posted++;
    } else {
      CHECK(status == GPURDMA_ERROR_QUEUE_FULL);
      if (polled < posted) EXPECT(a.cq, 0, SUCCESS), polled++;
    }
  }
  return unused;
}

static void threads_share_a_queue_pair(void) {
  open_both(OPTIONS(.send_depth = 8), NULL);
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, add_ones, NULL));
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
  CHECK(*(uint64_t *)b.memory.bytes == THREADS * ADDS);
  EXPECT_NOTHING(a.cq);
  close_both();
}

static void a_queue_pair_can_talk_to_itself(void) {
  a = end_open(0);
  a.qp = new_qp(&a, NULL);
  gpurdma_address own;
  OK(gpurdma_qp_export(a.qp, &own));
  OK(gpurdma_qp_connect(a.qp, &own, NULL));
  fill(a.memory.bytes, 100, 6);
  OK(gpurdma_qp_receive(a.qp, 1, a.memory.region, 100, 100));
  OK(gpurdma_qp_send(a.qp, 1, a.memory.region, 0, 100));
  CHECK(EXPECT(a.cq, 1, SUCCESS).opcode != EXPECT(a.cq, 1, SUCCESS).opcode &&
        holds(a.memory.bytes + 100, 100, 6));
  end_close(&a);
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(sends_of_many_sizes),
      CASE(immediate_data_keeps_its_byte_order),
      CASE(writes_and_reads_need_no_call_by_the_target),
      CASE(atomics_return_the_old_value),
      CASE(lists_gather_and_scatter),
      CASE(inline_data_is_free_again_on_return),
      CASE(a_fence_waits_for_an_earlier_read),
      CASE(atomic_writes_work_or_are_unsupported),
      CASE(threads_share_a_queue_pair),
      CASE(a_queue_pair_can_talk_to_itself),
  };
  return run_cases(cases, COUNT(cases), argc, argv);
}
