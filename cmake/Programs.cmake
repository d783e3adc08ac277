# How our own programs are built.

find_package(Threads REQUIRED)
option(GPURDMA_WERROR "Treat warnings in our own programs as errors" ON)
set(gpurdma_warnings -Wall -Wextra $<$<BOOL:${GPURDMA_WERROR}>:-Werror>)
set(GPURDMA_SANITIZE "" CACHE STRING "For -fsanitize=: address for our own programs, or thread for the library too")
set(gpurdma_sanitizer_runtime -fsanitize=${GPURDMA_SANITIZE})
if(GPURDMA_SANITIZE STREQUAL thread)
  # The C compiler's own is too old for the code that Rust makes.
  execute_process(COMMAND rustc --print target-libdir OUTPUT_VARIABLE rust_libraries OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(GLOB runtime "${rust_libraries}/librustc-*_rt.tsan.a")
  set(gpurdma_sanitizer_runtime "LINKER:--whole-archive,${runtime},--no-whole-archive,--export-dynamic,-lm")
endif()

# gpurdma_program(NAME SOURCE...): an executable in bin/ that finds the library wherever the tree moves.
function(gpurdma_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE gpurdma::gpurdma Threads::Threads m ${CMAKE_DL_LIBS})
  set(flags ${gpurdma_warnings})
  if(GPURDMA_SANITIZE)
    list(APPEND flags -g -fsanitize=${GPURDMA_SANITIZE} -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE ${gpurdma_sanitizer_runtime})
  endif()
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
  set_target_properties(${name} PROPERTIES
    C_STANDARD 11
    CXX_STANDARD 17
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
    BUILD_RPATH_USE_ORIGIN ON
    INSTALL_RPATH "$ORIGIN/${gpurdma_bin_to_lib}")
endfunction()

# gpurdma_stand_in(NAME SOURCE...): a shared library that tests load for a real one, alone in bin/NAME.
function(gpurdma_stand_in name)
  add_library(${name} SHARED ${ARGN})
  target_compile_options(${name} PRIVATE ${gpurdma_warnings} -UNDEBUG)
  set_target_properties(${name} PROPERTIES C_STANDARD 23 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/${name}")
endfunction()
