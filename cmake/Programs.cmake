# How our own programs are built.

find_package(Threads REQUIRED)
option(GPURDMA_WERROR "Treat warnings in our own programs as errors" ON)
set(GPURDMA_SANITIZE "" CACHE STRING "Build our own programs with -fsanitize= this, such as address")

# gpurdma_program(NAME SOURCE...): an executable in bin/ that finds the library wherever the tree moves.
function(gpurdma_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE gpurdma::gpurdma Threads::Threads m ${CMAKE_DL_LIBS})
  set(flags -Wall -Wextra $<$<BOOL:${GPURDMA_WERROR}>:-Werror>)
  if(GPURDMA_SANITIZE)
    list(APPEND flags -g -fsanitize=${GPURDMA_SANITIZE} -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=${GPURDMA_SANITIZE})
  endif()
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
  set_target_properties(${name} PROPERTIES
    C_STANDARD 11
    CXX_STANDARD 17
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
    BUILD_RPATH_USE_ORIGIN ON
    INSTALL_RPATH "$ORIGIN/${gpurdma_bin_to_lib}")
endfunction()
