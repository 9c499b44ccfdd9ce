add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(MEMOPT_WITH_CUDA)
  add_compile_definitions(MEMOPT_WITH_CUDA)
endif()

if(MEMOPT_SANITIZE STREQUAL "address")
  # The vptr check needs type information that LLVM's archives and LibTorch do not export.
  set(sanitizer -fsanitize=address,undefined -fno-sanitize=vptr)
elseif(MEMOPT_SANITIZE STREQUAL "thread")
  set(sanitizer -fsanitize=thread)
elseif(MEMOPT_SANITIZE)
  message(FATAL_ERROR "MEMOPT_SANITIZE is address or thread, not ${MEMOPT_SANITIZE}.")
endif()
if(MEMOPT_SANITIZE)
  if(MEMOPT_WITH_CUDA)
    message(FATAL_ERROR "Sanitizers check the CPU backend. Add -DMEMOPT_CUDA=OFF.")
  endif()
  set(CMAKE_CXX_FLAGS_RELEASE "-O1")
  add_compile_options(${sanitizer} -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizer})
endif()

# memopt_sources(VARIABLE): the C++ files of the current folder.
macro(memopt_sources variable)
  file(GLOB ${variable} CONFIGURE_DEPENDS *.cpp)
endmacro()

# memopt_layer(NAME DEPENDENCY...): a static library of the current folder's C++ files.
function(memopt_layer name)
  memopt_sources(sources)
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

# memopt_glue(NAME): the target only calls into LibTorch, so it gains more from compiling fast.
function(memopt_glue name)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Og>")
endfunction()

# memopt_test(NAME DEPENDENCY...): a GoogleTest program of the current folder's C++ files.
function(memopt_test name)
  memopt_sources(sources)
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()
