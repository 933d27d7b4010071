cmake_minimum_required(VERSION 3.22)
project(model_inputs CXX)

find_package(headrace REQUIRED)
add_executable(model_inputs main.cpp)
target_link_libraries(model_inputs PRIVATE headrace::headrace)
