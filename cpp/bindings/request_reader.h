#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/bindings.h"
#include "headrace/features/detail/request_builder.h"

// All of this needs the GIL, also to be destroyed.

namespace headrace::bindings {

class NumberArray;

/// One column of a request: a Python value for each row, or a NumPy array of numbers.
class RequestColumn {
 public:
  explicit RequestColumn(nb::list cells) : cells_(std::move(cells)) {}
  /// Nothing unless it is a plain NumPy array of objects, of text, or of numbers in one or two
  /// dimensions.
  static std::optional<RequestColumn> of_array(nb::handle array);

  std::size_t size() const;

 private:
  friend class RequestReader;
  RequestColumn() = default;

  nb::object cells_;
  std::shared_ptr<const NumberArray> array_;
};

/// Reads the Python values of a request. It keeps alive every object whose text it lends.
class RequestReader {
 public:
  /// `to_plain` turns any other object into one of Python's own types, or returns it as it is.
  explicit RequestReader(nb::handle to_plain) : to_plain_(to_plain) {}
  RequestReader(const RequestReader&) = delete;
  RequestReader& operator=(const RequestReader&) = delete;
  ~RequestReader();

  /// Reads `rows` rows from `first_row` on. Without a `first_row`, the column is the context's.
  RequestBuilder::Input read(const Field& field, const RequestColumn& column,
                             std::optional<std::size_t> first_row, std::size_t rows);

 private:
  PyObject* hold(nb::handle object);
  // Fills the empty `values` up to the first cell that is for add(), and returns their number.
  std::size_t add_plain(nb::handle list, std::size_t start, std::size_t end,
                        std::vector<Value>& values);
  // Returns whether it was a list.
  bool add(nb::handle cell, int depth, std::vector<Value>& values);
  bool add_other(nb::handle cell, int depth, std::vector<Value>& values);
  bool add_array_row(const NumberArray& array, std::size_t row, std::vector<Value>& values);
  void add_integer(nb::handle cell, std::vector<Value>& values);
  std::string_view text(nb::handle cell);
  void add_element(const NumberArray& array, std::size_t row, std::size_t column,
                   std::vector<Value>& values);
  Value narrow_float(float number);

  nb::handle to_plain_;
  // Of the field that is being read.
  bool stored_units_ = false;
  // Owned references. Those of nanobind take a call each to release.
  std::vector<PyObject*> held_;
  std::deque<std::string> texts_;
};

}  // namespace headrace::bindings
