gpurdma_cuda_test(example-particles particles.cu)
