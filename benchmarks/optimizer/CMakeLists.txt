memopt_sources(sources)
add_executable(optimizer_benchmark ${sources})
target_link_libraries(optimizer_benchmark PRIVATE memopt_optimizer torch benchmark::benchmark)
memopt_glue(optimizer_benchmark)
