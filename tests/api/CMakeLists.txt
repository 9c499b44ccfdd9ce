memopt_test(api_tests memopt)
