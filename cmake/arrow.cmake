# Defines headrace::arrow: Arrow and Parquet, from the pyarrow wheel of HEADRACE_PYARROW_PYTHON if
# that is set, and otherwise from the system. The installed package includes this file too.
if(TARGET headrace::arrow)
  return()
endif()
add_library(headrace::arrow INTERFACE IMPORTED GLOBAL)

if(HEADRACE_PYARROW_PYTHON)
  execute_process(
    COMMAND "${HEADRACE_PYARROW_PYTHON}" -c [[
import pyarrow as pa
arrow = pa.cpp_build_info
print(arrow.version, arrow.so_version, pa.get_include(), *pa.get_library_dirs(), sep=";")]]
    OUTPUT_VARIABLE _pyarrow OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT _pyarrow HEADRACE_ARROW_VERSION _so_version HEADRACE_ARROW_INCLUDE)
  foreach(_name parquet arrow)
    # Wheels have the versioned names only.
    unset(_library)
    find_file(_library "lib${_name}.so.${_so_version}" PATHS ${_pyarrow} NO_DEFAULT_PATH NO_CACHE
              REQUIRED)
    target_link_libraries(headrace::arrow INTERFACE "${_library}")
  endforeach()
else()
  find_package(Parquet REQUIRED)
  set(HEADRACE_ARROW_VERSION "${Parquet_VERSION}")
  get_target_property(HEADRACE_ARROW_INCLUDE Arrow::arrow_shared INTERFACE_INCLUDE_DIRECTORIES)
  target_link_libraries(headrace::arrow INTERFACE Parquet::parquet_shared Arrow::arrow_shared)
endif()

if(HEADRACE_ARROW_VERSION VERSION_LESS 23)
  message(FATAL_ERROR "Headrace needs Arrow 23 or later, but found ${HEADRACE_ARROW_VERSION}.")
endif()
target_include_directories(headrace::arrow INTERFACE ${HEADRACE_ARROW_INCLUDE})
