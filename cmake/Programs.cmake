# How our own programs and tests are built.

find_package(Threads REQUIRED)

# gpurdma_program(NAME SOURCE...): an executable in bin/ that finds the library wherever the tree moves.
function(gpurdma_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE gpurdma::gpurdma Threads::Threads m ${CMAKE_DL_LIBS})
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:C,CXX>:-Wall -Wextra -Werror>)
  set_target_properties(${name} PROPERTIES
    C_STANDARD 11
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
    BUILD_RPATH_USE_ORIGIN ON)
endfunction()

# gpurdma_test(NAME PROGRAM [ARGS ...] ON SETTING...): the test NAME.SETTING for each setting.
#   cpu, cuda   with GPURDMA_DEVICE set; shm is the provider
#   verbs       on the CPU with GPURDMA_PROVIDER=verbs
# Each has its setting as a label. A program exits with 77 where its hardware is missing.
function(gpurdma_test name program)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "TIMEOUT" "ARGS;ON;LABELS;ENVIRONMENT")
  set(cpu GPURDMA_DEVICE=cpu GPURDMA_PROVIDER=shm)
  set(cuda GPURDMA_DEVICE=cuda GPURDMA_PROVIDER=shm)
  set(verbs GPURDMA_DEVICE=cpu GPURDMA_PROVIDER=verbs)
  if(NOT test_TIMEOUT)
    set(test_TIMEOUT 300)
  endif()
  foreach(setting IN LISTS test_ON)
    add_test(NAME ${name}.${setting} COMMAND ${program} ${test_ARGS})
    set_tests_properties(${name}.${setting} PROPERTIES
      ENVIRONMENT "${${setting}};${test_ENVIRONMENT}"
      LABELS "${setting};${test_LABELS}"
      SKIP_RETURN_CODE 77
      TIMEOUT ${test_TIMEOUT})
  endforeach()
endfunction()
