add_subdirectory(checkpoint)
add_subdirectory(optimizer)

memopt_layer(memopt_runtime memopt_passes memopt_optimizer torch nlohmann_json::nlohmann_json)
memopt_glue(memopt_runtime)
file(GLOB paged CONFIGURE_DEPENDS paged/*.cpp)
target_sources(memopt_runtime PRIVATE ${paged})
# The pager searches its pages at every call.
set_source_files_properties(paged/Policy.cpp paged/Ranges.cpp PROPERTIES COMPILE_OPTIONS -O2
                            SKIP_PRECOMPILE_HEADERS ON)
if(MEMOPT_WITH_CUDA)
  target_sources(memopt_runtime PRIVATE cuda/CudaDevice.cpp cuda/CudaHook.cpp cuda/HostLane.cpp)
  target_link_libraries(memopt_runtime PUBLIC torch_cuda)
endif()
