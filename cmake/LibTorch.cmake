# Finds LibTorch, for this project's build and for its installed package. LibTorch's own CMake package refuses
# a CUDA wheel on a machine without the CUDA Toolkit, so this looks for the files.

set(TORCH_VERSION_HEADER include/torch/headeronly/version.h)

# memopt_find_torch(FOLDER...): looks in CMAKE_PREFIX_PATH and then in the folders. Sets TORCH_CPU_LIBRARY and,
# if that is found, TORCH_ROOT, TORCH_LIB_DIR and TORCH_RELEASE.
function(memopt_find_torch)
  find_library(TORCH_CPU_LIBRARY torch_cpu HINTS ${ARGN} PATH_SUFFIXES lib ../../lib)
  if(NOT TORCH_CPU_LIBRARY)
    return()
  endif()
  cmake_path(GET TORCH_CPU_LIBRARY PARENT_PATH lib)
  cmake_path(NORMAL_PATH lib)
  cmake_path(GET lib PARENT_PATH root)
  set(release 0)
  foreach(header include/torch/csrc/api/include/torch/version.h ${TORCH_VERSION_HEADER})
    if(EXISTS ${root}/${header})
      file(STRINGS ${root}/${header} lines REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
      string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
      list(JOIN numbers . release)
    endif()
  endforeach()
  set(TORCH_ROOT ${root} PARENT_SCOPE)
  set(TORCH_LIB_DIR ${lib} PARENT_SCOPE)
  set(TORCH_RELEASE ${release} PARENT_SCOPE)
endfunction()

# memopt_use_torch(TARGET): whatever links the target gets LibTorch.
function(memopt_use_torch target)
  target_include_directories(${target} SYSTEM INTERFACE ${TORCH_ROOT}/include
                                                        ${TORCH_ROOT}/include/torch/csrc/api/include)
  target_link_libraries(${target} INTERFACE ${TORCH_CPU_LIBRARY} ${TORCH_LIB_DIR}/libc10.so)
  target_link_options(${target} INTERFACE LINKER:--allow-shlib-undefined)
endfunction()
