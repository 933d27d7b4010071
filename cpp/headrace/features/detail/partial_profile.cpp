#include "headrace/features/detail/partial_profile.h"

#include <algorithm>

namespace headrace {
namespace {

void merge_stretches(const LabelStretches& part, LabelStretches& whole) {
  for (std::size_t i = 0; i < part.counts.size(); ++i) {
    if (part.counts[i] == 0) continue;
    const std::size_t index = part.first + i;
    const auto before = static_cast<double>(whole.counts.at(index));
    whole.counts[index] += part.counts[i];
    const double share =
        static_cast<double>(part.counts[i]) / static_cast<double>(whole.counts[index]);
    const double deviation = part.means[i] - whole.means[index];
    whole.means[index] += deviation * share;
    whole.squares[index] += part.squares[i] + deviation * deviation * before * share;
  }
  if (!part.classes || !whole.classes) return whole.classes.reset();
  for (const auto& [text, counts] : *part.classes) {
    std::vector<std::int32_t>& all = (*whole.classes)[text];
    all.resize(whole.counts.size());
    for (std::size_t i = 0; i < counts.size(); ++i) all.at(part.first + i) += counts[i];
  }
  if (whole.classes->size() > kMaxClasses) whole.classes.reset();
}

void merge_distinct(const ColumnProfile& part, ColumnProfile& whole) {
  if (!part.distinct || !whole.distinct) return whole.distinct.reset();
  for (const auto& [text, count] : *part.distinct) (*whole.distinct)[text] += count;
  if (whole.distinct->size() > kMaxDistinct) whole.distinct.reset();
}

template <class T>
void extend(const std::vector<T>& more, std::vector<T>& values) {
  values.insert(values.end(), more.begin(), more.end());
}

}  // namespace

void merge_profile(const ColumnProfile& part, ColumnProfile& whole) {
  whole.rows += part.rows;
  whole.lists += part.lists;
  whole.shortest = std::min(whole.shortest, part.shortest);
  whole.longest = std::max(whole.longest, part.longest);
  for (std::size_t kind = 0; kind < kValueClasses; ++kind) {
    if (whole.counts[kind] == 0 && part.counts[kind] > 0)
      whole.examples[kind] = part.examples[kind];
    whole.counts[kind] += part.counts[kind];
  }
  whole.minimum = std::min(whole.minimum, part.minimum);
  whole.maximum = std::max(whole.maximum, part.maximum);
  merge_distinct(part, whole);
  if (part.stretches && whole.stretches) merge_stretches(*part.stretches, *whole.stretches);

  for (std::size_t row = 1; row < part.offsets.size(); ++row)
    whole.offsets.push_back(std::ssize(whole.ids) + part.offsets[row]);
  extend(part.sample_rows, whole.sample_rows);
  extend(part.numbers, whole.numbers);
  extend(part.ids, whole.ids);
}

void transfer(Archive& archive, LabelStretches& stretches) {
  archive(stretches.length, stretches.first, stretches.counts, stretches.means, stretches.squares,
          stretches.classes);
}

void transfer(Archive& archive, ColumnProfile& profile) {
  archive(profile.rows, profile.lists, profile.shortest, profile.longest, profile.counts,
          profile.examples, profile.minimum, profile.maximum, profile.distinct, profile.stretches,
          profile.sample_rows, profile.offsets, profile.numbers, profile.ids);
}

}  // namespace headrace
