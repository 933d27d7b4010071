#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>

#include "headrace/base/detail/shared.h"
#include "headrace/kernels/detail/proximal.h"
#include "headrace/kernels/optimizer.h"

namespace headrace {

/// The optimizers' arithmetic on one element, with the settings of one step.
struct Rule {
  OptimizerKind kind;
  float scale;
  float decay;
  float lr;
  float eps;
  float adam_size;
  float mean_rate;
  float square_rate;
  float l1;
  float l2;
  float exponent;
  Proximal proximal;

  HEADRACE_SHARED float gradient(float raw, float weight) const {
    return raw * scale + decay * weight;
  }
  // With an eps and an accumulator of 0, a gradient of 0 would give 0/0.
  HEADRACE_SHARED float root(float squares) const {
    return std::max(std::sqrt(squares) + eps, FLT_MIN);
  }

  HEADRACE_SHARED void sgd(float& weight, float raw) const { weight -= lr * gradient(raw, weight); }

  HEADRACE_SHARED void adagrad(float& weight, float& squares, float raw) const {
    const float value = gradient(raw, weight);
    squares += value * value;
    weight -= lr * (value / root(squares));
  }

  /// Of a row's gradient. The order of the sum suits vector registers.
  template <class Weights>
  HEADRACE_SHARED float sum_of_squares(const Weights& weights, const float* raw,
                                       std::size_t dim) const {
    const auto square = [&](std::size_t i) {
      const float value = gradient(raw[i], weights[i]);
      return value * value;
    };
    std::array<float, 8> sums{};
    const std::size_t whole = dim / 8 * 8;
    for (std::size_t start = 0; start < whole; start += 8) {
      for (std::size_t i = 0; i < 8; ++i) sums[i] += square(start + i);
    }
    float total =
        ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
    for (std::size_t i = whole; i < dim; ++i) total += square(i);
    return total;
  }

  /// What row-wise Adagrad adds to its accumulator.
  template <class Weights>
  HEADRACE_SHARED float mean_square(const Weights& weights, const float* raw,
                                    std::size_t dim) const {
    return sum_of_squares(weights, raw, dim) / static_cast<float>(dim);
  }

  HEADRACE_SHARED void row_wise_adagrad(float& weight, float row_root, float raw) const {
    weight -= lr * (gradient(raw, weight) / row_root);
  }

  HEADRACE_SHARED void adam(float& weight, float& mean, float& square, float raw) const {
    const float value = gradient(raw, weight);
    mean += (value - mean) * mean_rate;
    square += (value * value - square) * square_rate;
    weight -= adam_size * (mean / root(square));
  }

  HEADRACE_SHARED bool has_square_root() const { return exponent == 0.5F; }
  /// FTRL's formula divides by the rate.
  HEADRACE_SHARED bool does_nothing() const { return kind == OptimizerKind::kFtrl && lr == 0; }

  template <bool kSquareRoot>
  HEADRACE_SHARED void ftrl(float& weight, float& squares, float& linear, float raw) const {
    const float value = gradient(raw, weight);
    const float before = kSquareRoot ? std::sqrt(squares) : std::pow(squares, exponent);
    squares += value * value;
    const float after = kSquareRoot ? std::sqrt(squares) : std::pow(squares, exponent);
    linear += value - (after - before) / lr * weight;
    const float clipped = std::min(std::max(linear, -l1), l1);
    weight = (clipped - linear) / std::max(after / lr + 2 * l2, FLT_MIN);
  }
};

}  // namespace headrace
