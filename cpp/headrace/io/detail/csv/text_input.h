#pragma once

#include <arrow/io/interfaces.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "headrace/base/buffer.h"
#include "headrace/data/csv_options.h"
#include "headrace/io/detail/location.h"

namespace headrace {

/// Whether `bytes` holds control characters that text does not.
bool looks_binary(std::string_view bytes);

/// The text of a file from start to end, decompressed and as UTF-8. Throws DataError.
class TextInput {
 public:
  /// The first read() gives so many bytes more, which were looked at for a byte-order mark.
  static constexpr std::int64_t kPeekedBytes = 4;

  /// `head` is the file's first bytes.
  TextInput(const Location& location, std::string_view head, const CsvOptions& options);

  /// Adds about `bytes` to `text`. Returns false once the end was reached.
  bool read(std::size_t bytes, Buffer& text);

  /// Whether the text is the file's own bytes, and so can be read again from any offset.
  bool is_verbatim() const { return !compressed_ && !decoder_; }

 private:
  bool fetch(std::size_t bytes, Buffer& out);
  void decode(Buffer& text, bool last);

  std::string name_;
  std::string encoding_;
  OptionStyle style_;
  // A decompressor borrows its codec.
  std::shared_ptr<void> codec_;
  std::shared_ptr<arrow::io::InputStream> stream_;
  bool compressed_ = false;
  // Empty if the bytes are UTF-8 already.
  TextDecoder decoder_;
  // Bytes that were fetched from the stream, but not yet returned by read().
  Buffer pending_;
};

}  // namespace headrace
