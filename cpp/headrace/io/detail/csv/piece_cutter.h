#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "headrace/base/buffer.h"
#include "headrace/io/detail/csv/row_scanner.h"

namespace headrace {

/// Cuts a text into pieces of whole rows while it reads it, a block at a time. A piece ends with
/// the last row that ends in a block. Pieces are row groups, so the data order depends on these
/// cuts.
class PieceCutter {
 public:
  static constexpr std::size_t kBlockBytes = std::size_t{1} << 20;
  /// Adds the next block to the buffer. Returns false if the text ended before the block did.
  using ReadBlock = std::function<bool(Buffer&)>;

  /// `text` lies at `offset`, and has been read up to the end of a block.
  PieceCutter(ReadBlock read_block, std::int64_t offset, Buffer text = {})
      : read_block_(std::move(read_block)), offset_(offset), text_(std::move(text)) {}

  /// What has been read and not dropped, and where that lies.
  std::string_view text() const { return {text_.as<char>().data(), text_.size()}; }
  std::int64_t offset() const { return offset_; }
  /// Whether there may be text beyond that.
  bool has_more() const { return more_; }
  bool is_done() const { return !more_ && text_.empty(); }

  void read_more() { more_ = read_block_(text_); }

  /// The next piece, which is valid until another call. Throws BadLine if a line is too long.
  std::string_view next(const Dialect& dialect);
  /// Moves on by `bytes` of the text.
  void drop(std::size_t bytes);

 private:
  ReadBlock read_block_;
  std::int64_t offset_;
  Buffer text_;
  bool more_ = true;
};

}  // namespace headrace
