#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>

namespace headrace {

template <std::size_t N>
using Count = std::integral_constant<std::size_t, N>;

/// Covers [0, dim) with calls of `body(start, count)` whose count is known at compile time, so that
/// each becomes a few vector instructions with no loop of its own, whatever the dimension.
template <class Body>
[[gnu::always_inline]] inline void for_blocks(std::size_t dim, const Body& body) {
  std::size_t start = 0;
  for (; start + 16 <= dim; start += 16) body(start, Count<16>{});
  if (start == dim) return;
  if (start + 8 <= dim) {
    body(start, Count<8>{});
    start += 8;
  }
  if (start + 4 <= dim) {
    body(start, Count<4>{});
    start += 4;
  }
  for (; start < dim; ++start) body(start, Count<1>{});
}

/// Calls `body(k)` for each element of a row, in vector registers. The arrays must not overlap.
template <class Body>
[[gnu::always_inline]] inline void for_elements(std::size_t dim, const Body& body) {
  for_blocks(dim, [&](std::size_t start, auto count) {
#pragma GCC ivdep
#pragma GCC unroll 1
    for (std::size_t k = 0; k < decltype(count)::value; ++k) body(start + k);
  });
}

/// Calls `body(dim)`, with a constant for a linear model's single weight and for the usual sizes of
/// vectors. Loop control would take much of the time of such rows.
template <class Body>
[[gnu::always_inline]] inline void with_dim(std::size_t dim, const Body& body) {
  switch (dim) {
    case 1:
      return body(Count<1>{});
    case 8:
      return body(Count<8>{});
    case 16:
      return body(Count<16>{});
    case 32:
      return body(Count<32>{});
    case 64:
      return body(Count<64>{});
    default:
      return body(dim);
  }
}

template <std::size_t N>
struct VectorOf {
  using Type = float;
};
template <>
struct VectorOf<4> {
  using Type [[gnu::vector_size(16)]] = float;
};
template <>
struct VectorOf<8> {
  using Type [[gnu::vector_size(32)]] = float;
};

/// `N` floats held in registers; zeros by default.
template <std::size_t N>
class Block {
 public:
  Block() = default;
  explicit Block(const float* values) {
    for (std::size_t i = 0; i < kVectors; ++i) {
      std::memcpy(&vectors_[i], values + i * kLanes, sizeof(Vector));
    }
  }

  void store(float* values) const {
    for (std::size_t i = 0; i < kVectors; ++i) {
      std::memcpy(values + i * kLanes, &vectors_[i], sizeof(Vector));
    }
  }
  void add(const Block& other) {
    for (std::size_t i = 0; i < kVectors; ++i) vectors_[i] += other.vectors_[i];
  }
  void add_squares(const Block& other) {
    for (std::size_t i = 0; i < kVectors; ++i) vectors_[i] += other.vectors_[i] * other.vectors_[i];
  }
  void multiply(const Block& other) {
    for (std::size_t i = 0; i < kVectors; ++i) vectors_[i] *= other.vectors_[i];
  }
  void multiply(float factor) {
    for (Vector& vector : vectors_) vector *= factor;
  }
  void divide_or_clear(float divisor) {
    for (Vector& vector : vectors_) vector = divisor != 0 ? vector / divisor : Vector{};
  }

 private:
  static constexpr std::size_t kLanes = N < 8 ? N : 8;
  static constexpr std::size_t kVectors = N / kLanes;
  using Vector = typename VectorOf<kLanes>::Type;

  Vector vectors_[kVectors]{};  // NOLINT(*-avoid-c-arrays): std::array drops the vector attribute.
};

/// Adds in an order that does not depend on the instruction set.
[[gnu::always_inline]] inline float sum_of_squares(const float* values, std::size_t count) {
  float total = 0;
  const std::size_t whole = count / 16 * 16;
  if (whole > 0) {
    Block<16> block;
    for (std::size_t start = 0; start < whole; start += 16) {
      block.add_squares(Block<16>(values + start));
    }
    std::array<float, 16> sums;
    block.store(sums.data());
    for (std::size_t i = 0; i < 4; ++i) {
      total += (sums[i] + sums[i + 4]) + (sums[i + 8] + sums[i + 12]);
    }
  }
  for (std::size_t i = whole; i < count; ++i) total += values[i] * values[i];
  return total;
}

}  // namespace headrace
