#include "headrace/io/detail/csv/row_scanner.h"

#include <algorithm>
#include <bit>
#include <concepts>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/isa.h"
#include "headrace/io/detail/csv/option_names.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace headrace {
namespace {

constexpr std::uint64_t kOnes = 0x0101010101010101;

// The lowest set bit is in the first byte of `word` that equals `wanted`.
std::uint64_t matches(std::uint64_t word, char wanted) {
  const std::uint64_t differences = word ^ (kOnes * static_cast<unsigned char>(wanted));
  return (differences - kOnes) & ~differences & (kOnes << 7);
}

constexpr std::size_t kWindow = 64;

// Bit i is set if text[i] equals one of `wanted`.
std::uint64_t mask_of(const char* text, std::same_as<char> auto... wanted) {
  std::uint64_t mask = 0;
#ifdef __SSE2__
  for (std::size_t i = 0; i < kWindow; i += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(text + i));
    const __m128i equal = (_mm_cmpeq_epi8(bytes, _mm_set1_epi8(wanted)) | ...);
    mask |= static_cast<std::uint64_t>(_mm_movemask_epi8(equal)) << i;
  }
#else
  for (std::size_t i = 0; i < kWindow; ++i)
    mask |= std::uint64_t{((text[i] == wanted) || ...)} << i;
#endif
  return mask;
}

// Writes a cell for each bit of `ends`, which count from `offset`. It writes in fours, because
// their number cannot be predicted.
void cut_cells(std::uint64_t ends, std::uint32_t offset, std::uint32_t start, Cell* out) {
  while (ends != 0) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i, ends &= ends - 1) {
      const std::uint32_t end = offset + static_cast<std::uint32_t>(std::countr_zero(ends));
      *out++ = {start, (end - start) & Cell::kSizeMask, false, false};
      start = end + 1;
    }
  }
}

// Bit i is set if an odd number of the bits 0 to i of `bits` are.
std::uint64_t prefix_xor(std::uint64_t bits) {
  for (std::size_t shift = 1; shift < kWindow; shift *= 2) bits ^= bits << shift;
  return bits;
}

// Takes the quotes off the fields that start and end with one. Returns false unless that accounts
// for all of the row's `quotes`, together with pairs of them inside such fields.
bool strip_quotes(std::string_view text, char quote, std::span<Cell> cells, std::size_t quotes) {
  for (Cell& cell : cells) {
    if (cell.size < 2 || text[cell.start] != quote || text[cell.start + cell.size - 1] != quote)
      continue;
    cell = {cell.start + 1, (cell.size - 2U) & Cell::kSizeMask, true, false};
    quotes -= 2;
  }
  for (Cell& cell : cells) {
    if (quotes == 0) break;
    if (cell.quoted == 0) continue;
    const std::string_view content = cell.in(text);
    for (std::size_t i = 0; i < content.size(); ++i) {
      if (content[i] != quote) continue;
      ++i;
      if (i == content.size() || content[i] != quote) return false;
      cell.escaped = 1;
      quotes -= 2;
    }
  }
  return quotes == 0;
}

}  // namespace

std::string Cell::unescaped(std::string_view text, const Dialect& dialect) const {
  std::string result;
  const std::string_view content = in(text);
  for (std::size_t i = 0; i < content.size(); ++i) {
    result += content[i];
    if (escaped != 0 && content[i] == dialect.quote) ++i;
  }
  return result;
}

inline std::size_t RowScanner::end_of_field(std::size_t start) const {
  for (std::size_t at = start; at < text_.size(); at += 8) {
    const auto word = load_unaligned<std::uint64_t>(text_.data() + at);
    const std::uint64_t found =
        matches(word, dialect_.separator) | matches(word, '\n') | matches(word, '\r');
    if (found != 0)
      return std::min(at + static_cast<std::size_t>(std::countr_zero(found)) / 8, text_.size());
  }
  return text_.size();
}

inline std::size_t RowScanner::skip_spaces(std::size_t at) const {
  while (at < text_.size() && text_[at] == ' ' && dialect_.separator != ' ') ++at;
  return at;
}

inline void RowScanner::add_cell(std::size_t start, std::size_t end, bool quoted, bool escaped) {
  cells_.push_back({static_cast<std::uint32_t>(start),
                    static_cast<std::uint32_t>(end - start) & Cell::kSizeMask, quoted, escaped});
}

// Gives the end of the field, unless the text ends first.
std::optional<std::size_t> RowScanner::add_quoted(std::size_t start, std::int64_t& lines) {
  const char quote = text_[start++];
  bool escaped = false;
  std::size_t close = text_.find(quote, start);
  while (close != std::string_view::npos && close + 1 < text_.size() && text_[close + 1] == quote) {
    escaped = true;
    close = text_.find(quote, close + 2);
  }
  if (close == std::string_view::npos && !whole_) return std::nullopt;
  const std::size_t end = close == std::string_view::npos ? close : skip_spaces(close + 1);
  if (end != end_of_field(end)) {
    throw BadLine{lines,
                  std::string(close == std::string_view::npos ? "a quote is never closed"
                                                              : "text follows a closing quote") +
                      ". If quotes are ordinary characters here, set " +
                      setting(dialect_.style, "quote", "None")};
  }
  add_cell(start, close, true, escaped);
  lines += count_line_ends(cells_.back().in(text_));
  return end;
}

// The fast path, 64 bytes at a time. It gives nothing for a row that is near the end of the text,
// spans lines, or has a quote outside a field that starts and ends with one.
inline std::span<const Cell> RowScanner::next_plain() {
  std::size_t count = 0;
  std::size_t quotes = 0;
  auto start = static_cast<std::uint32_t>(position_);
  for (std::size_t at = position_; at + kWindow < text_.size(); at += kWindow) {
    const char* window = text_.data() + at;
    const std::uint64_t line_ends = mask_of(window, '\n', '\r');
    const std::uint64_t in_row = line_ends ^ (line_ends - 1);
    const std::uint64_t marks = dialect_.quote ? mask_of(window, *dialect_.quote) & in_row : 0;
    std::uint64_t separators = mask_of(window, dialect_.separator);
    if (marks != 0 || quotes % 2 != 0) {
      // A separator after an odd number of quotes is text.
      separators &= quotes % 2 != 0 ? prefix_xor(marks) : ~prefix_xor(marks);
      quotes += static_cast<std::size_t>(std::popcount(marks));
    }
    if (plain_.size() < count + kWindow) plain_.resize(2 * count + kWindow);
    Cell* cells = plain_.data();
    const std::uint64_t ends = (separators | line_ends) & in_row;
    cut_cells(ends, static_cast<std::uint32_t>(at), start, cells + count);
    count += static_cast<std::size_t>(std::popcount(ends));
    if (count > 0) start = cells[count - 1].start + cells[count - 1].size + 1;
    if (line_ends == 0) continue;
    if (dialect_.quote && quotes != 0 &&
        !strip_quotes(text_, *dialect_.quote, {cells, count}, quotes))
      break;
    position_ = start + (text_[start - 1] == '\r' && text_[start] == '\n' ? 1 : 0);
    row_line_ = lines_++;
    return {cells, count};
  }
  return {};
}

std::span<const Cell> RowScanner::next() {
  while (text_.substr(position_).starts_with(kByteOrderMark)) position_ += kByteOrderMark.size();
  if (!dialect_.trim) {
    const std::span<const Cell> plain = with_best_isa([this] { return next_plain(); });
    if (!plain.empty()) return plain;
  }
  cells_.clear();
  if (position_ == text_.size()) return {};
  std::int64_t lines = lines_;
  std::size_t end = 0;
  for (std::size_t at = position_;; at = end + 1) {
    const std::size_t first = skip_spaces(at);
    if (first < text_.size() && text_[first] == dialect_.quote) {
      const std::optional<std::size_t> closed = add_quoted(first, lines);
      if (!closed) return {};
      end = *closed;
    } else {
      std::size_t last = end = end_of_field(first);
      while (dialect_.trim && last > first && text_[last - 1] == ' ') --last;
      add_cell(dialect_.trim ? first : at, last, false, false);
    }
    if (end == text_.size() || text_[end] != dialect_.separator) break;
  }
  // An LF may yet follow a CR.
  if (!whole_ && (end == text_.size() || text_.substr(end) == "\r")) return {};
  position_ = std::min(end + (text_.substr(end).starts_with("\r\n") ? 2 : 1), text_.size());
  row_line_ = lines_;
  lines_ = lines + 1;
  return cells_;
}

std::int64_t count_line_ends(std::string_view text) {
  std::int64_t count = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    count += text[i] == '\n' || (text[i] == '\r' && !text.substr(i + 1).starts_with('\n')) ? 1 : 0;
  }
  return count;
}

std::size_t complete_rows(std::string_view text, const Dialect& dialect) {
  if (!dialect.quote || text.find(*dialect.quote) == std::string_view::npos) {
    if (text.ends_with('\r')) text.remove_suffix(1);
    return text.find_last_of("\r\n") + 1;
  }
  RowScanner scanner(text, dialect, false);
  try {
    while (!scanner.next().empty()) {
    }
  } catch (const BadLine&) {
    // Whoever reads these rows finds it again, and knows the line's number.
    return text.size();
  }
  return scanner.position();
}

}  // namespace headrace
