#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "headrace/kernels/detail/rule.h"
#include "headrace/kernels/optimizer.h"

namespace headrace {

/// Floats of optimizer state per row.
std::size_t state_size(OptimizerKind kind, std::size_t dim);
/// How many floats of the state start at the initial accumulator. The others start at 0.
std::size_t count_accumulators(OptimizerKind kind, std::size_t dim);
void initialize_state(const Optimizer& optimizer, std::size_t dim, float* state);

struct RowUpdate {
  float* weights;
  float* state;
  const float* gradient;
};

struct UpdateStep {
  /// The step's number, from 1.
  std::int64_t number;
  /// Multiplies every gradient.
  float scale;
  /// The steps before it since the table's run began: AnyTable::run_steps().
  std::uint32_t run_steps = 0;
};

Proximal proximal_of(const Optimizer& optimizer, std::uint32_t run_steps);
Rule rule_of(const Optimizer& optimizer, UpdateStep step);

/// One optimizer step on each row. The rows are distinct: gradients of one id are merged first.
void update_rows(const Optimizer& optimizer, UpdateStep step, std::size_t dim,
                 std::span<const RowUpdate> rows);
/// The part of update_rows() for OptimizerKind::kProximal.
void update_proximal(const Rule& rule, std::size_t dim, std::span<const RowUpdate> rows);

}  // namespace headrace
