#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "headrace/base/detail/archive.h"
#include "headrace/column/detail/parse_text.h"
#include "headrace/data/csv_options.h"
#include "headrace/data/detail/convert.h"

// A column is given a type only if every value in the file keeps its meaning as that type.

namespace headrace {

/// How all columns of one file write their numbers.
struct NumberStyle {
  char separator = ',';
  /// The decimal mark that the user chose, or the only one that columns prove.
  std::optional<char> decimal{};
  /// Whether "1,5" is known to be a number here, and no list of two ids.
  bool has_decimal_commas = false;
};

/// What the values of one column of text have shown.
class Evidence {
 public:
  /// `value` is not null, and has no spaces around it.
  void add(std::string_view value);
  /// Adds a field that is null or a few plain digits, and returns whether it was
  /// one. Eight bytes must be readable from the field's start.
  bool add_if_plain(std::string_view field, bool quoted) {
    // Nulls and lengths cannot be predicted, so they take no branch.
    const auto bit = [](bool flag) { return static_cast<unsigned>(flag); };
    const unsigned digits =
        bit(parse_few_digits(field) >= 0) & (bit(*field.data() != '0') | bit(field.size() == 1));
    const unsigned news = digits * (kValue | kNotBool | kNotTime) & ~seen_;
    if (news != 0) seen_ |= news;
    return (digits | (bit(field.empty()) & bit(!quoted))) != 0;
  }
  void merge(const Evidence& other);
  friend void transfer(Archive& archive, Evidence& evidence) {
    archive(evidence.seen_, evidence.example_, evidence.currency_);
  }

  /// Whether there were values, and all of them are numbers, truth values or times.
  bool is_typed() const { return has(kValue) && (~seen_ & kRuledOut) != 0; }
  bool is_text() const { return has(kValue) && !is_typed(); }
  /// Whether it is typed, and no column of integers, among which a word may be one more id.
  bool is_measure() const { return is_typed() && (!has(kNotTime) || has(kAnyFraction)); }

  static NumberStyle style_of(std::span<const Evidence> columns, char separator,
                              const CsvOptions& options);
  /// Sets the type of `column`, and what stands in the way of reading it as that.
  TextType infer_type(const NumberStyle& style, const CsvOptions& options,
                      StoredColumn& column) const;

 private:
  // kNotNumber and kFraction hold for a decimal point; the next bit up holds for a decimal comma.
  enum Flag : std::uint32_t {
    kNotNumber = 1U << 0,
    kFraction = 1U << 2,
    kNotBool = 1U << 4,
    kNotTime = 1U << 5,
    kValue = 1U << 6,
    kMarker = 1U << 7,
    kPoint = 1U << 8,
    kComma = 1U << 9,
    kWide = 1U << 10,
    kBareExponent = 1U << 11,
    kClock = 1U << 12,
    kNanoseconds = 1U << 13,
    kFormatted = 1U << 14,
    // Digits with plain spaces between them.
    kSpaced = 1U << 15,
    // A number that no list of ids is written like: "0,05", "1.234,5", "$5".
    kNoList = 1U << 16,
    kPlus = 1U << 17,
    kCurrencies = 1U << 18,
    kOrdersDiffer = 1U << 19,
    kDotted = 1U << 20,
    // One bit for each DateOrder, from this one up.
    kNotInOrder = 1U << 21,
    kAnyFraction = 3 * kFraction,
    kNeverNumber = 3 * kNotNumber,
    kRuledOut = kNeverNumber | kNotBool | kNotTime,
  };

  bool has(unsigned flags) const { return (seen_ & flags) != 0; }
  void add_number(std::string_view value, unsigned comma);
  void add_currency(std::string_view currency);
  void add_time(std::string_view value);
  bool is_number(unsigned comma) const;
  // The decimal mark, if the values fit only one.
  std::optional<char> proven_decimal() const;
  char settle_decimal(const NumberStyle& style, const CsvOptions& options,
                      StoredColumn& column) const;
  DateOrder settle_order(const CsvOptions& options, StoredColumn& column) const;

  unsigned seen_ = 0;
  // A value with a point, a comma or a space, or a date, to show in errors.
  std::string example_;
  std::string currency_;
};

/// Whether it is a number, a truth value or a time. "007" is text to a column, but counts here:
/// it is nobody's name for one.
bool looks_like_value(std::string_view value);

}  // namespace headrace
