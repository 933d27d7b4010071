#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <span>

#include "headrace/base/detail/shared.h"

// The arithmetic of OptimizerKind::kProximal, which docs/tables.md gives as a dense formula.
//
// A row is only written in the steps where it has a gradient. Whoever reads it works out what the
// steps since then would have done, and stores nothing, so reading never changes a later result.

namespace headrace {

/// Where the parts of a row's optimizer state lie, in floats. The average follows, `dim` long.
inline constexpr std::size_t kProximalSquares = 0;
/// The bits of a uint32: the run's step of the row's last gradient, or 0 if it has had none.
inline constexpr std::size_t kProximalStep = 1;
inline constexpr std::size_t kProximalAverage = 2;

inline constexpr float kLn2 = std::numbers::ln2_v<float>;
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// `condition ? a : b` on the bits. Compilers turn a plain choice into branches, and then no longer
/// work out several rows in one vector register.
HEADRACE_SHARED inline float choose(bool condition, float a, float b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(a) & mask) |
                              (std::bit_cast<std::uint32_t>(b) & ~mask));
}
HEADRACE_SHARED inline float at_least(float x, float low) { return choose(x < low, low, x); }
HEADRACE_SHARED inline float at_most(float x, float high) { return choose(high < x, high, x); }

/// ln(1 + x) for x >= 0, within 1e-6. The library's would differ between the host and the device.
HEADRACE_SHARED inline float log_one_plus(float x) {
  constexpr std::uint32_t kRootOfHalf = 0x3F3504F3;
  const auto bits = std::bit_cast<std::uint32_t>(1 + x);
  const std::uint32_t exponent = (bits - kRootOfHalf) >> 23;
  const auto mantissa = std::bit_cast<float>(bits - (exponent << 23));
  const float above_one = choose(exponent == 0, x, mantissa - 1);
  const float s = above_one / (2 + above_one);
  const float s2 = s * s;
  return static_cast<float>(static_cast<std::int32_t>(exponent)) * kLn2 +
         2 * s * (1 + s2 * (1.0F / 3 + s2 * (0.2F + s2 * (1.0F / 7))));
}

/// exp(-z) for z >= 0, within 1e-5. It is 0 long before it would be subnormal.
HEADRACE_SHARED inline float exp_minus(float z) {
  constexpr float kLargest = 30;
  const float bounded = choose(z < kLargest, z, kLargest);
  // NOLINTNEXTLINE(bugprone-incorrect-roundings)
  const auto halvings = static_cast<std::int32_t>(bounded * kLog2E + 0.5F);
  const float x = static_cast<float>(halvings) * kLn2 - bounded;
  const float near_one =
      1 + x * (1 + x * (0.5F + x * (1.0F / 6 + x * (1.0F / 24 + x * (1.0F / 120)))));
  return choose(z < kLargest, near_one * std::bit_cast<float>((127 - halvings) << 23), 0);
}

/// One table's settings, after `steps` steps of this run.
struct Proximal {
  /// The optimizer's rate over the root of 1 - beta, because rows keep sums of squares, not means.
  float lr = 0;
  float l2 = 0;
  float beta = 1;
  float eps = 0;
  std::uint32_t steps = 0;

  /// A row's value as a sum of its stored weights and its stored average.
  struct Blend {
    float of_weight;
    float of_average;

    HEADRACE_SHARED float operator()(float weight, float average) const {
      return of_weight * weight + of_average * average;
    }
  };

  /// All that one step with a gradient does to a row.
  struct Step {
    float squares;
    float kept;
    Blend average;
    float rate;
    float shrink;
    float average_rate;

    HEADRACE_SHARED void operator()(float& weight, float& mean, float gradient) const {
      const float before = average(weight, mean);
      weight = (weight * kept - rate * gradient) * shrink;
      mean = before + (weight - before) * average_rate;
    }
  };

  HEADRACE_SHARED static std::uint32_t last_step(const float* state) {
    return std::bit_cast<std::uint32_t>(state[kProximalStep]);
  }

  /// The share of its stored weights that the penalty has left to a row.
  HEADRACE_SHARED float kept(float squares, std::uint32_t last) const {
    return exp_minus(missed(last) * log_one_plus(penalty(squares)));
  }

  /// Gives the row's average, over the missed steps too.
  HEADRACE_SHARED Blend average(float squares, std::uint32_t last) const {
    const float count = missed(last);
    const float now = to_float(steps > 0 ? steps : 1);
    const float x = penalty(squares);
    const float per_step = log_one_plus(x);
    const float z = count * per_step;
    // The plain mean of the shrinking weights over the missed steps, as a share of the stored ones.
    const float plain = choose(z < 0.05F, 1 - (z + per_step) / 2 + z * z / 6,
                               (1 - exp_minus(z)) / at_least(count * x, FLT_MIN));
    // The average weighs step t by t^4. That is estimated from the mean and the variance of the
    // steps, each counted by what the weights then had left, and compared with no shrinking.
    const float start = to_float(last) / now;
    const float span = count / now;
    const auto moment = [=](float mean, float variance) {
      const float at = start + span * mean;
      return at * at * (at * at + 6 * span * span * variance) +
             2 * span * span * span * span * variance * variance;
    };
    const float tilt = moment((6 + z) / (12 + z * (4 + z)), 1 / (12 + z * z)) /
                       at_least(moment(0.5F, 1.0F / 12), FLT_MIN);
    const float share = newest_share(span);
    return {choose(last == 0, 1, share * plain * tilt), choose(last == 0, 0, 1 - share)};
  }

  /// The next step, for a row whose gradient has this mean square.
  HEADRACE_SHARED Step step(float squares, std::uint32_t last, float mean_square) const {
    const float after = at_most(beta * squares + mean_square, FLT_MAX);
    return {after,
            kept(squares, last),
            average(squares, last),
            lr / root(after),
            1 / (1 + penalty(after)),
            average_rate()};
  }

  /// How far the next step moves a row's average towards its weights.
  HEADRACE_SHARED float average_rate() const { return newest_share(1 / to_float(steps + 1)); }

  /// Ends that step.
  HEADRACE_SHARED void note(const Step& taken, float* state) const {
    state[kProximalSquares] = taken.squares;
    state[kProximalStep] = std::bit_cast<float>(steps + 1);
  }

 private:
  // In halves, because vector instructions convert only signed integers.
  HEADRACE_SHARED static float to_float(std::uint32_t count) {
    return 2 * static_cast<float>(static_cast<std::int32_t>(count >> 1)) +
           static_cast<float>(static_cast<std::int32_t>(count & 1));
  }
  // 1 - (1 - span)^5: the weight in the average of the newest `span` of all steps.
  HEADRACE_SHARED static float newest_share(float span) {
    return span * (5 - span * (10 - span * (10 - span * (5 - span))));
  }
  HEADRACE_SHARED float missed(std::uint32_t last) const {
    return choose(last == 0, 0, to_float(steps - last));
  }
  HEADRACE_SHARED float root(float squares) const {
    return at_least(std::sqrt(squares) + eps, 1e-20F);
  }
  HEADRACE_SHARED float penalty(float squares) const {
    return at_most(lr * l2 / root(squares), 1e9F);
  }
};

/// Turns stored weights, `dim` for each of `states`, into those that training sees now or, if
/// `averaged`, into their average. A null state leaves its weights as they are.
void catch_up(const Proximal& proximal, bool averaged, std::size_t dim,
              std::span<const float* const> states, float* weights);

}  // namespace headrace
