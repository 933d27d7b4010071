#pragma once

#include <algorithm>

#include "headrace/device/detail/views.h"

// A lookup in all tables at once. The occurrences of ids are numbered over all segments.
//
//     ListOccurrences -> sort -> ProbeRuns -> AdmitRuns -> StartRows -> FindRows
//     -> CountUnknown -> PoolBags

namespace headrace::device {

/// Where the host says that a distinct id's row is. Without a `row`, the table's index is asked.
struct RowLocation {
  std::int64_t id;
  const std::byte* row;
  /// If not null, it says whether `row` exists.
  const std::uint8_t* exists;
};

/// Bags of ids of one table. Its rows are found through one of `ids`, `rows` and `locations`.
struct SegmentView {
  U32 table;
  U32 dim;
  U32 first_occurrence;
  U32 first_bag;
  U32 num_bags;
  Precision precision;
  Precision out_precision;
  bool learns;
  bool counts_unknown;
  /// Whether its rows have their optimizer state, and are read as Table::gather() reads lazy ones.
  bool is_lazy;
  bool averaged;
  Proximal proximal;

  /// For a table on the device: each occurrence's id and, unless null, how many occurrences it
  /// stands for.
  const std::int64_t* ids;
  const U32* counts;
  /// For other tables: each occurrence's number among the distinct ids, or null if they are
  /// distinct.
  const U32* numbers;
  const std::byte* rows;
  std::size_t row_bytes;
  const RowLocation* locations;

  /// The bags' starts, weights and divisors, as in Bags.
  const U32* starts;
  const float* weights;
  const float* divisors;

  std::byte* out;
  std::size_t out_stride;
  /// If not null, it gets whether each occurrence has a row.
  std::uint8_t* exists;

  HEADRACE_SHARED U32 number_of(U32 occurrence) const {
    return numbers == nullptr ? occurrence : numbers[occurrence];
  }

  HEADRACE_SHARED float weight_of(const std::byte* row, std::size_t index) const {
    const float stored = load_weight(row, precision, index);
    if (!is_lazy) return stored;
    const auto* state =
        reinterpret_cast<const float*>(row + RowFormat{dim, precision, 0}.state_offset());
    const U32 last = Proximal::last_step(state);
    if (!averaged) return stored * proximal.kept(state[kProximalSquares], last);
    if (last == 0) return stored;
    return proximal.average(state[kProximalSquares], last)(stored, state[kProximalAverage + index]);
  }
};

struct Occurrence {
  const std::byte* row;
  U32 segment;
  U32 bag;
};

/// Items: occurrences. A table on the device is a group of keys, and so is every other segment.
struct ListOccurrences {
  const SegmentView* segments;
  U32 num_segments;
  U32 num_tables;
  Occurrence* occurrences;
  /// Null outside of training.
  Key* keys;

  HEADRACE_SHARED void operator()(U32 i) const {
    const U32 index =
        partition_point(num_segments, [&](U32 k) { return segments[k].first_occurrence <= i; }) - 1;
    const SegmentView& segment = segments[index];
    const U32 occurrence = i - segment.first_occurrence;
    const U32 bag =
        segment.starts == nullptr ? occurrence : partition_point(segment.num_bags, [&](U32 k) {
          return segment.starts[k + 1] <= occurrence;
        });
    occurrences[i] = {nullptr, index, bag};
    if (keys == nullptr) return;
    keys[i] = segment.ids != nullptr ? Key{segment.ids[occurrence], segment.table, i}
                                     : Key{segment.number_of(occurrence), num_tables + index, i};
    if (!segment.learns) keys[i].group = Key::kLeftOut;
  }
};

/// What admission knows of a distinct id.
struct Admission {
  U32 row;
  U32 candidate;
  U32 count;
  bool is_new;
};

/// Items: sorted keys.
struct ProbeRuns {
  const TableView* tables;
  U32 num_tables;
  const SegmentView* segments;
  const Occurrence* occurrences;
  const Key* keys;
  U32 num_keys;
  Admission* admissions;

  HEADRACE_SHARED void operator()(U32 i) const {
    Admission admission{kNoRow, kNoRow, 0, false};
    if (keys[i].group < num_tables && starts_run(keys, i)) {
      const TableView& table = tables[keys[i].group];
      admission.row = table.rows.find(keys[i].id);
      if (admission.row == kNoRow) admission.candidate = table.candidates.find(keys[i].id);
      admission.count = admission.row == kNoRow || table.keeps_counts ? count_run(i) : 1;
    }
    admissions[i] = admission;
  }

  HEADRACE_SHARED U32 count_run(U32 i) const {
    const U32 length =
        partition_point(num_keys - i, [&](U32 k) { return keys[i + k].same_run(keys[i]); });
    if (segments[occurrences[keys[i].position].segment].counts == nullptr) return length;
    U32 count = 0;
    for (U32 k = i; k < i + length; ++k) {
      const SegmentView& segment = segments[occurrences[keys[k].position].segment];
      count = saturating_add(count, segment.counts[keys[k].position - segment.first_occurrence]);
    }
    return count;
  }
};

/// Tells the host of the uses of the rows that are next to be evicted, in no useful order.
struct UseLog {
  struct Bounds {
    Selection by_age;
    Selection by_frequency;

    HEADRACE_SHARED bool includes(const Use& use) const {
      return by_age.includes(use) || by_frequency.includes(use);
    }
  };
  struct Change {
    Use before;
    Use after;
    U32 table;
    bool is_new;
  };

  /// One for each table. Null if nothing is logged.
  const Bounds* bounds;
  U32* size;
  /// In the host's pinned memory.
  Change* changes;

  HEADRACE_SHARED void add(const Change& change) const {
    if (bounds == nullptr) return;
    const Bounds& bound = bounds[change.table];
    if (bound.includes(change.after) || (!change.is_new && bound.includes(change.before)))
      changes[fetch_add(size, 1U)] = change;
  }
};

/// Items: sorted keys.
struct AdmitRuns {
  const TableView* tables;
  const Key* keys;
  Admission* admissions;
  U32 step;
  UseLog log;

  HEADRACE_SHARED void operator()(U32 i) const {
    Admission& admission = admissions[i];
    if (admission.count == 0) return;
    const TableView& table = tables[keys[i].group];
    if (admission.row == kNoRow) {
      const U32 candidate = admission.candidate;
      const U32 total = saturating_add(
          candidate == kNoRow ? 0 : table.candidates.record(candidate).count, admission.count);
      if (total < table.admit_after) {
        table.candidates
            .record(candidate == kNoRow ? table.candidates.insert(keys[i].id, 0) : candidate)
            .count = total;
        return;
      }
      admission.row = table.rows.insert(keys[i].id, step);
      admission.is_new = true;
      fetch_add(&table.counters->admissions, Count{1});
    }
    if (!table.keeps_ages) return;
    Record& record = table.rows.record(admission.row);
    const Use before = record.use();
    record.last_step = step;
    record.changed = true;
    if (table.keeps_counts) record.count = saturating_add(record.count, admission.count);
    log.add({before, record.use(), keys[i].group, admission.is_new});
  }
};

/// Items: sorted keys.
struct StartRows {
  const TableView* tables;
  U32 num_tables;
  const Key* keys;
  const Admission* admissions;

  HEADRACE_SHARED std::size_t width(U32 i) const {
    return keys[i].group < num_tables ? tables[keys[i].group].format.dim : 1;
  }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    if (!admissions[i].is_new) return;
    const TableView& table = tables[keys[i].group];
    std::byte* row = table.rows.row(admissions[i].row);
    const std::uint64_t key = combine(table.key, static_cast<std::uint64_t>(keys[i].id));
    for (std::size_t k = lane.first; k < table.format.dim; k += lane.step)
      store_weight(table.draw.element(key, k), row, table.format.precision, k);
    for (std::size_t k = lane.first; k < table.format.state_size; k += lane.step)
      table.initialize_state(row, k);
    if (lane.first == 0 && admissions[i].candidate != kNoRow)
      table.candidates.erase(admissions[i].candidate);
  }
};

/// Items: occurrences.
struct FindRows {
  const TableView* tables;
  const SegmentView* segments;
  Occurrence* occurrences;

  HEADRACE_SHARED void operator()(U32 i) const {
    const SegmentView& segment = segments[occurrences[i].segment];
    const TableView& table = tables[segment.table];
    const U32 occurrence = i - segment.first_occurrence;
    const std::byte* row = nullptr;
    if (segment.ids != nullptr) {
      row = table.rows.row_of(segment.ids[occurrence]);
    } else if (segment.locations == nullptr) {
      row = segment.rows + segment.number_of(occurrence) * segment.row_bytes;
    } else if (const RowLocation location = segment.locations[segment.number_of(occurrence)];
               location.row == nullptr) {
      row = table.rows.row_of(location.id);
    } else if (location.exists == nullptr || *location.exists != 0) {
      row = location.row;
    }
    occurrences[i].row = row;
    if (segment.exists != nullptr) segment.exists[occurrence] = row != nullptr ? 1 : 0;
  }
};

/// Items: chunks of occurrences. Each adds to a table's counter once, where every unknown id would
/// wait for its turn.
struct CountUnknown {
  static constexpr U32 kChunk = 64;

  const TableView* tables;
  const SegmentView* segments;
  const Occurrence* occurrences;
  U32 num_occurrences;

  HEADRACE_SHARED void operator()(U32 chunk) const {
    const U32 end = std::min((chunk + 1) * kChunk, num_occurrences);
    for (U32 i = chunk * kChunk; i < end;) {
      const U32 index = occurrences[i].segment;
      Count unknown = 0;
      for (; i < end && occurrences[i].segment == index; ++i)
        unknown += occurrences[i].row == nullptr ? 1 : 0;
      if (unknown > 0 && segments[index].counts_unknown)
        fetch_add(&tables[segments[index].table].counters->unknown, unknown);
    }
  }
};

/// Items: bags.
struct PoolBags {
  const SegmentView* segments;
  U32 num_segments;
  const Occurrence* occurrences;

  HEADRACE_SHARED const SegmentView& segment_of(U32 i) const {
    return segments[partition_point(num_segments,
                                    [&](U32 k) { return segments[k].first_bag <= i; }) -
                    1];
  }
  HEADRACE_SHARED std::size_t width(U32 i) const { return segment_of(i).dim; }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    const SegmentView& segment = segment_of(i);
    const U32 bag = i - segment.first_bag;
    const U32 first = segment.starts == nullptr ? bag : segment.starts[bag];
    const U32 end = segment.starts == nullptr ? bag + 1 : segment.starts[bag + 1];
    for (std::size_t k = lane.first; k < segment.dim; k += lane.step) {
      float sum = 0;
      for (U32 occurrence = first; occurrence < end; ++occurrence) {
        const std::byte* row = occurrences[segment.first_occurrence + occurrence].row;
        const float value = row == nullptr ? 0 : segment.weight_of(row, k);
        sum += segment.weights == nullptr ? value : value * segment.weights[occurrence];
      }
      if (segment.divisors != nullptr)
        sum = segment.divisors[bag] != 0 ? sum / segment.divisors[bag] : 0;
      store_weight(sum, segment.out + bag * segment.out_stride, segment.out_precision, k);
    }
  }
};

}  // namespace headrace::device
