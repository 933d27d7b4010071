#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/data/detail/data_file.h"
#include "headrace/data/detail/value.h"
#include "headrace/data/field.h"

namespace headrace {

/// Converts values of any type and spelling to what a field with a Coercion holds. Files and
/// requests both go through it, and each row is converted by itself, so that a row's result depends
/// on nothing but its values. It never changes, and any number of threads may use it.
///
/// A value that cannot be converted throws CastFailure, whose `value` is the whole complaint.
class Coercer {
 public:
  /// `any_lists` says whether any source holds lists, for a field that takes lists or single ids.
  /// Throws ConfigError if the field's default is no value of its kind.
  Coercer(Field field, bool any_lists);

  /// What it gives, with the value that stands for a missing one.
  const ColumnRequest& result() const { return result_; }

  /// What to ask the reader of a stored column for.
  ColumnRequest request_for(const StoredColumn& stored) const;
  /// Whether that reader gives the result itself, so that append_rows() is not needed.
  bool is_result(const ColumnRequest& request) const;
  /// Adds all rows of `stored`, which was read with `request`. A failure's index is the row.
  void append_rows(const ColumnRequest& request, const Column& stored, Column& out) const;

  /// Adds a row that was given as one value. If `among_lists`, a null is a list that is missing.
  void append_row(const Value& value, bool among_lists, Column& out) const;
  /// Adds a row that was given as a list.
  void append_list(std::span<const Value> entries, Column& out) const;

 private:
  const Coercion& rule() const { return *field_.coercion; }

  std::int64_t rounded(double number) const;
  void round_integers(std::span<const std::int64_t> integers, std::int64_t* out) const;
  // These give nothing for a missing value.
  std::optional<std::int64_t> to_id(const Value& value) const;
  std::optional<std::int64_t> text_to_id(std::string_view text) const;
  std::optional<double> to_number(const Value& value) const;
  std::optional<double> to_seconds(const Value& value) const;
  // The bits of one value of the result's type.
  std::optional<std::int64_t> convert(const Value& value) const;

  void append_single(std::optional<std::int64_t> bits, Column& out) const;
  void append_missing_list(Column& out) const;
  void append_text_as_list(std::string_view text, Column& out) const;
  void append_vector(std::span<const Value> entries, Column& out) const;
  void append_each(const ColumnRequest& request, const Column& stored, Column& out) const;
  void append_id_lists(const Column& stored, int depth, Column& out) const;
  void append_numbers(const Column& stored, Column& out) const;

  Field field_;
  ColumnRequest result_;
  // The bits of what stands for a missing value.
  std::int64_t fill_ = 0;
};

}  // namespace headrace
