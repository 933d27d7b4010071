#include "headrace/io/detail/csv/text_input.h"

#include <arrow/io/compressed.h>
#include <arrow/memory_pool.h>
#include <arrow/util/compression.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "headrace/io/detail/csv/iconv_decoder.h"
#include "headrace/io/detail/csv/option_names.h"

namespace headrace {
namespace {

std::optional<arrow::Compression::type> compression_of(std::string_view head) {
  if (head.starts_with("\x1F\x8B")) return arrow::Compression::GZIP;
  if (head.starts_with("\x28\xB5\x2F\xFD")) return arrow::Compression::ZSTD;
  if (head.starts_with("\x04\x22\x4D\x18")) return arrow::Compression::LZ4_FRAME;
  if (head.starts_with("BZh") && head.size() > 8 &&
      (head.substr(4, 4) == "1AY&" || head[4] == '\x17'))
    return arrow::Compression::BZ2;
  return std::nullopt;
}

}  // namespace

bool looks_binary(std::string_view bytes) {
  // Hive separates fields and their parts with the characters 1 to 3.
  return std::ranges::any_of(bytes, [](unsigned char c) {
    return c == 0 || (c > 3 && c < '\t') || (c > '\r' && c < 0x1A);
  });
}

TextInput::TextInput(const Location& location, std::string_view head, const CsvOptions& options)
    : name_(location.name), style_(options.style), stream_(location.open()) {
  if (const auto compression = compression_of(head)) {
    const std::shared_ptr codec = value_or_throw(arrow::util::Codec::Create(*compression), name_);
    stream_ = value_or_throw(
        arrow::io::CompressedInputStream::Make(codec.get(), stream_, arrow::system_memory_pool()),
        name_);
    codec_ = codec;
    compressed_ = true;
  }
  fetch(kPeekedBytes, pending_);
  const std::string_view start(pending_.as<char>().data(), pending_.size());
  std::optional<std::string> encoding = options.encoding;
  if (!encoding && start == std::string_view("\xFF\xFE\0\0", 4)) encoding = "UTF-32";
  if (!encoding && (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")))
    encoding = "UTF-16";
  if (!encoding) return;
  encoding_ = *encoding;
  decoder_ = options.make_decoder ? options.make_decoder(encoding_) : make_iconv_decoder(encoding_);
}

bool TextInput::fetch(std::size_t bytes, Buffer& out) {
  const std::size_t before = out.size();
  const auto got = stream_->Read(static_cast<std::int64_t>(bytes), out.extend(bytes));
  if (!got.ok())
    throw DataError(name_, compressed_ ? " is cut short or damaged: " : ": ",
                    got.status().message());
  out.resize(before + static_cast<std::size_t>(*got));
  return std::cmp_equal(*got, bytes);
}

bool TextInput::read(std::size_t bytes, Buffer& text) {
  if (decoder_) {
    const bool more = fetch(bytes, pending_);
    decode(text, !more);
    return more;
  }
  std::ranges::copy(pending_.as<char>(), text.extend<char>(pending_.size()));
  pending_.resize(0);
  return fetch(bytes, text);
}

void TextInput::decode(Buffer& text, bool last) {
  try {
    const std::string decoded = decoder_({pending_.as<char>().data(), pending_.size()}, last);
    std::ranges::copy(decoded, text.extend<char>(decoded.size()));
  } catch (const DataError& error) {
    throw DataError(name_, " is not in the encoding ", encoding_, ": ", error.what(),
                    ". Name the right one with ", setting(style_, "encoding"), ".");
  }
  pending_.resize(0);
}

}  // namespace headrace
