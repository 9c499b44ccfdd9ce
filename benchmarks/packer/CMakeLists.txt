add_executable(packer_benchmark PackerBenchmark.cpp)
target_link_libraries(packer_benchmark PRIVATE memopt_solver benchmark::benchmark)
target_compile_definitions(packer_benchmark PRIVATE MEMOPT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
