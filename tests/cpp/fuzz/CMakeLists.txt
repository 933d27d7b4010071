# A libFuzzer program where the library is instrumented for one, and otherwise a test.
add_executable(headrace_fuzz data.cpp decoders.cpp driver.cpp saved.cpp)
headrace_compile_options(headrace_fuzz)
target_link_libraries(headrace_fuzz PRIVATE headrace_io headrace_serving headrace::arrow)
set_source_files_properties(driver.cpp PROPERTIES COMPILE_DEFINITIONS
                            "HEADRACE_TESTS=\"${PROJECT_SOURCE_DIR}/tests\"")

if(HEADRACE_SANITIZE MATCHES fuzzer)
  target_compile_definitions(headrace_fuzz PRIVATE HEADRACE_LIBFUZZER)
  target_link_options(headrace_fuzz PRIVATE -fsanitize=fuzzer)
  # No target runs these, and they are slow to instrument.
  file(GLOB unused "${PROJECT_SOURCE_DIR}/cpp/headrace/kernels/detail/dense/*.cpp"
       "${PROJECT_SOURCE_DIR}/cpp/headrace/device/detail/*.cpp")
  set_property(SOURCE ${unused} TARGET_DIRECTORY headrace_kernels APPEND
               PROPERTY COMPILE_OPTIONS -O0 -fno-sanitize=all)
else()
  # Optimizing the targets takes longer than running them.
  target_compile_options(headrace_fuzz PRIVATE -O0)
  add_dependencies(headrace_tests headrace_fuzz)
  add_test(NAME fuzz_seeds COMMAND headrace_fuzz)
  add_test(NAME fuzz_seeds_baseline COMMAND headrace_fuzz)
  set_tests_properties(fuzz_seeds_baseline PROPERTIES ENVIRONMENT HEADRACE_ISA=baseline)
endif()
