#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "headrace/base/buffer.h"
#include "headrace/base/detail/hash.h"
#include "headrace/checkpoint/detail/snapshot.h"
#include "headrace/embedding/detail/row_format.h"

namespace headrace {

/// The safetensors header of a part, and where its tensors lie. It follows from the manifest, so a
/// reader compares headers instead of parsing them.
struct PartLayout {
  PartLayout(const SavedTable& table, const SavedPart& part);

  RowFormat format;
  /// With its length in front.
  std::string header;
  std::size_t ids_offset = 0;
  std::size_t weights_offset = 0;
  std::size_t file_bytes = 0;
};

/// Copies one row of a tensor. Most are so short that a call of memcpy would cost more than they
/// do.
inline void copy_item(void* to, const void* from, std::size_t bytes) {
  const auto copy_ends = [=]<std::size_t kBytes> {
    std::memcpy(to, from, kBytes);
    std::memcpy(static_cast<std::byte*>(to) + bytes - kBytes,
                static_cast<const std::byte*>(from) + bytes - kBytes, kBytes);
  };
  if (bytes < 4 || bytes > 64) {
    std::memcpy(to, from, bytes);
  } else if (bytes > 32) {
    copy_ends.operator()<32>();
  } else if (bytes > 16) {
    copy_ends.operator()<16>();
  } else if (bytes > 8) {
    copy_ends.operator()<8>();
  } else {
    copy_ends.operator()<4>();
  }
}

/// An open file that names itself in its errors.
class PartFile {
 public:
  PartFile(const PartFile&) = delete;
  PartFile& operator=(const PartFile&) = delete;

 protected:
  PartFile(std::string path, int flags);
  ~PartFile();
  [[noreturn]] void fail_with_errno(const char* action) const;

  std::string path_;
  int descriptor_;
  Checksum checksum_;
  Buffer buffer_;
};

/// Writes a new file from start to end.
class PartWriter : PartFile {
 public:
  explicit PartWriter(std::string path);

  /// Room for the next `bytes`, valid until the next call.
  std::byte* next(std::size_t bytes) {
    if (buffer_.size() + bytes > kBufferBytes) flush();
    return buffer_.extend(bytes);
  }
  /// Writes the rest, starts it on its way to the disk, and returns the checksum.
  std::uint64_t finish();
  void sync();

 private:
  static constexpr std::size_t kBufferBytes = std::size_t{512} << 10;
  void flush();

  std::size_t written_ = 0;
};

/// Reads a file from start to end.
class PartReader : PartFile {
 public:
  /// Checks the file's size and header.
  PartReader(const std::string& folder, const SavedTable& table, const SavedPart& part);

  const PartLayout& layout() const { return layout_; }
  /// The next `bytes`, valid until the next call.
  const std::byte* next(std::size_t bytes);
  /// Fills `out` with the next bytes.
  void read_into(std::span<std::byte> out);
  /// Reads the rest, and checks the checksum.
  void finish();
  /// The whole file, read-only.
  std::shared_ptr<const std::byte> map() const;
  [[noreturn]] void altered(const std::string& evidence) const;

 private:
  PartLayout layout_;
  std::uint64_t expected_checksum_;
  std::size_t position_ = 0;
};

}  // namespace headrace
