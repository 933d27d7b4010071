#include "headrace/io/detail/csv/text_index_cache.h"

#include <algorithm>
#include <utility>

#include "headrace/base/detail/archive.h"

namespace headrace {

TextIndexCache::Entry TextIndexCache::find(std::uint64_t key,
                                           std::span<const std::size_t> wanted) const {
  Entry found{{wanted.begin(), wanted.end()}, {}};
  const std::scoped_lock lock(mutex_);
  for (auto [each, end] = entries_.equal_range(key); each != end; ++each) {
    const Entry& entry = each->second;
    if (!std::ranges::includes(entry.columns, wanted)) continue;
    // A spool is written in one pass, and so holds all of its file.
    if (entry.spool) return entry;
    found.spans.insert(found.spans.end(), entry.spans.begin(), entry.spans.end());
  }
  return found;
}

void TextIndexCache::add(std::uint64_t key, Entry entry) {
  const std::scoped_lock lock(mutex_);
  entries_.emplace(key, std::move(entry));
}

std::string TextIndexCache::to_bytes() const {
  std::string bytes;
  Archive archive = Archive::writing(bytes);
  const std::scoped_lock lock(mutex_);
  for (std::pair<std::uint64_t, Entry> copy : entries_) {
    if (!copy.second.spool) archive(copy.first, copy.second.columns, copy.second.spans);
  }
  return bytes;
}

void TextIndexCache::add_bytes(std::string_view bytes) {
  for (Archive archive = Archive::reading(bytes); !archive.is_at_end();) {
    std::uint64_t key = 0;
    Entry entry;
    archive(key, entry.columns, entry.spans);
    add(key, std::move(entry));
  }
}

}  // namespace headrace
