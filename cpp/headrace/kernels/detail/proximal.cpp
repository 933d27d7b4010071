#include "headrace/kernels/detail/proximal.h"

#include <algorithm>
#include <array>

#include "headrace/base/detail/isa.h"
#include "headrace/kernels/detail/blocks.h"
#include "headrace/kernels/detail/update.h"

namespace headrace {
namespace {

// The factors of this many rows are worked out together, in vector registers. Those loops are
// kernels of their own: inlined among the others, GCC 12 leaves them scalar.
constexpr std::size_t kBlockRows = 32;
template <class T>
using PerRow = std::array<T, kBlockRows>;

// The optimizer state and the factors of a block of rows, each in an array of its own.
struct Factors {
  PerRow<float> squares{};
  PerRow<std::uint32_t> last{};
  PerRow<float> gradient_squares{};
  PerRow<float> kept{};
  PerRow<float> of_weight{};
  PerRow<float> of_average{};
  PerRow<float> rate{};
  PerRow<float> shrink{};

  void read(std::size_t i, const float* state) {
    squares[i] = state[kProximalSquares];
    last[i] = Proximal::last_step(state);
  }

  void set_kept(Proximal proximal) {
    with_widest_isa([=, this] {
      const Proximal settings = proximal;
      for (std::size_t i = 0; i < kBlockRows; ++i) kept[i] = settings.kept(squares[i], last[i]);
    });
  }

  void set_average(Proximal proximal) {
    with_widest_isa([=, this] {
      const Proximal settings = proximal;
      for (std::size_t i = 0; i < kBlockRows; ++i) {
        const Proximal::Blend blend = settings.average(squares[i], last[i]);
        of_weight[i] = blend.of_weight;
        of_average[i] = blend.of_average;
      }
    });
  }

  // Leaves the new sums in `squares`.
  void set_step(Proximal proximal, std::size_t dim) {
    with_widest_isa([=, this] {
      const Proximal settings = proximal;
      const auto count = static_cast<float>(dim);
      for (std::size_t i = 0; i < kBlockRows; ++i) {
        const Proximal::Step step = settings.step(squares[i], last[i], gradient_squares[i] / count);
        squares[i] = step.squares;
        kept[i] = step.kept;
        of_weight[i] = step.average.of_weight;
        of_average[i] = step.average.of_average;
        rate[i] = step.rate;
        shrink[i] = step.shrink;
      }
    });
  }
};

template <class Dim>
void read_gradients(Rule rule, Dim dim, std::span<const RowUpdate> block, Factors& factors) {
  for (std::size_t i = 0; i < block.size(); ++i) {
    factors.gradient_squares[i] = rule.sum_of_squares(block[i].weights, block[i].gradient, dim);
    factors.read(i, block[i].state);
  }
}

// Meanwhile it asks for the rows of the `next` block.
template <class Dim>
void step_rows(Rule rule, Dim dim, std::span<const RowUpdate> block,
               std::span<const RowUpdate> next, const Factors& factors) {
  const float average_rate = rule.proximal.average_rate();
  for (std::size_t i = 0; i < block.size(); ++i) {
    if (i < next.size()) prefetch(next[i].weights, (2 * dim + kProximalAverage) * sizeof(float));
    const Proximal::Step step{
        factors.squares[i], factors.kept[i],   {factors.of_weight[i], factors.of_average[i]},
        factors.rate[i],    factors.shrink[i], average_rate};
    const RowUpdate row = block[i];
    for_elements(dim, [&](std::size_t k) {
      step(row.weights[k], row.state[kProximalAverage + k],
           rule.gradient(row.gradient[k], row.weights[k]));
    });
    rule.proximal.note(step, row.state);
  }
}

template <class T>
std::span<T> block_at(std::span<T> all, std::size_t first) {
  first = std::min(first, all.size());
  return all.subspan(first, std::min(kBlockRows, all.size() - first));
}

}  // namespace

void catch_up(const Proximal& proximal, bool averaged, std::size_t dim,
              std::span<const float* const> states, float* weights) {
  static constexpr std::array<float, kProximalAverage> kFreshState{};
  Factors factors;
  for (std::size_t first = 0; first < states.size(); first += kBlockRows) {
    const auto block = block_at(states, first);
    for (std::size_t i = 0; i < block.size(); ++i)
      factors.read(i, block[i] == nullptr ? kFreshState.data() : block[i]);
    if (averaged) {
      factors.set_average(proximal);
    } else {
      factors.set_kept(proximal);
    }
    with_widest_isa([&] {
      with_dim(dim, [&](auto width) {
        float* row = weights + first * width;
        for (std::size_t i = 0; i < block.size(); ++i, row += width) {
          if (!averaged) {
            for_elements(width, [row, kept = factors.kept[i]](std::size_t k) { row[k] *= kept; });
          } else if (factors.last[i] != 0) {
            const Proximal::Blend blend{factors.of_weight[i], factors.of_average[i]};
            const float* average = block[i] + kProximalAverage;
            for_elements(width, [=](std::size_t k) { row[k] = blend(row[k], average[k]); });
          }
        }
      });
    });
  }
}

void update_proximal(const Rule& rule, std::size_t dim, std::span<const RowUpdate> rows) {
  for (const RowUpdate& row : block_at(rows, 0))
    prefetch(row.weights, (2 * dim + kProximalAverage) * sizeof(float));
  Factors factors;
  for (std::size_t first = 0; first < rows.size(); first += kBlockRows) {
    const auto block = block_at(rows, first);
    const auto next = block_at(rows, first + kBlockRows);
    with_widest_isa(
        [&] { with_dim(dim, [&](auto width) { read_gradients(rule, width, block, factors); }); });
    factors.set_step(rule.proximal, dim);
    with_widest_isa(
        [&] { with_dim(dim, [&](auto width) { step_rows(rule, width, block, next, factors); }); });
  }
}

}  // namespace headrace
