/* Whose memory a tensor lies in, and what a write to it changes. */
#include "kit.h"

static float *address_of(tensor a) {
  const void *data;
  OK(gpurdma_tensor_begin_read(s, a, &data));
  return (float *)data;
}

TENSOR_CASE(views_share_their_elements) {
  tensor a = OP(reshape, OP(arange, GPURDMA_F32, 0, 6, 1), DIMS(2, 3));
  tensor column = OP(squeeze, OP(slice, OP(permute, a, DIMS(1, 0)), 0, 2, 3, 1), 0), before = OP(copy, a);
  OK(gpurdma_tensor_assign(s, column, VECTOR(20, 50)));
  HOLDS(a, 0, 1, 20, 3, 4, 50);
  HOLDS(before, 0, 1, 2, 3, 4, 5);
  CHECK(address_of(column) == address_of(a) + 2 && info_of(column).strides[0] == 3);
  CHECK(address_of(OP(unsqueeze, a, 1)) == address_of(a));
  gpurdma_tensor_assign(s, OP(broadcast_to, column, DIMS(2, 2)), column);
  REFUSED(SHAPE, "repeats");
}

TENSOR_CASE(an_assignment_may_read_what_it_overwrites) {
  tensor a = OP(reshape, VECTOR(1, 2, 3, 4), DIMS(2, 2)), b = VECTOR(5, 6);
  float *address = address_of(a);
  OK(gpurdma_tensor_assign(s, a, OP(permute, a, DIMS(1, 0))));
  HOLDS(a, 1, 3, 2, 4);
  OK(gpurdma_tensor_assign(s, a, OP(sub, a, OP(min, a, DIMS(0), false))));
  OK(gpurdma_tensor_assign(s, b, OP(slice, b, 0, -1, INT64_MIN, -1)));
  OK(gpurdma_tensor_assign(s, a, OP(mul, a, b)));
  HOLDS(a, 0, 0, 6, 5);
  CHECK(address_of(a) == address);
}

static void count_release(void *count) { ++*(int *)count; }

TENSOR_CASE(a_tensor_lies_over_the_callers_strided_memory) {
  tensor owner = VECTOR(0, 1, 2, 3, 4, 5);
  int releases = 0;
  tensor over = OP(from_memory, GPURDMA_F32, DIMS(2, 2), (int64_t[]){-1, 3}, address_of(owner) + 2,
                   count_release, &releases);
  tensor doubled = OP(add, over, over);
  OK(gpurdma_tensor_begin_write(s, over, NULL));
  OK(gpurdma_tensor_write(s, owner, (float[]){9, 8, 7, 6, 5, 4}, 6 * sizeof(float)));
  HOLDS(doubled, 4, 10, 2, 8);
  HOLDS(over, 7, 4, 8, 5);
  CHECK(releases == 0);
  OK(gpurdma_scope_reset(s));
  OK(gpurdma_context_synchronize(context, GPURDMA_TIMEOUT_DEFAULT));
  CHECK(releases == 1);
}

TENSOR_CASE(a_gpu_refuses_host_memory_that_it_cannot_reach) {
  float values[] = {1, 2};
  bool is_gpu = info_of(VECTOR(0)).device == GPURDMA_DEVICE_CUDA;
  tensor over = OP(from_memory, GPURDMA_F32, DIMS(2), NULL, values, NULL, NULL);
  if (is_gpu)
    REFUSED(INVALID_ARGUMENT, "cannot reach");
  else
    HOLDS(over, 1, 2);
}

TENSOR_CASE(dlpack_shares_memory_both_ways) {
  tensor a = OP(permute, OP(reshape, VECTOR(1, 2, 3, 4, 5, 6), DIMS(2, 3)), DIMS(1, 0));
  struct DLManagedTensorVersioned *managed;
  struct DLManagedTensor *legacy;
  OK(gpurdma_tensor_to_dlpack(s, a, &managed));
  OK(gpurdma_tensor_to_dlpack_legacy(s, OP(from_dlpack, managed), &legacy));
  tensor b = OP(from_dlpack_legacy, legacy);
  CHECK(address_of(b) == address_of(a));
  OK(gpurdma_tensor_destroy(a));
  HOLDS(b, 1, 4, 2, 5, 3, 6);
}

TENSOR_CASE(a_kept_tensor_outlives_its_scope) {
  tensor temporary = VECTOR(1, 2), kept = OP(add, temporary, temporary);
  OK(gpurdma_scope_keep(s, kept));
  OK(gpurdma_scope_reset(s));
  HOLDS(kept, 2, 4);
  FAILS(gpurdma_tensor_destroy(temporary), INVALID_HANDLE, "");
  OK(gpurdma_tensor_destroy(kept));
}

TENSOR_CASE(the_library_works_after_running_out_of_memory) {
  tensor x = leaf(VECTOR(1, 2));
  OK(gpurdma_scope_keep(s, x));
  tensor huge = OP(mul, x, OP(ones, GPURDMA_F32, DIMS(1ll << 38, 1)));
  gpurdma_tensor_eval(s, &huge, 1);
  REFUSED(OUT_OF_MEMORY, "[274877906944,2]");

  uint64_t in_use = pool().bytes_in_use;
  OK(gpurdma_pool_set_memory_limit(context, GPURDMA_POOL_DEVICE, in_use + (32 << 20)));
  tensor large = OP(mul, x, OP(ones, GPURDMA_F32, DIMS(8 << 20, 1)));
  OK(gpurdma_scope_keep(s, large));
  gpurdma_tensor_eval(s, &large, 1);
  REFUSED(OUT_OF_MEMORY, "limit");
  CHECK(pool().bytes_in_use == in_use);
  OK(gpurdma_pool_set_memory_limit(context, GPURDMA_POOL_DEVICE, SIZE_MAX));
  OK(gpurdma_tensor_eval(s, &large, 1));
  HOLDS(OP(slice, large, 0, -1, INT64_MAX, 1), 1, 2);
  OK(gpurdma_tensor_destroy(large));
  OK(gpurdma_tensor_destroy(x));
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(views_share_their_elements),
                             CASE(an_assignment_may_read_what_it_overwrites),
                             CASE(a_tensor_lies_over_the_callers_strided_memory),
                             CASE(a_gpu_refuses_host_memory_that_it_cannot_reach),
                             CASE(dlpack_shares_memory_both_ways),
                             CASE(a_kept_tensor_outlives_its_scope),
                             CASE(the_library_works_after_running_out_of_memory)};
  return run_tensor_cases(cases, COUNT(cases), argc, argv);
}
