add_library(transfer-kit OBJECT kit.cpp)
target_link_libraries(transfer-kit PUBLIC gpurdma::gpurdma)
target_compile_features(transfer-kit PUBLIC cxx_std_17)
foreach(suite conformance failures peers links)
  gpurdma_program(test-transfer-${suite} ${suite}.cpp $<TARGET_OBJECTS:transfer-kit>)
endforeach()

# transfer_tests(SETTING TRANSPORT LOCAL REMOTE SUITE...): the suites on one path. kit.hpp names the kinds of memory.
function(transfer_tests setting transport local remote)
  set(path GPURDMA_TRANSPORT=${transport} TEST_LOCAL=${local} TEST_REMOTE=${remote})
  set(rounds 1000)
  if(setting STREQUAL verbs)
    set(rounds 100) # a round takes seconds in an emulated guest
  endif()
  foreach(suite IN LISTS ARGN)
    set(name transfer-${suite}-${transport}-${local}-${remote})
    if(suite STREQUAL restarts)
      gpurdma_test(${name} test-transfer-failures ON ${setting} LABELS long TIMEOUT 3600
        ARGS peers_are_killed_stopped_and_restarted_at_random nothing_is_left_in_the_pools
        ENVIRONMENT ${path} TEST_ROUNDS=${rounds})
    else()
      gpurdma_test(${name} test-transfer-${suite} ON ${setting} ENVIRONMENT ${path})
    endif()
  endforeach()
endfunction()

transfer_tests(cpu shm library library conformance failures restarts peers)
transfer_tests(cpu shm malloc malloc conformance failures restarts)
transfer_tests(cpu libfabric malloc library conformance failures restarts peers)
transfer_tests(cpu libfabric staged staged conformance failures)
transfer_tests(cpu libfabric staged malloc conformance)
transfer_tests(cpu libfabric malloc staged conformance)
transfer_tests(verbs verbs malloc library conformance failures restarts peers)
transfer_tests(verbs verbs staged staged conformance)
transfer_tests(cuda shm gpu gpu conformance failures)
transfer_tests(cuda shm gpu library conformance)
transfer_tests(cuda shm malloc gpu conformance)
transfer_tests(cuda libfabric gpu gpu conformance)

gpurdma_test(transfer-links test-transfer-links
  ARGS reads_and_staged_transfers_outlast_a_link transfers_finish_on_the_other_card_when_a_link_fails
  ON verbs ENVIRONMENT GPURDMA_TRANSPORT=verbs)
set_tests_properties(transfer-links.verbs PROPERTIES RUN_SERIAL ON)
gpurdma_test(transfer-namespaces test-transfer-links
  ARGS the_first_connection_outlasts_a_short_outage two_hosts_on_plain_ethernet_outlast_a_short_outage ON cpu
  NEEDS command:ip)

if(TARGET stand-in-verbs)
  gpurdma_program(test-transfer-stand-in stand-in.cpp $<TARGET_OBJECTS:transfer-kit>)
  target_link_libraries(test-transfer-stand-in PRIVATE stand-in-verbs stand-in-cuda)
  # An RPATH, unlike a RUNPATH, comes before LD_LIBRARY_PATH.
  target_link_options(test-transfer-stand-in PRIVATE LINKER:--disable-new-dtags)
  gpurdma_test(transfer-stand-in test-transfer-stand-in ON cpu)
else()
  gpurdma_skipped_test(transfer-stand-in libibverbs "install libibverbs-dev and librdmacm-dev")
endif()

gpurdma_python_test(example-kv-cache kv_cache.py ARGS $<TARGET_FILE:kv_cache> ON cpu cuda)
