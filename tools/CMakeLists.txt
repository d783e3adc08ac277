add_compile_definitions(_GNU_SOURCE)
include_directories(common)

file(GLOB perf_sources CONFIGURE_DEPENDS perf/*.c perf/*.cpp)
gpurdma_program(gpurdma-perf common/cli.c common/ranks.c ${perf_sources})
file(GLOB_RECURSE info_sources CONFIGURE_DEPENDS info/*.c)
gpurdma_program(gpurdma-info common/cli.c common/ranks.c ${info_sources})

if(GPURDMA_INSTALL)
  install(TARGETS gpurdma-info gpurdma-perf)
endif()
