# A user's project, which knows only the installed package. The test adds examples/train.cpp.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES CXX)

find_package(memopt 0.1 REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE memopt::memopt)
