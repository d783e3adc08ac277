# A test that links a stand-in has it loaded by the time that the library looks for the real one.
gpurdma_stand_in(stand-in-verbs objects.c work.c)
set_target_properties(stand-in-verbs PROPERTIES OUTPUT_NAME ibverbs SUFFIX .so.1)
gpurdma_stand_in(stand-in-cuda gpu.c)
set_target_properties(stand-in-cuda PROPERTIES OUTPUT_NAME cuda)
gpurdma_stand_in(stand-in-mlx5 mlx5.c)
set_target_properties(stand-in-mlx5 PROPERTIES OUTPUT_NAME mlx5 SUFFIX .so.1)
target_link_libraries(stand-in-mlx5 PRIVATE stand-in-verbs)

function(stand_in_program name source)
  gpurdma_program(${name} ${source} ../kit.c)
  target_link_libraries(${name} PRIVATE ${ARGN})
  # An RPATH, unlike a RUNPATH, comes before LD_LIBRARY_PATH.
  target_link_options(${name} PRIVATE LINKER:--disable-new-dtags)
endfunction()

stand_in_program(test-rdma-stand-in features.c stand-in-verbs -Wl,--no-as-needed stand-in-mlx5)
foreach(kind basic extended)
  gpurdma_test(rdma-stand-in-${kind} test-rdma-stand-in ON cpu ENVIRONMENT TEST_KIND=${kind})
endforeach()

stand_in_program(test-rdma-stand-in-gpu gpu-memory.c stand-in-verbs stand-in-cuda)
target_compile_definitions(test-rdma-stand-in-gpu PRIVATE STAND_IN_GPU)
gpurdma_test(rdma-stand-in-gpu test-rdma-stand-in-gpu ON cpu)
stand_in_program(test-rdma-stand-in-real-gpu gpu-memory.c stand-in-verbs)
gpurdma_test(rdma-stand-in-gpu test-rdma-stand-in-real-gpu ON cuda)
