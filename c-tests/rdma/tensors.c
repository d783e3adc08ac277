/* Regions over tensors, which go on behaving as values. */
#include "kit.h"

enum { LENGTH = 1000, BYTES = LENGTH * sizeof(float) };

static gpurdma_context *context;
static gpurdma_scope *scope;

static gpurdma_tensor *all(double value) {
  return gpurdma_op_full(scope, GPURDMA_F32, (int64_t[]){LENGTH}, 1, value);
}

static bool is_all(gpurdma_tensor *tensor, float value) {
  float elements[LENGTH];
  OK(gpurdma_tensor_read(scope, tensor, BYTES, elements));
  return elements[0] == value && !memcmp(elements, elements + 1, BYTES - sizeof(float));
}

static gpurdma_region *over(const end *owner, gpurdma_tensor *tensor) {
  gpurdma_region *region;
  OK(gpurdma_region_from_tensor(owner->domain, tensor, GPURDMA_ACCESS_ALL, &region));
  return region;
}

static void begin(void) {
  open_both(NULL, NULL);
  OK(gpurdma_scope_create(context = context_or_skip(), &scope));
}

static void finish(gpurdma_region *one, gpurdma_region *other) {
  OK(gpurdma_scope_destroy(scope));
  OK(gpurdma_context_destroy(context));
  close_both();
  OK(gpurdma_region_destroy(one));
  OK(gpurdma_region_destroy(other));
}

static void a_send_sees_assignments_and_a_receive_spares_readers(void) {
  begin();
  gpurdma_tensor *source = all(1), *target = all(10);
  gpurdma_region *from = over(&a, source), *into = over(&b, target);
  gpurdma_tensor *earlier = gpurdma_op_add(scope, target, target);
  OK(gpurdma_tensor_assign(scope, source, gpurdma_op_add(scope, source, all(2))));
  OK(gpurdma_qp_receive(b.qp, 1, into, 0, BYTES));
  OK(gpurdma_qp_send(a.qp, 2, from, 0, BYTES));
  EXPECT(b.cq, 1, SUCCESS);
  EXPECT(a.cq, 2, SUCCESS);
  CHECK(is_all(target, 3) && is_all(earlier, 20) && is_all(gpurdma_op_add(scope, target, target), 6));
  finish(from, into);
}

static void one_sided_access_is_announced(void) {
  begin();
  gpurdma_tensor *ours = all(0), *theirs = all(10);
  gpurdma_region *local = over(&a, ours), *remote = over(&b, theirs);
  QUERY(gpurdma_region_info, info, gpurdma_region_query(remote, &info));
  gpurdma_sge buffer;
  OK(gpurdma_region_sge(local, 0, BYTES, &buffer));
  gpurdma_send_request access = request(1, GPURDMA_WR_READ, &buffer);
  access.remote_address = (uintptr_t)info.address, access.remote_key = info.remote_key;

  OK(gpurdma_tensor_assign(scope, theirs, all(11)));
  OK(gpurdma_region_begin_read(remote, PATIENCE_MS));
  post(a.qp, access);
  EXPECT(a.cq, 1, SUCCESS);
  CHECK(is_all(ours, 11));

  gpurdma_tensor *earlier = gpurdma_op_add(scope, theirs, theirs);
  OK(gpurdma_region_begin_write(remote, PATIENCE_MS));
  OK(gpurdma_tensor_assign(scope, ours, all(5)));
  access.opcode = GPURDMA_WR_WRITE;
  post(a.qp, access);
  EXPECT(a.cq, 1, SUCCESS);
  CHECK(is_all(theirs, 5) && is_all(earlier, 22));

  gpurdma_region *refused;
  FAILS(gpurdma_region_from_tensor(a.domain, gpurdma_op_slice(scope, ours, 0, 0, LENGTH, 2), 0, &refused),
        SHAPE, "gaps");
  finish(local, remote);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_send_sees_assignments_and_a_receive_spares_readers),
                             CASE(one_sided_access_is_announced)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
