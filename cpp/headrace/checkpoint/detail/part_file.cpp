#include "headrace/checkpoint/detail/part_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <sstream>
#include <system_error>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/error.h"
#include "headrace/kernels/detail/update.h"

namespace headrace {

PartLayout::PartLayout(const SavedTable& table, const SavedPart& part)
    : format{table.dim, table.precision,
             table.has_state
                 ? state_size(table.optimizer, table.dim) + (table.proximal ? table.dim : 0)
                 : 0} {
  if (std::max({part.rows, part.removed, part.candidates}) > UINT32_MAX) {
    throw CheckpointError(part.file, ": the manifest gives it an impossible size.");
  }
  std::ostringstream json;
  json.imbue(std::locale::classic());
  json << R"({"__metadata__":{"format":"headrace.tables"})";
  std::size_t end = 0;
  const auto add = [&](const char* name, const char* dtype, std::size_t item_bytes,
                       std::size_t rows, std::size_t columns = 0) {
    const std::size_t start =
        std::exchange(end, end + item_bytes * rows * std::max<std::size_t>(columns, 1));
    json << ",\"" << name << R"(":{"dtype":")" << dtype << R"(","shape":[)" << rows;
    if (columns > 0) json << ',' << columns;
    json << R"(],"data_offsets":[)" << start << ',' << end << "]}";
    return start;
  };
  // Wider items come first, which keeps every tensor aligned.
  if (part.removed > 0) add("removed_ids", "I64", 8, part.removed);
  ids_offset = add("ids", "I64", 8, part.rows);
  if (part.candidates > 0) {
    add("candidate_ids", "I64", 8, part.candidates);
    add("candidate_counts", "U32", 4, part.candidates);
  }
  if (table.has_ages) add("last_steps", "U32", 4, part.rows);
  if (table.has_counts) add("counts", "U32", 4, part.rows);
  if (format.state_size > 0) add("optimizer_state", "F32", 4, part.rows, format.state_size);
  constexpr std::array kNames{"F32", "F16", "BF16", "U8"};
  constexpr std::array<std::size_t, 4> kItemBytes{4, 2, 2, 1};
  const auto precision = static_cast<std::size_t>(table.precision);
  weights_offset = add("weights", kNames[precision], kItemBytes[precision], part.rows,
                       format.weight_bytes() / kItemBytes[precision]);
  json << '}';

  header = std::string(sizeof(std::uint64_t), '\0') + json.str();
  header.resize(round_up(header.size(), 64), ' ');
  const std::uint64_t length = header.size() - sizeof(std::uint64_t);
  std::memcpy(header.data(), &length, sizeof(length));
  ids_offset += header.size();
  weights_offset += header.size();
  file_bytes = header.size() + end;
}

PartFile::PartFile(std::string path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno("open");
}

PartFile::~PartFile() { close(descriptor_); }

void PartFile::fail_with_errno(const char* action) const {
  throw CheckpointError("cannot ", action, " ", path_, ": ", std::generic_category().message(errno),
                        ".");
}

PartWriter::PartWriter(std::string path) : PartFile(std::move(path), O_WRONLY | O_CREAT | O_EXCL) {}

void PartWriter::flush() {
  checksum_.update(buffer_.as<std::byte>());
  for (std::size_t done = 0; done < buffer_.size();) {
    const ssize_t count = write(descriptor_, buffer_.data() + done, buffer_.size() - done);
    if (count < 0 && errno != EINTR) fail_with_errno("write");
    done += static_cast<std::size_t>(std::max<ssize_t>(count, 0));
  }
  // Keeps the disk busy while the next rows are gathered.
  constexpr std::size_t kWritebackBytes = std::size_t{8} << 20;
  const std::size_t before = std::exchange(written_, written_ + buffer_.size());
  if (before / kWritebackBytes != written_ / kWritebackBytes) {
    sync_file_range(descriptor_, 0,
                    static_cast<off_t>(written_ / kWritebackBytes * kWritebackBytes),
                    SYNC_FILE_RANGE_WRITE);
  }
  buffer_.resize(0);
}

std::uint64_t PartWriter::finish() {
  flush();
  sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
  return checksum_.value();
}

void PartWriter::sync() {
  if (fsync(descriptor_) != 0) fail_with_errno("sync");
}

PartReader::PartReader(const std::string& folder, const SavedTable& table, const SavedPart& part)
    : PartFile(folder + "/" + part.file, O_RDONLY),
      layout_(table, part),
      expected_checksum_(part.checksum) {
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL);
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_with_errno("read");
  if (std::cmp_not_equal(status.st_size, layout_.file_bytes)) {
    altered("it has " + std::to_string(status.st_size) + " bytes instead of " +
            std::to_string(layout_.file_bytes));
  }
  const std::string& header = layout_.header;
  if (std::memcmp(next(header.size()), header.data(), header.size()) != 0) {
    altered("its header does not match the manifest");
  }
}

const std::byte* PartReader::next(std::size_t bytes) {
  std::byte* data = buffer_.reset(bytes);
  read_into({data, bytes});
  return data;
}

void PartReader::read_into(std::span<std::byte> out) {
  for (std::size_t done = 0; done < out.size();) {
    const ssize_t count = read(descriptor_, out.data() + done, out.size() - done);
    if (count < 0 && errno != EINTR) fail_with_errno("read");
    if (count == 0) altered("it ends early");
    done += static_cast<std::size_t>(std::max<ssize_t>(count, 0));
  }
  checksum_.update(out);
  position_ += out.size();
}

void PartReader::finish() {
  constexpr std::size_t kPiece = std::size_t{512} << 10;
  while (position_ < layout_.file_bytes) next(std::min(kPiece, layout_.file_bytes - position_));
  if (checksum_.value() != expected_checksum_) altered("its checksum is wrong");
}

std::shared_ptr<const std::byte> PartReader::map() const {
  const std::size_t bytes = layout_.file_bytes;
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) fail_with_errno("map");
  return {static_cast<const std::byte*>(data),
          [data, bytes](const std::byte*) { munmap(data, bytes); }};
}

void PartReader::altered(const std::string& evidence) const {
  throw CheckpointError(path_, " was altered or damaged: ", evidence,
                        ". Restore it from a copy, or use another save.");
}

}  // namespace headrace
