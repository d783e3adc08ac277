# The conformance suite: the same programs on every provider.
foreach(suite transfers queues protection states datagrams)
  gpurdma_program(test-rdma-${suite} ${suite}.c kit.c)
  gpurdma_test(rdma-${suite} test-rdma-${suite} ON cpu)
  gpurdma_test(rdma-${suite}-malloc test-rdma-${suite} ON cpu ENVIRONMENT TEST_MEMORY=malloc)
  gpurdma_test(rdma-${suite}-basic test-rdma-${suite} ON verbs ENVIRONMENT TEST_KIND=basic TEST_MEMORY=malloc)
  gpurdma_test(rdma-${suite}-extended test-rdma-${suite} ON verbs ENVIRONMENT TEST_KIND=extended)
endforeach()
