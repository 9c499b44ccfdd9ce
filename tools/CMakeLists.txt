# Apart from the program, so that its test links without LibTorch.
add_library(memopt_size STATIC Size.cpp)
target_link_libraries(memopt_size PUBLIC memopt_support)

memopt_sources(sources)
list(FILTER sources EXCLUDE REGEX "/Size\\.cpp$")
add_executable(mem-opt ${sources})
target_compile_definitions(mem-opt PRIVATE MEMOPT_VERSION="${PROJECT_VERSION}")
target_link_libraries(mem-opt PRIVATE memopt memopt_passes memopt_size torch CLI11::CLI11
                                      nlohmann_json::nlohmann_json)
memopt_glue(mem-opt)
