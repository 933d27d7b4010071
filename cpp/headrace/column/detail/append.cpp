#include "headrace/column/detail/append.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/streaming.h"
#include "headrace/column/detail/width.h"

namespace headrace {
namespace {

constexpr std::size_t kRangesAhead = 16;
// What is taken from a column this large waits for all the others, and would push it out of cache.
constexpr std::size_t kSmallestStreamedColumn = std::size_t{256} << 10;

std::size_t total_length(std::span<const Range> ranges) {
  std::int64_t total = 0;
  for (const Range range : ranges) total += range.end - range.start;
  return static_cast<std::size_t>(total);
}

// Lists are short, so whole cache lines beat memcpy's cases. The excess lands in the next list's
// place, or in the buffer's slack.
void copy_lines(const std::byte* source, std::size_t width, std::span<const Range> ranges,
                std::byte* out) {
  static_assert(Buffer::kSlack >= kCacheLine);
  const auto start_of = [&](Range range) {
    return source + static_cast<std::size_t>(range.start) * width;
  };
  const auto bytes_of = [&](Range range) {
    return static_cast<std::size_t>(range.end - range.start) * width;
  };
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    if (i + kRangesAhead < ranges.size()) {
      const Range ahead = ranges[i + kRangesAhead];
      // Always four lines, of which short lists repeat the last: a loop would be mispredicted.
      for (std::size_t line = 0; line < 4; ++line) {
        __builtin_prefetch(start_of(ahead) + std::min(line * kCacheLine, bytes_of(ahead)));
      }
    }
    const std::byte* from = start_of(ranges[i]);
    const std::size_t bytes = bytes_of(ranges[i]);
    for (std::size_t done = 0; done < bytes; done += kCacheLine) {
      std::memcpy(out + done, from + done, kCacheLine / 2);
      std::memcpy(out + done + kCacheLine / 2, from + done + kCacheLine / 2, kCacheLine / 2);
    }
    out += bytes;
  }
}

// Turns each range into the range of the next level that it covers.
void append_offsets(const std::int64_t* source, std::span<Range> ranges, Buffer& offsets) {
  auto* out = offsets.extend<std::int64_t>(total_length(ranges));
  std::int64_t end = out[-1];
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    if (i + kRangesAhead < ranges.size()) {
      __builtin_prefetch(source + ranges[i + kRangesAhead].start);
    }
    const Range range = ranges[i];
    const Range inner{source[range.start], source[range.end]};
    for (std::int64_t entry = range.start; entry < range.end; ++entry) {
      *out++ = source[entry + 1] - inner.start + end;
    }
    end += inner.end - inner.start;
    ranges[i] = inner;
  }
}

// Whole cache lines of the output are streamed, if `streams` is set.
template <class T>
void gather(const T* __restrict from, std::span<const std::uint32_t> rows, std::size_t base,
            T* __restrict to, bool streams) {
  std::size_t done = 0;
  if (sizeof(T) >= 4 && streams) {
    constexpr std::size_t kPerLine = kCacheLine / sizeof(T);
    for (; done < rows.size() && reinterpret_cast<std::uintptr_t>(to + done) % kCacheLine != 0;
         ++done)
      to[done] = from[rows[done] - base];
    std::array<T, kStreamedBytes / sizeof(T)> values;
    for (; done + kPerLine <= rows.size(); done += kPerLine) {
      for (std::size_t part = done; part < done + kPerLine; part += values.size()) {
        for (std::size_t i = 0; i < values.size(); ++i) values[i] = from[rows[part + i] - base];
        stream(to + part, values.data());
      }
    }
  }
  for (; done < rows.size(); ++done) to[done] = from[rows[done] - base];
}

void gather(const Buffer& source, std::size_t width, std::span<const std::uint32_t> rows,
            Buffer& out) {
  with_width(width, [&]<class T>(T) {
    gather(source.as<T>().data(), rows, 0, out.reset<T>(rows.size()),
           source.size() >= kSmallestStreamedColumn);
  });
  finish_streaming();
}

}  // namespace

void append_validity(std::span<const std::uint8_t> valid, Column& column) {
  if (valid.empty()) return;
  if (column.valid.empty()) {
    if (std::memchr(valid.data(), 0, valid.size()) == nullptr) {
      column.rows += valid.size();
      return;
    }
    std::memset(column.valid.extend(column.rows), 1, column.rows);
  }
  std::memcpy(column.valid.extend(valid.size()), valid.data(), valid.size());
  column.rows += valid.size();
}

void append_valid_rows(std::size_t rows, Column& column) {
  if (!column.valid.empty()) std::memset(column.valid.extend(rows), 1, rows);
  column.rows += rows;
}

void append_rows_like(const Column& source, Column& column) {
  source.valid.empty() ? append_valid_rows(source.rows, column)
                       : append_validity(source.valid.as<std::uint8_t>(), column);
}

void fill_nulls(std::span<const std::uint8_t> valid, std::string_view fill, void* values) {
  with_width(fill.size(), [&]<class T>(T) {
    with_best_isa([valid, filler = load_unaligned<T>(fill.data()), out = static_cast<T*>(values)] {
      for (std::size_t i = 0; i < valid.size(); ++i) {
        const T value = out[i];
        if constexpr (std::is_integral_v<T>) {
          // Masks keep the compiler from making a branch, which random nulls would defeat.
          const auto keep = static_cast<T>(T{0} - T{valid[i] != 0});
          out[i] = static_cast<T>((value & keep) | (filler & ~keep));
        } else {
          out[i] = valid[i] != 0 ? value : filler;
        }
      }
    });
  });
}

void append_strings(std::span<const std::string_view> strings, Column& column) {
  auto* ends = column.offsets.back().extend<std::int64_t>(strings.size());
  std::size_t end = column.values.size();
  for (const std::string_view string : strings) {
    end += string.size();
    *ends++ = static_cast<std::int64_t>(end);
  }
  auto* out = column.values.extend<char>(end - column.values.size());
  for (const std::string_view string : strings) out = std::ranges::copy(string, out).out;
}

void append_copies(std::string_view value, std::size_t count, Column& column) {
  if (is_bytes(column.dtype)) {
    for (std::size_t i = 0; i < count; ++i) append_strings({&value, 1}, column);
    return;
  }
  with_width(value.size(), [&]<class T>(T copy) {
    value.copy(reinterpret_cast<char*>(&copy), sizeof(T));
    std::fill_n(column.values.extend<T>(count), count, copy);
  });
}

void copy_ranges(const Buffer& source, std::size_t width, std::span<const Range> ranges,
                 std::byte* out) {
  with_best_isa([&] { copy_lines(source.data(), width, ranges, out); });
}

void append_entries(const Column& source, std::size_t level, std::span<Range> ranges,
                    Column& column) {
  // The innermost levels of the two columns correspond.
  const std::size_t lacking = source.offsets.size() - column.offsets.size();
  for (; level < source.offsets.size(); ++level) {
    append_offsets(source.offsets[level].as<std::int64_t>().data(), ranges,
                   column.offsets[level - lacking]);
  }
  const std::size_t width = size_of(source.dtype);
  std::byte* out = column.values.extend(total_length(ranges) * width);
  copy_ranges(source.values, width, ranges, out);
}

void append_rows(const Column& source, std::size_t first, std::size_t count, Column& column) {
  if (source.valid.empty()) {
    append_valid_rows(count, column);
  } else {
    append_validity(source.valid.as<std::uint8_t>().subspan(first, count), column);
  }
  Range range{static_cast<std::int64_t>(first), static_cast<std::int64_t>(first + count)};
  append_entries(source, 0, {&range, 1}, column);
}

std::size_t bytes_in(const Column& column) {
  std::size_t bytes = column.values.size();
  for (const Buffer& level : column.offsets) bytes += level.size();
  return bytes;
}

void take(const Column& source, std::span<const std::uint32_t> rows, Column& column) {
  column.rows = rows.size();
  if (!source.valid.empty()) gather(source.valid, 1, rows, column.valid);
  if (source.offsets.empty()) {
    gather(source.values, size_of(source.dtype), rows, column.values);
    return;
  }
  const double share = static_cast<double>(rows.size()) / static_cast<double>(source.rows + 1);
  const auto reserve = [&](const Buffer& from, Buffer& to) {
    const auto expected = static_cast<std::size_t>(static_cast<double>(from.size()) * share * 1.05);
    to.reserve(std::min(from.size(), expected));
  };
  reserve(source.values, column.values);
  for (std::size_t level = 0; level < source.offsets.size(); ++level) {
    reserve(source.offsets[level], column.offsets[level]);
  }

  const std::int64_t* offsets = source.offsets[0].as<std::int64_t>().data();
  std::array<Range, 1024> ranges;
  for (std::size_t first = 0; first < rows.size(); first += ranges.size()) {
    const std::size_t count = std::min(ranges.size(), rows.size() - first);
    auto* out = column.offsets[0].extend<std::int64_t>(count);
    std::int64_t end = out[-1];
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t row = rows[first + i];
      ranges[i] = {offsets[row], offsets[row + 1]};
      out[i] = end += ranges[i].end - ranges[i].start;
    }
    append_entries(source, 1, {ranges.data(), count}, column);
  }
}

void take_into(const Column& source, std::span<const std::uint32_t> rows, std::uint32_t base,
               Column& column, std::size_t first) {
  if (!source.valid.empty()) {
    if (column.valid.empty()) std::memset(column.valid.extend(column.rows), 1, column.rows);
    gather(source.valid.data(), rows, base, column.valid.data() + first, false);
  }
  with_width(size_of(source.dtype), [&]<class T>(T) {
    gather(source.values.as<T>().data(), rows, base, column.values.as<T>().data() + first, true);
  });
}

}  // namespace headrace
