# Gives two modules the headers of nlohmann/json: those of the Python package that a pip
# build installs, else the system's, else a download. No installed header includes them.
if(HEADRACE_PYARROW_PYTHON)
  execute_process(
    COMMAND "${HEADRACE_PYARROW_PYTHON}" -c "import nlohmann_json; print(nlohmann_json.__path__[0])"
    OUTPUT_VARIABLE json_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

if(json_package)
  set(json_include "${json_package}/include")
else()
  find_package(nlohmann_json 3.11 QUIET)
  if(NOT nlohmann_json_FOUND)
    include(FetchContent)
    FetchContent_Declare(
      nlohmann_json URL https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz
      URL_HASH SHA256=42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa)
    FetchContent_MakeAvailable(nlohmann_json)
  endif()
  get_target_property(json_include nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
endif()
target_include_directories(headrace_checkpoint SYSTEM PRIVATE ${json_include})
target_include_directories(headrace_serving SYSTEM PRIVATE ${json_include})

# A manifest is small, and the library's templates are slow to optimize.
set_source_files_properties(cpp/headrace/checkpoint/detail/table_manifest.cpp
                            TARGET_DIRECTORY headrace_checkpoint PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(cpp/headrace/serving/detail/export_schema.cpp
                            TARGET_DIRECTORY headrace_serving PROPERTIES COMPILE_OPTIONS -O1)
