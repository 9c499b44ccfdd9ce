memopt_test(tools_tests memopt_size)
