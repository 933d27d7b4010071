execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS "*.cpp")
# From Python 3.12 on, one build serves every later Python. The sources use only the limited API.
nanobind_add_module(_core STABLE_ABI NB_DOMAIN headrace NB_SUPPRESS_WARNINGS NOSTRIP ${sources})
headrace_compile_options(_core)
target_link_libraries(_core PRIVATE headrace)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../pyarrow")

if(TARGET headrace_cuda)
  add_dependencies(_core headrace_cuda)
endif()

nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core>
                  DEPENDS _core)
file(CONFIGURE OUTPUT _built_with.py CONTENT "ARROW: str = \"${HEADRACE_ARROW_VERSION}\"\n")

install(TARGETS _core LIBRARY DESTINATION headrace COMPONENT python)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi" "${CMAKE_CURRENT_BINARY_DIR}/_built_with.py"
        DESTINATION headrace COMPONENT python)
