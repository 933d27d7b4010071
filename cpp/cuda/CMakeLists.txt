# The library that is loaded when a GPU is asked for, and for tests the same kernels on the host.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for the A100 and the H100, and PTX that the driver compiles for later GPUs.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(WARNING "Building without GPU support, which needs CUDA 12.4 or later.")
  return()
endif()
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

add_library(headrace_cuda MODULE cuda_backend.cu)
target_include_directories(headrace_cuda PRIVATE "${PROJECT_SOURCE_DIR}/cpp")
# Without fused multiply-adds, rows get the same bits as on the CPU.
target_compile_options(headrace_cuda PRIVATE --expt-relaxed-constexpr -fmad=false -lineinfo
                       $<$<BOOL:${HEADRACE_WARNINGS_AS_ERRORS}>:-Werror=all-warnings>)
set_target_properties(headrace_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(headrace_cuda PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS headrace_cuda LIBRARY DESTINATION headrace COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS headrace_cuda LIBRARY DESTINATION lib COMPONENT cpp)

function(add_host_backend target threads)
  add_library(${target} MODULE EXCLUDE_FROM_ALL host_backend.cpp)
  headrace_compile_options(${target})
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/cpp")
  list(GET CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES 0 toolkit)
  target_include_directories(${target} SYSTEM PRIVATE "${toolkit}/cccl" "${toolkit}")
  target_compile_definitions(${target} PRIVATE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP
                             HEADRACE_HOST_THREADS=${threads})
  target_link_libraries(${target} PRIVATE Threads::Threads)
endfunction()

add_host_backend(headrace_cuda_host 1)
if(HEADRACE_SANITIZE)
  # Thrust chooses its back end by a reference to a null pointer, which it never reads.
  target_compile_options(headrace_cuda_host PRIVATE -fno-sanitize=null)
else()
  # With an odd number of threads, items that are a power of two apart never share one.
  add_host_backend(headrace_cuda_races 5)
  target_compile_options(headrace_cuda_races PRIVATE -fsanitize=thread -O1 -g1)
  target_link_options(headrace_cuda_races PRIVATE -fsanitize=thread)
  set_target_properties(headrace_cuda_races PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()
