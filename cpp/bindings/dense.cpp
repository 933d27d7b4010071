#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/auxv.h>

#include <optional>
#include <tuple>

#include "bindings/bindings.h"
#include "headrace/base/detail/buffer_pool.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/kernels/detail/dense/network.h"
#include "headrace/kernels/detail/dense/tile.h"

namespace headrace::bindings {
namespace {

using Values = nb::ndarray<const float, nb::device::cpu>;
using Gradient = std::optional<nb::ndarray<float, nb::device::cpu>>;
// Tensors are named by their index in one list, in which the inputs come first.
using Index = std::optional<std::size_t>;
// The weight, the bias, the normalisation's weight, bias and epsilon, ReLU, dropout and
// cross_layers.
using LayerPlan = std::tuple<std::size_t, Index, Index, Index, float, bool, float, std::size_t>;
// The inputs, the interaction, its dimension and gates, and the layers.
using BranchPlan = std::tuple<std::vector<std::size_t>, dense::Interaction, std::size_t, Index,
                              std::vector<LayerPlan>>;

// Call it with the GIL held.
const std::shared_ptr<BufferPool>& pool() {
  struct Owner {
    ForkGuard fork_guard;
    std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>();
  };
  // Never destroyed: in a forked child, the parent's pool may be locked.
  static Owner* owner = nullptr;
  if (owner == nullptr || owner->fork_guard.forked()) owner = new Owner;
  return owner->pool;
}

NumPy new_matrix(std::size_t rows, std::size_t columns) {
  dense::Floats floats(pool(), rows * columns);
  float* data = floats.data();
  return {data, {rows, columns}, make_owner(std::move(floats)), {}, nb::dtype<float>()};
}

bool has_bfloat16() {
#ifdef __x86_64__
  // Processors with AMX have this too.
  return __builtin_cpu_supports("avx512bf16") != 0;
#elif defined(HWCAP2_BF16)
  return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return false;
#endif
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw ConfigError(message...);
}

// Checks every shape, so that the kernels need not.
class NetworkBuilder {
 public:
  NetworkBuilder(const std::vector<Values>& tensors, const std::vector<Gradient>& gradients)
      : tensors_(&tensors), gradients_(&gradients) {}

  dense::Network build(std::size_t inputs, const std::vector<BranchPlan>& plans, int threads) {
    require(inputs > 0 && !plans.empty(), "a dense operator needs an input.");
    network_.threads = resolve_threads(threads);
    network_.pool = pool();
    for (std::size_t index = 0; index < inputs; ++index) add_input(index);
    for (const BranchPlan& plan : plans) add_branch(plan);
    for (const dense::Branch& branch : network_.branches) {
      require(branch.layers.empty()
                  ? plans.size() == 1 && branch.interaction != dense::Interaction::kNone
                  : branch.layers.back().outputs == network_.outputs(),
              "the branches of a dense operator differ in their outputs.");
    }
    return std::move(network_);
  }

 private:
  template <class Float, class Array>
  dense::Rows<Float> rows_of(const Array& array, std::size_t columns) const {
    require(array.ndim() == 2 && array.shape(0) == network_.rows && array.shape(1) == columns,
            "the inputs of a dense operator differ in their rows.");
    require(array.size() == 0 || (array.stride(0) >= 0 && (columns == 1 || array.stride(1) == 1)),
            "the elements of an input's row must be neighbours.");
    return {array.data(), static_cast<std::size_t>(array.stride(0))};
  }

  const Gradient& gradient_at(std::size_t index) const {
    static const Gradient none;
    return index < gradients_->size() ? (*gradients_)[index] : none;
  }

  void add_input(std::size_t index) {
    const Values& values = tensors_->at(index);
    require(values.ndim() == 2, "the input of a dense operator must be a matrix.");
    if (index == 0) network_.rows = values.shape(0);
    dense::Input& input = network_.inputs.emplace_back();
    input.columns = values.shape(1);
    input.values = rows_of<const float>(values, input.columns);
    if (const Gradient& gradient = gradient_at(index)) {
      input.gradient = rows_of<float>(*gradient, input.columns);
    }
  }

  // Parameters and their gradients are contiguous.
  dense::Parameter parameter(Index index, std::size_t count) const {
    if (!index) return {};
    const Values& values = tensors_->at(*index);
    const Gradient& gradient = gradient_at(*index);
    require(values.size() == count && (!gradient || gradient->size() == count), "a parameter has ",
            values.size(), " values, but its inputs and outputs call for ", count, ".");
    return {values.data(), gradient ? gradient->data() : nullptr};
  }

  // For a branch whose last layer ends a cross layer.
  void check_cross(const dense::Branch& branch) const {
    const std::size_t width = network_.interaction_width(branch);
    const std::size_t count = branch.layers.back().cross_layers;
    require(branch.interaction != dense::Interaction::kNone && count <= branch.layers.size(),
            "a cross layer needs an interaction, and its layers.");
    const std::size_t first = branch.layers.size() - count;
    require(branch.layers.back().outputs == width &&
                (first == 0 || branch.layers[first - 1].outputs == width),
            "a cross layer must take and give ", width, " columns.");
  }

  void add_branch(const BranchPlan& plan) {
    const auto& [inputs, interaction, dim, gates, layers] = plan;
    dense::Branch& branch = network_.branches.emplace_back(dense::Branch{inputs, interaction, dim});
    std::size_t columns = 0;
    for (const std::size_t index : inputs) {
      const std::size_t own = network_.inputs.at(index).columns;
      require(interaction <= dense::Interaction::kConcatenation || (dim > 0 && own % dim == 0),
              "an input of ", own, " columns is no whole number of vectors of ", dim, ".");
      columns += own;
    }
    require(!inputs.empty() && (columns > 0 || interaction != dense::Interaction::kDotProducts),
            "dot products need a vector.");
    if (interaction == dense::Interaction::kFactorization) {
      require(inputs.size() == 1, "a factorisation machine reads one input.");
      branch.gates = parameter(gates, columns / dim);
    }
    std::size_t width = network_.interaction_width(branch);
    for (const auto& [weight, bias, norm_weight, norm_bias, epsilon, relu, dropout, crossed] :
         layers) {
      const Values& weights = tensors_->at(weight);
      require(weights.ndim() == 2, "a layer's weight must be a matrix.");
      require(weights.shape(1) == width, "a layer takes ", weights.shape(1),
              " columns, but was given ", width, ".");
      const std::size_t outputs = weights.shape(0);
      require(norm_weight.has_value() == norm_bias.has_value() && dropout >= 0 && dropout < 1,
              "a layer's normalisation or dropout is incomplete.");
      branch.layers.push_back({outputs, parameter(weight, outputs * width),
                               parameter(bias, outputs), parameter(norm_weight, outputs),
                               parameter(norm_bias, outputs), epsilon, relu, dropout, crossed});
      if (crossed > 0) check_cross(branch);
      width = outputs;
    }
  }

  const std::vector<Values>* tensors_;
  const std::vector<Gradient>* gradients_;
  dense::Network network_;
};

}  // namespace

void bind_dense(nb::module_& module) {
  nb::enum_<dense::Interaction>(module, "Interaction")
      .value("NONE", dense::Interaction::kNone)
      .value("CONCATENATION", dense::Interaction::kConcatenation)
      .value("DOT_PRODUCTS", dense::Interaction::kDotProducts)
      .value("FACTORIZATION", dense::Interaction::kFactorization);
  module.def("has_bfloat16", has_bfloat16);
  module.def("new_matrix", new_matrix);
  module.def("dense_forward",
             [](const std::vector<Values>& tensors, std::size_t inputs,
                const std::vector<BranchPlan>& plans, std::uint64_t seed, bool saves, int threads) {
               dense::Network network = NetworkBuilder(tensors, {}).build(inputs, plans, threads);
               network.seed = seed;
               NumPy out = new_matrix(network.rows, network.outputs());
               NumPy saved = new_matrix(saves ? network.rows : 0, network.saved_width());
               without_gil([&] {
                 network.forward(static_cast<float*>(out.data()),
                                 saves ? static_cast<float*>(saved.data()) : nullptr);
               });
               return std::pair(out, saved);
             });
  module.def("dense_backward", [](const std::vector<Values>& tensors,
                                  const std::vector<Gradient>& gradients, std::size_t inputs,
                                  const std::vector<BranchPlan>& plans,
                                  const Contiguous<const float>& gradient,
                                  const Contiguous<const float>& saved, int threads) {
    const dense::Network network = NetworkBuilder(tensors, gradients).build(inputs, plans, threads);
    require(gradient.size() == network.rows * network.outputs() &&
                saved.size() == network.rows * network.saved_width(),
            "the backward pass does not fit the forward pass.");
    const GilReleased release;
    network.backward(gradient.data(), saved.data());
  });
}

}  // namespace headrace::bindings
