memopt_test(packer_tests memopt_solver)
target_compile_definitions(packer_tests PRIVATE MEMOPT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
