#pragma once

#include <cmath>

#include "headrace/device/detail/backward_kernels.h"
#include "headrace/embedding/detail/shard.h"
#include "headrace/kernels/detail/rule.h"

// From the gradients that wait to updated rows:
//
//     [JoinEntries -> sort -> AddEntries] -> MeasureEntries -> SumSquares -> UpdateRows

namespace headrace::device {

/// Gradients by id. An entry whose values are null counts for nothing.
struct Entries {
  Key* keys;
  float** values;
  U32 count;

  HEADRACE_SHARED std::size_t width(U32 i, const TableView* tables, U32 num_tables) const {
    return keys[i].group == Key::kLeftOut ? 1 : tables[keys[i].group % num_tables].format.dim;
  }
};

/// Items: the entries of `part`, which go to `all` from `first` on. Among several `workers`, a
/// group is a table at one owner, and the replicated tables come after the last owner's.
struct JoinEntries {
  const TableView* tables;
  U32 num_tables;
  U32 workers;
  Entries part;
  Entries all;
  U32 first;

  HEADRACE_SHARED void operator()(U32 i) const {
    Key key{part.keys[i].id, Key::kLeftOut, first + i};
    if (part.values[i] != nullptr) {
      key.group = part.keys[i].group % num_tables;
      if (workers > 1)
        key.group += num_tables * (tables[key.group].replicated
                                       ? workers
                                       : static_cast<U32>(Shard{0, workers}.owner_of(key.id)));
    }
    all.keys[first + i] = key;
    all.values[first + i] = part.values[i];
  }
};

/// Items: joined entries whose keys have been sorted. Each run is summed in its first.
struct AddEntries {
  const TableView* tables;
  U32 num_tables;
  Entries joined;
  float** values;

  HEADRACE_SHARED std::size_t width(U32 i) const { return joined.width(i, tables, num_tables); }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    const Key* keys = joined.keys;
    float* sum = starts_run(keys, i) ? joined.values[keys[i].position] : nullptr;
    if (lane.first == 0) values[i] = sum;
    for (U32 j = i + 1; sum != nullptr && j < joined.count && keys[j].same_run(keys[i]); ++j) {
      const float* other = joined.values[keys[j].position];
      for (std::size_t k = lane.first; k < tables[keys[i].group % num_tables].format.dim;
           k += lane.step)
        sum[k] += other[k];
    }
  }
};

/// Items: entries.
struct CheckEntries {
  const TableView* tables;
  U32 num_tables;
  Entries entries;
  U32* not_finite;

  HEADRACE_SHARED std::size_t width(U32 i) const { return entries.width(i, tables, num_tables); }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    const float* values = entries.values[i];
    if (values == nullptr) return;
    for (std::size_t k = lane.first; k < tables[entries.keys[i].group % num_tables].format.dim;
         k += lane.step) {
      if (!std::isfinite(values[k])) store_shared(*not_finite, 1);
    }
  }
};

/// What is done to each entry, in this order.
struct Clip {
  float scale = 1;
  /// One for each table, or null.
  const float* factors = nullptr;
  float value = INFINITY;
  double row_norm = INFINITY;
};

/// Items: merged entries. Drops those whose row is gone, and clips the others if they are finite.
struct MeasureEntries {
  const TableView* tables;
  Entries entries;
  Clip clip;
  U32* numbers;
  double* squares;

  HEADRACE_SHARED void operator()(U32 i) const {
    squares[i] = 0;
    float* values = entries.values[i];
    if (values == nullptr) return;
    const Key key = entries.keys[i];
    numbers[i] = tables[key.group].rows.find(key.id);
    if (numbers[i] == kNoRow) {
      entries.values[i] = nullptr;
      return;
    }
    const std::size_t dim = tables[key.group].format.dim;
    double total = sum_of_squares(values, dim);
    const float scale = clip.factors == nullptr ? clip.scale : clip.factors[key.group];
    if (std::isfinite(total) && (scale != 1 || std::isfinite(clip.value))) {
      for (std::size_t k = 0; k < dim; ++k)
        values[k] = std::min(std::max(values[k] * scale, -clip.value), clip.value);
      total = sum_of_squares(values, dim);
    }
    if (std::isfinite(total) && std::sqrt(total) > clip.row_norm) {
      const auto factor = static_cast<float>(clip.row_norm / std::sqrt(total));
      for (std::size_t k = 0; k < dim; ++k) values[k] *= factor;
      total = sum_of_squares(values, dim);
    }
    squares[i] = total;
  }

  HEADRACE_SHARED static double sum_of_squares(const float* values, std::size_t dim) {
    double total = 0;
    for (std::size_t k = 0; k < dim; ++k) total += static_cast<double>(values[k]) * values[k];
    return total;
  }
};

/// Items: merged entries. After the last level, `totals` has the sum of each table that has any.
struct SumSquares {
  Entries entries;
  Level level;
  double* squares;
  double* totals;

  HEADRACE_SHARED void operator()(U32 i) const {
    const U32 group = entries.keys[i].group;
    const bool is_first = i == 0 || entries.keys[i - 1].group != group;
    if (group == Key::kLeftOut || (!is_first && i % level.span != 0)) return;
    double sum = squares[i];
    level.for_followers(
        i, entries.count, [&](U32 j) { return entries.keys[j].group == group; },
        [&](U32 j) { sum += squares[j]; });
    squares[i] = sum;
    if (is_first) totals[group] = sum;
  }
};

struct TableStep {
  Rule rule;
  std::uint64_t rounding_key;
};

struct MeasuredEntries {
  const TableView* tables;
  U32 num_tables;
  const TableStep* steps;
  Entries entries;
  const U32* numbers;
};

/// Items: measured entries. It runs before UpdateRows, for the optimizers with a state per row:
/// it adds to row-wise Adagrad's accumulator, and takes the whole step of Proximal.
struct AccumulateRows {
  MeasuredEntries all;

  struct Weights {
    const std::byte* row;
    Precision precision;

    HEADRACE_SHARED float operator[](std::size_t index) const {
      return load_weight(row, precision, index);
    }
  };

  HEADRACE_SHARED void operator()(U32 i) const {
    if (all.entries.values[i] == nullptr) return;
    const TableView& table = all.tables[all.entries.keys[i].group];
    const Rule& rule = all.steps[all.entries.keys[i].group].rule;
    if (rule.kind == OptimizerKind::kProximal) return step_proximal(i);
    if (rule.kind != OptimizerKind::kRowWiseAdagrad) return;
    std::byte* row = table.rows.row(all.numbers[i]);
    *table.state(row) += rule.mean_square(Weights{row, table.format.precision},
                                          all.entries.values[i], table.format.dim);
  }

  HEADRACE_SHARED void step_proximal(U32 i) const {
    const Key key = all.entries.keys[i];
    const TableView& table = all.tables[key.group];
    const Rule& rule = all.steps[key.group].rule;
    const RowFormat format = table.format;
    const float* gradient = all.entries.values[i];
    std::byte* row = table.rows.row(all.numbers[i]);
    float* state = table.state(row);
    const Proximal::Step step =
        rule.proximal.step(state[kProximalSquares], Proximal::last_step(state),
                           rule.mean_square(Weights{row, format.precision}, gradient, format.dim));
    const std::uint64_t rounding =
        combine(all.steps[key.group].rounding_key, static_cast<std::uint64_t>(key.id));
    for (std::size_t k = 0; k < format.dim; ++k) {
      float weight = load_weight(row, format.precision, k);
      step(weight, state[kProximalAverage + k], rule.gradient(gradient[k], weight));
      store_weight(weight, row, format.precision, k,
                   format.precision == Precision::kFloat32 ? 0 : dither_of(rounding, k));
    }
    rule.proximal.note(step, state);
  }
};

/// Items: measured entries.
struct UpdateRows {
  MeasuredEntries all;

  HEADRACE_SHARED std::size_t width(U32 i) const {
    return all.entries.width(i, all.tables, all.num_tables);
  }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    const float* gradient = all.entries.values[i];
    if (gradient == nullptr) return;
    const Key key = all.entries.keys[i];
    const TableView& table = all.tables[key.group];
    const TableStep step = all.steps[key.group];
    if (step.rule.does_nothing()) return;
    const RowFormat format = table.format;
    std::byte* row = table.rows.row(all.numbers[i]);
    if (lane.first == 0) table.rows.record(all.numbers[i]).changed = true;
    if (step.rule.kind == OptimizerKind::kProximal) return;
    const std::uint64_t rounding = combine(step.rounding_key, static_cast<std::uint64_t>(key.id));
    for (std::size_t k = lane.first; k < format.dim; k += lane.step) {
      float weight = load_weight(row, format.precision, k);
      update(step.rule, weight, table.state(row), k, format.dim, gradient[k]);
      store_weight(weight, row, format.precision, k,
                   format.precision == Precision::kFloat32 ? 0 : dither_of(rounding, k));
    }
  }

  HEADRACE_SHARED static void update(const Rule& rule, float& weight, float* state, std::size_t k,
                                     std::size_t dim, float raw) {
    switch (rule.kind) {
      case OptimizerKind::kSgd:
        return rule.sgd(weight, raw);
      case OptimizerKind::kAdagrad:
        return rule.adagrad(weight, state[k], raw);
      case OptimizerKind::kRowWiseAdagrad:
        return rule.row_wise_adagrad(weight, rule.root(*state), raw);
      case OptimizerKind::kAdam:
        return rule.adam(weight, state[k], state[dim + k], raw);
      case OptimizerKind::kFtrl:
        return rule.has_square_root() ? rule.ftrl<true>(weight, state[k], state[dim + k], raw)
                                      : rule.ftrl<false>(weight, state[k], state[dim + k], raw);
      case OptimizerKind::kProximal:
        return;
    }
  }
};

}  // namespace headrace::device
