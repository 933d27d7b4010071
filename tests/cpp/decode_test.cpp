#include <arrow/result.h>
#include <arrow/util/compression.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <vector>

#include "headrace/decode/detail/bit_unpack.h"
#include "headrace/decode/detail/corrupt_page.h"
#include "headrace/decode/detail/page_header.h"
#include "headrace/decode/detail/rle_decoder.h"
#include "headrace/decode/detail/snappy.h"

namespace headrace {
namespace {

using Bytes = std::vector<std::uint8_t>;

Bytes random_bytes(std::mt19937& random, std::size_t size, unsigned kinds = 256) {
  Bytes bytes(size);
  for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(random() % kinds);
  return bytes;
}

TEST(BitUnpack, EqualsReadingBitByBit) {
  std::mt19937 random(0);
  for (unsigned width = 0; width <= 32; ++width) {
    for (int round = 0; round < 30; ++round) {
      const std::size_t first = random() % 20;
      const std::size_t count = random() % 150;
      const Bytes packed = random_bytes(random, ((first + count) * width + 7) / 8);
      std::vector<std::uint32_t> expected(count);
      for (std::size_t bit = 0; bit < count * width; ++bit) {
        const std::size_t at = first * width + bit;
        expected[bit / width] |= ((packed[at / 8] >> (at % 8)) & 1U) << (bit % width);
      }
      std::vector<std::uint32_t> wide(count + kDecodeSlack);
      bit_unpack(packed, width, first, count, wide.data());
      wide.resize(count);
      ASSERT_EQ(wide, expected) << width;
      if (width > 8) continue;
      Bytes narrow(count + kDecodeSlack);
      bit_unpack(packed, width, first, count, narrow.data());
      ASSERT_TRUE(std::equal(expected.begin(), expected.end(), narrow.begin())) << width;
    }
  }
}

TEST(RleDecoder, ReadsBothKindsOfRunAndThenRefuses) {
  // Three times 5, and then 0 to 7 in three bits each.
  const Bytes bytes{3 << 1, 5, (1 << 1) | 1, 0x88, 0xC6, 0xFA};
  RleDecoder decoder(bytes, 3);
  Bytes out(11 + kDecodeSlack);
  decoder.decode(11, out.data());
  EXPECT_EQ(Bytes(out.begin(), out.begin() + 11), (Bytes{5, 5, 5, 0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_THROW(decoder.decode(1, out.data()), CorruptPage);
}

TEST(Snappy, UndoesArrowsCompressor) {
  std::mt19937 random(0);
  const auto codec = arrow::util::Codec::Create(arrow::Compression::SNAPPY).ValueOrDie();
  for (int round = 0; round < 300; ++round) {
    Bytes original;
    for (std::size_t piece = random() % 40; piece > 0; --piece) {
      const Bytes pattern =
          random_bytes(random, 1 + random() % (round % 3 == 0 ? 900 : 20), 1 + random() % 256);
      for (std::size_t copy = 1 + random() % 30; copy > 0; --copy)
        original.insert(original.end(), pattern.begin(), pattern.end());
    }
    original.push_back(0);
    Bytes packed(2 * original.size() + 64);
    packed.resize(static_cast<std::size_t>(
        codec->Compress(std::ssize(original), original.data(), std::ssize(packed), packed.data())
            .ValueOrDie()));
    Bytes out(original.size());
    decompress_snappy(packed, out);
    ASSERT_EQ(out, original);
    packed.pop_back();
    ASSERT_THROW(decompress_snappy(packed, out), CorruptPage);
  }
}

TEST(PageHeader, NeedsAllOfItsBytes) {
  // A data page of 7 plain values: 40 bytes, stored in 20.
  const Bytes bytes{0x15, 0, 0x15, 80, 0x15, 40, 0x2C, 0x15, 14, 0x15, 0, 0x15, 6, 0x15, 6, 0, 0};
  const PageHeader header = parse_page_header(bytes).value_or(PageHeader{});
  EXPECT_EQ(
      std::tuple(header.header_bytes, header.decompressed_bytes, header.stored_bytes, header.count),
      std::tuple(bytes.size(), 40U, 20U, 7U));
  for (std::size_t size = 0; size < bytes.size(); ++size)
    EXPECT_FALSE(parse_page_header(std::span(bytes).first(size)));
}

}  // namespace
}  // namespace headrace
