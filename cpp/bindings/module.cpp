#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <exception>
#include <string>
#include <vector>

#include "bindings/bindings.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/near_names.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/io/detail/store_uri.h"

namespace headrace::bindings {
namespace {

// The classes are Python's, so that they can be caught and pickled like any other. Messages can
// quote damaged files, and so need not be valid UTF-8.
void raise(const char* class_name, const Error& error) {
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
      error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
  const nb::object type = nb::module_::import_("headrace._errors").attr(class_name);
  PyErr_SetObject(type.ptr(), message.ptr());
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const ColumnCountError& error) {
    raise("ColumnCountError", error);
  } catch (const DataError& error) {
    raise(is_outage(error.what()) ? "StoreError" : "DataError", error);
  } catch (const ConfigError& error) {
    raise("ConfigError", error);
  } catch (const CheckpointError& error) {
    raise("CheckpointError", error);
  } catch (const CapacityError& error) {
    raise("CapacityError", error);
  } catch (const Error& error) {
    raise("Error", error);
  }
}

void bind(nb::module_& module) {
  // Daemon threads and tracebacks can hold objects until after the interpreter has counted them.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.def("isa", [] { return name_of(active_isa()); });
  module.def("default_threads", [] { return resolve_threads(std::nullopt); });
  module.def("borrow_team", [](std::uintptr_t parallel, std::uintptr_t max_threads) {
    borrow_team(std::bit_cast<OpenMp>(std::array{parallel, max_threads}));
  });
  module.def("hash_text",
             [](const nb::bytes& text) { return hash_text({text.c_str(), text.size()}); });
  module.def("is_outage", is_outage);
  module.def("suggest", [](std::string_view name, const std::vector<std::string>& known) {
    return suggest(name, known);
  });
  bind_data(module);
  bind_sources(module);
  bind_features(module);
  bind_tables(module);
  bind_exchange(module);
  bind_table_files(module);
  bind_device(module);
  bind_dense(module);
  bind_metrics(module);
  bind_serving(module);
}

}  // namespace
}  // namespace headrace::bindings

NB_MODULE(_core, module) { headrace::bindings::bind(module); }  // NOLINT
