add_subdirectory(report)

memopt_layer(memopt_passes memopt_ir memopt_solver)
target_link_libraries(memopt_passes PRIVATE nlohmann_json::nlohmann_json)
file(GLOB fusion CONFIGURE_DEPENDS fusion/*.cpp)
target_sources(memopt_passes PRIVATE ${fusion})
