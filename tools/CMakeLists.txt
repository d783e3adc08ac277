add_compile_definitions(_GNU_SOURCE)
include_directories(common)

file(GLOB perf_sources CONFIGURE_DEPENDS perf/*.c)
gpurdma_program(gpurdma-perf common/cli.c ${perf_sources})
