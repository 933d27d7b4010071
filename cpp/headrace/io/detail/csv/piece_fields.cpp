#include "headrace/io/detail/csv/piece_fields.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "headrace/base/detail/arithmetic.h"

namespace headrace {
namespace {

constexpr std::size_t kTileRows = 128;
// A field up to this long is moved as one vector, whatever its length.
constexpr std::size_t kShortField = 16;
static_assert(Buffer::kSlack >= kShortField);

using ShortField = std::array<char, kShortField>;

[[gnu::noinline]] std::uint32_t copy_field(const Cell& cell, std::string_view text,
                                           const Dialect& dialect, char* out) {
  if (cell.escaped == 0) {
    std::memcpy(out, text.data() + cell.start, cell.size);
    return cell.size;
  }
  const std::string plain = cell.unescaped(text, dialect);
  std::ranges::copy(plain, out);
  return static_cast<std::uint32_t>(plain.size());
}

// Copies one column's fields to `out + end`, and points `cells` there. Returns the new end.
[[gnu::noinline]] std::uint32_t copy_fields(const Cell* tile, std::size_t stride, std::size_t rows,
                                            std::string_view text, const Dialect& dialect,
                                            char* out, std::uint32_t end, Cell* cells) {
  // Where a field goes depends on those before it, and a load may have to wait until that is known.
  // So several are loaded before any is stored.
  constexpr std::size_t kAtOnce = 4;
  std::size_t row = 0;
  for (; row + kAtOnce <= rows; row += kAtOnce) {
    const Cell* from = tile + row * stride;
    std::array<ShortField, kAtOnce> fields;
    std::array<std::uint32_t, kAtOnce> sizes;
    std::uint32_t special = 0;
    for (std::size_t i = 0; i < kAtOnce; ++i) {
      const Cell& cell = from[i * stride];
      fields[i] = load_unaligned<ShortField>(text.data() + cell.start);
      sizes[i] = cell.size;
      special |= cell.escaped | (sizes[i] > kShortField ? 1U : 0U);
      cells[row + i] = cell;
    }
    if (special != 0) break;
    for (std::size_t i = 0; i < kAtOnce; ++i) {
      std::memcpy(out + end, &fields[i], kShortField);
      cells[row + i].start = std::exchange(end, end + sizes[i]);
    }
  }
  for (; row < rows; ++row) {
    const Cell& cell = tile[row * stride];
    const std::uint32_t size = copy_field(cell, text, dialect, out + end);
    cells[row] = {end, size & Cell::kSizeMask, cell.quoted, false};
    end += size;
  }
  return end;
}

}  // namespace

bool PieceFields::take(DataRows& rows, std::size_t count, std::string_view text,
                       std::span<const std::size_t> wanted, const Dialect& dialect) {
  rows_ = count;
  Cell* cells = cells_.reset<Cell>(count * wanted.size());
  char* out = text_.reset<char>(text.size());
  std::uint32_t end = 0;
  std::vector<Cell> tile;
  for (std::size_t first = 0; first < count; first += kTileRows) {
    std::size_t width = 1;
    tile.clear();
    for (std::size_t row = first; row < std::min(count, first + kTileRows); ++row) {
      const std::span<const Cell> found = rows.with_nulls_emptied(rows.next());
      if (found.empty()) return false;
      tile.insert(tile.end(), found.begin(), found.end());
      width = found.size();
    }
    for (std::size_t index = 0; index < wanted.size(); ++index) {
      end = copy_fields(&tile[wanted[index]], width, tile.size() / width, text, dialect, out, end,
                        cells + index * count + first);
    }
  }
  text_.resize(end);
  return true;
}

}  // namespace headrace
