/* Two connected ends in one process, on the provider that GPURDMA_PROVIDER names.
 *   TEST_KIND=basic|extended   the kind of queue pair and completion queue
 *   TEST_MEMORY=malloc         regions over the caller's memory, not the library's
 */
#ifndef GPURDMA_TESTS_RDMA_KIT_H
#define GPURDMA_TESTS_RDMA_KIT_H

#include "check.h"

enum { PATIENCE_MS = 20000, QUIET_MS = 60, REGION_BYTES = 1 << 16 };

typedef struct {
  gpurdma_region *region;
  uint8_t *bytes;
  uint32_t key;
  gpurdma_remote_region remote; /* as a peer reads it from the descriptor */
  bool is_ours;
} memory;

typedef struct {
  gpurdma_nic *nic;
  gpurdma_nic_info info;
  gpurdma_domain *domain;
  gpurdma_cq *cq;
  gpurdma_qp *qp;
  memory memory;
} end;

#define OPTIONS(...) (&(gpurdma_qp_options){.struct_size = sizeof(gpurdma_qp_options), __VA_ARGS__})
#define ATTRIBUTES(...) (&(gpurdma_qp_attributes){.struct_size = sizeof(gpurdma_qp_attributes), __VA_ARGS__})
#define QUERY(type, name, ...) \
  type name = {.struct_size = sizeof name}; \
  OK(__VA_ARGS__)

uint32_t test_kind(void);
uint8_t pattern(size_t index, int seed);
void fill(uint8_t *bytes, size_t count, int seed);
bool holds(const uint8_t *bytes, size_t count, int seed);
bool is_zero(const uint8_t *bytes, size_t count);

memory memory_open(const end *owner, size_t bytes, uint32_t access);
void memory_close(memory *memory);
gpurdma_sge part(const memory *memory, size_t offset, size_t bytes);

/* Side 0 or 1, which are different cards if there are two. It has no queue pair yet. */
end end_open(int side);
void end_close(end *end);
gpurdma_cq *new_cq(const end *owner, uint32_t depth);
gpurdma_qp *new_qp(const end *owner, const gpurdma_qp_options *options);
void connect_qps(gpurdma_qp *one, gpurdma_qp *other, const gpurdma_qp_attributes *overrides);
gpurdma_address_info describe(const end *viewer, gpurdma_qp *qp);

/* Opens `a` and `b` and connects them. Both arguments may be null. */
extern end a, b;
void open_both(const gpurdma_qp_options *options, const gpurdma_qp_attributes *overrides);
void close_both(void);

bool is_soft_roce(void);
gpurdma_qp_info qp_info(gpurdma_qp *qp);
void set_state(gpurdma_qp *qp, uint32_t state);
void await_state(gpurdma_qp *qp, uint32_t state);
gpurdma_nic_event await_event(const end *owner, uint32_t kind);

/* A signaled request on one buffer. One-sided ones aim at the start of `b`'s memory. */
gpurdma_send_request request(uint64_t id, uint32_t opcode, const gpurdma_sge *buffer);
void post(gpurdma_qp *qp, gpurdma_send_request request);

#define EXPECT(cq, id, status) expect_at(__FILE__, __LINE__, cq, id, GPURDMA_WC_##status)
gpurdma_completion expect_at(const char *file, int line, gpurdma_cq *cq, uint64_t id, uint32_t status);
/* Soft-RoCE calls a wrong local key an operation error. */
#define GPURDMA_WC_BAD_LOCAL_KEY (is_soft_roce() ? GPURDMA_WC_LOCAL_OPERATION : GPURDMA_WC_LOCAL_PROTECTION)
#define EXPECT_NOTHING(cq) \
  FAILS(gpurdma_cq_wait(cq, QUIET_MS, 1, &(gpurdma_completion){0}, NULL), TIMEOUT, "")

#endif
