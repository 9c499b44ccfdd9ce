# What `cmake --install` leaves. In a wheel, the prefix is the Python package's folder.

include(CMakePackageConfigHelpers)
set(staged ${PROJECT_BINARY_DIR}/install)

if(SKBUILD)
  if(NOT TARGET memopt_binding)
    message(FATAL_ERROR "A wheel needs the Python package, which this configuration leaves out.")
  endif()
  set(torch_hint "\${_memopt_prefix}../torch")
  # The CUDA runtime is the one that torch's wheel brings, which is in one of two places.
  set(site $ORIGIN/../..)
  set(library_path ${site}/torch/lib ${site}/nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib
                   ${site}/nvidia/cuda_runtime/lib)
  set(program_path $ORIGIN/../../../torch/lib)
  set_target_properties(memopt_binding PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
  install(TARGETS memopt_binding DESTINATION .)
  install(FILES ${PROJECT_BINARY_DIR}/python/memopt/_built.py DESTINATION .)
else()
  set(torch_hint ${TORCH_ROOT})
  set(library_path ${TORCH_LIB_DIR} ${CUDAToolkit_LIBRARY_DIR})
  set(program_path ${TORCH_LIB_DIR})
  configure_file(${CMAKE_CURRENT_LIST_DIR}/mem-opt.sh.in ${staged}/mem-opt @ONLY)
  install(PROGRAMS ${staged}/mem-opt DESTINATION bin)
endif()

set_target_properties(memopt PROPERTIES INSTALL_RPATH "${library_path}")
set_target_properties(mem-opt PROPERTIES INSTALL_RPATH "$ORIGIN/../../lib;${program_path}")
install(TARGETS memopt DESTINATION lib)
install(TARGETS mem-opt DESTINATION libexec/memopt)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/api/include/ DESTINATION include)

configure_file(${CMAKE_CURRENT_LIST_DIR}/memoptConfig.cmake.in ${staged}/memoptConfig.cmake @ONLY)
write_basic_package_version_file(${staged}/memoptConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${staged}/memoptConfig.cmake ${staged}/memoptConfigVersion.cmake
              ${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake DESTINATION lib/cmake/memopt)
