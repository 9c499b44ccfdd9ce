# Leaves an importable package in the build folder's python/memopt.
set(MEMOPT_OTHER_PYTHON_HEADERS "" CACHE PATH "The folder of another Python's Python.h, for memopt_binding_other")

if(NOT EXISTS ${TORCH_LIB_DIR}/libtorch_python.so OR MEMOPT_SANITIZE)
  message(STATUS "No Python package: it needs the torch wheel's LibTorch, and no sanitizer.")
  return()
endif()
if(NOT DEFINED Python_EXECUTABLE AND EXISTS ${MEMOPT_VENV}/bin/python)
  set(Python_EXECUTABLE ${MEMOPT_VENV}/bin/python)
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
require_packages(Python_FOUND python3-dev)

set(package ${PROJECT_BINARY_DIR}/python/memopt)

# memopt_binding(NAME HEADERS SOABI): the extension for one Python. It needs no more of it than its headers.
function(memopt_binding name headers soabi)
  add_library(${name} MODULE ${ARGN} binding/Module.cpp)
  target_include_directories(${name} SYSTEM PRIVATE ${headers})
  memopt_expose(${name} PRIVATE api/ReportFields.h python/binding)
  target_link_libraries(${name} PRIVATE memopt memopt_support ${TORCH_LIB_DIR}/libtorch_python.so)
  target_compile_options(${name} PRIVATE -O1)
  set_target_properties(${name} PROPERTIES PREFIX "" OUTPUT_NAME _C SUFFIX .${soabi}.so
                                           LIBRARY_OUTPUT_DIRECTORY ${package})
endfunction()

memopt_binding(memopt_binding "${Python_INCLUDE_DIRS}" ${Python_SOABI})
if(MEMOPT_OTHER_PYTHON_HEADERS)
  file(STRINGS ${MEMOPT_OTHER_PYTHON_HEADERS}/patchlevel.h minor REGEX "define PY_MINOR_VERSION")
  string(REGEX MATCH "[0-9]+$" minor "${minor}")
  string(REGEX REPLACE "-3[0-9]+" "-3${minor}" soabi ${Python_SOABI})
  memopt_binding(memopt_binding_other ${MEMOPT_OTHER_PYTHON_HEADERS} ${soabi} EXCLUDE_FROM_ALL)
endif()

file(STRINGS ${TORCH_ROOT}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
set(with_cuda False)
set(cuda_major None)
if(MEMOPT_WITH_CUDA)
  set(with_cuda True)
  set(cuda_major ${CUDAToolkit_VERSION_MAJOR})
endif()
file(CONFIGURE OUTPUT ${package}/_built.py CONTENT [[
VERSION = "${PROJECT_VERSION}"
TORCH_VERSION = "${torch_version}"
WITH_CUDA = ${with_cuda}
CUDA_MAJOR = ${cuda_major}
]])
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_ROOT}/version.py)

file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/memopt memopt/*.py memopt/*.pyi memopt/py.typed)
foreach(file ${files})
  add_custom_command(OUTPUT ${package}/${file} DEPENDS memopt/${file}
                     COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/memopt/${file} ${package}/${file})
  list(APPEND copies ${package}/${file})
endforeach()
add_custom_target(memopt_python ALL DEPENDS ${copies} memopt_binding)
