# Tests that the header drives, so that no new function escapes them.
set(with_header_reader ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/scripts")

gpurdma_python_test(abi "${PROJECT_SOURCE_DIR}/scripts/abi.py" ARGS --check ON cpu)
gpurdma_python_test(cpp-covers-the-api complete.py ARGS cpp ON cpu ${with_header_reader})
gpurdma_python_test(header-comments complete.py ARGS comments ON cpu ${with_header_reader})
gpurdma_python_test(environment-is-documented complete.py ARGS environment ON cpu LABELS source
  ${with_header_reader})
gpurdma_python_test(troubleshooting-is-current complete.py ARGS messages ON cpu LABELS source
  ${with_header_reader})
gpurdma_python_test(misuse misuse.py ON cpu ${with_header_reader})
