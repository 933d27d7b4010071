#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/column/dtype.h"

// Single values written as text. Nothing here depends on the locale or allows spaces.

namespace headrace {

/// How a number is spelled. Thousands are grouped by the mark that is not the decimal one.
struct Spelling {
  bool grouped = false;
  bool fraction = false;
  /// "1e-5" and "1e+5", as against "1e5", which may well be hexadecimal.
  bool signed_exponent = false;
  bool bare_exponent = false;
  /// A leading zero or plus sign, which the number would lose.
  bool padded = false;
};

inline std::string_view trim_spaces(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

/// The value of one to eight digits, or else -1. Eight bytes from the start must be readable.
/// Lengths cannot be predicted, so there is neither a loop nor a branch.
inline std::int64_t parse_few_digits(std::string_view text) {
  constexpr std::uint64_t kOnes = 0x0101010101010101;
  std::uint64_t digits = (load_unaligned<std::uint64_t>(text.data()) ^ ('0' * kOnes))
                         << ((64 - 8 * text.size()) % 64);
  const std::uint64_t faults =
      ((digits | (digits + 0x76 * kOnes)) & (0x80 * kOnes)) | ((text.size() - 1) / 8);
  digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FF;
  digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFF;
  return static_cast<std::int64_t>((digits * 10000 + (digits >> 32)) & 0xFFFFFFFF) |
         -static_cast<std::int64_t>(faults != 0);
}

/// Whether it is one of the usual words for a missing number: "NA", "null", "?" and so on.
bool is_missing_marker(std::string_view text);

/// Nothing unless `text` is a finite number with that decimal mark.
std::optional<Spelling> spell_number(std::string_view text, char decimal);

/// These give nothing unless `text` is a value of the type. "3.0" is an integer.
std::optional<std::int64_t> parse_int64(std::string_view text, char decimal = '.');
std::optional<std::uint64_t> parse_uint64(std::string_view text, char decimal = '.');
std::optional<double> parse_float(std::string_view text, char decimal = '.');
std::optional<bool> parse_bool(std::string_view text);

struct Moment {
  /// Since 1970, in UTC.
  __int128_t nanoseconds;
  /// kDate, kMicroseconds or kNanoseconds, by the digits given.
  DType unit;
};

/// An ISO 8601 date, with or without a time and a zone.
std::optional<Moment> parse_moment(std::string_view text);

}  // namespace headrace
