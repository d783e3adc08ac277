set(here "${CMAKE_CURRENT_SOURCE_DIR}")

gpurdma_test(library "${here}/library" ARGS "${gpurdma_library}" "${PROJECT_SOURCE_DIR}/include/gpurdma.h" ON cpu)

foreach(compiler gcc clang nvcc)
  gpurdma_test(headers-${compiler} "${here}/headers" ARGS "${PROJECT_SOURCE_DIR}/include" ${compiler}
    ON cpu NEEDS command:${compiler})
endforeach()

if(NOT TARGET train OR NOT TARGET gpurdma-info OR NOT GPURDMA_INSTALL)
  return()
endif()
set(deb command:dpkg-shlibdeps)
set(fetch-content command:git)
set(pkg-config command:pkg-config)
foreach(way find-package pkg-config tgz deb add-subdirectory fetch-content)
  gpurdma_test(consumer-${way} "${here}/consume" ON cpu NEEDS ${${way}} LABELS source TIMEOUT 900
    ARGS ${way} "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}" "${GPURDMA_CARGO_TARGET_DIR}"
         ${GPURDMA_CARGO_PROFILE} "${GPURDMA_PYTHON}")
endforeach()
