include_directories(support)
add_compile_definitions(_GNU_SOURCE)

gpurdma_program(test-needs support/needs.c)

file(GLOB suites CONFIGURE_DEPENDS "*/CMakeLists.txt")
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory("${folder}")
endforeach()
