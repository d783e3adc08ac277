gpurdma_cuda_test(example-particles particles.cu)
gpurdma_program(weight_sync weight_sync.c)
