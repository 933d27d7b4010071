#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/base/detail/hash.h"
#include "headrace/base/error.h"
#include "headrace/column/column.h"

// What the loader needs from a file format.

namespace headrace {

/// Whether a column is stored as text, so that its type is a guess and it can be read as another.
enum class Guess : std::uint8_t {
  kNone,
  kPlain,
  /// Integers that float64 would round.
  kWideIntegers,
  /// Nothing but words such as "NA", which suit any type.
  kMarkers,
};

/// A column as one file stores it.
struct StoredColumn {
  std::string name;
  /// Unset if the column holds nothing but nulls.
  std::optional<DType> dtype;
  int depth = 0;
  /// Why it cannot be read, if it cannot. A guessed column can still be read as text.
  std::string problem{};
  Guess guess = Guess::kNone;
  /// Read only when asked for by name.
  bool hidden = false;
  /// Why the guessed numbers may be lists of ids instead. A field that names its type settles it.
  std::string doubt{};
  /// Whether the guessed numbers have more than digits, as "$1,234" has.
  bool formatted = false;
  /// Of a duration or a time of day: the count that makes a second. Otherwise 0.
  std::int64_t per_second = 0;

  bool operator==(const StoredColumn&) const = default;
};

using TextHasher = void (*)(std::span<const std::string_view> texts, std::int64_t* hashes);

/// What a reader is to make of a stored column.
struct ColumnRequest {
  ColumnType type;
  bool hash = false;
  /// What stands in for a null: the bytes of one value of `type.dtype`, or a string.
  std::string fill;
  /// Whether to set Column::entry_valid.
  bool entry_validity = false;
  /// What makes the ids, if `hash` is set.
  TextHasher hasher = hash_texts;
  /// For the reader's caller: if above 0, the values are counts of time to be divided by it.
  std::int64_t per_second = 0;
};

/// Lists nested deeper than this are refused.
inline constexpr int kMaxDepth = 100;

/// The size of one column of one row group, by the file's own account.
struct ChunkSize {
  std::int64_t values = 0;
  std::int64_t text_bytes = 0;
  /// About what its reader holds between calls, if that is known.
  std::optional<std::int64_t> reader_bytes{};
};

/// Reads one column of one row group from start to end. It throws DataError, and is then unusable.
class ColumnReader {
 public:
  virtual ~ColumnReader() = default;

  /// Adds the next rows to `column`, with nulls filled and values hashed or cast.
  virtual void read(std::size_t rows, Column& column) = 0;
  virtual void skip(std::size_t rows) = 0;

  /// Memory held between calls.
  virtual std::size_t held_bytes() const { return 0; }
  /// Frees that memory. The next call still continues at the same row, but costs more.
  virtual void park() {}
};

class DeferredChecks;

/// What the readers of one epoch share. Any thread may use it.
class ReadContext {
 public:
  ReadContext(std::shared_ptr<BufferPool> pool, std::int64_t memory_limit)
      : pool_(std::move(pool)), memory_limit_(static_cast<std::size_t>(memory_limit)) {}

  /// A context with a pool of its own, which shares all else with this one.
  ReadContext with_pool(std::shared_ptr<BufferPool> pool) const {
    ReadContext other = *this;
    other.pool_ = std::move(pool);
    return other;
  }

  /// Throws DataError if something that must be read whole is too large for the memory limit.
  void check_size(std::size_t bytes, const char* what, const std::string& file) const {
    constexpr std::size_t kAlwaysAllowed = std::size_t{32} << 20;
    if (bytes <= std::max(kAlwaysAllowed, memory_limit_ / 2)) return;
    throw DataError(file, ": ", what, " of ", bytes >> 20,
                    " MiB is more than half of memory_limit. ",
                    "Raise that, or write the file again in smaller pieces.");
  }

  const std::shared_ptr<BufferPool>& pool() const { return pool_; }

  /// If set, a reader may leave a check to it. The owner runs those before it hands out any rows.
  DeferredChecks* deferred_checks = nullptr;

  /// The object known by (`owner`, `index`). `make` is called unless someone still holds it.
  template <class T, class Make>
  std::shared_ptr<T> shared(const void* owner, std::size_t index, const Make& make) {
    const std::shared_ptr<Slot> slot = slot_of({owner, index});
    const std::scoped_lock lock(slot->mutex);
    if (!slot->object) slot->object = make();
    return {slot, static_cast<T*>(slot->object.get())};
  }

 private:
  using Key = std::pair<const void*, std::size_t>;
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<void> object;
  };

  struct Slots {
    std::mutex mutex;
    std::map<Key, std::weak_ptr<Slot>> by_key;
    std::size_t sweep_size = 0;
  };

  std::shared_ptr<Slot> slot_of(Key key) {
    auto& [mutex, by_key, sweep_size] = *slots_;
    const std::scoped_lock lock(mutex);
    if (by_key.size() > sweep_size) {
      std::erase_if(by_key, [](const auto& entry) { return entry.second.expired(); });
      sweep_size = 2 * by_key.size() + 64;
    }
    std::shared_ptr<Slot> slot = by_key[key].lock();
    if (!slot) by_key[key] = slot = std::make_shared<Slot>();
    return slot;
  }

  std::shared_ptr<BufferPool> pool_;
  std::size_t memory_limit_;
  std::shared_ptr<Slots> slots_ = std::make_shared<Slots>();
};

/// The description of one file, as row groups of columns. It holds nothing open and never changes.
class DataFile {
 public:
  virtual ~DataFile() = default;

  virtual ChunkSize chunk_size(std::size_t group, std::size_t column) const = 0;
  /// The reader borrows this file, `request` and `context`.
  virtual std::unique_ptr<ColumnReader> open(std::size_t group, std::size_t column,
                                             const ColumnRequest& request,
                                             ReadContext& context) const = 0;

  /// A format that stores rows must load a whole group for any column of it. Its readers share what
  /// this returns, for as long as someone holds it.
  virtual std::shared_ptr<void> load(std::size_t /*group*/, ReadContext& /*context*/) const {
    return nullptr;
  }
  /// The size of that; 0 if the format stores columns.
  virtual std::int64_t loaded_bytes(std::size_t /*group*/) const { return 0; }

  /// A row's number in the file itself, which differs if only some of its rows are given.
  virtual std::int64_t stored_row(std::int64_t row) const { return row; }

  std::size_t num_groups() const { return group_starts.size() - 1; }
  std::int64_t rows_in(std::size_t group) const {
    return group_starts[group + 1] - group_starts[group];
  }

  /// The place for a DataError. `row` counts from 0 at the start of the file.
  std::string where(const std::string& column, std::optional<std::int64_t> row = {}) const {
    return name + ", column \"" + column + "\"" +
           (row ? ", row " + std::to_string(stored_row(*row)) : "");
  }

  std::string name;
  /// "Parquet", "ORC", "text" or "Arrow".
  std::string_view format;
  std::int64_t bytes = 0;
  bool remote = false;
  /// What else tells it from another file of the same name and size.
  std::uint64_t signature = 0;
  /// Files with equal columns share the list.
  std::shared_ptr<const std::vector<StoredColumn>> columns;
  /// The first row of each group, and then the number of rows.
  std::vector<std::int64_t> group_starts{0};
};

}  // namespace headrace
