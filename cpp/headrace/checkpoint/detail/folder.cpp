#include "headrace/checkpoint/detail/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <future>
#include <random>
#include <system_error>
#include <vector>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/seal.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* action, const fs::path& path, int code = errno) {
  throw CheckpointError("cannot ", action, " ", path.string(), ": ",
                        std::generic_category().message(code), ".");
}

std::string draft_prefix(std::string_view target) { return std::string(".").append(target) + "."; }

}  // namespace

FolderLock::FolderLock(const fs::path& folder, Access access,
                       const std::function<void()>& on_signal)
    : descriptor_(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (descriptor_ < 0) {
    if (access == Access::kWrite) fail("save tables to", folder);
    return;
  }
  try {
    // Any other failure means that the file system has no locks.
    while (flock(descriptor_, access == Access::kWrite ? LOCK_EX : LOCK_SH) != 0 &&
           errno == EINTR) {
      if (on_signal) on_signal();
    }
  } catch (...) {
    release();
    throw;
  }
}

void FolderLock::release() noexcept {
  if (descriptor_ < 0) return;
  // A child that was forked meanwhile would keep the lock if it were only closed.
  flock(descriptor_, LOCK_UN);
  close(descriptor_);
  descriptor_ = -1;
}

void sync_path(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail("sync", path);
  const int code = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  if (code != 0) fail("sync", path, code);
}

void sync_paths(std::span<const fs::path> paths) {
  // These threads only wait, so they are not the pool's, whose size follows the cores.
  constexpr std::size_t kMaxThreads = 32;
  constexpr std::size_t kMinPerThread = 4;
  const std::size_t threads = std::min(kMaxThreads, ceil_div(paths.size(), kMinPerThread));
  std::vector<std::future<void>> tasks;
  tasks.reserve(threads);
  for (std::size_t first = 0; first < threads; ++first) {
    tasks.push_back(std::async([=] {
      for (std::size_t i = first; i < paths.size(); i += threads) sync_path(paths[i]);
    }));
  }
  for (std::future<void>& task : tasks) task.get();
}

void replace_file(const fs::path& path, std::string_view content) {
  const fs::path draft =
      path.parent_path() / (draft_prefix(path.filename().native()) + random_name() + ".tmp");
  try {
    std::ofstream file(draft, std::ios::binary);
    if (!file || !(file << content).flush()) fail("write", path);
    file.close();
    if (!file) fail("write", path);
    sync_path(draft);
    if (std::rename(draft.c_str(), path.c_str()) != 0) fail("replace", path);
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
  sync_path(path.parent_path());
}

bool is_draft_of(std::string_view name, std::string_view target) {
  return name.starts_with(draft_prefix(target)) && name.ends_with(".tmp");
}

fs::path real_path(const fs::path& path) {
  std::error_code error;
  fs::path real = fs::absolute(path, error);
  if (!error) real = fs::weakly_canonical(real, error);
  if (error) fail("resolve", path, error.value());
  return real.has_filename() ? real : real.parent_path();
}

std::string random_name() {
  std::random_device source;
  return to_hex(std::uniform_int_distribution<std::uint64_t>()(source));
}

}  // namespace headrace
