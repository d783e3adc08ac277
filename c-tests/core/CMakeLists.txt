gpurdma_program(test-context context.c)
gpurdma_test(context test-context ON cpu cuda)
