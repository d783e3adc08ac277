/* Whatever is written into the shared queues, only registered memory is touched.
 * Both ends are in this process, which finds its own channels by the name of their mappings. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kit.h"

enum {
  LENGTH = 200000,
  MARGIN = 1 << 20,
  MARK = 0xc3,
  REQUESTS = 12,
  /* Of a channel: the counters and the first loans, and then where its cells start. */
  HEAD_WORDS = 136,
  FIRST_CELL = 4096,
  CELL = 128,
  CELLS = 256,
  SCRIBBLED = FIRST_CELL + CELLS * CELL,
};

typedef struct {
  end ends[2];
  unsigned char *arenas[2];
  volatile uint32_t *channels[4];
  size_t channel_count;
  uint64_t seed;
  atomic_bool is_over;
} scene;

/* Registered bytes between marked margins, in place of the end's own region if `mappable` is false. */
static void open_guarded(scene *all, int side, uint32_t qp_type, bool mappable) {
  end *own = &all->ends[side];
  *own = open_end(LIBRARY, LENGTH);
  OK(gpurdma_qp_destroy(own->qp));
  own->qp = new_qp(own, qp_type, 4 * REQUESTS);
  if (mappable) {
    /* The library's allocation is larger than the region. */
    memset(own->bytes + LENGTH, MARK, 4096);
    return;
  }
  gpurdma_region_info info = {.struct_size = sizeof info};
  all->arenas[side] = memset(malloc(LENGTH + 2 * MARGIN), MARK, LENGTH + 2 * MARGIN);
  own->bytes = memset(all->arenas[side] + MARGIN, 0, LENGTH);
  OK(gpurdma_region_destroy(own->region));
  OK(gpurdma_region_register(own->domain, NULL, own->bytes, LENGTH, GPURDMA_ACCESS_ALL, &own->region));
  OK(gpurdma_region_query(own->region, &info));
  own->key = info.local_key;
}

static bool is_all_marks(const unsigned char *bytes, size_t length) {
  return bytes[0] == MARK && !memcmp(bytes, bytes + 1, length - 1);
}

static void check_margins(const scene *all, int side) {
  const unsigned char *bytes = all->ends[side].bytes, marks[] = {MARK, MARK, MARK, MARK, MARK, MARK};
  CHECK(is_all_marks(bytes + LENGTH, all->arenas[side] ? MARGIN : 4096));
  CHECK(!all->arenas[side] || is_all_marks(bytes - MARGIN, MARGIN));
  /* Nor has a margin been read. */
  CHECK(!memmem(bytes, LENGTH, marks, sizeof marks));
}

/* Each is mapped again, so that it stays when the library lets it go. */
static void find_channels(scene *all) {
  char line[512];
  FILE *maps = fopen("/proc/self/maps", "r");
  unsigned long starts[16], files[16];
  size_t count = 0;
  while (fgets(line, sizeof line, maps) && count < COUNT(starts))
    count += strstr(line, "gpurdma-channel") &&
             sscanf(line, "%lx-%*x %*s %*x %*s %lu", &starts[count], &files[count]) == 2;
  fclose(maps);
  for (size_t i = 0; i < count; i++) {
    bool is_new = true;
    for (size_t earlier = 0; earlier < i; earlier++) is_new &= files[earlier] != files[i];
    if (!is_new) continue;
    void *copy = mremap((void *)starts[i], 0, SCRIBBLED, MREMAP_MAYMOVE);
    if (copy == MAP_FAILED) skip("mremap", "a shared mapping cannot be duplicated here");
    all->channels[all->channel_count++] = copy;
  }
  CHECK(all->channel_count == 1 || all->channel_count == 2);
}

/* Changes a word of the counters or of a packet, mostly to something nearly right. */
static void scribble(scene *all) {
  static const uint32_t values[] = {0,     1,     8,      88,         89,      112,      113, 4096,
                                    65536, 65537, LENGTH, LENGTH + 1, 1 << 19, 1u << 31, -8u, -1u};
  uint64_t *seed = &all->seed;
  volatile uint32_t *channel = all->channels[next_random(seed) % all->channel_count];
  size_t in_cell = 0;
  for (int tries = 0; tries < 200 && !(in_cell && channel[in_cell]); tries++)
    in_cell = (FIRST_CELL + next_random(seed) % CELLS * CELL) / 4;
  in_cell += next_random(seed) % 12;
  size_t in_head = next_random(seed) % 2 ? next_random(seed) % 5 * 32 : next_random(seed) % HEAD_WORDS;
  volatile uint32_t *word = channel + (next_random(seed) % 32 ? in_cell : in_head);
  uint32_t value = values[next_random(seed) % COUNT(values)];
  uint32_t changes[] = {value, *word + value, *word - value, *word ^ 1u << next_random(seed) % 12,
                        next_random(seed)};
  *word = changes[next_random(seed) % COUNT(changes)];
}

static void *keep_scribbling(void *argument) {
  scene *all = argument;
  for (; !all->is_over; usleep(1)) scribble(all);
  return NULL;
}

/* All reach up to an edge of the regions, so that a small error leaves them. */
static void post_requests(const end *own, uint32_t qp_type, uint64_t *seed) {
  static const uint32_t opcodes[] = {GPURDMA_WR_SEND, GPURDMA_WR_WRITE, GPURDMA_WR_WRITE_IMMEDIATE,
                                     GPURDMA_WR_READ, GPURDMA_WR_FETCH_ADD};
  static const size_t lengths[] = {8, 100, 4000, 70000};
  for (int i = 0; i < REQUESTS; i++) {
    uint32_t opcode = opcodes[next_random(seed) % (qp_type == GPURDMA_QP_RC   ? 5
                                                   : qp_type == GPURDMA_QP_UC ? 3
                                                                              : 1)];
    size_t length =
        opcode == GPURDMA_WR_FETCH_ADD ? 8 : lengths[next_random(seed) % (qp_type == GPURDMA_QP_UD ? 3 : 4)];
    size_t offset = next_random(seed) % 4 ? LENGTH - length : 0;
    post(own, opcode, offset, offset, length);
  }
}

static void post_receives(const end *own, size_t room) {
  for (int i = 0; i <= REQUESTS; i++) OK(gpurdma_qp_receive(own->qp, i, own->region, LENGTH - room, room));
}

static int failures, successes;

static void drain(const scene *all) {
  gpurdma_completion done[8];
  for (size_t quiet = 0, count; quiet < 8; quiet = count ? 0 : quiet + 1) {
    OK(gpurdma_cq_poll(all->ends[quiet % 2].cq, COUNT(done), done, &count));
    for (size_t i = 0; i < count; i++) ++*(done[i].status ? &failures : &successes);
  }
}

static void play(uint64_t round, uint32_t qp_type, bool is_concurrent) {
  scene all = {.seed = round};
  end *own = &all.ends[0], *other = &all.ends[1];
  open_guarded(&all, 0, qp_type, false);
  open_guarded(&all, 1, qp_type, round % 4 == 0);
  connect_ends(own, other);
  OK(gpurdma_qp_receive(other->qp, 0, other->region, 0, 64));
  CHECK(!status_of(own, GPURDMA_WR_SEND, 0, 0, 8) && !next_completion(other).status);
  CHECK(qp_type != GPURDMA_QP_RC || !status_of(own, GPURDMA_WR_READ, 0, 0, 8));
  find_channels(&all);

  pthread_t scribbler;
  if (is_concurrent) {
    post_receives(other, 70040);
    CHECK(!pthread_create(&scribbler, NULL, keep_scribbling, &all));
  }
  /* With no receive for it, this holds the later packets of a reliable connection in the ring. */
  post(own, GPURDMA_WR_SEND, 0, 0, 8);
  post_requests(own, qp_type, &round);
  for (int i = 0; i < 20 && !is_concurrent; i++) scribble(&all);
  post_receives(other, round % 3 ? 70040 : 100);
  drain(&all);
  all.is_over = true;
  if (is_concurrent) pthread_join(scribbler, NULL);

  for (int side = 0; side < 2; side++) {
    OK(gpurdma_qp_destroy(all.ends[side].qp));
    all.ends[side].qp = NULL;
    check_margins(&all, side);
  }
  for (int side = 0; side < 2; side++) close_end(&all.ends[side]), free(all.arenas[side]);
  for (size_t i = 0; i < all.channel_count; i++) munmap((void *)all.channels[i], SCRIBBLED);
}

static void packets_that_wait_are_changed(void) {
  enum { ROUNDS = 400 };
  failures = successes = 0;
  for (int round = 0; round < ROUNDS; round++) play(round, GPURDMA_QP_RC, false);
  /* The scribbles do hit, and not so hard that nothing is carried out. */
  CHECK(failures > ROUNDS && successes > ROUNDS);
}

static void packets_are_changed_while_they_are_carried_out(void) {
  static const uint32_t types[] = {GPURDMA_QP_RC, GPURDMA_QP_UC, GPURDMA_QP_UD};
  for (int round = 0; round < 150; round++) play(round, types[round % COUNT(types)], true);
}

int main(int argc, char **argv) {
  static const test_case cases[] = {CASE(packets_that_wait_are_changed),
                                    CASE(packets_are_changed_while_they_are_carried_out)};
  return run_suite(cases, COUNT(cases), argc, argv);
}
