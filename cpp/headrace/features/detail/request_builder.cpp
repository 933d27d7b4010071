#include "headrace/features/detail/request_builder.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/column/detail/cast.h"

namespace headrace {

RequestBuilder::RequestBuilder(std::vector<Field> fields) : fields_(std::move(fields)) {
  Batch::Schema types;
  for (const Field& field : fields_) {
    if (!field.coercion) throw ConfigError("field \"", field.name, "\" has no coercion.");
    types.push_back(coercers_.emplace_back(field, true).result().type);
    types.back().name = field.name;
  }
  schema_ = std::make_shared<const Batch::Schema>(std::move(types));
}

Batch RequestBuilder::build(std::span<const Input> inputs, std::size_t rows,
                            std::size_t first_row) const {
  if (inputs.size() != fields_.size() || std::ranges::any_of(inputs, [rows](const Input& input) {
        return input.rows.size() != rows;
      })) {
    throw ConfigError("a request needs ", rows, " rows for each of ", fields_.size(), " fields.");
  }
  auto columns = std::make_shared<Batch::Columns>();
  for (std::size_t i = 0; i < inputs.size(); ++i)
    columns->push_back(std::make_shared<Column>(convert(i, inputs[i], first_row)));
  return {schema_, std::move(columns), 0, rows};
}

Column RequestBuilder::convert(std::size_t field, const Input& input,
                               std::optional<std::size_t> first_row) const {
  const Coercer& coercer = coercers_[field];
  const ColumnType& type = coercer.result().type;
  Column column(type.dtype, type.depth);
  column.values.reserve(input.values.size() * size_of(type.dtype));
  const bool among_lists = std::ranges::any_of(input.rows, &Input::Row::is_list);
  try {
    for (const Input::Row row : input.rows) {
      if (row.is_list) {
        coercer.append_list(std::span(input.values).subspan(row.first, row.count), column);
      } else {
        coercer.append_row(input.values[row.first], among_lists, column);
      }
    }
  } catch (const CastFailure& failure) {
    throw DataError(locate_value(fields_[field], first_row, column.rows), failure.value);
  }
  return column;
}

std::string locate_value(const Field& field, std::optional<std::size_t> first_row,
                         std::size_t row) {
  return "column \"" + field.column.value_or(field.name) + "\", " +
         (first_row ? "row " + std::to_string(*first_row + row) : "in the context") + ": ";
}

}  // namespace headrace
