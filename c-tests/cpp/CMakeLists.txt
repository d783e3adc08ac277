gpurdma_program(test-cpp-tensor tensor.cpp)
gpurdma_test(cpp-tensor test-cpp-tensor ON cpu cuda)
