foreach(suite IN ITEMS cases gradients memory numbers files dlpack long-runs ranges)
  gpurdma_program(test-autograd-${suite} ${suite}.c)
endforeach()
foreach(suite IN ITEMS cases gradients memory numbers files dlpack)
  gpurdma_test(autograd-${suite} test-autograd-${suite} ON cpu cuda)
endforeach()
foreach(suite IN ITEMS laziness optimizer steps)
  gpurdma_program(test-autograd-${suite} ${suite}.cpp)
  gpurdma_test(autograd-${suite} test-autograd-${suite} ON cpu cuda)
endforeach()
gpurdma_program(test-autograd-aliases aliases.cpp)
gpurdma_test(autograd-aliases test-autograd-aliases ON cpu)
gpurdma_cuda_test(autograd-capture capture.cu)
# By its path, so that the memory checkers leave it out.
gpurdma_test(autograd-long-runs $<TARGET_FILE:test-autograd-long-runs> ON cpu cuda)

gpurdma_stand_in(stand-in-profiler profiler.c)
target_link_libraries(test-autograd-ranges PRIVATE stand-in-profiler)
gpurdma_test(autograd-ranges test-autograd-ranges ON cpu
  ENVIRONMENT NVTX_INJECTION64_PATH=$<TARGET_FILE:stand-in-profiler>)

set(modules "PYTHONPATH=${PROJECT_SOURCE_DIR}/scripts:${PROJECT_SOURCE_DIR}/c-tests/api")
set(comparison pytorch.py NEEDS torch safetensors numpy ENVIRONMENT "${modules}"
  ARGS "${PROJECT_SOURCE_DIR}/examples-c/data/digits.safetensors")
gpurdma_python_test(autograd-pytorch ${comparison} ON cpu)
# A GPU compiles a kernel for each comparison, so `ctest -j` can share them out.
foreach(part RANGE 3)
  gpurdma_python_test(autograd-pytorch-${part} ${comparison} ${part} 4 ON cuda)
endforeach()
gpurdma_python_test(autograd-tails tails.py NEEDS torch mpmath ENVIRONMENT "${modules}" ON cpu cuda)
gpurdma_python_test(autograd-magnitudes magnitudes.py NEEDS torch mpmath ENVIRONMENT "${modules}" ON cpu cuda)
