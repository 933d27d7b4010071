#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "bindings/bindings.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/kernels/detail/dropout.h"
#include "headrace/shard/detail/engine.h"
#include "headrace/shard/embeddings.h"

namespace headrace::bindings {
namespace {

using Ids = Contiguous<const std::int64_t>;
using Floats = Contiguous<const float>;
using Input = std::tuple<Ids, std::vector<Ids>, std::optional<Floats>>;
// Rows may be apart, as in a slice of columns, but each row is contiguous.
using Matrix = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

NumPy to_numpy(const Lookup& found, Vectors vectors) {
  if (found.is_on_device()) throw ConfigError("these vectors are on the GPU.");
  return {vectors.data,
          {vectors.count, vectors.dim},
          make_owner(found),
          {static_cast<std::int64_t>(vectors.stride), 1},
          nb::dtype<float>()};
}

FeatureGradient to_gradient(const Matrix& matrix, Vectors like) {
  const bool contiguous = matrix.size() == 0 || ((like.dim == 1 || matrix.stride(1) == 1) &&
                                                 (like.count == 1 || matrix.stride(0) >= 0));
  if (matrix.shape(0) != like.count || matrix.shape(1) != like.dim || !contiguous) {
    throw ConfigError("a gradient must be ", like.count, " contiguous rows of ", like.dim, ".");
  }
  if (matrix.size() == 0) return {};
  return {matrix.data(), like.count == 1 ? like.dim : static_cast<std::size_t>(matrix.stride(0))};
}

// Some of the features of an Embeddings.
struct Selection {
  std::shared_ptr<const FeatureLayout> layout;
};

Prepared prepare(const Embeddings& embeddings, const std::vector<Input>& arrays,
                 const Selection* selection) {
  const GilReleased release;
  std::vector<FeatureInput> inputs;
  inputs.reserve(arrays.size());
  for (const auto& [ids, offsets, weights] : arrays) {
    FeatureInput& input = inputs.emplace_back(FeatureInput{span_of(ids)});
    for (const Ids& level : offsets) input.offsets.push_back(span_of(level));
    if (weights) input.weights = span_of(*weights);
  }
  return Prepared(
      embeddings.detail().route(inputs, selection == nullptr ? nullptr : selection->layout));
}

NumPy make_dropout_factors(const Ids& row_keys, std::uint32_t columns, std::uint64_t key,
                           double rate) {
  Buffer factors;
  auto* data = factors.reset<float>(std::max<std::size_t>(row_keys.size() * columns, 1));
  without_gil([&] { dropout_factors(span_of(row_keys), columns, key, rate, data); });
  return {data, {row_keys.size(), columns}, make_owner(std::move(factors)), {}, nb::dtype<float>()};
}

void backward(Embeddings& embeddings, const Lookup& found,
              const std::vector<std::optional<Matrix>>& arrays) {
  const GilReleased release;
  std::vector<FeatureGradient> gradients;
  gradients.reserve(arrays.size());
  for (const std::optional<Matrix>& array : arrays) {
    gradients.push_back(array ? to_gradient(*array, found.vectors(gradients.size()))
                              : FeatureGradient{});
  }
  embeddings.backward(found, gradients);
}

void bind_enums(nb::module_& module) {
  nb::enum_<OptimizerKind>(module, "OptimizerKind")
      .value("sgd", OptimizerKind::kSgd)
      .value("adagrad", OptimizerKind::kAdagrad)
      .value("row_wise_adagrad", OptimizerKind::kRowWiseAdagrad)
      .value("adam", OptimizerKind::kAdam)
      .value("ftrl", OptimizerKind::kFtrl)
      .value("proximal", OptimizerKind::kProximal);
  nb::enum_<Distribution>(module, "Distribution")
      .value("normal", Distribution::kNormal)
      .value("uniform", Distribution::kUniform);
  nb::enum_<Precision>(module, "Precision")
      .value("float32", Precision::kFloat32)
      .value("float16", Precision::kFloat16)
      .value("bfloat16", Precision::kBFloat16)
      .value("int8", Precision::kInt8);
  nb::enum_<Eviction>(module, "Eviction")
      .value("lru", Eviction::kLeastRecent)
      .value("lfu", Eviction::kLeastFrequent);
  nb::enum_<IdMapping>(module, "IdMapping")
      .value("hash", IdMapping::kHash)
      .value("modulo", IdMapping::kModulo)
      .value("bounded", IdMapping::kBounded);
  nb::enum_<Pooling>(module, "Pooling")
      .value("sum", Pooling::kSum)
      .value("mean", Pooling::kMean)
      .value("sqrtn", Pooling::kSqrtN);
}

void bind_configs(nb::module_& module) {
  nb::class_<Optimizer>(module, "Optimizer")
      .def(nb::init<>())
      .def_rw("kind", &Optimizer::kind)
      .def_rw("lr", &Optimizer::lr)
      .def_rw("weight_decay", &Optimizer::weight_decay)
      .def_rw("initial_accumulator", &Optimizer::initial_accumulator)
      .def_rw("eps", &Optimizer::eps)
      .def_rw("beta1", &Optimizer::beta1)
      .def_rw("beta2", &Optimizer::beta2)
      .def_rw("l1", &Optimizer::l1)
      .def_rw("l2", &Optimizer::l2)
      .def_rw("lr_power", &Optimizer::lr_power);
  nb::class_<Initializer>(module, "Initializer").def(nb::init<Distribution, double, double>());
  nb::class_<TableConfig>(module, "TableConfig")
      .def(nb::init<>())
      .def_rw("name", &TableConfig::name)
      .def_rw("dim", &TableConfig::dim)
      .def_rw("optimizer", &TableConfig::optimizer)
      .def_rw("initializer", &TableConfig::initializer)
      .def_rw("admit_after", &TableConfig::admit_after)
      .def_rw("max_candidates", &TableConfig::max_candidates)
      .def_rw("ttl_steps", &TableConfig::ttl_steps)
      .def_rw("max_rows", &TableConfig::max_rows)
      .def_rw("eviction", &TableConfig::eviction)
      .def_rw("dtype", &TableConfig::precision)
      .def_rw("fixed_rows", &TableConfig::fixed_rows)
      .def_rw("id_mapping", &TableConfig::id_mapping)
      .def_rw("frozen", &TableConfig::frozen)
      .def_rw("replicated", &TableConfig::replicated)
      .def_rw("on_device", &TableConfig::on_device)
      .def_rw("device_memory", &TableConfig::device_memory)
      .def_rw("spill_folder", &TableConfig::spill_folder);
  nb::class_<FeatureConfig>(module, "FeatureConfig")
      .def(nb::init<>())
      .def_rw("name", &FeatureConfig::name)
      .def_rw("table", &FeatureConfig::table)
      .def_rw("pooling", &FeatureConfig::pooling)
      .def_rw("inner_pooling", &FeatureConfig::inner_pooling)
      .def_rw("max_length", &FeatureConfig::max_length)
      .def_rw("ragged", &FeatureConfig::ragged);
  nb::class_<TableStats>(module, "TableStats")
      .def_ro("rows", &TableStats::rows)
      .def_ro("candidates", &TableStats::candidates)
      .def_ro("bytes", &TableStats::bytes)
      .def_ro("device_bytes", &TableStats::device_bytes)
      .def_ro("admissions", &TableStats::admissions)
      .def_ro("evictions", &TableStats::evictions)
      .def_ro("ids_looked_up", &TableStats::ids_looked_up)
      .def_ro("ids_unknown", &TableStats::ids_unknown);
}

}  // namespace

void bind_tables(nb::module_& module) {
  bind_enums(module);
  bind_configs(module);
  module.def("measure_work", [](const nb::callable& body) {
    const Work work = measure_work([&] { body(); });
    return std::tuple(work.total, work.critical_path);
  });
  module.def("dropout_factors", make_dropout_factors, nb::arg("row_keys"), nb::arg("columns"),
             nb::arg("key"), nb::arg("rate"));
  const nb::class_<Selection> selection_class(module, "Selection");
  const nb::class_<Prepared> prepared_class(module, "Prepared");
  nb::class_<Lookup>(module, "Lookup")
      .def_prop_ro("num_rows", &Lookup::num_rows)
      .def("packed", [](const Lookup& found) { return to_numpy(found, found.packed()); })
      .def("vectors", [](const Lookup& found,
                         std::size_t feature) { return to_numpy(found, found.vectors(feature)); })
      .def("offsets", [](const Lookup& found, std::size_t feature) {
        const std::span<const std::int64_t> offsets = found.offsets(feature);
        return bindings::to_numpy(std::vector(offsets.begin(), offsets.end()));
      });
  nb::class_<Embeddings>(module, "Embeddings")
      .def(
          "__init__",
          [](Embeddings* self, std::vector<TableConfig> tables, std::vector<FeatureConfig> features,
             std::uint64_t seed, std::optional<int> threads, int rank, int workers, int gpu,
             const nb::object& allocator) {
            new (self) Embeddings(std::move(tables), std::move(features),
                                  {seed, threads, rank, workers, gpu, to_allocator(allocator)});
          },
          nb::arg("tables"), nb::arg("features"), nb::arg("seed"), nb::arg("threads").none(),
          nb::arg("rank"), nb::arg("workers"), nb::arg("gpu"), nb::arg("allocator").none())
      .def("select",
           [](const Embeddings& embeddings, const std::vector<std::size_t>& features) {
             return Selection{embeddings.detail().select(features)};
           })
      .def("prepare", prepare, nb::arg("inputs"), nb::arg("selection").none() = nb::none())
      .def(
          "lookup",
          [](Embeddings& embeddings, Prepared& prepared, bool training) {
            return embeddings.lookup(std::move(prepared), mode_of(training));
          },
          WithoutGil())
      .def("backward", backward)
      .def("backward_packed",
           [](Embeddings& embeddings, const Lookup& found, const Matrix& gradient) {
             const GilReleased release;
             embeddings.backward(found, to_gradient(gradient, found.packed()));
           })
      .def(
          "merge",
          [](Embeddings& embeddings, double scale, std::optional<double> clipvalue,
             std::optional<double> row_clipnorm) {
            return embeddings.merge({scale, clipvalue, row_clipnorm});
          },
          nb::arg("scale"), nb::arg("clipvalue").none(), nb::arg("row_clipnorm").none(),
          WithoutGil())
      .def("gradients_are_finite", &Embeddings::gradients_are_finite, WithoutGil())
      .def("apply", &Embeddings::apply, WithoutGil())
      .def("zero_grad", &Embeddings::zero_grad, WithoutGil())
      .def("steps", &Embeddings::steps, WithoutGil())
      .def("lr", &Embeddings::lr, WithoutGil())
      .def("set_lr", &Embeddings::set_lr, WithoutGil())
      .def("clear_candidates", &Embeddings::clear_candidates, WithoutGil())
      .def("stats", &Embeddings::stats, WithoutGil())
      .def("ids",
           [](const Embeddings& embeddings, std::string_view table) {
             std::vector<std::int64_t> ids;
             {
               const GilReleased release;
               ids = embeddings.ids(table);
             }
             return bindings::to_numpy(std::move(ids));
           })
      .def("read",
           [](const Embeddings& embeddings, std::string_view table, const Ids& ids,
              const Contiguous<float>& rows) {
             const GilReleased release;
             embeddings.read(table, span_of(ids), span_of(rows));
           })
      .def("write",
           [](Embeddings& embeddings, std::string_view table, const Ids& ids, const Floats& rows) {
             const GilReleased release;
             embeddings.write(table, span_of(ids), span_of(rows));
           })
      .def("erase", [](Embeddings& embeddings, std::string_view table, const Ids& ids) {
        const GilReleased release;
        return embeddings.erase(table, span_of(ids));
      });
}

}  // namespace headrace::bindings
