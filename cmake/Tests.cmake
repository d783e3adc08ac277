# How tests are registered. scripts/bundle moves them to other machines, so a test finds its files by
# absolute paths in its arguments or environment, and looks for hardware and tools only when it runs.

set(GPURDMA_PYTHON python3 CACHE STRING "The Python for tests; those whose modules it lacks are skipped")
set(GPURDMA_TEST_SLOWDOWN 1 CACHE STRING "Multiplies the tests' time limits, for a memory checker")
set(gpurdma_test_support "${PROJECT_SOURCE_DIR}/c-tests/support")

# gpurdma_test(NAME PROGRAM [ARGS ...] ON SETTING... [NEEDS ...] [LABELS ...] [ENVIRONMENT ...] [TIMEOUT S]):
# the test NAME.SETTING for each setting. PROGRAM is a target, a script or a command.
#   cpu, cuda   with GPURDMA_DEVICE set; shm is the provider
#   verbs       on the CPU with GPURDMA_PROVIDER=verbs
# Each has its setting as a label. The label `long` keeps a test out of the default run, and `source` out
# of the bundle. A test is skipped without its setting's hardware, without what it NEEDS (see needs.c),
# or if it exits with 77. Tests of a target get the label `native`, by which the memory checkers pick them.
function(gpurdma_test name program)
  if(NOT GPURDMA_BUILD_TESTS)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 2 test "" "TIMEOUT" "ARGS;ON;NEEDS;LABELS;ENVIRONMENT")
  set(cpu GPURDMA_DEVICE=cpu GPURDMA_PROVIDER=shm)
  set(cuda GPURDMA_DEVICE=cuda GPURDMA_PROVIDER=shm)
  set(verbs GPURDMA_DEVICE=cpu GPURDMA_PROVIDER=verbs)
  if(NOT test_TIMEOUT)
    set(test_TIMEOUT 300)
  endif()
  math(EXPR test_TIMEOUT "${GPURDMA_TEST_SLOWDOWN} * ${test_TIMEOUT}")
  if(CMAKE_CROSSCOMPILING)
    math(EXPR test_TIMEOUT "6 * ${test_TIMEOUT}") # they run in an emulator
  endif()
  if(TARGET ${program})
    set(program "$<TARGET_FILE:${program}>")
    list(APPEND test_LABELS native)
  endif()
  foreach(setting IN LISTS test_ON)
    add_test(NAME ${name}.${setting} COMMAND test-needs ${setting} ${test_NEEDS} -- ${program} ${test_ARGS})
    set_tests_properties(${name}.${setting} PROPERTIES
      ENVIRONMENT "${${setting}};${test_ENVIRONMENT}"
      LABELS "${setting};${test_LABELS}"
      SKIP_RETURN_CODE 77
      TIMEOUT ${test_TIMEOUT})
  endforeach()
endfunction()

# gpurdma_python_test(NAME SCRIPT [NEEDS MODULE...] ...): gpurdma_test for a Python script.
# GPURDMA_LIBRARY holds the path of the library.
function(gpurdma_python_test name script)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "TIMEOUT" "ARGS;ON;NEEDS;LABELS;ENVIRONMENT")
  cmake_path(ABSOLUTE_PATH script)
  list(TRANSFORM test_NEEDS PREPEND module:)
  gpurdma_test(${name} "${GPURDMA_PYTHON}" ARGS "${script}" ${test_ARGS} ON ${test_ON}
    NEEDS "command:${GPURDMA_PYTHON}" ${test_NEEDS} LABELS python ${test_LABELS} TIMEOUT ${test_TIMEOUT}
    ENVIRONMENT "GPURDMA_LIBRARY=${gpurdma_library}" PYTHONDONTWRITEBYTECODE=1 ${test_ENVIRONMENT})
endfunction()

# gpurdma_cuda_test(NAME SOURCE [ARGS ...] ...): a program for nvcc, compiled when the test runs.
# NAME.cuda runs it, and NAME-compiles.cpu, which needs no GPU, only builds it.
function(gpurdma_cuda_test name source)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "TIMEOUT" "ARGS;NEEDS;LABELS;ENVIRONMENT")
  cmake_path(ABSOLUTE_PATH source)
  set(build "${gpurdma_test_support}/with-nvcc" ARGS "${PROJECT_BINARY_DIR}/lib" "${source}")
  gpurdma_test(${name}-compiles ${build} ON cpu NEEDS command:nvcc LABELS nvcc)
  gpurdma_test(${name} ${build} --run ${test_ARGS} ON cuda NEEDS command:nvcc ${test_NEEDS}
    LABELS nvcc ${test_LABELS} TIMEOUT ${test_TIMEOUT} ENVIRONMENT ${test_ENVIRONMENT})
endfunction()

# gpurdma_skipped_test(NAME WHAT WHY): stands for a test that cannot be built without WHAT.
function(gpurdma_skipped_test name what why)
  gpurdma_test(${name} false ON cpu NEEDS "absent:${what}:${why}")
endfunction()
