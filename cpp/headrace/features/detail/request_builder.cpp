#include "headrace/features/detail/request_builder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/error.h"
#include "headrace/column/detail/cast.h"
#include "headrace/data/detail/validate.h"

namespace headrace {
namespace {

// Converts the commonest values of a field of single values as its Coercer does, in a few
// instructions each: nulls, numbers, integer ids and text to be hashed.
class PlainValues {
 public:
  PlainValues(const Field& field, std::int64_t fill) : fill_(fill) {
    const Coercion rule = field.coercion.value_or(Coercion{});
    const bool is_id = rule.kind == Coercion::Kind::kId;
    is_number_ = rule.kind == Coercion::Kind::kNumber;
    hashes_text_ = is_id && field.hash && !rule.round && !rule.verbatim;
    keeps_integers_ = is_id && !field.hash && !rule.round;
    rounds_ = is_id && rule.round && !rule.verbatim;
    // Every integer in this range is a double too.
    lowest_ = std::max(rule.minimum, -0x1p52);
    highest_ = std::min(rule.maximum, 0x1p52);
  }

  // Returns false if the value is for the Coercer.
  bool convert(const Value& value, std::int64_t& bits) const {
    if (const auto* whole = std::get_if<std::int64_t>(&value)) {
      const auto number = static_cast<double>(*whole);
      bits = is_number_ ? std::bit_cast<std::int64_t>(number) : *whole;
      return is_number_ || keeps_integers_ || (rounds_ && number >= lowest_ && number <= highest_);
    }
    if (const auto* text = std::get_if<std::string_view>(&value)) {
      if (!hashes_text_) return false;
      const std::string_view canonical = canonical_text(*text);
      bits = canonical.empty() ? fill_ : static_cast<std::int64_t>(hash_text(canonical));
      return true;
    }
    if (const auto* number = std::get_if<double>(&value)) {
      if (rounds_ && *number >= lowest_ && *number <= highest_) {
        bits = static_cast<std::int64_t>(*number);
        return static_cast<double>(bits) == *number;
      }
      bits = std::isnan(*number) ? fill_ : std::bit_cast<std::int64_t>(*number);
      return is_number_ || std::isnan(*number);
    }
    bits = fill_;
    return std::holds_alternative<std::monostate>(value);
  }

 private:
  std::int64_t fill_;
  bool is_number_;
  bool hashes_text_;
  bool keeps_integers_;
  bool rounds_;
  double lowest_;
  double highest_;
};

}  // namespace

void RequestBuilder::Input::end_row(std::size_t first, bool is_list) {
  if (rows.empty() && !is_list) return;
  if (rows.empty()) {
    for (std::size_t index = 0; index < first; ++index) rows.push_back({index, 1, false});
  }
  rows.push_back({first, values.size() - first, is_list});
}

RequestBuilder::RequestBuilder(std::vector<Field> fields) : fields_(std::move(fields)) {
  Batch::Schema types;
  for (const Field& field : fields_) {
    if (!field.coercion) throw ConfigError("field \"", field.name, "\" has no coercion.");
    validate(field);
    types.push_back(coercers_.emplace_back(field, true).result().type);
    types.back().name = field.name;
  }
  schema_ = std::make_shared<const Batch::Schema>(std::move(types));
}

Batch RequestBuilder::build(std::span<const Input> inputs, std::size_t rows,
                            std::size_t first_row) const {
  if (inputs.size() != fields_.size() || std::ranges::any_of(inputs, [rows](const Input& input) {
        return input.num_rows() != rows;
      })) {
    throw ConfigError("a request needs ", rows, " rows for each of ", fields_.size(), " fields.");
  }
  auto columns = std::make_shared<Batch::Columns>();
  for (std::size_t i = 0; i < inputs.size(); ++i)
    columns->push_back(std::make_shared<Column>(convert_each(i, inputs[i], first_row)));
  return {schema_, std::move(columns), 0, rows};
}

Column RequestBuilder::convert(std::size_t field, const Input& input,
                               std::optional<std::size_t> first_row) const {
  const ColumnRequest& result = coercers_[field].result();
  if (result.type.depth > 0 || !input.rows.empty()) return convert_each(field, input, first_row);
  Column column(result.type.dtype, 0);
  column.rows = input.values.size();
  auto* bits = column.values.extend<std::int64_t>(column.rows);
  const auto fill = load_unaligned<std::int64_t>(result.fill.data());
  const PlainValues plain(fields_[field], fill);
  Column other(result.type.dtype, 0);
  for (std::size_t row = 0; row < column.rows; ++row) {
    if (plain.convert(input.values[row], bits[row])) continue;
    try {
      coercers_[field].append_row(input.values[row], false, other);
    } catch (const CastFailure& failure) {
      throw DataError(locate_value(fields_[field], first_row, row), failure.value);
    }
    bits[row] = other.values.as<std::int64_t>().back();
  }
  return column;
}

Column RequestBuilder::convert_each(std::size_t field, const Input& input,
                                    std::optional<std::size_t> first_row) const {
  const Coercer& coercer = coercers_[field];
  const ColumnType& type = coercer.result().type;
  Column column(type.dtype, type.depth);
  column.values.reserve(input.values.size() * size_of(type.dtype));
  const bool among_lists = !input.rows.empty();
  try {
    for (std::size_t index = 0; index < input.num_rows(); ++index) {
      const Input::Row row = input.row(index);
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
