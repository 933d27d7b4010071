#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/column/batch.h"
#include "headrace/data/detail/coercer.h"

namespace headrace {

/// Makes the batch that a Dataset would give for some fields, from the values of a request.
/// It never changes, and any number of threads may use it.
class RequestBuilder {
 public:
  /// One column of a request. Its text must stay alive during build().
  struct Input {
    /// A row's values. A row that is no list has one.
    struct Row {
      std::size_t first;
      std::size_t count;
      bool is_list;
    };

    std::vector<Value> values;
    std::vector<Row> rows;
  };

  /// Every field must have a Coercion. Throws ConfigError.
  explicit RequestBuilder(std::vector<Field> fields);

  const std::vector<Field>& fields() const { return fields_; }

  /// `inputs` has `rows` rows for each field. Throws DataError, which names the column and the row,
  /// counted from `first_row`.
  Batch build(std::span<const Input> inputs, std::size_t rows, std::size_t first_row) const;
  /// One column of that batch. Without a `first_row`, the input is a request's context.
  Column convert(std::size_t field, const Input& input, std::optional<std::size_t> first_row) const;

 private:
  std::vector<Field> fields_;
  std::vector<Coercer> coercers_;
  std::shared_ptr<const Batch::Schema> schema_;
};

/// How an error starts that is about a value of a request: in a row, or else in the context.
std::string locate_value(const Field& field, std::optional<std::size_t> first_row, std::size_t row);

}  // namespace headrace
