gpurdma_program(test-sequences sequences.c memory_actions.c tensor_actions.c network_actions.c)
gpurdma_test(sequences test-sequences ARGS 4 3000 ON cpu)
# On a GPU nearly every random graph has to be compiled.
gpurdma_test(sequences test-sequences ARGS 1 400 ON cuda)
gpurdma_test(sequences test-sequences ARGS 1 1000 ON verbs)
gpurdma_test(sequences-many test-sequences ARGS 300 3000 ON cpu LABELS long TIMEOUT 900)

gpurdma_program(test-faults faults.cpp jobs.cpp)
if(GPURDMA_SANITIZE MATCHES undefined)
  # That check opens a pipe, so with no descriptors left it calls every object invalid.
  target_compile_options(test-faults PRIVATE -fno-sanitize=vptr)
endif()
gpurdma_test(faults test-faults ARGS allocations launches registrations ON cpu)
gpurdma_test(faults test-faults ARGS compilations allocations launches registrations ON cuda)
gpurdma_test(faults test-faults ARGS registrations ON verbs)
gpurdma_test(faults-in-verbs test-faults ARGS verbs_calls ON verbs LABELS long TIMEOUT 900)
gpurdma_test(no-descriptors test-faults ARGS descriptors ON cpu)

gpurdma_cuda_test(sticky-error sticky.cu LABELS faulting)

if(TARGET train)
  gpurdma_python_test(soak soak.py ON cpu cuda LABELS long TIMEOUT 700 ARGS 600 "${PROJECT_SOURCE_DIR}/scripts/ranks"
    $<TARGET_FILE:train> "${PROJECT_SOURCE_DIR}/examples-c/data/digits.safetensors")
endif()

gpurdma_program(test-scale scale.cpp)
gpurdma_test(scale test-scale ON cpu LABELS long)

# By its path, so that the memory checkers, which cannot live under its cap, leave it out.
gpurdma_program(test-limits limits.cpp)
gpurdma_test(limits $<TARGET_FILE:test-limits> ON cpu)
