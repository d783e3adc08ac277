// An exchange of one array, and a kernel that changes it.
#ifndef GPURDMA_TESTS_EXCHANGE_VECTOR_CUH
#define GPURDMA_TESTS_EXCHANGE_VECTOR_CUH

#include "check.h"

struct vector {
  int count;
  int *values;
};

enum { VALUES = 1 << 20 };

__global__ void add(vector *v, int amount) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < v->count; i += gridDim.x * blockDim.x)
    v->values[i] += amount;
}

static gpurdma_context *context;

static gpurdma_exchange *make_vector(void *host_memory = nullptr, void *device_memory = nullptr) {
  gpurdma_buffer buffer{};
  buffer.offset = offsetof(vector, values), buffer.bytes = VALUES * sizeof(int);
  buffer.host_memory = host_memory, buffer.device_memory = device_memory;
  gpurdma_exchange *exchange;
  vector *host;
  OK(gpurdma_exchange_create(context, sizeof(vector), &buffer, 1, nullptr, &exchange));
  OK(gpurdma_exchange_host(exchange, (void **)&host));
  host->count = VALUES;
  for (int i = 0; i < VALUES; i++) host->values[i] = i;
  return exchange;
}

static vector *send_and_lend(gpurdma_exchange *exchange, gpurdma_stream *stream) {
  vector *device;
  OK(gpurdma_exchange_to_device_async(exchange, stream, 0));
  OK(gpurdma_exchange_lend(exchange, stream, GPURDMA_LOAN_MUTABLE, (void **)&device, nullptr));
  return device;
}

#endif
