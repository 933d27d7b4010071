#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "bindings/bindings.h"
#include "headrace/base/error.h"
#include "headrace/metrics/auc.h"
#include "headrace/metrics/detail/item_ranks.h"
#include "headrace/metrics/grouped_auc.h"
#include "headrace/metrics/grouped_ndcg.h"
#include "headrace/metrics/totals.h"

// A metric's methods keep the GIL, which is then its lock.

namespace headrace::bindings {
namespace {

using Doubles = Contiguous<const double>;
// Labels, scores and weights.
using Rows = std::tuple<Doubles, Doubles, std::optional<Doubles>>;

Observations observations_of(const Rows& rows) {
  const auto& [labels, scores, weights] = rows;
  return {span_of(labels), span_of(scores),
          weights ? span_of(*weights) : std::span<const double>()};
}

template <class Metric>
nb::class_<Metric> bind_metric(nb::module_& module, const char* name) {
  return nb::class_<Metric>(module, name)
      .def(nb::init<>())
      .def("to_bytes",
           [](Metric& metric) {
             const std::string bytes = metric.to_bytes();
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("merge_bytes", [](Metric& metric, const nb::bytes& bytes) {
        metric.merge(Metric::from_bytes({bytes.c_str(), bytes.size()}));
      });
}

using Floats = Contiguous<const float>;
using Integers = Contiguous<const std::int64_t>;

RankedUsers ranked_users(const Floats& users, const Floats& items, const Integers& targets) {
  if (items.ndim() != 2) throw DataError("the items' vectors must be a matrix.");
  return {items.shape(1), span_of(users), span_of(items), span_of(targets)};
}

void bind_item_ranks(nb::module_& module) {
  module.def("count_ahead", [](const Floats& users, const Floats& items, const Integers& targets,
                               std::size_t first_item, const Floats& norms, const Floats& scores) {
    return to_numpy(without_gil([&] {
      return count_ahead(ranked_users(users, items, targets), first_item, span_of(norms),
                         span_of(scores));
    }));
  });
  module.def("count_listed_ahead",
             [](const Floats& users, const Floats& items, const Integers& targets,
                const Integers& positions, const Integers& offsets) {
               return to_numpy(without_gil([&] {
                 return count_listed_ahead(ranked_users(users, items, targets), span_of(positions),
                                           span_of(offsets));
               }));
             });
}

}  // namespace

void bind_metrics(nb::module_& module) {
  bind_item_ranks(module);
  bind_metric<Auc>(module, "Auc")
      .def("update", [](Auc& auc, const Rows& rows) { auc.update(observations_of(rows)); })
      .def("result", &Auc::result)
      .def("bands", [](Auc& auc, std::size_t count) {
        std::vector<std::tuple<double, double, double>> bands;
        for (const Auc::Band& band : auc.bands(count))
          bands.emplace_back(band.positive, band.negative, band.score_sum);
        return bands;
      });
  bind_metric<GroupedAuc>(module, "GroupedAuc")
      .def("update",
           [](GroupedAuc& metric, const Rows& rows, const Contiguous<const std::int64_t>& groups) {
             metric.update(observations_of(rows), span_of(groups));
           })
      .def("result", [](GroupedAuc& metric, bool by_rows) {
        return metric.result(by_rows ? GroupWeighting::kRows : GroupWeighting::kEqual);
      });
  bind_metric<GroupedNdcg>(module, "GroupedNdcg")
      .def("update",
           [](GroupedNdcg& metric, const Rows& rows, const Integers& groups) {
             metric.update(observations_of(rows), span_of(groups));
           })
      .def("result", &GroupedNdcg::result, nb::arg("k").none());
  bind_metric<Totals>(module, "Totals")
      .def("update", [](Totals& totals, const Rows& rows) { totals.update(observations_of(rows)); })
      .def(
          "update_regression",
          [](Totals& totals, const Rows& rows) { totals.update_regression(observations_of(rows)); })
      .def("log_loss", &Totals::log_loss)
      .def("normalized_entropy", &Totals::normalized_entropy)
      .def("calibration", &Totals::calibration)
      .def("accuracy", &Totals::accuracy)
      .def("rmse", &Totals::rmse);
}

}  // namespace headrace::bindings
