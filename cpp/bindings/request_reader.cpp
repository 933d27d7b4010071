#include "bindings/request_reader.h"

#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/error.h"

namespace headrace::bindings {
namespace {

nb::handle ndarray_type() {
  // The GIL guards this. An initializer's own lock could deadlock with it during the import.
  static nb::handle type;
  if (!type.is_valid()) type = nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  return type;
}

}  // namespace

/// A borrowed NumPy array of numbers in the machine's byte order, with one or two dimensions.
class NumberArray {
 public:
  /// Any other object gives one that is not valid. So does a subclass, such as a masked array.
  explicit NumberArray(nb::handle object) {
    if (!object.type().is(ndarray_type())) return;
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_RECORDS_RO) != 0) {
      // Arrays of times have no buffer.
      PyErr_Clear();
      view_ = {};
      return;
    }
    const std::string_view format = view_.format;
    is_valid_ = (view_.ndim == 1 || view_.ndim == 2) && format.size() == 1 &&
                format.find_first_of("?bBhHiIlLqQfd") == 0;
  }
  NumberArray(const NumberArray&) = delete;
  NumberArray& operator=(const NumberArray&) = delete;
  ~NumberArray() { PyBuffer_Release(&view_); }

  bool is_valid() const { return is_valid_; }
  /// Whether it is a plain array of Python objects or of text, which is not valid.
  bool holds_objects() const {
    return view_.ndim > 0 &&
           (view_.format == std::string_view("O") || std::string_view(view_.format).ends_with('w'));
  }
  /// The type's letter, as in Python's struct module.
  char format() const { return view_.format[0]; }
  bool has_lists() const { return view_.ndim == 2; }
  std::size_t rows() const { return static_cast<std::size_t>(view_.shape[0]); }
  std::size_t width() const { return has_lists() ? static_cast<std::size_t>(view_.shape[1]) : 1; }

  template <class T>
  T at(std::size_t row, std::size_t column) const {
    const char* start =
        static_cast<const char*>(view_.buf) + static_cast<Py_ssize_t>(row) * view_.strides[0];
    return load_unaligned<T>(
        has_lists() ? start + static_cast<Py_ssize_t>(column) * view_.strides[1] : start);
  }

 private:
  Py_buffer view_{};
  bool is_valid_ = false;
};

std::optional<RequestColumn> RequestColumn::of_array(nb::handle array) {
  RequestColumn column;
  column.array_ = std::make_shared<const NumberArray>(array);
  if (column.array_->is_valid()) return column;
  if (!column.array_->holds_objects()) return std::nullopt;
  return RequestColumn(nb::cast<nb::list>(array.attr("tolist")()));
}

std::size_t RequestColumn::size() const {
  return array_ ? array_->rows() : static_cast<std::size_t>(PyList_Size(cells_.ptr()));
}

[[gnu::flatten]] RequestReader::~RequestReader() {
  for (PyObject* object : held_) Py_DECREF(object);
}

PyObject* RequestReader::hold(nb::handle object) {
  held_.push_back(object.ptr());
  return Py_NewRef(object.ptr());
}

RequestBuilder::Input RequestReader::read(const Field& field, const RequestColumn& column,
                                          std::optional<std::size_t> first_row, std::size_t rows) {
  stored_units_ = field.coercion && field.coercion->stored_units;
  RequestBuilder::Input input;
  input.values.reserve(rows);
  const std::size_t start = first_row.value_or(0);
  const std::size_t end = start + rows;
  std::size_t row = start;
  try {
    if (!column.array_ && end <= column.size())
      row += add_plain(column.cells_, start, end, input.values);
    for (; row < end; ++row) {
      // Other threads run between the batches of a request, and during a call of `to_plain`.
      if (row >= column.size()) throw DataError("the list was shortened during the call.");
      const std::size_t first = input.values.size();
      const bool is_list =
          column.array_ ? add_array_row(*column.array_, row, input.values)
                        : add(PyList_GetItem(column.cells_.ptr(), static_cast<Py_ssize_t>(row)), 0,
                              input.values);
      input.end_row(first, is_list);
    }
  } catch (const DataError& error) {
    throw DataError(locate_value(field, first_row, row - start), error.what());
  }
  return input;
}

// Most columns hold only nulls, text, integers and floats. Reading those runs no Python code, so
// the list cannot change meanwhile.
[[gnu::flatten]] std::size_t RequestReader::add_plain(nb::handle list, std::size_t start,
                                                      std::size_t end, std::vector<Value>& values) {
  for (std::size_t row = start; row < end; ++row) {
    PyObject* cell = PyList_GetItem(list.ptr(), static_cast<Py_ssize_t>(row));
    if (PyUnicode_CheckExact(cell)) {
      Py_ssize_t size = 0;
      const char* data = PyUnicode_AsUTF8AndSize(cell, &size);
      if (data == nullptr) {
        PyErr_Clear();
        break;
      }
      hold(cell);
      values.emplace_back(std::in_place_type<std::string_view>, data,
                          static_cast<std::size_t>(size));
    } else if (PyLong_CheckExact(cell)) {
      int overflow = 0;
      const std::int64_t whole = PyLong_AsLongLongAndOverflow(cell, &overflow);
      if (overflow != 0) break;
      values.emplace_back(whole);
    } else if (PyFloat_CheckExact(cell)) {
      values.emplace_back(PyFloat_AsDouble(cell));
    } else if (cell == Py_None) {
      values.emplace_back();
    } else {
      break;
    }
  }
  return values.size();
}

bool RequestReader::add(nb::handle cell, int depth, std::vector<Value>& values) {
  PyObject* object = cell.ptr();
  if (cell.is_none()) {
    values.emplace_back();
  } else if (PyUnicode_Check(object)) {
    values.emplace_back(text(cell));
  } else if (PyBool_Check(object)) {
    values.emplace_back(object == Py_True);
  } else if (PyLong_Check(object)) {
    add_integer(cell, values);
  } else if (PyFloat_Check(object)) {
    values.emplace_back(PyFloat_AsDouble(object));
  } else {
    return add_other(hold(cell), depth, values);
  }
  return false;
}

bool RequestReader::add_other(nb::handle cell, int depth, std::vector<Value>& values) {
  PyObject* object = cell.ptr();
  if (PyBytes_Check(object)) {
    const auto bytes = nb::borrow<nb::bytes>(cell);
    values.emplace_back(std::string_view(bytes.c_str(), bytes.size()));
    return false;
  }
  if (PyList_Check(object) || PyTuple_Check(object)) {
    if (depth >= kMaxDepth) throw DataError("its lists nest more than ", kMaxDepth, " deep.");
    const auto item = PyList_Check(object) ? PyList_GetItem : PyTuple_GetItem;
    for (Py_ssize_t i = 0; i < Py_SIZE(object); ++i) add(item(object, i), depth + 1, values);
    return true;
  }
  if (const NumberArray array(cell); array.is_valid() && !array.has_lists() && depth == 0) {
    for (std::size_t i = 0; i < array.rows(); ++i) add_element(array, i, 0, values);
    return true;
  }
  const nb::object plain = to_plain_(cell, stored_units_);
  if (plain.type().is(cell.type())) {
    throw DataError("expected a value or a list, but found a ", nb::type_name(cell.type()).c_str(),
                    ".");
  }
  return add(plain, depth, values);
}

bool RequestReader::add_array_row(const NumberArray& array, std::size_t row,
                                  std::vector<Value>& values) {
  if (!array.has_lists() && array.format() == 'f') {
    values.push_back(narrow_float(array.at<float>(row, 0)));
    return false;
  }
  for (std::size_t i = 0; i < array.width(); ++i) add_element(array, row, i, values);
  return array.has_lists();
}

// One that fits no 64 bits goes by its digits, as in a text file.
void RequestReader::add_integer(nb::handle cell, std::vector<Value>& values) {
  int overflow = 0;
  const std::int64_t whole = PyLong_AsLongLongAndOverflow(cell.ptr(), &overflow);
  if (overflow == 0) {
    values.emplace_back(whole);
    return;
  }
  const nb::object digits = nb::steal(PyObject_Str(hold(cell)));
  if (!digits.is_valid()) {
    PyErr_Clear();
    throw DataError("the integer has too many digits.");
  }
  values.emplace_back(text(digits));
}

std::string_view RequestReader::text(nb::handle cell) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(cell.ptr(), &size);
  if (data == nullptr) {
    PyErr_Clear();
    throw DataError("the text is not valid Unicode.");
  }
  hold(cell);
  return {data, static_cast<std::size_t>(size)};
}

// Adds the value that the element has after the array's tolist().
void RequestReader::add_element(const NumberArray& array, std::size_t row, std::size_t column,
                                std::vector<Value>& values) {
  static_assert(sizeof(long) == sizeof(std::int64_t));  // NOLINT(google-runtime-int)
  const auto add_as = [&](auto value) { values.emplace_back(value); };
  switch (array.format()) {
    case '?':
      return add_as(array.at<std::uint8_t>(row, column) != 0);
    case 'b':
      return add_as(std::int64_t{array.at<std::int8_t>(row, column)});
    case 'B':
      return add_as(std::int64_t{array.at<std::uint8_t>(row, column)});
    case 'h':
      return add_as(std::int64_t{array.at<std::int16_t>(row, column)});
    case 'H':
      return add_as(std::int64_t{array.at<std::uint16_t>(row, column)});
    case 'i':
      return add_as(std::int64_t{array.at<std::int32_t>(row, column)});
    case 'I':
      return add_as(std::int64_t{array.at<std::uint32_t>(row, column)});
    case 'l':
    case 'q':
      return add_as(array.at<std::int64_t>(row, column));
    case 'f':
      return add_as(double{array.at<float>(row, column)});
    case 'd':
      return add_as(array.at<double>(row, column));
    default:
      const auto number = array.at<std::uint64_t>(row, column);
      if (number <= INT64_MAX) return add_as(static_cast<std::int64_t>(number));
      return add_as(std::string_view(texts_.emplace_back(std::to_string(number))));
  }
}

// A float32 goes by its shortest text, such as 0.1, as `to_plain` has it for a NumPy scalar.
Value RequestReader::narrow_float(float number) {
  if (!std::isfinite(number)) return double{number};
  std::array<char, 32> digits{};
  char* const first = digits.data();
  char* const last = first + digits.size();
  if (std::abs(number) >= 0x1p24F) {
    // In this form, an id that the float is too narrow for is refused.
    char* end = std::to_chars(first, last, double{number}, std::chars_format::scientific, 6).ptr;
    return std::string_view(texts_.emplace_back(first, end));
  }
  double widened = number;
  if (number != std::trunc(number))
    std::from_chars(first, std::to_chars(first, last, number).ptr, widened);
  return widened;
}

}  // namespace headrace::bindings
