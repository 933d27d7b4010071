#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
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
  /// Nothing unless it is a plain NumPy array of numbers, with one or two dimensions.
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

  /// Reads `rows` rows from `first_row` on. Without a `first_row`, the column is the context's.
  RequestBuilder::Input read(const Field& field, const RequestColumn& column,
                             std::optional<std::size_t> first_row, std::size_t rows);

 private:
  // Returns whether it was a list.
  bool add(nb::handle cell, int depth, std::vector<Value>& values);
  bool add_other(nb::handle cell, int depth, std::vector<Value>& values);
  bool add_array_row(const NumberArray& array, std::size_t row, std::vector<Value>& values);
  Value integer(nb::handle cell);
  Value text(nb::handle cell);
  Value element(const NumberArray& array, std::size_t row, std::size_t column);
  Value narrow_float(float number);

  nb::handle to_plain_;
  // Of the field that is being read.
  bool stored_units_ = false;
  std::vector<nb::object> held_;
  std::deque<std::string> texts_;
};

}  // namespace headrace::bindings
