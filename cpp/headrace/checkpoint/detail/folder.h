#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

// Files that a crash leaves either as they were or complete. Everything here throws a
// CheckpointError that names the file.

namespace headrace {

/// Lets one writer or any number of readers use a folder, where the file system has locks.
class FolderLock {
 public:
  enum class Access : std::uint8_t { kRead, kWrite };

  /// Waits for the lock. `on_signal` is called when a signal interrupts the wait, and may throw to
  /// end it. A reader gets no error for a folder that it cannot open: reading will give one.
  FolderLock(const std::filesystem::path& folder, Access access,
             const std::function<void()>& on_signal = {});
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() { release(); }

  void release() noexcept;

 private:
  int descriptor_;
};

/// Makes a file's content, or a folder's list of names, durable.
void sync_path(const std::filesystem::path& path);
/// Syncs many files at once, so that the disk serves many of them with each flush.
void sync_paths(std::span<const std::filesystem::path> paths);

/// Replaces a file atomically and durably, by way of a hidden draft beside it.
void replace_file(const std::filesystem::path& path, std::string_view content);
/// Whether `name` is that of a draft which replace_file() made for the file named `target`.
bool is_draft_of(std::string_view name, std::string_view target);

/// An absolute path without symbolic links. It need not exist.
std::filesystem::path real_path(const std::filesystem::path& path);

/// Sixteen random hexadecimal digits.
std::string random_name();

}  // namespace headrace
