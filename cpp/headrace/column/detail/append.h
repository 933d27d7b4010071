#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "headrace/column/column.h"

// Ways to add to a Column, shared by the readers and the shuffle.

namespace headrace {

/// Entries [start, end) of one level of a column.
struct Range {
  std::int64_t start;
  std::int64_t end;
};

/// Counts in new rows, given a validity byte for each.
void append_validity(std::span<const std::uint8_t> valid, Column& column);
/// Counts in new rows that are not null.
void append_valid_rows(std::size_t rows, Column& column);

/// Counts in as many rows as `source` has, null where its are.
void append_rows_like(const Column& source, Column& column);

/// Sets each of `values` whose validity byte is 0 to `fill`, which is the bytes of one value.
void fill_nulls(std::span<const std::uint8_t> valid, std::string_view fill, void* values);

/// Adds strings to the innermost level of a text or binary column.
void append_strings(std::span<const std::string_view> strings, Column& column);

/// Adds `count` copies of `value`, which is the bytes of one value or one string.
void append_copies(std::string_view value, std::size_t count, Column& column);

/// Copies the values of `width` bytes in `ranges` to `out`, which has a Buffer's slack after them.
void copy_ranges(const Buffer& source, std::size_t width, std::span<const Range> ranges,
                 std::byte* out);

/// Adds the entries of `level` in `ranges`, with all that they hold. The level after the last
/// offsets is the values. `column` may lack the levels above. Overwrites `ranges`.
void append_entries(const Column& source, std::size_t level, std::span<Range> ranges,
                    Column& column);

/// Adds `count` rows of `source`, from its row `first` on.
void append_rows(const Column& source, std::size_t first, std::size_t count, Column& column);

/// The size of the column's values and offsets.
std::size_t bytes_in(const Column& column);

/// Fills the empty `column` with the given rows of `source`.
void take(const Column& source, std::span<const std::uint32_t> rows, Column& column);

/// Overwrites the rows of `column` from `first` on with the given rows of `source`, which count
/// from `base`. Both hold single values of a fixed size. Call finish_streaming() before another
/// thread reads them.
void take_into(const Column& source, std::span<const std::uint32_t> rows, std::uint32_t base,
               Column& column, std::size_t first);

}  // namespace headrace
