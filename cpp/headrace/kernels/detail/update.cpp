#include "headrace/kernels/detail/update.h"

#include <algorithm>
#include <cmath>

#include "headrace/base/detail/isa.h"
#include "headrace/kernels/detail/blocks.h"

namespace headrace {
namespace {

// Rows are scattered over the table, so the hardware cannot predict them.
constexpr std::size_t kRowsAhead = 12;

// Calls `change(weight, first state, second state, gradient)` on each element of a row. `kStates`
// of the two states exist.
template <std::size_t kStates, class Change>
void change_row(RowUpdate row, std::size_t dim, Change change) {
  for_elements(dim, [&](std::size_t i) {
    float unused = 0;
    change(row.weights[i], kStates > 0 ? row.state[i] : unused,
           kStates > 1 ? row.state[dim + i] : unused, row.gradient[i]);
  });
}

template <class Update>
void for_rows(std::span<const RowUpdate> rows, std::size_t row_floats, Update update) {
  with_widest_isa([=] {
    const auto fetch = [=](std::size_t i) {
      if (i < rows.size()) prefetch(rows[i].weights, row_floats * sizeof(float));
    };
    for (std::size_t i = 0; i < kRowsAhead; ++i) fetch(i);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      fetch(i + kRowsAhead);
      update(rows[i]);
    }
  });
}

template <std::size_t kStates, class Change>
void apply(std::span<const RowUpdate> rows, std::size_t dim, Change change) {
  for_rows(rows, (1 + kStates) * dim,
           [=](RowUpdate row) { change_row<kStates>(row, dim, change); });
}

void row_wise_adagrad(Rule rule, std::size_t dim, std::span<const RowUpdate> rows) {
  for_rows(rows, dim + 1, [=](RowUpdate row) {
    *row.state += rule.mean_square(row.weights, row.gradient, dim);
    const float root = rule.root(*row.state);
    change_row<0>(row, dim, [=](float& weight, float&, float&, float raw) {
      rule.row_wise_adagrad(weight, root, raw);
    });
  });
}

template <bool kSquareRoot>
void ftrl(Rule rule, std::size_t dim, std::span<const RowUpdate> rows) {
  apply<2>(rows, dim, [=](float& weight, float& squares, float& linear, float raw) {
    rule.ftrl<kSquareRoot>(weight, squares, linear, raw);
  });
}

}  // namespace

std::size_t state_size(OptimizerKind kind, std::size_t dim) {
  switch (kind) {
    case OptimizerKind::kSgd:
      return 0;
    case OptimizerKind::kAdagrad:
      return dim;
    case OptimizerKind::kRowWiseAdagrad:
      return 1;
    case OptimizerKind::kProximal:
      return kProximalAverage + dim;
    default:
      return 2 * dim;
  }
}

std::size_t count_accumulators(OptimizerKind kind, std::size_t dim) {
  if (kind == OptimizerKind::kAdam || kind == OptimizerKind::kProximal) return 0;
  return std::min(state_size(kind, dim), dim);
}

void initialize_state(const Optimizer& optimizer, std::size_t dim, float* state) {
  const std::size_t accumulators = count_accumulators(optimizer.kind, dim);
  std::fill_n(state, accumulators, static_cast<float>(optimizer.initial_accumulator));
  std::fill(state + accumulators, state + state_size(optimizer.kind, dim), 0.0F);
}

Proximal proximal_of(const Optimizer& optimizer, std::uint32_t run_steps) {
  return {.lr = static_cast<float>(optimizer.lr / std::sqrt(1 - optimizer.beta2)),
          .l2 = static_cast<float>(optimizer.l2),
          .beta = static_cast<float>(optimizer.beta2),
          .eps = static_cast<float>(optimizer.eps),
          .steps = run_steps};
}

Rule rule_of(const Optimizer& optimizer, UpdateStep step) {
  const auto correction = [step](double beta) { return 1 - std::pow(beta, step.number); };
  const double adam_size =
      optimizer.kind == OptimizerKind::kAdam
          ? optimizer.lr * std::sqrt(correction(optimizer.beta2)) / correction(optimizer.beta1)
          : 0;
  return {.kind = optimizer.kind,
          .scale = step.scale,
          .decay = static_cast<float>(optimizer.weight_decay),
          .lr = static_cast<float>(optimizer.lr),
          .eps = static_cast<float>(optimizer.eps),
          .adam_size = static_cast<float>(adam_size),
          .mean_rate = static_cast<float>(1 - optimizer.beta1),
          .square_rate = static_cast<float>(1 - optimizer.beta2),
          .l1 = static_cast<float>(optimizer.l1),
          .l2 = static_cast<float>(optimizer.l2),
          .exponent = static_cast<float>(-optimizer.lr_power),
          .proximal = proximal_of(optimizer, step.run_steps)};
}

void update_rows(const Optimizer& optimizer, UpdateStep step, std::size_t dim,
                 std::span<const RowUpdate> rows) {
  const Rule rule = rule_of(optimizer, step);
  if (rule.does_nothing()) return;
  switch (optimizer.kind) {
    case OptimizerKind::kSgd:
      return apply<0>(rows, dim,
                      [=](float& weight, float&, float&, float raw) { rule.sgd(weight, raw); });
    case OptimizerKind::kAdagrad:
      return apply<1>(rows, dim, [=](float& weight, float& squares, float&, float raw) {
        rule.adagrad(weight, squares, raw);
      });
    case OptimizerKind::kRowWiseAdagrad:
      return row_wise_adagrad(rule, dim, rows);
    case OptimizerKind::kAdam:
      return apply<2>(rows, dim, [=](float& weight, float& mean, float& square, float raw) {
        rule.adam(weight, mean, square, raw);
      });
    case OptimizerKind::kFtrl:
      return rule.has_square_root() ? ftrl<true>(rule, dim, rows) : ftrl<false>(rule, dim, rows);
    case OptimizerKind::kProximal:
      return update_proximal(rule, dim, rows);
  }
}

}  // namespace headrace
