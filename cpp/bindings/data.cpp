#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/interrupt.h"
#include "headrace/base/error.h"
#include "headrace/data/dataset.h"
#include "headrace/data/detail/full_shuffle.h"
#include "headrace/data/detail/shuffled_copy.h"

namespace headrace::bindings {
namespace {

nb::dlpack::dtype array_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = is_signed(dtype) || is_time(dtype) ? Code::Int : Code::UInt;
  if (is_float(dtype)) code = Code::Float;
  if (dtype == DType::kBool) code = Code::Bool;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

// The batches of a block do not overlap, so each may be given out as writable.
NumPy borrow(const BatchColumn& column, std::span<const std::byte> bytes, DType dtype) {
  return {const_cast<std::byte*>(bytes.data()),  // NOLINT(cppcoreguidelines-pro-type-const-cast)
          {bytes.size() / size_of(dtype)},
          make_owner(column.owner),
          {},
          array_type(dtype)};
}

nb::list to_strings(const BatchColumn& column, const ColumnType& type) {
  const std::vector<std::int64_t>& offsets = column.offsets.back();
  nb::list strings;
  for (std::size_t i = 0; i + 1 < offsets.size(); ++i) {
    const char* start = column.values<char>().data() + offsets[i];
    const Py_ssize_t size = offsets[i + 1] - offsets[i];
    const nb::object string =
        nb::steal(type.dtype == DType::kText ? PyUnicode_DecodeUTF8(start, size, nullptr)
                                             : PyBytes_FromStringAndSize(start, size));
    if (!string.is_valid()) {
      if (PyErr_ExceptionMatches(PyExc_UnicodeDecodeError) == 0) throw nb::python_error();
      PyErr_Clear();
      throw DataError("column \"", type.name, "\" holds text that is not UTF-8. Read it with ",
                      "dtype=\"bytes\" or hash=True.");
    }
    strings.append(string);
  }
  return strings;
}

// The values as an array, or as a list if they are strings; and the offsets of the lists.
std::pair<nb::object, std::vector<NumPy>> to_python(const Batch& batch, std::size_t index) {
  const ColumnType& type = batch.schema().at(index);
  BatchColumn column = batch.column(index);
  nb::object values = is_bytes(type.dtype) ? to_strings(column, type)
                                           : nb::cast(borrow(column, column.bytes, type.dtype));
  std::vector<NumPy> offsets;
  for (int level = 0; !type.length && level < type.depth; ++level) {
    offsets.push_back(to_numpy(std::move(column.offsets[static_cast<std::size_t>(level)])));
  }
  return {std::move(values), std::move(offsets)};
}

nb::str name_of_column(const ColumnType& type) {
  PyObject* name = PyUnicode_DecodeUTF8(type.name.data(), std::ssize(type.name), nullptr);
  if (name != nullptr) return nb::steal<nb::str>(name);
  PyErr_Clear();
  throw DataError("the name of the column \"", type.name, "\" is not UTF-8. Is a file damaged?");
}

std::optional<NumPy> validity(const Batch& batch, std::size_t index) {
  const BatchColumn column = batch.column(index);
  if (column.valid.empty()) return std::nullopt;
  return borrow(column, std::as_bytes(column.valid), DType::kBool);
}

std::optional<Batch> next_batch(Epoch& epoch) {
  // Giving up the GIL when there is no need can cost a whole time slice to get it back.
  if (epoch.wait(std::chrono::milliseconds(0))) return epoch.next();
  while (true) {
    {
      const GilReleased release;
      if (epoch.wait(std::chrono::milliseconds(50))) return epoch.next();
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

}  // namespace

void bind_data(nb::module_& module) {
  nb::class_<ColumnType>(module, "ColumnType")
      .def_prop_ro("name", name_of_column)
      .def_prop_ro("dtype", [](const ColumnType& type) { return name_of(type.dtype); })
      .def_ro("depth", &ColumnType::depth)
      .def_ro("length", &ColumnType::length);
  nb::class_<Batch>(module, "Batch")
      .def_prop_ro("num_rows", &Batch::num_rows)
      .def_prop_ro("schema", [](const Batch& batch) { return batch.schema(); })
      .def("column", to_python,
           nb::sig("def column(self, index: int, /) -> tuple[typing.Any, list[typing.Any]]"))
      .def_prop_ro("first_row", &Batch::first_row)
      .def("whole_column",
           [](const Batch& batch, std::size_t index) {
             const BatchColumn column = batch.column(index);
             return borrow(column, column.owner->values.as<std::byte>(),
                           batch.schema()[index].dtype);
           })
      .def("validity", validity);
  nb::class_<Epoch>(module, "Epoch")
      .def("next", next_batch)
      .def_prop_ro("decoded_rows", &Epoch::decoded_rows);
  nb::class_<Dataset>(module, "Dataset")
      .def_prop_ro("schema", [](const Dataset& dataset) { return dataset.schema(); })
      .def_prop_ro("num_rows", &Dataset::num_rows)
      .def_prop_ro("num_steps", &Dataset::num_steps)
      .def_prop_ro("block_steps", &Dataset::block_steps)
      .def_prop_ro("lanes", &Dataset::lanes)
      .def_prop_ro("fingerprint", &Dataset::fingerprint)
      .def(
          "read",
          [](const Dataset& dataset, std::int64_t epoch, std::int64_t step,
             std::int64_t block_steps,
             std::optional<int> lanes) { return dataset.read({epoch, step, block_steps, lanes}); },
          nb::arg("epoch"), nb::arg("step"), nb::arg("block_steps"), nb::arg("lanes") = nb::none(),
          WithoutGil());
  module.def("write_shuffled_copy", [](const Dataset& source, const std::string& folder,
                                       int descriptor, const DatasetOptions& options) {
    interruptibly([&](const std::function<void()>& check) {
      write_shuffled_copy(source, ScratchFile(folder, descriptor), options, check);
    });
  });
  module.def("open_shuffled_copy", [](const Dataset& source, const std::string& folder,
                                      int descriptor, const DatasetOptions& options) {
    return open_shuffled_copy(source, std::make_shared<ScratchFile>(folder, descriptor), options);
  });
}

}  // namespace headrace::bindings
