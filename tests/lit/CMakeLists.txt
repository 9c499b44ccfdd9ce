find_program(LIT lit HINTS ${MEMOPT_VENV}/bin)
if(NOT LIT)
  message(WARNING "lit was not found, so the test `lit` cannot run. `make setup` installs it.")
endif()
add_test(NAME lit COMMAND ${LIT} --succinct --verbose ${CMAKE_CURRENT_SOURCE_DIR}
                          -Doutput=${CMAKE_CURRENT_BINARY_DIR} -Dbin=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
                          -Dllvm_bin=${LLVM_BIN_DIR})
