#include "headrace/data/detail/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>
#include <vector>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/column/detail/append.h"
#include "headrace/column/detail/parse_text.h"

namespace headrace {
namespace {

std::optional<std::int64_t> parse_time(std::string_view text, const TextType& type) {
  const DType unit = type.dtype;
  std::optional<Moment> moment = parse_moment(text);
  if (!moment && type.takes_formats)
    moment = type.order ? read_date(text).in(*type.order) : read_date(text).unambiguous();
  if (!moment || moment->nanoseconds % nanoseconds_in(unit) != 0) return std::nullopt;
  const __int128_t count = moment->nanoseconds / nanoseconds_in(unit);
  if (count < INT64_MIN || count > INT64_MAX) return std::nullopt;
  return static_cast<std::int64_t>(count);
}

std::optional<std::int64_t> parse_number(std::string_view text, const TextType& type) {
  const auto bits = [](auto value) {
    return value ? std::optional(std::bit_cast<std::int64_t>(*value)) : std::nullopt;
  };
  if (type.dtype == DType::kFloat64) return bits(parse_float(text, type.decimal));
  if (type.dtype == DType::kUInt64) return bits(parse_uint64(text, type.decimal));
  if (const auto value = parse_int64(text, type.decimal)) return value;
  if (const auto flag = parse_bool(text)) return *flag ? 1 : 0;
  return std::nullopt;
}

// The bits of the value, as `type.dtype`, which has 8 bytes.
std::optional<std::int64_t> parse(std::string_view text, const TextType& type) {
  if (is_time(type.dtype)) return parse_time(text, type);
  const std::optional<std::int64_t> bits = parse_number(text, type);
  if (bits || !type.takes_formats) return bits;
  const std::optional<BareNumber> bare = strip_number_format(text);
  return bare ? parse_number(bare->text, type) : std::nullopt;
}

}  // namespace

void append_numbers(DType from, const void* values, std::size_t count,
                    std::span<const std::uint8_t> valid, const ColumnRequest& request,
                    Column& column) {
  if (count == 0) return;
  std::byte* out = column.values.extend(count * size_of(column.dtype));
  if (from == column.dtype) {
    std::memcpy(out, values, count * size_of(from));
  } else {
    // The copy is also aligned, which foreign arrays need not be.
    Buffer cleared;
    std::memcpy(cleared.reset(count * size_of(from)), values, count * size_of(from));
    fill_nulls(valid, std::string(size_of(from), '\0'), cleared.data());
    cast(from, cleared.data(), count, column.dtype, out);
  }
  fill_nulls(valid, request.fill, out);
}

void append_texts(std::span<std::string_view> texts, std::span<const std::uint8_t> valid,
                  const ColumnRequest& request, Column& column) {
  if (request.hash) {
    auto* hashes = column.values.extend<std::int64_t>(texts.size());
    // A hash branches on the length. A null borrows the text before it, so that this is predicted.
    for (std::size_t i = 1, last = 0; i < valid.size(); ++i) {
      last = std::max(last, i * valid[i]);
      texts[i] = texts[last];
    }
    request.hasher(texts, hashes);
    fill_nulls(valid, request.fill, hashes);
    return;
  }
  for (std::size_t i = 0; i < valid.size(); ++i) {
    if (valid[i] == 0) texts[i] = request.fill;
  }
  append_strings(texts, column);
}

void append_parsed(std::span<std::string_view> texts, std::span<std::uint8_t> valid, TextType known,
                   const ColumnRequest& request, Column& column) {
  if (request.hash || is_bytes(column.dtype)) {
    append_texts(texts, valid, request, column);
    return;
  }
  if (is_bytes(known.dtype)) known.dtype = is_float(column.dtype) ? DType::kFloat64 : column.dtype;
  if (size_of(known.dtype) < 8) known.dtype = DType::kInt64;
  std::vector<std::int64_t> values(texts.size());
  const bool tries_digits = known.has_slack && known.dtype == DType::kInt64;
  for (std::size_t i = 0; i < texts.size(); ++i) {
    const std::int64_t digits = tries_digits ? parse_few_digits(texts[i]) : -1;
    values[i] = digits;
    // One branch for both, because nulls cannot be predicted.
    if ((digits & -std::int64_t{valid[i]}) >= 0) continue;
    const std::string_view text = trim_spaces(texts[i]);
    if (const std::optional<std::int64_t> value = parse(text, known)) {
      values[i] = *value;
    } else if (is_missing_marker(text)) {
      valid[i] = 0;
    } else {
      constexpr std::size_t kShown = 40;
      throw CastFailure{i, "the text \"" + std::string(text.substr(0, kShown)) + "\" (str)"};
    }
  }
  append_numbers(known.dtype, values.data(), values.size(), valid, request, column);
}

DataError does_not_fit(const std::string& where, const CastFailure& failure, DType dtype) {
  return DataError(where, ": ", failure.value, " does not fit ", name_of(dtype),
                   ". Give the field a dtype= that holds it.");
}

}  // namespace headrace
