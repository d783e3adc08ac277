gpurdma_program(test-process life.c)
gpurdma_test(process test-process ON cpu cuda)

gpurdma_program(test-forks forks.cpp)
gpurdma_test(forks test-forks ON cpu)
gpurdma_test(forks test-forks ARGS exchanges_are_snapshots ON cuda)

gpurdma_program(test-host-memory memory.cpp)
gpurdma_test(host-memory test-host-memory ON cpu)
gpurdma_test(busy-blocks test-host-memory ARGS a_busy_block_past_the_cache_limit_is_trimmed_when_its_work_ends ON cuda)

# By their paths, so that the memory checkers leave them out.
foreach(suite full-heap full-heap-peers stolen-heap)
  gpurdma_program(test-${suite} ${suite}.cpp)
  gpurdma_test(${suite} $<TARGET_FILE:test-${suite}> ON cpu)
endforeach()
gpurdma_program(test-full-heap-libraries full-heap-libraries.cpp)
gpurdma_test(full-heap-libraries $<TARGET_FILE:test-full-heap-libraries> ON cpu NEEDS nvrtc library:libcublasLt.so.13)
gpurdma_program(test-full-heap-thief full-heap.cpp)
target_compile_definitions(test-full-heap-thief PRIVATE WITH_THIEF)
gpurdma_test(full-heap-thief $<TARGET_FILE:test-full-heap-thief> ON cpu)
gpurdma_program(test-full-heap-gpu full-heap-gpu.cpp)
gpurdma_test(full-heap-gpu $<TARGET_FILE:test-full-heap-gpu> ON cuda)

# It must not link the library, or dlclose would have nothing to do.
gpurdma_program(test-reload reload.c)
set_target_properties(test-reload PROPERTIES LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS}")
target_include_directories(test-reload PRIVATE "${PROJECT_SOURCE_DIR}/include")
gpurdma_test(reload test-reload ARGS "${gpurdma_library}" ON cpu cuda)

gpurdma_program(test-no-nvrtc no-nvrtc.cpp)
gpurdma_test(no-nvrtc test-no-nvrtc ON cpu cuda)

gpurdma_program(test-cache-limit cache-limit.cpp)
gpurdma_test(cache-limit test-cache-limit ON cuda)
