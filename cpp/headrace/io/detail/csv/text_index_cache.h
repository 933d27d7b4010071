#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/io/detail/csv/text_span.h"
#include "headrace/io/detail/spool.h"

namespace headrace {

/// What is known of text files, so that opening one again does not read it through again. Any
/// thread may use it.
class TextIndexCache {
 public:
  struct Entry {
    /// The columns that have evidence, ascending.
    std::vector<std::size_t> columns;
    /// There may be gaps between them, and some may start where no piece does.
    std::vector<TextSpan> spans;
    /// Holds the pieces, unless the file itself does.
    std::shared_ptr<Spool> spool{};
  };

  /// All spans under `key` that have evidence for at least the `wanted` columns, as one entry.
  Entry find(std::uint64_t key, std::span<const std::size_t> wanted) const;
  void add(std::uint64_t key, Entry entry);

  /// The entries that have no spool, for another worker that runs the same release.
  std::string to_bytes() const;
  /// Adds what to_bytes() gave. Throws Error if it is cut short.
  void add_bytes(std::string_view bytes);

 private:
  mutable std::mutex mutex_;
  std::multimap<std::uint64_t, Entry> entries_;
};

}  // namespace headrace
