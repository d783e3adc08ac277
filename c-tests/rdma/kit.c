#include "kit.h"

#include <unistd.h>

#include "races.h"

EXPECT_RACES(SHM_DEVICE_ACCESS)

end a, b;

static bool is_set(const char *name, const char *value) {
  return getenv(name) && !strcmp(getenv(name), value);
}

uint32_t test_kind(void) {
  if (is_set("TEST_KIND", "basic")) return GPURDMA_KIND_BASIC;
  return is_set("TEST_KIND", "extended") ? GPURDMA_KIND_EXTENDED : GPURDMA_KIND_AUTO;
}

uint8_t pattern(size_t index, int seed) { return (uint8_t)((index + index / 251 + seed * 37) % 255 + 1); }

void fill(uint8_t *bytes, size_t count, int seed) {
  for (size_t i = 0; i < count; i++) bytes[i] = pattern(i, seed);
}

bool holds(const uint8_t *bytes, size_t count, int seed) {
  for (size_t i = 0; i < count; i++)
    if (bytes[i] != pattern(i, seed)) return false;
  return true;
}

bool is_zero(const uint8_t *bytes, size_t count) {
  return !count || (!bytes[0] && !memcmp(bytes, bytes + 1, count - 1));
}

memory memory_open(const end *owner, size_t bytes, uint32_t access) {
  memory made = {.is_ours = is_set("TEST_MEMORY", "malloc")};
  if (made.is_ours)
    OK(gpurdma_region_register(owner->domain, NULL, calloc(1, bytes), bytes, access, &made.region));
  else
    OK(gpurdma_region_allocate(owner->domain, NULL, bytes, access, &made.region));
  QUERY(gpurdma_region_info, info, gpurdma_region_query(made.region, &info));
  made.bytes = info.address;
  made.key = info.local_key;
  gpurdma_descriptor descriptor;
  OK(gpurdma_region_export(made.region, &descriptor));
  OK(gpurdma_descriptor_parse(&descriptor, &made.remote));
  return made;
}

void memory_close(memory *memory) {
  OK(gpurdma_region_destroy(memory->region));
  if (memory->is_ours) free(memory->bytes);
  memset(memory, 0, sizeof *memory);
}

gpurdma_sge part(const memory *memory, size_t offset, size_t bytes) {
  return (gpurdma_sge){(uintptr_t)memory->bytes + offset, (uint32_t)bytes, memory->key};
}

end end_open(int side) {
  end made = {.info = {.struct_size = sizeof made.info}};
  gpurdma_nic_options options = {.struct_size = sizeof options, .timeout_ms = PATIENCE_MS};
  gpurdma_nic_name names[2];
  size_t count;
  OK(gpurdma_nic_list(COUNT(names), names, &count));
  if (count > 2 && is_set("GPURDMA_PROVIDER", "verbs") && !getenv("GPURDMA_NIC"))
    options.name = names[side].name;
  OK(gpurdma_nic_open(&options, &made.nic));
  OK(gpurdma_nic_query(made.nic, &made.info));
  OK(gpurdma_domain_create(made.nic, &made.domain));
  made.cq = new_cq(&made, 0);
  made.memory = memory_open(&made, REGION_BYTES, GPURDMA_ACCESS_ALL);
  return made;
}

void end_close(end *end) {
  OK(gpurdma_nic_destroy(end->nic));
  OK(gpurdma_domain_destroy(end->domain));
  OK(gpurdma_cq_destroy(end->cq));
  OK(gpurdma_qp_destroy(end->qp));
  memory_close(&end->memory);
}

gpurdma_cq *new_cq(const end *owner, uint32_t depth) {
  gpurdma_cq_options options = {.struct_size = sizeof options, .depth = depth, .kind = test_kind()};
  gpurdma_cq *cq;
  OK(gpurdma_cq_create(owner->nic, &options, &cq));
  return cq;
}

gpurdma_qp *new_qp(const end *owner, const gpurdma_qp_options *options) {
  gpurdma_qp_options chosen = options ? *options : *OPTIONS();
  chosen.kind = test_kind();
  gpurdma_qp *qp;
  OK(gpurdma_qp_create(owner->domain, owner->cq, &chosen, &qp));
  return qp;
}

void connect_qps(gpurdma_qp *one, gpurdma_qp *other, const gpurdma_qp_attributes *overrides) {
  gpurdma_address first, second;
  OK(gpurdma_qp_export(one, &first));
  OK(gpurdma_qp_export(other, &second));
  OK(gpurdma_qp_connect(one, &second, overrides));
  OK(gpurdma_qp_connect(other, &first, overrides));
}

gpurdma_address_info describe(const end *viewer, gpurdma_qp *qp) {
  gpurdma_address address;
  OK(gpurdma_qp_export(qp, &address));
  QUERY(gpurdma_address_info, info, gpurdma_address_parse(viewer->nic, &address, &info));
  return info;
}

void open_both(const gpurdma_qp_options *options, const gpurdma_qp_attributes *overrides) {
  a = end_open(0);
  b = end_open(1);
  a.qp = new_qp(&a, options);
  b.qp = new_qp(&b, options);
  connect_qps(a.qp, b.qp, overrides);
}

void close_both(void) {
  end_close(&a);
  end_close(&b);
}

bool is_soft_roce(void) { return a.info.vendor_id == 0xffffff; }

gpurdma_qp_info qp_info(gpurdma_qp *qp) {
  QUERY(gpurdma_qp_info, info, gpurdma_qp_query(qp, &info));
  return info;
}

void set_state(gpurdma_qp *qp, uint32_t state) {
  OK(gpurdma_qp_modify(qp, ATTRIBUTES(.mask = GPURDMA_ATTR_STATE, .state = state), NULL, NULL));
}

void await_state(gpurdma_qp *qp, uint32_t state) {
  for (double start = now_ms(); qp_info(qp).state != state; usleep(1000))
    if (now_ms() - start > PATIENCE_MS) FAIL("the state stays %u, not %u", qp_info(qp).state, state);
}

gpurdma_nic_event await_event(const end *owner, uint32_t kind) {
  gpurdma_nic_event event = {.struct_size = sizeof event};
  do OK(gpurdma_nic_next_event(owner->nic, PATIENCE_MS, &event));
  while (event.kind != kind);
  return event;
}

gpurdma_send_request request(uint64_t id, uint32_t opcode, const gpurdma_sge *buffer) {
  return (gpurdma_send_request){.id = id,
                                .opcode = opcode,
                                .flags = GPURDMA_SEND_SIGNALED,
                                .buffers = buffer,
                                .buffer_count = buffer != NULL,
                                .remote_address = b.memory.remote.address,
                                .remote_key = b.memory.remote.key};
}

void post(gpurdma_qp *qp, gpurdma_send_request request) { OK(gpurdma_qp_post_send(qp, &request, 1, NULL)); }

gpurdma_completion expect_at(const char *file, int line, gpurdma_cq *cq, uint64_t id, uint32_t status) {
  gpurdma_completion got;
  if (gpurdma_cq_wait(cq, PATIENCE_MS, 1, &got, NULL)) FAIL("at %s:%d: %s", file, line, gpurdma_last_error());
  if (got.id != id || got.status != status)
    FAIL("at %s:%d: request %llu ended with \"%s\", not %llu with \"%s\"", file, line,
         (unsigned long long)got.id, gpurdma_completion_status_text(got.status), (unsigned long long)id,
         gpurdma_completion_status_text(status));
  return got;
}
