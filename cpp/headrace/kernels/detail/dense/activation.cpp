#include "headrace/kernels/detail/dense/activation.h"

#include <cmath>

#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/random.h"

namespace headrace::dense {
namespace {

void normalize(const Layer& layer, float* __restrict values, float* __restrict normal) {
  const std::size_t count = layer.outputs;
  const float share = 1.0F / static_cast<float>(count);
  const float mean = share * sum_over(count, [=](std::size_t i) { return values[i]; });
  const float variance = share * sum_over(count, [=](std::size_t i) {
                           return (values[i] - mean) * (values[i] - mean);
                         });
  const float scale = 1 / std::sqrt(variance + layer.norm_epsilon);
  for (std::size_t i = 0; i < count; ++i) {
    normal[i] = (values[i] - mean) * scale;
    values[i] = normal[i] * layer.norm_weight.values[i] + layer.norm_bias.values[i];
  }
  normal[count] = scale;
}

void normalize_backward(const Layer& layer, const float* __restrict normal,
                        float* __restrict gradient, float* __restrict of_weight,
                        float* __restrict of_bias) {
  const std::size_t count = layer.outputs;
  for (std::size_t i = 0; i < count; ++i) {
    of_weight[i] += gradient[i] * normal[i];
    of_bias[i] += gradient[i];
    gradient[i] *= layer.norm_weight.values[i];
  }
  const float share = 1.0F / static_cast<float>(count);
  const float mean = share * sum_over(count, [=](std::size_t i) { return gradient[i]; });
  const float slope =
      share * sum_over(count, [=](std::size_t i) { return gradient[i] * normal[i]; });
  const float scale = normal[count];
  for (std::size_t i = 0; i < count; ++i) {
    gradient[i] = scale * (gradient[i] - mean - normal[i] * slope);
  }
}

void drop_out(const Layer& layer, float* values, std::uint64_t key) {
  const auto cleared_below = static_cast<std::uint64_t>(std::ldexp(double{layer.dropout}, 64));
  const float scale = 1 / (1 - layer.dropout);
  for (std::size_t i = 0; i < layer.outputs; ++i) {
    values[i] *= scale * static_cast<float>(random_bits(key, i) >= cleared_below);
  }
}

}  // namespace

void Activation::forward(const Tile& tile, Rows<float> saved, std::uint64_t seed) const {
  with_best_isa([=, layer = *layer_, normalizes = normalizes()] {
    for (std::size_t row = 0; row < tile.rows; ++row) {
      float* values = saved.row(row);
      if (normalizes) normalize(layer, values, values + padded(layer.outputs));
      if (!layer.relu) continue;
      // A NaN stays one, so that the step is skipped.
      for (std::size_t i = 0; i < layer.outputs; ++i) values[i] = values[i] < 0 ? 0 : values[i];
      if (layer.dropout > 0) drop_out(layer, values, random_bits(seed, tile.first_row + row));
    }
  });
}

void Activation::prepare_backward(std::size_t rows, const std::shared_ptr<BufferPool>& pool) {
  if (!normalizes()) return;
  of_weight_ = TileSums(pool, rows, layer_->outputs);
  of_bias_ = TileSums(pool, rows, layer_->outputs);
}

void Activation::backward(const Tile& tile, Rows<const float> saved, Rows<float> gradient) const {
  float* of_weight = normalizes() ? of_weight_.start(tile) : nullptr;
  float* of_bias = normalizes() ? of_bias_.start(tile) : nullptr;
  with_best_isa([=, layer = *layer_] {
    const float scale = 1 / (1 - layer.dropout);
    for (std::size_t row = 0; row < tile.rows; ++row) {
      const float* __restrict outputs = saved.row(row);
      float* __restrict values = gradient.row(row);
      // An output is zero where either ReLU or dropout has cleared it.
      for (std::size_t i = 0; layer.relu && i < layer.outputs; ++i) {
        const float passed = values[i] * scale;
        values[i] = outputs[i] <= 0 ? 0 : passed;
      }
      if (of_weight != nullptr) {
        normalize_backward(layer, outputs + padded(layer.outputs), values, of_weight, of_bias);
      }
    }
  });
}

void Activation::finish_backward() const {
  of_weight_.finish(layer_->norm_weight.gradient);
  of_bias_.finish(layer_->norm_bias.gradient);
}

}  // namespace headrace::dense
