find_package(benchmark REQUIRED)
memopt_suites()
