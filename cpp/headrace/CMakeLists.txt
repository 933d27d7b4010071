# One library per folder. The arguments after its name are all that it may use.
function(headrace_module name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${name}/*.cpp")
  add_library(headrace_${name} STATIC ${sources})
  headrace_compile_options(headrace_${name})
  target_compile_features(headrace_${name} PUBLIC cxx_std_20)
  target_include_directories(headrace_${name} PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp>"
                             "$<INSTALL_INTERFACE:include>")
  list(TRANSFORM ARGN PREPEND headrace_)
  target_link_libraries(headrace_${name} PUBLIC ${ARGN})
  set_property(GLOBAL APPEND PROPERTY HEADRACE_MODULES headrace_${name})
endfunction()

headrace_module(base)
headrace_module(column base)
headrace_module(kernels base)
headrace_module(metrics base)
headrace_module(decode column)
headrace_module(data column)
headrace_module(features data)
headrace_module(io data decode)
headrace_module(embedding kernels)
headrace_module(device embedding)
headrace_module(shard device)
headrace_module(checkpoint shard)
headrace_module(serving checkpoint features)

set_source_files_properties(kernels/detail/dense/matrix.cpp PROPERTIES COMPILE_OPTIONS
                            -ffp-contract=fast)
target_link_libraries(headrace_base PUBLIC Threads::Threads)
# Only for the copy of xxHash among Arrow's headers.
target_include_directories(headrace_base SYSTEM PRIVATE ${HEADRACE_ARROW_INCLUDE})
target_link_libraries(headrace_device PRIVATE ${CMAKE_DL_LIBS})
target_link_libraries(headrace_io PRIVATE headrace::arrow)

add_library(headrace INTERFACE)
add_library(headrace::headrace ALIAS headrace)
target_link_libraries(headrace INTERFACE headrace_io headrace_serving headrace_metrics)
