find_package(GTest REQUIRED)
memopt_suites()
