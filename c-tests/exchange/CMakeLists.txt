set(suites states moves ordering memory refusals tensors)
if(NOT GPURDMA_SANITIZE)
  # It replaces malloc, as the sanitizers do.
  list(APPEND suites no-allocation)
endif()
foreach(suite IN LISTS suites)
  gpurdma_program(test-exchange-${suite} ${suite}.c kit.c)
  gpurdma_test(exchange-${suite} test-exchange-${suite} ON cpu cuda)
endforeach()
gpurdma_test(exchange-moves-guarded test-exchange-moves ON cpu cuda ENVIRONMENT GPURDMA_EXCHANGE_GUARD=1)

gpurdma_program(test-exchange-typestate typestate.cpp kit.c)
gpurdma_test(exchange-typestate test-exchange-typestate ON cpu cuda)

gpurdma_cuda_test(exchange-runtime runtime.cu)
gpurdma_cuda_test(exchange-faulted faulted.cu LABELS faulting)
gpurdma_cuda_test(exchange-reset reset.cu)

gpurdma_program(test-exchange-regions regions.c kit.c)
gpurdma_test(exchange-regions test-exchange-regions ON cpu cuda verbs)
