#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/base/detail/hash.h"
#include "headrace/decode/detail/bit_unpack.h"
#include "headrace/decode/detail/corrupt_page.h"
#include "headrace/decode/detail/levels.h"
#include "headrace/decode/detail/page_header.h"
#include "headrace/decode/detail/rle_decoder.h"
#include "headrace/decode/detail/snappy.h"
#include "headrace/decode/detail/values.h"
#include "headrace/io/detail/csv/row_scanner.h"
#include "targets.h"

// Every array has exactly the slack that its decoder asks for, so that the sanitizer sees the rest.

namespace headrace::fuzz {
namespace {

using Bytes = std::span<const std::uint8_t>;
constexpr std::size_t kReadableSlack = 64;

void fuzz_header(Bytes bytes) {
  if (const auto header = parse_page_header(bytes)) {
    require(header->header_bytes <= bytes.size());
    require(header->repetition_bytes + header->definition_bytes <=
            std::min(header->stored_bytes, header->decompressed_bytes));
  }
}

void fuzz_snappy(Bytes bytes) {
  if (bytes.size() < 2) return;
  std::vector<std::uint8_t> out(bytes[0] < 128 ? bytes[0]
                                               : (bytes[0] & 127U) | (bytes[1] & 127U) << 7U);
  decompress_snappy(bytes, out);
}

// Skipping must land where decoding does.
void fuzz_indices(Bytes bytes, unsigned width, std::size_t count) {
  std::vector<std::uint32_t> all(count + kDecodeSlack);
  std::vector<std::uint32_t> half(count / 2 + kDecodeSlack);
  RleDecoder(bytes, width).decode(count, all.data());
  RleDecoder skipping(bytes, width);
  skipping.skip(count - count / 2);
  skipping.decode(count / 2, half.data());
  require(std::ranges::equal(std::span(all).subspan(count - count / 2, count / 2),
                             std::span(half).first(count / 2)));

  const std::size_t value_bytes = std::size_t{1} << (count % 5);
  const std::vector<std::byte> dictionary(100 * value_bytes);
  std::vector<std::byte> values(count * value_bytes);
  look_up(dictionary, value_bytes, std::span(all).first(count), values.data());
}

void fuzz_levels(Bytes bytes, unsigned width, std::size_t count) {
  std::vector<std::uint8_t> repetition(count + kReadableSlack);
  std::vector<std::uint8_t> definition(count + kReadableSlack);
  RleDecoder decoder(bytes, width);
  decoder.decode(count, repetition.data());
  decoder.decode(count, definition.data());
  const Levels levels{repetition.data(), definition.data(), count};
  const auto rows =
      static_cast<std::size_t>(std::ranges::count(std::span(repetition).first(count), 0));
  require(span_of_rows(std::span(repetition).first(count), count).rows == rows);

  std::vector<std::int64_t> starts(count + 1);
  require(list_starts(levels, {0, 0}, {1, 1}, 0, starts.data()) == rows);
  require(std::ranges::is_sorted(std::span(starts).first(rows + 1)));
  std::vector<std::uint8_t> valid(count + kReadableSlack);
  const std::size_t entries = entry_validity(levels, {1, 1}, 2, valid.data());
  require(static_cast<std::size_t>(starts[rows]) == entries);

  const auto present =
      static_cast<std::size_t>(std::ranges::count(std::span(valid).first(entries), 1));
  const std::size_t value_bytes = std::size_t{1} << (count % 5);
  const std::vector<std::byte> dense(present * value_bytes + kReadableSlack, std::byte{1});
  const std::vector<std::byte> fill(value_bytes);
  std::vector<std::byte> values(entries * value_bytes);
  spread(dense.data(), value_bytes, std::span(valid).first(entries), fill.data(), values.data());
  for (std::size_t i = 0; i < entries; ++i) require(values[i * value_bytes] == std::byte{valid[i]});
}

void fuzz_strings(Bytes bytes, std::size_t count) {
  std::vector<std::string_view> strings(count);
  std::size_t total = split_strings(bytes, strings).size();
  for (const std::string_view string : strings) total += 4 + std::string(string).size();
  require(total == bytes.size());
}

void fuzz_text(Bytes bytes, bool trim) {
  std::vector<char> padded(bytes.size() + 8);
  std::ranges::copy(bytes, padded.begin());
  const std::string_view text(padded.data(), bytes.size());
  const Dialect dialect{.trim = trim};
  const std::string_view complete = text.substr(0, complete_rows(text, dialect));
  RowScanner scanner(complete, dialect, true);
  try {
    for (auto cells = scanner.next(); !cells.empty(); cells = scanner.next()) {
      for (const Cell cell : cells) require(cell.unescaped(text, dialect).size() <= cell.size);
    }
    require(scanner.lines() == count_line_ends(complete));
  } catch (const BadLine& bad) {
    require(bad.line <= count_line_ends(complete));
  }
}

void fuzz_one(Bytes input) {
  if (input.size() < 3) return;
  const Bytes bytes = input.subspan(3);
  const std::size_t count = std::size_t{3} * input[2];
  switch (input[0] % 6) {
    case 0:
      fuzz_header(bytes);
      break;
    case 1:
      fuzz_snappy(bytes);
      break;
    case 2:
      fuzz_indices(bytes, input[1] % 33, count);
      break;
    case 3:
      fuzz_levels(bytes, input[1] % 9, count);
      break;
    case 4:
      fuzz_strings(bytes, input[2]);
      break;
    default:
      fuzz_text(bytes, input[1] % 2 == 0);
  }
}

void fuzz_decoders(std::string_view input) {
  try {
    fuzz_one({reinterpret_cast<const std::uint8_t*>(input.data()), input.size()});
  } catch (const CorruptPage&) {  // NOLINT(bugprone-empty-catch): a refusal is right.
  }
}

// Noise reaches all of these decoders, the more so if its bytes are small.
Seeds decoder_seeds() {
  Seeds seeds(2000);
  for (std::uint64_t round = 0; round < seeds.size(); ++round) {
    for (std::uint64_t i = 0; i <= round % 199; ++i)
      seeds[round] += static_cast<char>(combine(round, i) % (round % 2 == 0 ? 256 : 48));
  }
  return seeds;
}

}  // namespace

std::vector<Target> decoder_targets() { return {{"decoders", fuzz_decoders, decoder_seeds}}; }

}  // namespace headrace::fuzz
