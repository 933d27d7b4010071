# The tables' own tests with each placement of the tables, and those of the GPU alone. They run
# under Thrust's host back end (the label "emulated") and on a real device ("gpu").
set(suite test_lookup.py test_updates.py test_bounded_tables.py test_table_files.py test_torch.py
          test_proximal.py test_partial_lookup.py)
set(emulated_library "HEADRACE_CUDA_LIBRARY=$<TARGET_FILE:headrace_cuda_host>")
set(gpu_library "HEADRACE_CUDA_LIBRARY=$<TARGET_FILE:headrace_cuda>")

function(add_python_test label name setting)
  add_test(NAME ${label}_python_${name} COMMAND "${Python_EXECUTABLE}" -m pytest -q -rs -p no:cacheprovider ${ARGN}
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/tests/python")
  set_tests_properties(${label}_python_${name} PROPERTIES LABELS ${label} ENVIRONMENT "${${label}_library};${setting}")
endfunction()

foreach(label emulated gpu)
  add_python_test(${label} workers HEADRACE_TEST_TABLES=cuda,hot,host --capture=no
                  test_workers.py::test_the_library_on_several_workers)
  add_python_test(${label} own HEADRACE_TEST_GPU=1 test_gpu.py test_gpu_costs.py
                  test_torch_batches.py::test_batches_reach_a_gpu)
  add_python_test(${label} models HEADRACE_TEST_GPU=1 test_gpu_models.py)
  foreach(placement cuda hot host)
    add_python_test(${label} ${placement} HEADRACE_TEST_TABLES=${placement} ${suite})
  endforeach()
endforeach()

# A GPU's machine may be offline, so these run with only the packages that docs/gpu.md lists.
add_test(NAME emulated_python_benchmark
         COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/benchmarks/gpu.py" --help)
set_tests_properties(emulated_python_benchmark PROPERTIES LABELS emulated)
foreach(name workers own cuda benchmark)
  set_tests_properties(emulated_python_${name} PROPERTIES ENVIRONMENT_MODIFICATION
                       "PYTHONPATH=path_list_prepend:${CMAKE_CURRENT_SOURCE_DIR}/offline")
endforeach()
