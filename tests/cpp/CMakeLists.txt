find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest
                       URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB sources CONFIGURE_DEPENDS "*_test.cpp")
add_executable(headrace_tests ${sources})
headrace_compile_options(headrace_tests)
# Optimizing the tests in full takes longer than running them.
target_compile_options(headrace_tests PRIVATE -O1)
target_link_libraries(headrace_tests PRIVATE headrace headrace::arrow GTest::gtest_main)
set_source_files_properties(checkpoint_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            "HEADRACE_STORED_SAMPLES=\"${PROJECT_SOURCE_DIR}/tests/python/stored\"")

add_test(NAME best COMMAND headrace_tests --gtest_brief=1)
add_test(NAME baseline COMMAND headrace_tests --gtest_brief=1)
set_tests_properties(baseline PROPERTIES ENVIRONMENT HEADRACE_ISA=baseline)

add_subdirectory(fuzz)

if(TARGET headrace_cuda_host)
  add_dependencies(headrace_tests headrace_cuda_host)
  set(emulated "HEADRACE_CUDA_LIBRARY=$<TARGET_FILE:headrace_cuda_host>")
  foreach(placement cuda hot)
    add_test(NAME emulated_${placement} COMMAND headrace_tests --gtest_brief=1 --gtest_filter=Table.*)
    set_tests_properties(emulated_${placement} PROPERTIES LABELS emulated
                         ENVIRONMENT "${emulated};HEADRACE_TEST_TABLES=${placement}")
  endforeach()
endif()

# Only the kernels' library is instrumented. The program just brings ThreadSanitizer's runtime.
if(TARGET headrace_cuda_races)
  add_executable(headrace_races EXCLUDE_FROM_ALL races.cpp)
  headrace_compile_options(headrace_races)
  target_compile_options(headrace_races PRIVATE -O1)
  target_link_options(headrace_races PRIVATE -fsanitize=thread)
  target_link_libraries(headrace_races PRIVATE headrace GTest::gtest_main)
  add_dependencies(headrace_races headrace_cuda_races)

  set(planted headrace_races --gtest_also_run_disabled_tests)
  add_test(NAME races_kernels COMMAND headrace_races)
  add_test(NAME races_planted_race_is_caught COMMAND ${planted} --gtest_filter=*Planted.Race)
  add_test(NAME races_planted_missing_wait_is_caught
           COMMAND ${planted} --gtest_filter=*Planted.MissingWait)
  set_tests_properties(races_planted_race_is_caught PROPERTIES
                       PASS_REGULAR_EXPRESSION "ThreadSanitizer: data race.*FindGroups")
  set_tests_properties(races_planted_missing_wait_is_caught PROPERTIES
                       PASS_REGULAR_EXPRESSION "the result has not arrived")
  set_tests_properties(
    races_kernels races_planted_race_is_caught races_planted_missing_wait_is_caught
    PROPERTIES LABELS races TIMEOUT 600 ENVIRONMENT
    "HEADRACE_CUDA_LIBRARY=$<TARGET_FILE:headrace_cuda_races>;TSAN_OPTIONS=exitcode=66")
endif()

# The Python tests build the example against the installed package. This target is for clang-tidy.
add_executable(factorization_machine EXCLUDE_FROM_ALL
               "${PROJECT_SOURCE_DIR}/examples/factorization_machine/main.cpp")
target_link_libraries(factorization_machine PRIVATE headrace)
