#pragma once

#include "headrace/device/detail/lookup_kernels.h"

// Sums the gradient of each distinct id of a lookup:
//
//     [DropOccurrences -> sort] -> SumOccurrences, three times -> EmitSums

namespace headrace::device {

/// A level of a sum over runs of sorted items, whose order is thus fixed and whose depth is small
/// even for a hot id. The first item of a run, and each at a multiple of `span`, adds those that
/// follow it at multiples of `stride`, up to the next multiple of `span`.
struct Level {
  U32 stride;
  U32 span;

  /// Calls `add(j)` for each item that this one adds. `same(j)` says whether it is in the run.
  template <class Same, class Add>
  HEADRACE_SHARED void for_followers(U32 i, U32 count, const Same& same, const Add& add) const {
    for (U32 j = (i / stride + 1) * stride; j < count && j % span != 0 && same(j); j += stride)
      add(j);
  }
};

inline constexpr std::array<Level, 3> kLevels{{{1, 32}, {32, 1024}, {1024, 1U << 31}}};

/// The gradient of one segment.
struct Flow {
  /// One vector per bag. Null if the segment has no gradient.
  const float* gradient;
  std::size_t stride;
  /// Room for one vector per occurrence.
  float* sums;
  /// If not null, the host takes the sums from here: by each distinct id's number or, if there are
  /// `copy_numbers`, by that. Those with kNoRow stay on the device.
  float* copies;
  const U32* copy_numbers;
};

/// Items: keys. Leaves out the occurrences without a gradient.
struct DropOccurrences {
  const Flow* flows;
  const Occurrence* occurrences;
  const Key* keys;
  Key* kept;

  HEADRACE_SHARED void operator()(U32 i) const {
    kept[i] = keys[i];
    if (flows[occurrences[keys[i].position].segment].gradient == nullptr)
      kept[i].group = Key::kLeftOut;
  }
};

struct SortedOccurrences {
  const SegmentView* segments;
  const Flow* flows;
  const Occurrence* occurrences;
  const Key* keys;
  U32 count;

  HEADRACE_SHARED const Occurrence& occurrence(U32 i) const {
    return occurrences[keys[i].position];
  }
  HEADRACE_SHARED std::size_t width(U32 i) const {
    return keys[i].group == Key::kLeftOut ? 1 : segments[occurrence(i).segment].dim;
  }
  HEADRACE_SHARED float* sum(U32 i) const {
    const SegmentView& segment = segments[occurrence(i).segment];
    return flows[occurrence(i).segment].sums +
           std::size_t{keys[i].position - segment.first_occurrence} * segment.dim;
  }
  HEADRACE_SHARED float gradient(U32 i, std::size_t k) const {
    const Occurrence at = occurrence(i);
    const SegmentView& segment = segments[at.segment];
    float value = flows[at.segment].gradient[at.bag * flows[at.segment].stride + k];
    if (segment.divisors != nullptr)
      value = segment.divisors[at.bag] != 0 ? value / segment.divisors[at.bag] : 0;
    return segment.weights == nullptr
               ? value
               : value * segment.weights[keys[i].position - segment.first_occurrence];
  }
};

/// Items: sorted keys.
struct SumOccurrences {
  SortedOccurrences sorted;
  Level level;

  HEADRACE_SHARED std::size_t width(U32 i) const { return sorted.width(i); }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    const Key key = sorted.keys[i];
    if (key.group == Key::kLeftOut || (i % level.span != 0 && !starts_run(sorted.keys, i))) return;
    const auto same = [&](U32 j) { return sorted.keys[j].same_run(key); };
    const bool is_first = level.stride == 1;
    const U32 next = (i / level.stride + 1) * level.stride;
    if (!is_first && (next >= sorted.count || !same(next))) return;
    float* sums = sorted.sum(i);
    for (std::size_t k = lane.first; k < sorted.segments[sorted.occurrence(i).segment].dim;
         k += lane.step) {
      float sum = is_first ? sorted.gradient(i, k) : sums[k];
      level.for_followers(i, sorted.count, same, [&](U32 j) {
        sum += is_first ? sorted.gradient(j, k) : sorted.sum(j)[k];
      });
      sums[k] = sum;
    }
  }
};

/// Items: sorted keys. Each becomes an entry, by table and id, whose values are null unless it is
/// a sum that stays on the device.
struct EmitSums {
  SortedOccurrences sorted;
  Key* keys;
  float** values;

  HEADRACE_SHARED std::size_t width(U32 i) const { return sorted.width(i); }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    Key key = sorted.keys[i];
    const Occurrence occurrence = sorted.occurrence(i);
    const SegmentView& segment = sorted.segments[occurrence.segment];
    float* sum = starts_run(sorted.keys, i) && occurrence.row != nullptr ? sorted.sum(i) : nullptr;
    if (sum != nullptr && segment.ids == nullptr) {
      const Flow& flow = sorted.flows[occurrence.segment];
      const U32 number =
          flow.copy_numbers == nullptr ? static_cast<U32>(key.id) : flow.copy_numbers[key.id];
      if (flow.copies == nullptr || number == kNoRow) {
        key = {segment.locations[key.id].id, segment.table, i};
      } else {
        for (std::size_t k = lane.first; k < segment.dim; k += lane.step)
          flow.copies[std::size_t{number} * segment.dim + k] = sum[k];
        sum = nullptr;
      }
    }
    if (lane.first != 0) return;
    keys[i] = key;
    values[i] = sum;
  }
};

}  // namespace headrace::device
