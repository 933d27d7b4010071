#include "headrace/kernels/detail/dense/linear.h"

#include <algorithm>
#include <utility>

#include "headrace/base/detail/isa.h"

namespace headrace::dense {
namespace {

// A job that copies or sums weights takes about this many.
constexpr std::size_t kJobFloats = 16384;
// The weights' gradient is summed over groups of rows, each into a copy of its own, as long as the
// copies are small. A large layer has enough jobs in its columns.
constexpr std::size_t kGroupRows = 256;
constexpr std::size_t kMaxCopiedFloats = std::size_t{1} << 19;
constexpr std::size_t kProductFloats = 16384;

// How many lines of `length` floats make up about `floats`: a multiple of `unit`.
std::size_t lines_in(std::size_t floats, std::size_t length, std::size_t unit) {
  return round_up(ceil_div(floats, std::max<std::size_t>(length, 1)), unit);
}

}  // namespace

void Linear::prepare_forward(Jobs& jobs) {
  const std::size_t outputs = layer_->outputs;
  transposed_ = Floats(pool_, inputs_ * padded(outputs));
  const std::size_t step = lines_in(kJobFloats, inputs_, kPanelColumns);
  for (std::size_t first = 0; first < outputs; first += step) {
    jobs.emplace_back([=, this] {
      pack_transposed({layer_->weight.values + first * inputs_, inputs_}, inputs_,
                      std::min(step, outputs - first),
                      {transposed_.data() + first * inputs_, inputs_});
    });
  }
}

void Linear::forward(const Tile& tile, std::span<const TileInput> inputs, Rows<float> out,
                     bool accumulates) const {
  const std::size_t outputs = layer_->outputs;
  const std::size_t columns = accumulates ? outputs : padded(outputs);
  const Panels<float> weights{transposed_.data(), inputs_};
  std::size_t first = 0;
  for (const TileInput& input : inputs) {
    multiply({.rows = tile.rows,
              .depth = input.columns,
              .columns = columns,
              .left = input.values,
              .right = weights.from(first),
              .out = out,
              .accumulates = std::exchange(accumulates, true)});
    first += input.columns;
  }
  const float* bias = layer_->bias.values;
  if (bias == nullptr) return;
  with_widest_isa([=] {
    for (std::size_t row = 0; row < tile.rows; ++row) {
      float* __restrict values = out.row(row);
      for (std::size_t i = 0; i < outputs; ++i) values[i] += bias[i];
    }
  });
}

void Linear::prepare_backward(std::size_t rows, std::vector<TileInput> inputs,
                              const std::vector<bool>& wanted, Jobs& jobs) {
  const std::size_t outputs = layer_->outputs;
  rows_ = rows;
  batch_inputs_ = std::move(inputs);
  if (layer_->weight.gradient != nullptr) gradient_ = Floats(pool_, rows * padded(outputs));
  if (layer_->bias.gradient != nullptr) of_bias_ = TileSums(pool_, rows, outputs);
  const std::size_t step = lines_in(kJobFloats, outputs, kPanelColumns);
  const float* weights = layer_->weight.values;
  for (std::size_t part = 0; part < batch_inputs_.size(); ++part) {
    const std::size_t columns = wanted[part] ? batch_inputs_[part].columns : 0;
    float* panels = weights_.emplace_back(pool_, outputs * padded(columns)).data();
    for (std::size_t first = 0; first < columns; first += step) {
      jobs.emplace_back([=, this] {
        pack({weights + first, inputs_}, outputs, std::min(step, columns - first),
             {panels + first * outputs, outputs});
      });
    }
    weights += batch_inputs_[part].columns;
  }
}

void Linear::backward(const Tile& tile, Rows<const float> gradient,
                      std::span<const TileInput> inputs) const {
  const std::size_t outputs = layer_->outputs;
  for (std::size_t part = 0; part < inputs.size(); ++part) {
    if (inputs[part].gradient.data == nullptr) continue;
    multiply({.rows = tile.rows,
              .depth = outputs,
              .columns = inputs[part].columns,
              .left = gradient,
              .right = {weights_[part].data(), outputs},
              .out = inputs[part].gradient,
              .accumulates = inputs[part].accumulates});
  }
  if (layer_->weight.gradient != nullptr) {
    pack(gradient, tile.rows, outputs, {gradient_.data(), rows_}, tile.first_row);
  }
  if (layer_->bias.gradient == nullptr) return;
  with_widest_isa([=, this] {
    float* __restrict sums = of_bias_.start(tile);
    for (std::size_t row = 0; row < tile.rows; ++row) {
      for (std::size_t i = 0; i < outputs; ++i) sums[i] += gradient.row(row)[i];
    }
  });
}

void Linear::finish_backward(Jobs& products, Jobs& sums) {
  sums.emplace_back([this] { of_bias_.finish(layer_->bias.gradient); });
  if (layer_->weight.gradient == nullptr) return;
  const std::size_t width = padded(layer_->outputs);
  const std::size_t floats = inputs_ * width;
  const std::size_t most_groups = ceil_div(kMaxCopiedFloats, std::max<std::size_t>(floats, 1));
  const std::size_t group_rows = lines_in(std::max<std::size_t>(rows_, 1), most_groups, kGroupRows);
  const std::size_t groups = std::max<std::size_t>(ceil_div(rows_, group_rows), 1);
  // Each copy is the transpose of the weights' gradient.
  partial_sums_ = Floats(pool_, groups * floats);
  const Rows<float> copies{partial_sums_.data(), width};

  const std::size_t step = lines_in(kProductFloats, width, kTileRows);
  for (std::size_t group = 0; group < groups; ++group) {
    const std::size_t row = group * group_rows;
    std::size_t line = group * inputs_;
    for (const TileInput& input : batch_inputs_) {
      for (std::size_t first = 0; first < input.columns; first += step) {
        const Product product{.rows = std::min(step, input.columns - first),
                              .depth = std::min(group_rows, rows_ - row),
                              .columns = width,
                              .left = input.values.from(row, first),
                              .left_is_transposed = true,
                              .right = Panels<float>{gradient_.data(), rows_}.from(row),
                              .out = copies.from(line + first)};
        products.emplace_back([product] { multiply(product); });
      }
      line += input.columns;
    }
  }

  const std::size_t lines = lines_in(kJobFloats / 2, width, kPanelColumns);
  for (std::size_t first = 0; first < inputs_; first += lines) {
    sums.emplace_back([=, this] {
      const std::size_t count = std::min(lines, inputs_ - first);
      with_widest_isa([=] {
        float* __restrict total = copies.row(first);
        for (std::size_t group = 1; group < groups; ++group) {
          const float* part = copies.row(first) + group * floats;
          for (std::size_t i = 0; i < count * width; ++i) total[i] += part[i];
        }
      });
      transpose(copies.from(first).as_const(), count, layer_->outputs,
                {layer_->weight.gradient + first, inputs_});
    });
  }
}

}  // namespace headrace::dense
