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

    std::size_t num_rows() const { return rows.empty() ? values.size() : rows.size(); }
    Row row(std::size_t index) const { return rows.empty() ? Row{index, 1, false} : rows[index]; }
    /// Makes a row of the values from `first` on.
    void end_row(std::size_t first, bool is_list);

    std::vector<Value> values;
    /// Empty unless some row is a list.
    std::vector<Row> rows{};
  };

  /// Every field must have a Coercion. Throws ConfigError.
  explicit RequestBuilder(std::vector<Field> fields);

  const std::vector<Field>& fields() const { return fields_; }

  /// `inputs` has `rows` rows for each field. Throws DataError, which names the column and the row,
  /// counted from `first_row`.
  Batch build(std::span<const Input> inputs, std::size_t rows, std::size_t first_row) const;
  /// The values of one column of that batch, sooner, and with no record of which were null. Without
  /// a `first_row`, the input is a request's context.
  Column convert(std::size_t field, const Input& input, std::optional<std::size_t> first_row) const;

 private:
  Column convert_each(std::size_t field, const Input& input,
                      std::optional<std::size_t> first_row) const;

  std::vector<Field> fields_;
  std::vector<Coercer> coercers_;
  std::shared_ptr<const Batch::Schema> schema_;
};

/// How an error starts that is about a value of a request: in a row, or else in the context.
std::string locate_value(const Field& field, std::optional<std::size_t> first_row, std::size_t row);

}  // namespace headrace
