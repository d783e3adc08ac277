gpurdma_program(test-process life.c)
gpurdma_test(process test-process ON cpu cuda)

# It must not link the library, or dlclose would have nothing to do.
gpurdma_program(test-reload reload.c)
set_target_properties(test-reload PROPERTIES LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS}")
target_include_directories(test-reload PRIVATE "${PROJECT_SOURCE_DIR}/include")
gpurdma_test(reload test-reload ARGS "${gpurdma_library}" ON cpu cuda)

gpurdma_program(test-no-nvrtc no-nvrtc.cpp)
gpurdma_test(no-nvrtc test-no-nvrtc ON cpu cuda)

gpurdma_program(test-cache-limit cache-limit.cpp)
gpurdma_test(cache-limit test-cache-limit ON cuda)
