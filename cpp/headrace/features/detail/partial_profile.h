#pragma once

#include <cstddef>

#include "headrace/base/detail/archive.h"
#include "headrace/features/detail/profile.h"

// Threads and workers each profile some of the rows, and the results are then joined.

namespace headrace {

/// The most values of a label that are counted over all rows, and in each stretch.
inline constexpr std::size_t kMaxDistinct = 4096;
inline constexpr std::size_t kMaxClasses = 256;

/// Adds what `part` found in the rows that follow those of `whole`.
void merge_profile(const ColumnProfile& part, ColumnProfile& whole);

/// These pass only what reading rows has found.
void transfer(Archive& archive, LabelStretches& stretches);
void transfer(Archive& archive, ColumnProfile& profile);

}  // namespace headrace
