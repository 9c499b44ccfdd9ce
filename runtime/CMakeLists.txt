add_subdirectory(optimizer)

memopt_layer(memopt_runtime memopt_passes memopt_optimizer torch nlohmann_json::nlohmann_json)
memopt_glue(memopt_runtime)
if(MEMOPT_WITH_CUDA)
  target_sources(memopt_runtime PRIVATE cuda/CudaDevice.cpp cuda/CudaHook.cpp cuda/HostLane.cpp)
  target_link_libraries(memopt_runtime PUBLIC torch_cuda)
endif()
