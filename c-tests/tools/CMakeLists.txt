if(GPURDMA_BUILD_TOOLS)
  gpurdma_python_test(tools tools.py ARGS $<TARGET_FILE:gpurdma-info> $<TARGET_FILE:gpurdma-perf> ON cpu cuda verbs)
endif()
