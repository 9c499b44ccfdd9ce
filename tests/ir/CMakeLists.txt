memopt_test(ir_tests memopt_ir)
