#include "headrace/data/detail/coercer.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"
#include "headrace/column/detail/append.h"
#include "headrace/column/detail/cast.h"
#include "headrace/column/detail/formatted_text.h"

namespace headrace {
namespace {

using Kind = Coercion::Kind;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

[[noreturn]] void refuse(const std::string& complaint) { throw CastFailure{0, complaint}; }

std::int64_t hash_of(std::string_view text) { return static_cast<std::int64_t>(hash_text(text)); }

Value value_of(const Scalar& scalar) {
  if (const auto* text = std::get_if<std::string>(&scalar)) return std::string_view(*text);
  return std::visit([](const auto& held) -> Value { return held; }, scalar);
}

// Nothing unless it is a bool or a number.
std::optional<double> as_double(const Value& value) {
  return std::visit(
      []<class T>(const T& held) -> std::optional<double> {
        if constexpr (std::is_arithmetic_v<T>) return static_cast<double>(held);
        return std::nullopt;
      },
      value);
}

// Nothing unless it is a bool or an integer.
std::optional<std::int64_t> as_integer(const Value& value) {
  return std::visit(
      []<class T>(const T& held) -> std::optional<std::int64_t> {
        if constexpr (std::is_integral_v<T>) return static_cast<std::int64_t>(held);
        return std::nullopt;
      },
      value);
}

// Beyond these, neighbouring integers are one float, so the id that was meant is unknown.
void require_exact(const Value& value, double number) {
  const double limit = std::holds_alternative<float>(value) ? 0x1p24 : 0x1p53;
  if (std::abs(number) >= limit && std::isfinite(number)) {
    refuse("the id " + show(value) + " is a float too large to have kept all its digits. Save " +
           "ids as integers or text.");
  }
}

// A Unix time in any unit, told by its size, or a date such as 20261231.
double number_to_seconds(double number) {
  if (number >= 1e7 && number < 1e8 && number == std::trunc(number)) {
    const auto digits = static_cast<int>(number);
    const auto date = std::chrono::year(digits / 10000) / (digits / 100 % 100) / (digits % 100);
    if (date.ok())
      return Timestamp{std::chrono::sys_days(date).time_since_epoch().count(), DType::kDate}
          .seconds();
  }
  for (int unit = 0; unit < 3 && std::abs(number) >= 1e11; ++unit) number /= 1000;
  return std::floor(number);
}

void end_list(bool valid, Column& out) {
  *out.offsets[0].extend<std::int64_t>(1) =
      static_cast<std::int64_t>(out.values.size() / size_of(out.dtype));
  const std::uint8_t flag = valid ? 1 : 0;
  append_validity({&flag, 1}, out);
}

// Drops all but the last `kept` of the ids that were added since the last list ended.
void keep_last(std::optional<std::int64_t> kept, Column& out) {
  const auto start = static_cast<std::size_t>(out.offsets[0].as<std::int64_t>().back());
  const auto ids = out.values.as<std::int64_t>().subspan(start);
  if (!kept || std::ssize(ids) <= *kept) return;
  std::copy(ids.end() - *kept, ids.end(), ids.begin());
  out.values.resize((start + static_cast<std::size_t>(*kept)) * sizeof(std::int64_t));
}

}  // namespace

Coercer::Coercer(Field field, bool any_lists) : field_(std::move(field)) {
  if (!(rule().minimum <= rule().maximum))
    throw ConfigError("feature \"", field_.name, "\" has a minimum above its maximum.");
  const Kind kind = rule().kind;
  const bool lists =
      kind == Kind::kVector || (kind == Kind::kId && rule().list.value_or(any_lists));
  const DType dtype = kind == Kind::kId       ? DType::kInt64
                      : kind == Kind::kVector ? DType::kFloat32
                                              : DType::kFloat64;
  fill_ = kind == Kind::kId ? kMissingId : std::bit_cast<std::int64_t>(kNaN);
  if (field_.default_value) {
    const Value given = value_of(*field_.default_value);
    try {
      const std::optional<std::int64_t> id = as_integer(given);
      fill_ = kind == Kind::kId && rule().verbatim && id ? *id : convert(given).value_or(fill_);
    } catch (const CastFailure& failure) {
      throw ConfigError("the default of \"", field_.name, "\": ", failure.value);
    }
  }
  result_ = {{field_.column.value_or(field_.name), dtype, lists ? 1 : 0, field_.length},
             false,
             std::string(size_of(dtype), '\0')};
  if (kind == Kind::kVector) {
    const auto element = static_cast<float>(std::bit_cast<double>(fill_));
    std::memcpy(result_.fill.data(), &element, sizeof(element));
  } else {
    std::memcpy(result_.fill.data(), &fill_, sizeof(fill_));
  }
}

ColumnRequest Coercer::request_for(const StoredColumn& stored) const {
  const bool ids = rule().kind == Kind::kId && !rule().round;
  DType dtype = stored.dtype.value_or(DType::kInt64);
  // A type that was guessed from a whole text file must not decide what one of its values means.
  if (stored.guess != Guess::kNone) {
    const bool as_guessed =
        ids ? !field_.hash && !field_.split && dtype == DType::kInt64 && !stored.formatted
            : rule().kind != Kind::kVector;
    if (!as_guessed) dtype = DType::kText;
  }
  const bool same_depth = (stored.depth > 0) == (result_.type.depth > 0);
  ColumnRequest request = request_values(stored, dtype);
  if (!rule().stored_units) request.per_second = stored.per_second;
  if (!ids || !same_depth) return request;
  if (is_bytes(dtype) && (field_.hash || rule().verbatim)) {
    // Readers hash each entry of a dictionary only once.
    request.type.dtype = DType::kInt64;
    request.hash = true;
    request.hasher = rule().verbatim ? hash_texts : hash_canonical_texts;
    const std::int64_t null = rule().verbatim ? fill_ : kMissingId;
    request.fill.assign(reinterpret_cast<const char*>(&null), sizeof(null));
  }
  return request;
}

bool Coercer::is_result(const ColumnRequest& request) const {
  const bool ids = request.hash || (!field_.hash && !rule().round);
  return rule().kind == Kind::kId && ids && request.type.dtype == DType::kInt64 &&
         request.type.depth == 0 && result_.type.depth == 0 && request.fill == result_.fill &&
         request.per_second == 0;
}

void Coercer::append_rows(const ColumnRequest& request, const Column& stored, Column& out) const {
  if (request.per_second > 0) return append_each(request, stored, out);
  const int depth = request.type.depth;
  const bool holds_ids = rule().kind == Kind::kId && stored.dtype == DType::kInt64 &&
                         (request.hash || (!field_.hash && !rule().round));
  if (holds_ids && depth == 0 && result_.type.depth == 0) {
    std::ranges::replace_copy(stored.values.as<std::int64_t>(),
                              out.values.extend<std::int64_t>(stored.rows), kMissingId, fill_);
    append_rows_like(stored, out);
    return;
  }
  if (holds_ids && depth > 0 && result_.type.depth > 0) return append_id_lists(stored, depth, out);
  if (rule().kind == Kind::kNumber && depth == 0 &&
      (is_float(stored.dtype) || is_integer(stored.dtype)))
    return append_numbers(stored, out);

  if (rule().round && !rule().verbatim && depth == 0 && result_.type.depth == 0 &&
      stored.dtype == DType::kInt64) {
    round_integers(stored.values.as<std::int64_t>(), out.values.extend<std::int64_t>(stored.rows));
    return append_rows_like(stored, out);
  }
  append_each(request, stored, out);
}

void Coercer::round_integers(std::span<const std::int64_t> integers, std::int64_t* out) const {
  constexpr std::int64_t kWidestExact = std::int64_t{1} << 53;
  const std::int64_t low = rounded(rule().minimum);
  const std::int64_t high = rounded(rule().maximum);
  const std::int64_t fill = fill_;
  if (low < -kWidestExact || high > kWidestExact) {
    std::ranges::transform(integers, out, [&](std::int64_t x) {
      return x == kMissingId ? fill : rounded(static_cast<double>(x));
    });
    return;
  }
  // No integer in the range would change on its way through a double.
  with_best_isa([=] {
    std::ranges::transform(integers, out, [=](std::int64_t x) {
      const std::int64_t clamped = std::min(std::max(x, low), high);
      return x == kMissingId ? fill : clamped;
    });
  });
}

void Coercer::append_each(const ColumnRequest& request, const Column& stored, Column& out) const {
  const int depth = request.type.depth;
  const auto valid = stored.valid.as<std::uint8_t>();
  std::vector<Value> entries;
  for (std::size_t row = 0; row < stored.rows; ++row) {
    try {
      if (!valid.empty() && valid[row] == 0) {
        append_row({}, depth > 0, out);
      } else if (depth == 0) {
        append_row(value_at(stored, row, request.per_second), false, out);
      } else {
        entries.clear();
        const std::size_t end = first_value_of(stored, 0, depth, row + 1);
        for (std::size_t i = first_value_of(stored, 0, depth, row); i < end; ++i)
          entries.push_back(value_at(stored, i, request.per_second));
        append_list(entries, out);
      }
    } catch (CastFailure& failure) {
      failure.index = row;
      throw;
    }
  }
}

void Coercer::append_id_lists(const Column& stored, int depth, Column& out) const {
  const auto ids = stored.values.as<std::int64_t>();
  const auto starts = stored.offsets[0].as<std::int64_t>();
  // Verbatim text was filled by the reader, and there empty text is an id.
  const bool has_missing =
      !(rule().verbatim && field_.hash) && std::ranges::count(ids, kMissingId) > 0;
  // Of lists of lists, `max_length` counts the inner lists.
  const std::int64_t kept = field_.max_length.value_or(INT64_MAX);
  const bool drops = has_missing && !field_.default_value;
  for (std::size_t row = 0; row < stored.rows; ++row) {
    const std::int64_t first_entry =
        drops && depth == 1 ? starts[row] : std::max(starts[row], starts[row + 1] - kept);
    const std::size_t first =
        first_value_of(stored, 1, depth, static_cast<std::size_t>(first_entry));
    const auto list = ids.subspan(first, first_value_of(stored, 0, depth, row + 1) - first);
    auto* copy = out.values.extend<std::int64_t>(list.size());
    if (drops) {
      const std::int64_t* end = std::ranges::remove_copy(list, copy, kMissingId).out;
      out.values.resize(
          static_cast<std::size_t>(reinterpret_cast<const std::byte*>(end) - out.values.data()));
      if (depth == 1) keep_last(field_.max_length, out);
    } else {
      std::ranges::replace_copy(list, copy, kMissingId, has_missing ? fill_ : kMissingId);
    }
    *out.offsets[0].extend<std::int64_t>(1) = std::ssize(out.values.as<std::int64_t>());
  }
  append_rows_like(stored, out);
}

void Coercer::append_numbers(const Column& stored, Column& out) const {
  const std::span numbers(out.values.extend<double>(stored.rows), stored.rows);
  approximate(stored.dtype, stored.values.data(), numbers);
  const auto fill = std::bit_cast<double>(fill_);
  const auto valid = stored.valid.as<std::uint8_t>();
  fill_nulls(valid, result_.fill, numbers.data());
  if (field_.default_value)
    std::ranges::replace_if(numbers, [](double x) { return std::isnan(x); }, fill);
  append_rows_like(stored, out);
}

void Coercer::append_row(const Value& value, bool among_lists, Column& out) const {
  if (result_.type.depth == 0) return append_single(convert(value), out);
  const auto* text = std::get_if<std::string_view>(&value);
  const bool takes_lists_only = rule().kind == Kind::kVector || rule().list.has_value();
  if ((takes_lists_only || among_lists) && is_missing(value) &&
      !(rule().verbatim && text != nullptr && !text->empty())) {
    return append_missing_list(out);
  }
  if (text != nullptr && takes_lists_only) return append_text_as_list(*text, out);
  if (rule().kind == Kind::kVector) return append_vector({&value, 1}, out);
  *out.values.extend<std::int64_t>(1) = to_id(value).value_or(fill_);
  end_list(!is_missing(value), out);
}

void Coercer::append_single(std::optional<std::int64_t> bits, Column& out) const {
  *out.values.extend<std::int64_t>(1) = bits.value_or(fill_);
  const std::uint8_t valid = bits ? 1 : 0;
  append_validity({&valid, 1}, out);
}

void Coercer::append_missing_list(Column& out) const {
  append_copies(result_.fill, static_cast<std::size_t>(field_.length.value_or(0)), out);
  end_list(false, out);
}

void Coercer::append_text_as_list(std::string_view text, Column& out) const {
  std::vector<Value> entries;
  if (is_list_text(text) && !rule().verbatim) {
    parse_list_text(text, entries);
  } else if (const std::optional<std::string>& mark = field_.split) {
    for (std::size_t start = 0; start <= text.size();) {
      const std::size_t end = std::min(text.find(*mark, start), text.size());
      entries.push_back(end > start ? Value(text.substr(start, end - start)) : Value());
      start = end + mark->size();
    }
  } else if (!rule().verbatim && trim_spaces(text).find_first_of(",;|^ ") != std::string::npos) {
    refuse("expected a list, but found " + show(text) + ". Give a list, or text such as [1, 2].");
  } else if (rule().kind == Kind::kVector && is_missing_marker(text)) {
    return append_missing_list(out);
  } else {
    entries.emplace_back(text);
  }
  append_list(entries, out);
}

void Coercer::append_list(std::span<const Value> entries, Column& out) const {
  if (rule().kind == Kind::kVector) return append_vector(entries, out);
  if (result_.type.depth == 0) {
    const char* one = rule().kind == Kind::kId     ? "id"
                      : rule().kind == Kind::kTime ? "time"
                                                   : "number";
    refuse(std::string("expected one ") + one + ", but found a list.");
  }
  for (const Value& entry : entries) {
    const std::optional<std::int64_t> id = to_id(entry);
    if (id || field_.default_value) *out.values.extend<std::int64_t>(1) = id.value_or(fill_);
  }
  keep_last(field_.max_length, out);
  end_list(true, out);
}

void Coercer::append_vector(std::span<const Value> entries, Column& out) const {
  if (entries.empty()) return append_missing_list(out);
  if (std::ssize(entries) != field_.length) {
    refuse("expected a vector of " + std::to_string(field_.length.value_or(0)) +
           " numbers, but found " + std::to_string(entries.size()) + ".");
  }
  constexpr double kLargest = std::numeric_limits<float>::max();
  auto* numbers = out.values.extend<float>(entries.size());
  for (const Value& entry : entries) {
    const double number = to_number(entry).value_or(std::bit_cast<double>(fill_));
    *numbers++ = static_cast<float>(std::clamp(number, -kLargest, kLargest));
  }
  end_list(true, out);
}

std::optional<std::int64_t> Coercer::convert(const Value& value) const {
  if (rule().kind == Kind::kId) return to_id(value);
  const std::optional<double> number =
      rule().kind == Kind::kTime ? to_seconds(value) : to_number(value);
  return number ? std::optional(std::bit_cast<std::int64_t>(*number)) : std::nullopt;
}

std::optional<std::int64_t> Coercer::to_id(const Value& value) const {
  const std::optional<std::int64_t> integer = as_integer(value);
  if (rule().round && !(integer && rule().verbatim)) {
    const std::optional<double> number = to_number(value);
    return number ? std::optional(rounded(*number)) : std::nullopt;
  }
  if (const auto* text = std::get_if<std::string_view>(&value)) return text_to_id(*text);
  if (is_missing(value)) return std::nullopt;
  if (integer && !field_.hash) return integer;
  const std::optional<double> number = as_double(value);
  if (number && !integer) {
    require_exact(value, *number);
    if (!field_.hash && std::isfinite(*number) && *number == std::trunc(*number))
      return static_cast<std::int64_t>(*number);
    if (!field_.hash) refuse("expected an id, but found " + show(value) + ", which is not whole.");
  }
  return hash_of(to_text(value));
}

std::int64_t Coercer::rounded(double number) const {
  const double clamped =
      std::clamp(std::clamp(number, rule().minimum, rule().maximum), -0x1p62, 0x1p62);
  const auto whole = static_cast<std::int64_t>(clamped);
  return static_cast<double>(whole) == clamped ? whole : std::llround(clamped);
}

std::optional<std::int64_t> Coercer::text_to_id(std::string_view text) const {
  if (rule().verbatim && (field_.hash || !field_.split)) return hash_of(text);
  text = canonical_text(text);
  if (text.empty()) return std::nullopt;
  if (field_.hash) return hash_of(text);
  if (const auto id = rule().verbatim ? parse_int64(text) : plain_integer(text)) return id;
  if (is_missing_marker(text)) return std::nullopt;
  if (const std::optional<bool> flag = parse_bool(text)) return *flag ? 1 : 0;
  if (text.ends_with(",0")) {
    if (const auto id = plain_integer(text.substr(0, text.size() - 2))) return id;
  }
  if (is_spreadsheet_error(text))
    refuse("expected an id, but found a spreadsheet's error, " + std::string(text) + ".");
  for (const char decimal : {'.', ','}) {
    const std::optional<Spelling> number = spell_number(text, decimal);
    if (number && !number->padded && (number->fraction || number->signed_exponent))
      refuse("expected an id, but found " + show(text) + ", which is not whole, or was rounded.");
  }
  if (is_list_text(text)) refuse("expected one id, but found a list.");
  return hash_of(text);
}

std::optional<double> Coercer::to_number(const Value& value) const {
  if (is_missing(value)) return std::nullopt;
  if (const std::optional<double> number = as_double(value)) return number;
  if (const auto* given = std::get_if<std::string_view>(&value)) {
    const std::string_view text = trim_spaces(*given);
    if (is_missing_marker(text)) return std::nullopt;
    if (const std::optional<bool> flag = parse_bool(text)) return *flag ? 1 : 0;
    if (const std::optional<double> number = parse_unambiguous_number(text)) return number;
  } else if (rule().verbatim) {
    return static_cast<double>(std::get<Timestamp>(value).count);
  }
  refuse("expected a number, but found " + show(value) + ".");
}

std::optional<double> Coercer::to_seconds(const Value& value) const {
  if (is_missing(value)) return std::nullopt;
  if (const auto* time = std::get_if<Timestamp>(&value)) return time->seconds();
  std::optional<double> number = as_double(value);
  if (const auto* given = std::get_if<std::string_view>(&value)) {
    const std::string_view text = trim_spaces(*given);
    if (is_missing_marker(text) || text == "NaT") return std::nullopt;
    std::optional<Moment> moment = parse_moment(text);
    if (!moment) {
      const DateReadings readings = read_date(text);
      moment = readings.unambiguous();
      if (!moment && !readings.empty()) {
        refuse(show(value) + " leaves the order of day, month and year in doubt. Write it as " +
               "2026-12-31.");
      }
    }
    if (moment) {
      constexpr std::int64_t kSecond = 1'000'000'000;
      const __int128_t whole =
          moment->nanoseconds / kSecond - (moment->nanoseconds % kSecond < 0 ? 1 : 0);
      return static_cast<double>(whole);
    }
    if (text.find(',') == std::string::npos) number = parse_float(text);
  }
  if (!number || !(std::abs(*number) < 1e20) || std::holds_alternative<bool>(value)) {
    refuse("expected a time, such as 2026-12-31 23:59:00 or Unix seconds, but found " +
           show(value) + ".");
  }
  return number_to_seconds(*number);
}

}  // namespace headrace
