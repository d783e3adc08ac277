// Puts an output back unless the ranks' votes add up to the expected sum.
extern "C" __global__ void gpurdma_kernel(const unsigned long long *votes, unsigned long long expected,
                                          const char *backup, char *output, unsigned long long len) {
  if (*votes == expected) return;
  const unsigned long long threads = gridDim.x * blockDim.x;
  for (unsigned long long at = blockIdx.x * blockDim.x + threadIdx.x; at < len; at += threads) output[at] = backup[at];
}
