# The Rust tests, under ctest so that those without their hardware show as skipped.
# Building them doubles a build's time, so it is left to scripts/test and scripts/bundle.
set(binary "${PROJECT_BINARY_DIR}/bin/rust-tests")
add_custom_target(rust-tests
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/build" "${GPURDMA_CARGO}" "${GPURDMA_CARGO_TARGET_DIR}" "${binary}"
          ${gpurdma_cargo_cross}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

set(run "${CMAKE_CURRENT_SOURCE_DIR}/run" TIMEOUT 900 ENVIRONMENT "GPURDMA_LIBRARY=${gpurdma_library}"
  ARGS "${binary}")
gpurdma_test(rust ${run} ON cpu NEEDS "command:${binary}")
gpurdma_test(rust-nvrtc ${run} --ignored nvrtc ON cpu NEEDS "command:${binary}" nvrtc)
gpurdma_test(rust-libfabric ${run} --ignored libfabric ON cpu NEEDS "command:${binary}" library:libfabric.so.1)
gpurdma_test(rust ${run} --ignored cuda --test-threads 1 ON cuda NEEDS "command:${binary}")
