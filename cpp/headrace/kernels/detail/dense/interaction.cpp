#include "headrace/kernels/detail/dense/interaction.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "headrace/base/detail/isa.h"
#include "headrace/kernels/detail/blocks.h"

namespace headrace::dense {
namespace {

// The triangle of pairs is covered by products of this many vectors.
constexpr std::size_t kBandVectors = 12;

// The sum of the elements [start, start + N) of all vectors, each times its gate, and that of
// their squares.
template <std::size_t N>
struct Moments {
  Moments(const Factorization& machine, std::size_t row, std::size_t start) {
    const float* vectors = machine.input.values.row(row) + start;
    for (std::size_t i = 0; i * machine.dim < machine.input.columns; ++i) {
      Block<N> vector(vectors + i * machine.dim);
      if (machine.gates != nullptr) vector.multiply(machine.gates[i]);
      sum.add(vector);
      squares.add_squares(vector);
    }
  }

  Block<N> sum;
  Block<N> squares;
};

template <std::size_t N>
std::array<float, N> to_array(const Block<N>& block) {
  std::array<float, N> values;
  block.store(values.data());
  return values;
}

// Copies whole panels' worth, and so up to kPanelColumns - 1 floats too many, if there is `room`.
void copy_rounded_up(const float* from, std::size_t count, float* to, std::size_t room) {
  if (padded(count) > room) {
    std::copy_n(from, count, to);
    return;
  }
  for (std::size_t i = 0; i < count; i += kPanelColumns) {
    // Or else the loop becomes a call of memcpy.
    asm("" : "+r"(i));  // NOLINT(portability-no-assembler): it has no instruction.
    std::memcpy(to + i, from + i, kPanelColumns * sizeof(float));
  }
}

void concatenate_row(std::span<const TileInput> inputs, std::size_t row, float* out) {
  for (const TileInput& input : inputs) {
    if (input.columns == 0) continue;
    out = std::copy_n(input.values.row(row), input.columns, out);
    prefetch(input.values.row(row + 1), input.columns * sizeof(float));
  }
}

void split_row(std::span<const TileInput> inputs, std::size_t row, const float* gradient) {
  for (const TileInput& input : inputs) {
    if (input.gradient.data != nullptr && input.columns > 0) {
      float* own = input.gradient.row(row);
      if (input.accumulates) {
        std::transform(gradient, gradient + input.columns, own, own, std::plus());
      } else {
        std::copy_n(gradient, input.columns, own);
      }
      prefetch(input.gradient.row(row + 1), input.columns * sizeof(float));
    }
    gradient += input.columns;
  }
}

}  // namespace

void concatenate(std::span<const TileInput> inputs, std::size_t rows, Rows<float> out) {
  for (std::size_t row = 0; row < rows; ++row) concatenate_row(inputs, row, out.row(row));
}

void split_gradient(std::span<const TileInput> inputs, std::size_t rows,
                    Rows<const float> gradient) {
  for (std::size_t row = 0; row < rows; ++row) split_row(inputs, row, gradient.row(row));
}

DotProducts::DotProducts(std::span<const TileInput> inputs, std::size_t dim,
                         const std::shared_ptr<BufferPool>& pool)
    : inputs_(inputs), dim_(dim) {
  for (const TileInput& input : inputs) count_ += input.columns / dim;
  vectors_ = Floats(pool, count_ * dim);
  panels_ = Floats(pool, padded(count_) * padded(dim));
  pairs_ = Floats(pool, count_ * (padded(count_) + kPanelColumns));
}

void DotProducts::forward(std::size_t rows, Rows<float> out) const {
  const Rows<const float> vectors{vectors_.data(), dim_};
  const Panels<float> transposed{panels_.data(), dim_};
  const Rows<float> pairs{pairs_.data(), padded(count_)};
  for (std::size_t row = 0; row < rows; ++row) {
    concatenate_row(inputs_, row, vectors_.data());
    pack_transposed(vectors, dim_, count_ - 1, transposed);
    for (std::size_t first = 1; first < count_; first += kBandVectors) {
      const std::size_t end = std::min(count_, first + kBandVectors);
      multiply({.rows = end - first,
                .depth = dim_,
                .columns = padded(end - 1),
                .left = vectors.from(first),
                .right = transposed.from(0),
                .out = pairs.from(first)});
      // The band's part of the next row.
      prefetch(out.row(row + 1) + width(first, dim_), (end - first) * end * sizeof(float));
    }
    with_best_isa([&] {
      float* next = std::copy_n(vectors.data, dim_, out.row(row));
      const float* end = out.row(row) + width(count_, dim_);
      // The next vector's products overwrite what is copied too much.
      for (std::size_t i = 1; i < count_; next += i++) {
        copy_rounded_up(pairs.row(i), i, next, end - next);
      }
    });
  }
}

void DotProducts::backward(std::size_t rows, Rows<const float> gradient) const {
  const Panels<float> vectors{panels_.data(), count_};
  const Rows<float> sums{vectors_.data(), dim_};
  // It has zeros on and above the diagonal.
  const Rows<float> pairs{pairs_.data(), padded(count_) + kPanelColumns};
  std::fill_n(pairs.data, count_ * pairs.stride, 0.0F);
  for (std::size_t row = 0; row < rows; ++row) {
    concatenate_row(inputs_, row, sums.data);
    pack(sums.as_const(), count_, dim_, vectors);
    with_best_isa([&] {
      const float* next = gradient.row(row) + dim_;
      const float* end = gradient.row(row) + width(count_, dim_);
      for (std::size_t i = 1; i < count_; next += i++) {
        copy_rounded_up(next, i, pairs.row(i), end - next);
        Block<kPanelColumns>().store(pairs.row(i) + i);
      }
    });
    // A vector's gradient has a term for each earlier vector, and then for each later one.
    for (std::size_t first = 0; first < count_; first += kBandVectors) {
      const std::size_t end = std::min(count_, first + kBandVectors);
      multiply({.rows = end - first,
                .depth = end - 1,
                .columns = dim_,
                .left = pairs.from(first).as_const(),
                .right = vectors.from(0),
                .out = sums.from(first)});
      multiply({.rows = end - first,
                .depth = count_ - first - 1,
                .columns = dim_,
                .left = pairs.from(first + 1, first).as_const(),
                .left_is_transposed = true,
                .right = vectors.from(first + 1),
                .out = sums.from(first),
                .accumulates = true});
    }
    for (std::size_t k = 0; k < dim_; ++k) sums.data[k] += gradient.row(row)[k];
    split_row(inputs_, row, sums.data);
  }
}

void Factorization::forward(std::size_t rows, Rows<float> out) const {
  with_best_isa([=, *this] {
    for (std::size_t row = 0; row < rows; ++row) {
      for_blocks(dim, [&](std::size_t start, auto size) __attribute__((always_inline)) {
        const Moments<size> moments(*this, row, start);
        const auto sum = to_array(moments.sum);
        const auto squares = to_array(moments.squares);
        float* products = out.row(row) + start;
        for (std::size_t k = 0; k < size; ++k) products[k] = 0.5F * (sum[k] * sum[k] - squares[k]);
      });
    }
  });
}

void Factorization::backward(std::size_t rows, Rows<const float> gradient, float* of_gates) const {
  with_best_isa([=, *this] {
    for (std::size_t row = 0; row < rows; ++row) {
      for_blocks(dim, [&](std::size_t start, auto size) __attribute__((always_inline)) {
        const Block<size> sum = Moments<size>(*this, row, start).sum;
        const Block<size> given(gradient.row(row) + start);
        for (std::size_t i = 0, at = start; at < input.columns; ++i, at += dim) {
          const float gate = gates == nullptr ? 1 : gates[i];
          const Block<size> vector(input.values.row(row) + at);
          // The gradient of the gated vector is the given one, times the sum of the others.
          Block<size> own = vector;
          own.multiply(-gate);
          own.add(sum);
          own.multiply(given);
          if (gates != nullptr) {
            Block<size> products = own;
            products.multiply(vector);
            const auto terms = to_array(products);
            of_gates[i] += sum_over(size, [&](std::size_t k) { return terms[k]; });
            own.multiply(gate);
          }
          if (input.gradient.data == nullptr) continue;
          float* to = input.gradient.row(row) + at;
          if (input.accumulates) own.add(Block<size>(to));
          own.store(to);
        }
      });
    }
  });
}

}  // namespace headrace::dense
