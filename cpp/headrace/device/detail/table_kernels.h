#pragma once

#include "headrace/device/detail/views.h"

// Kernels on one table. Every kernel is called once per item, with a Lane if it takes one.
// Such a kernel says how wide an item is, from memory that it does not write.

namespace headrace::device {

/// Items: the records that a store has grown by.
struct ClearRecords {
  StoreView store;
  U32 first;

  HEADRACE_SHARED void operator()(U32 i) const {
    store.record(first + i) = {0, 0, 0, first + i, false, false};
  }
};

/// Items: all records. The index is empty.
struct LinkRecords {
  StoreView store;

  HEADRACE_SHARED void operator()(U32 i) const {
    if (store.record(i).live) store.link(store.record(i).id, i);
  }
};

/// Items: all records.
struct ClearChanges {
  StoreView store;

  HEADRACE_SHARED void operator()(U32 i) const { store.record(i).changed = false; }
};

/// Items: every `stride`th record from `first`. It counts all that it selects, and keeps `room`.
struct SelectRecords {
  StoreView store;
  Selection selection;
  U32 first;
  U32 stride;
  U32 room;
  U32* count;
  Record* selected;

  HEADRACE_SHARED void operator()(U32 i) const {
    const Record record = store.record(first + i * stride);
    if (!record.live || (selection.only_changed && !record.changed) ||
        !selection.includes(record.use()))
      return;
    const U32 index = fetch_add(count, 1U);
    if (index < room) selected[index] = record;
  }
};

/// Items: ids.
struct FindIds {
  StoreView store;
  const std::int64_t* ids;
  U32* numbers;

  HEADRACE_SHARED void operator()(U32 i) const { numbers[i] = store.find(ids[i]); }
};

/// Items: ids. One that is absent gets a record that is not live.
struct CopyRecords {
  StoreView store;
  const std::int64_t* ids;
  Record* records;

  HEADRACE_SHARED void operator()(U32 i) const {
    const U32 number = store.find(ids[i]);
    records[i] = number == kNoRow ? Record{} : store.record(number);
  }
};

/// Items: distinct numbers, or kNoRow.
struct EraseRecords {
  StoreView store;
  const U32* numbers;

  HEADRACE_SHARED void operator()(U32 i) const {
    if (numbers[i] != kNoRow) store.erase(numbers[i]);
  }
};

/// Items: numbers, or kNoRow for zeros. It copies the first `words` of each row.
struct CopyRows {
  StoreView store;
  const U32* numbers;
  U32 words;
  U32* out;

  HEADRACE_SHARED std::size_t width(U32 /*i*/) const { return words; }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    const auto* row =
        numbers[i] == kNoRow ? nullptr : reinterpret_cast<const U32*>(store.row(numbers[i]));
    for (std::size_t word = lane.first; word < words; word += lane.step)
      out[std::size_t{i} * words + word] = row == nullptr ? 0 : row[word];
  }
};

/// Items: distinct records, with their numbers as found. A missing one is inserted as it is given,
/// and the rest of its row is fresh optimizer state. Each row then starts with `words` of `rows`.
struct PutRecords {
  TableView table;
  StoreView store;
  const Record* records;
  const U32* numbers;
  U32 words;
  const U32* rows;

  HEADRACE_SHARED void operator()(U32 i) const {
    const bool is_new = numbers[i] == kNoRow;
    const U32 number = is_new ? store.insert(records[i].id, records[i].last_step) : numbers[i];
    if (is_new) store.record(number).count = records[i].count;
    store.record(number).changed = records[i].changed;
    if (words == 0) return;
    std::byte* row = store.row(number);
    for (std::size_t index = 0; is_new && index < table.format.state_size; ++index)
      table.initialize_state(row, index);
    // Weights without their state start their penalty and average again.
    if (table.is_lazy) table.state(row)[kProximalStep] = 0;
    for (U32 word = 0; word < words; ++word)
      reinterpret_cast<U32*>(row)[word] = rows[std::size_t{i} * words + word];
  }
};

}  // namespace headrace::device
