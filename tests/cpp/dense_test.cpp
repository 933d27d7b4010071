#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <vector>

#include "headrace/base/detail/random.h"
#include "headrace/kernels/detail/dense/matrix.h"
#include "headrace/kernels/detail/dense/product_kernel.h"

namespace headrace::dense {
namespace {

// Small integers, whose products and sums are exact in any order.
std::vector<float> integers(std::size_t count, std::uint64_t key) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i)
    values[i] = static_cast<float>(random_bits(key, i) % 7) - 3;
  return values;
}

void check_products(const std::function<void(const Product&)>& run) {
  for (std::uint64_t trial = 0; trial < 60; ++trial) {
    const std::size_t rows = random_bits(trial, 0) % 60;
    const std::size_t depth = trial % 20 == 0 ? 1030 * (trial / 20) : random_bits(trial, 1) % 140;
    const std::size_t columns = 1 + random_bits(trial, 2) % 130;
    const bool transposed = trial % 2 == 0;
    const bool accumulates = trial % 3 == 0;
    const std::size_t stride = (transposed ? rows : depth) + 1;
    const std::vector<float> left = integers((transposed ? depth : rows) * stride + 1, 1);
    const std::vector<float> right = integers(depth * columns + 1, 2);
    std::vector<float> panels(depth * padded(columns) + 1);
    pack({right.data(), columns}, depth, columns, {panels.data(), depth});

    // The last column lies outside the product, and must stay as it is.
    std::vector<float> out = integers(rows * (columns + 1), 3);
    std::vector<float> expected = out;
    for (std::size_t i = 0; i < rows; ++i) {
      for (std::size_t j = 0; j < columns; ++j) {
        float& sum = expected[i * (columns + 1) + j];
        if (!accumulates) sum = 0;
        for (std::size_t k = 0; k < depth; ++k) {
          sum += left[transposed ? k * stride + i : i * stride + k] * right[k * columns + j];
        }
      }
    }
    run({rows,
         depth,
         columns,
         {left.data(), stride},
         transposed,
         {panels.data(), depth},
         {out.data(), columns + 1},
         accumulates});
    ASSERT_EQ(out, expected) << rows << " x " << depth << " x " << columns;
  }
}

TEST(Dense, ProductsEqualThePlainLoop) { check_products(multiply); }

// Compiled for the baseline, so that any processor can check the shapes that AVX-512 uses.
TEST(Dense, SoDoThoseOfSixteenLanes) {
  check_products([](const Product& product) { multiply_with<16, 4>(product); });
}

}  // namespace
}  // namespace headrace::dense
