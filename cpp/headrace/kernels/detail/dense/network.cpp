#include "headrace/kernels/detail/dense/network.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/random.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/kernels/detail/dense/activation.h"
#include "headrace/kernels/detail/dense/cross.h"
#include "headrace/kernels/detail/dense/interaction.h"
#include "headrace/kernels/detail/dense/linear.h"
#include "headrace/kernels/detail/dense/tile.h"

namespace headrace::dense {
namespace {

// One branch during one pass over a batch. Its part of a saved row holds the interaction's result,
// and then what each layer keeps: that of its activation, or a cross's outputs and product.
class BranchPass {
 public:
  BranchPass(const Network& network, const Branch& branch, std::size_t saved_start)
      : network_(&network),
        branch_(&branch),
        width_(network.interaction_width(branch)),
        saved_start_(saved_start),
        saved_end_(saved_start + (interacts() && !branch.layers.empty() ? padded(width_) : 0)) {
    std::size_t inputs = width_;
    for (const Layer& layer : branch.layers) {
      const Stage& stage =
          stages_.emplace_back(Stage{Linear(layer, inputs, network.pool), Activation(layer),
                                     layer.outputs, layer.cross_layers, saved_end_});
      if (stage.cross_layers > 0) {
        saved_end_ += 2 * padded(layer.outputs);
      } else if (&layer != &branch.layers.back() || !stage.is_linear()) {
        saved_end_ += stage.activation.saved_width();
      }
      inputs = layer.outputs;
    }
  }

  std::size_t saved_end() const { return saved_end_; }

  void prepare_forward(Jobs& jobs) {
    for (Stage& stage : stages_) stage.linear.prepare_forward(jobs);
  }

  // Adds to `out`.
  void forward(const Tile& tile, Rows<float> saved, Rows<float> out) const {
    std::vector<TileInput> inputs = inputs_from(tile.first_row);
    if (interacts()) {
      const Rows<float> result = stages_.empty() ? out : saved.from(0, saved_start_);
      if (branch_->interaction == Interaction::kDotProducts) {
        DotProducts(inputs, branch_->dim, network_->pool).forward(tile.rows, result);
      } else if (branch_->interaction == Interaction::kFactorization) {
        factorization(inputs).forward(tile.rows, result);
      } else {
        concatenate(inputs, tile.rows, result);
      }
      inputs = {{width_, result.as_const()}};
    }
    for (std::size_t index = 0; index < stages_.size(); ++index) {
      const Stage& stage = stages_[index];
      if (index + 1 == stages_.size() && stage.is_linear()) {
        return stage.linear.forward(tile, inputs, out, /*accumulates=*/true);
      }
      const Rows<float> own = saved.from(0, stage.saved_start);
      if (stage.cross_layers > 0) {
        stage.linear.forward(tile, inputs, own.from(0, padded(width_)), /*accumulates=*/false);
        const Rows<float> residual = saved.from(0, input_start(index + 1 - stage.cross_layers));
        cross(stage, tile, saved.as_const()).forward(residual.as_const(), own);
      } else {
        stage.linear.forward(tile, inputs, own, /*accumulates=*/false);
        stage.activation.forward(tile, own, random_bits(network_->seed, stage.saved_start));
      }
      inputs = {{stage.outputs, own.as_const()}};
    }
    for (std::size_t row = 0; !stages_.empty() && row < tile.rows; ++row) {
      const float* values = inputs[0].values.row(row);
      std::transform(values, values + inputs[0].columns, out.row(row), out.row(row), std::plus());
    }
  }

  // `written` has a flag for each input of the network whose gradient an earlier branch writes.
  void prepare_backward(Rows<const float> saved, std::vector<bool>& written, Jobs& jobs) {
    for (const std::size_t index : branch_->inputs) {
      accumulates_.push_back(written[index]);
      written[index] = true;
    }
    std::vector<TileInput> inputs = inputs_from(0);
    std::vector<bool> wanted;
    wanted.reserve(inputs.size());
    for (const TileInput& input : inputs) wanted.push_back(input.gradient.data != nullptr);
    if (branch_->gates.values != nullptr) {
      of_gates_ = TileSums(network_->pool, network_->rows, inputs[0].columns / branch_->dim);
    }
    if (interacts()) {
      inputs = {{width_, saved.from(0, saved_start_)}};
      wanted = {true};
    }
    for (Stage& stage : stages_) {
      stage.linear.prepare_backward(network_->rows, inputs, wanted, jobs);
      stage.activation.prepare_backward(network_->rows, network_->pool);
      inputs = {{stage.outputs, saved.from(0, stage.saved_start)}};
      wanted = {true};
    }
  }

  void backward(const Tile& tile, Rows<const float> saved, Rows<const float> gradient) const {
    std::vector<TileInput> inputs = inputs_from(tile.first_row);
    for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i].accumulates = accumulates_[i];
    if (stages_.empty()) return interaction_backward(tile, inputs, gradient);
    prefetch_activations(tile, saved);

    const auto new_rows = [&](std::size_t columns) {
      return OwnedRows(network_->pool, tile.rows, columns);
    };
    OwnedRows current;
    if (!stages_.back().is_linear()) {
      current = new_rows(stages_.back().outputs);
      for (std::size_t row = 0; row < tile.rows; ++row) {
        std::copy_n(gradient.row(row), stages_.back().outputs, current.rows.row(row));
      }
      gradient = current.rows.as_const();
    }
    // Of cross layers: the gradient of the interaction's result, and the one that skips the
    // product.
    OwnedRows of_first;
    OwnedRows skipping;
    std::size_t skips_to = stages_.size();
    for (std::size_t index = stages_.size(); index-- > 0;) {
      const Stage& stage = stages_[index];
      if (stage.cross_layers > 0) {
        if (of_first.rows.data == nullptr) {
          of_first = new_rows(width_);
          std::fill_n(of_first.rows.data, tile.rows * of_first.rows.stride, 0.0F);
        }
        skipping = std::exchange(current, new_rows(width_));
        skips_to = index + 1 - stage.cross_layers;
        cross(stage, tile, saved).backward(gradient, of_first.rows, current.rows);
        gradient = current.rows.as_const();
      } else if (!stage.is_linear()) {
        stage.activation.backward(tile, saved.from(0, stage.saved_start), current.rows);
      }
      if (index == 0 && !interacts()) return stage.linear.backward(tile, gradient, inputs);
      const std::size_t columns = index == 0 ? width_ : stages_[index - 1].outputs;
      OwnedRows earlier = index == skips_to ? std::exchange(skipping, {}) : new_rows(columns);
      const TileInput input{padded(columns), {}, earlier.rows, index == skips_to};
      stage.linear.backward(tile, gradient, {&input, 1});
      current = std::move(earlier);
      gradient = current.rows.as_const();
    }
    for (std::size_t row = 0; of_first.rows.data != nullptr && row < tile.rows; ++row) {
      float* sums = current.rows.row(row);
      std::transform(sums, sums + width_, of_first.rows.row(row), sums, std::plus());
    }
    interaction_backward(tile, inputs, gradient);
  }

  void finish_backward(Jobs& products, Jobs& sums) {
    for (Stage& stage : stages_) stage.linear.finish_backward(products, sums);
    sums.emplace_back([this] {
      of_gates_.finish(branch_->gates.gradient);
      for (const Stage& stage : stages_) stage.activation.finish_backward();
    });
  }

 private:
  struct Stage {
    Linear linear;
    Activation activation;
    std::size_t outputs;
    std::size_t cross_layers;
    std::size_t saved_start;

    bool is_linear() const { return cross_layers == 0 && activation.is_identity(); }
  };

  // Where the saved row holds a layer's input.
  std::size_t input_start(std::size_t layer) const {
    return layer == 0 ? saved_start_ : stages_[layer - 1].saved_start;
  }

  Cross cross(const Stage& stage, const Tile& tile, Rows<const float> saved) const {
    return {tile.rows, width_, saved.from(0, saved_start_),
            saved.from(0, stage.saved_start + padded(width_))};
  }

  // They have left the cache, and are too scattered for the hardware to predict.
  void prefetch_activations(const Tile& tile, Rows<const float> saved) const {
    for (const Stage& stage : stages_) {
      for (std::size_t row = 0; !stage.activation.is_identity() && row < tile.rows; ++row) {
        prefetch(saved.row(row) + stage.saved_start,
                 stage.activation.saved_width() * sizeof(float));
      }
    }
  }

  void interaction_backward(const Tile& tile, const std::vector<TileInput>& inputs,
                            Rows<const float> gradient) const {
    if (branch_->interaction == Interaction::kDotProducts) {
      DotProducts(inputs, branch_->dim, network_->pool).backward(tile.rows, gradient);
    } else if (branch_->interaction == Interaction::kFactorization) {
      float* of_gates = branch_->gates.values == nullptr ? nullptr : of_gates_.start(tile);
      factorization(inputs).backward(tile.rows, gradient, of_gates);
    } else {
      split_gradient(inputs, tile.rows, gradient);
    }
  }

  bool interacts() const { return branch_->interaction != Interaction::kNone; }

  Factorization factorization(const std::vector<TileInput>& inputs) const {
    return {inputs[0], branch_->dim, branch_->gates.values};
  }

  std::vector<TileInput> inputs_from(std::size_t row) const {
    std::vector<TileInput> inputs;
    inputs.reserve(branch_->inputs.size());
    for (const std::size_t index : branch_->inputs) {
      const Input& input = network_->inputs[index];
      inputs.push_back({input.columns, input.values.from(row), input.gradient.from(row)});
    }
    return inputs;
  }

  const Network* network_;
  const Branch* branch_;
  std::size_t width_;
  std::size_t saved_start_;
  std::size_t saved_end_;
  std::vector<Stage> stages_;
  std::vector<bool> accumulates_;
  TileSums of_gates_;
};

std::vector<BranchPass> passes_of(const Network& network) {
  std::vector<BranchPass> passes;
  passes.reserve(network.branches.size());
  for (const Branch& branch : network.branches) {
    passes.emplace_back(network, branch, passes.empty() ? 0 : passes.back().saved_end());
  }
  return passes;
}

void run(const Jobs& jobs, int threads) {
  parallel_for(threads, jobs.size(), [&](std::size_t index) { jobs[index](); });
}

void for_tiles(const Network& network, const std::function<void(const Tile&)>& work) {
  // A tile prefetches the next one, so neighbours share a task while there are enough tasks.
  const std::size_t tiles = ceil_div(network.rows, kTileRows);
  const std::size_t run_length =
      ceil_div(tiles + 1, 16 * static_cast<std::size_t>(network.threads));
  parallel_for(network.threads, ceil_div(tiles, run_length), [&](std::size_t task) {
    for (std::size_t i = task * run_length; i < std::min(tiles, (task + 1) * run_length); ++i) {
      work({i, i * kTileRows, std::min(kTileRows, network.rows - i * kTileRows)});
    }
  });
}

}  // namespace

std::size_t Network::interaction_width(const Branch& branch) const {
  if (branch.interaction == Interaction::kFactorization) return branch.dim;
  std::size_t columns = 0;
  for (const std::size_t index : branch.inputs) columns += inputs[index].columns;
  if (branch.interaction != Interaction::kDotProducts) return columns;
  return DotProducts::width(columns / branch.dim, branch.dim);
}

std::size_t Network::outputs() const {
  const Branch& branch = branches.front();
  return branch.layers.empty() ? interaction_width(branch) : branch.layers.back().outputs;
}

std::size_t Network::saved_width() const {
  // An odd number of cache lines spreads the rows of a column over the whole cache.
  return (passes_of(*this).back().saved_end() / kPanelColumns | 1) * kPanelColumns;
}

void Network::forward(float* out, float* saved) const {
  std::vector<BranchPass> passes = passes_of(*this);
  Jobs packing;
  for (BranchPass& pass : passes) pass.prepare_forward(packing);
  run(packing, threads);
  const std::size_t width = saved_width();
  const Rows<float> results{out, outputs()};
  for_tiles(*this, [&](const Tile& tile) {
    const Floats scratch(pool, saved == nullptr ? tile.rows * width : 0);
    float* own = saved == nullptr ? scratch.data() : saved + tile.first_row * width;
    std::fill_n(results.row(tile.first_row), tile.rows * results.stride, 0.0F);
    for (const BranchPass& pass : passes) {
      pass.forward(tile, {own, width}, results.from(tile.first_row));
    }
  });
}

void Network::backward(const float* gradient, const float* saved) const {
  std::vector<BranchPass> passes = passes_of(*this);
  const Rows<const float> kept{saved, saved_width()};
  const Rows<const float> given{gradient, outputs()};
  std::vector<bool> written(inputs.size());
  Jobs packing;
  for (BranchPass& pass : passes) pass.prepare_backward(kept, written, packing);
  run(packing, threads);
  for_tiles(*this, [&](const Tile& tile) {
    for (const BranchPass& pass : passes) {
      pass.backward(tile, kept.from(tile.first_row), given.from(tile.first_row));
    }
  });
  Jobs products;
  Jobs sums;
  for (BranchPass& pass : passes) pass.finish_backward(products, sums);
  run(products, threads);
  run(sums, threads);
}

}  // namespace headrace::dense
