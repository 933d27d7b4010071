#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/column_finder.h"
#include "bindings/request_reader.h"
#include "headrace/base/error.h"
#include "headrace/serving/detail/input_builder.h"
#include "headrace/serving/detail/top_items.h"

namespace headrace::bindings {
namespace {

NumPy to_array(ModelInput& input) {
  void* data = input.values.data();
  const std::vector<std::size_t> shape(input.shape.begin(), input.shape.end());
  const auto dtype = input.dtype == DType::kInt64 ? nb::dtype<std::int64_t>() : nb::dtype<float>();
  return {data, shape.size(), shape.data(), make_owner(std::move(input.values)), nullptr, dtype};
}

// Takes the Python values of a request to the dense model, which Python runs.
class RequestScorer {
 public:
  struct Options {
    // The inputs that the dense model has.
    std::vector<std::string> inputs;
    std::size_t batch_rows;
    // Gives the dense model's output for a dict of inputs.
    nb::callable run;
    nb::callable to_plain;
    nb::callable as_list;
  };

  RequestScorer(std::string_view schema, const Embeddings& embeddings, Options options)
      : builder_(parse_export_schema(schema), embeddings),
        finder_(builder_.columns(), options.as_list),
        options_(std::move(options)) {}

  // The output of each batch, or nothing if the request is for Python to match or to refuse.
  std::optional<nb::list> score(nb::handle rows, nb::handle context, bool is_matched,
                                nb::handle on_counts) const {
    const bool are_records = PyList_Check(rows.ptr()) || PyTuple_Check(rows.ptr());
    const std::optional<FoundColumns> own =
        are_records ? finder_.in_records(rows, is_matched) : finder_.in_columns(rows, is_matched);
    if (!own) return std::nullopt;
    const std::optional<FoundColumns> shared = find_context(context, is_matched);
    if (!shared) return std::nullopt;
    bool has_any_column = false;
    for (std::size_t column = 0; column < own->columns.size(); ++column) {
      if (own->columns[column] && shared->columns[column]) return std::nullopt;
      has_any_column = has_any_column || own->columns[column] || shared->columns[column];
    }
    if (!has_any_column && own->rows > 0) return std::nullopt;

    nb::list outputs;
    std::vector<IdCounts> counts(on_counts.is_none() ? 0 : builder_.columns().size());
    for (std::size_t first = 0; first < own->rows; first += options_.batch_rows) {
      const std::size_t count = std::min(options_.batch_rows, own->rows - first);
      RequestReader reader(options_.to_plain);
      std::vector<InputBuilder::FieldValues> values;
      values.reserve(builder_.fields().size());
      for (const Field& field : builder_.fields()) {
        const std::size_t column = builder_.column_of(values.size());
        const std::optional<RequestColumn>& cells = own->columns[column];
        values.push_back(cells ? InputBuilder::FieldValues{reader.read(field, *cells, first, count)}
                               : read_shared(reader, field, shared->columns[column]));
      }
      outputs.append(run(values, count, first, counts));
    }
    report(counts, on_counts);
    return outputs;
  }

  // The batch has rows, and starts with those fields whose columns the matched context lacks.
  nb::object score_batch(const Batch& batch, const nb::dict& context, nb::handle on_counts) const {
    const FoundColumns shared = find_context(context, /*is_matched=*/true).value();  // NOLINT
    RequestReader reader(options_.to_plain);
    std::vector<BatchColumn> held;
    std::vector<InputBuilder::FieldValues> values;
    held.reserve(builder_.fields().size());
    for (const Field& field : builder_.fields()) {
      if (const auto& cells = shared.columns[builder_.column_of(values.size())]) {
        values.push_back(read_shared(reader, field, cells));
      } else {
        held.push_back(batch.column(held.size()));
        values.emplace_back().converted.emplace(held.back(), batch.num_rows());
      }
    }
    std::vector<IdCounts> counts(on_counts.is_none() ? 0 : builder_.columns().size());
    nb::object output = run(values, batch.num_rows(), 0, counts);
    report(counts, on_counts);
    return output;
  }

  std::vector<std::string> counted_columns() const {
    std::vector<std::string> names;
    names.reserve(counted_.size());
    for (const std::size_t column : counted_) names.push_back(builder_.columns()[column]);
    return names;
  }

 private:
  std::optional<FoundColumns> find_context(nb::handle context, bool is_matched) const {
    if (!context.is_none()) return finder_.in_records(nb::make_tuple(context), is_matched);
    return FoundColumns{std::vector<std::optional<RequestColumn>>(builder_.columns().size())};
  }

  // A column that the context lacks too is one null.
  static InputBuilder::FieldValues read_shared(RequestReader& reader, const Field& field,
                                               const std::optional<RequestColumn>& cells) {
    if (cells) return {reader.read(field, *cells, std::nullopt, 1), true};
    return {{.values = {Value()}}, true};
  }

  nb::object run(std::span<const InputBuilder::FieldValues> values, std::size_t rows,
                 std::size_t first_row, std::span<IdCounts> counts) const {
    std::vector<ModelInput> inputs =
        without_gil([&] { return builder_.build(values, rows, first_row, counts); });
    const nb::dict feed;
    for (ModelInput& input : inputs) {
      if (std::ranges::count(options_.inputs, input.name) > 0)
        feed[input.name.c_str()] = to_array(input);
    }
    return options_.run(feed);
  }

  // Calls `on_counts(ids, unknown)` with two lists in the order of counted_columns().
  void report(std::span<const IdCounts> counts, nb::handle on_counts) const {
    if (on_counts.is_none()) return;
    nb::list ids;
    nb::list unknown;
    for (const std::size_t column : counted_) {
      ids.append(counts[column].ids);
      unknown.append(counts[column].unknown);
    }
    on_counts(ids, unknown);
  }

  InputBuilder builder_;
  ColumnFinder finder_;
  Options options_;
  std::vector<std::size_t> counted_ = builder_.counted_columns();
};

using Matrix = Contiguous<const float>;
using Integers = Contiguous<const std::int64_t>;

void top_items(const Matrix& users, const Matrix& items, const Integers& item_ids,
               const Integers& seen_ids, const Integers& seen_offsets, const Integers& candidates,
               int threads, const Contiguous<std::int64_t>& positions,
               const Contiguous<float>& scores) {
  if (users.ndim() != 2 || items.ndim() != 2 || positions.ndim() != 2 ||
      users.shape(1) != items.shape(1)) {
    throw ConfigError("users and items must be matrices of one width.");
  }
  const GilReleased release;
  find_top_items({.dim = users.shape(1),
                  .k = positions.shape(1),
                  .users = span_of(users),
                  .items = span_of(items),
                  .item_ids = span_of(item_ids),
                  .seen_ids = span_of(seen_ids),
                  .seen_offsets = span_of(seen_offsets),
                  .candidates = span_of(candidates),
                  .threads = threads},
                 span_of(positions), span_of(scores));
}

}  // namespace

void bind_serving(nb::module_& module) {
  module.def("top_items", &top_items);
  nb::class_<RequestScorer>(module, "RequestScorer")
      .def(
          "__init__",
          [](RequestScorer* self, std::string_view schema, const Embeddings& embeddings,
             std::vector<std::string> inputs, std::size_t batch_rows, nb::callable run,
             nb::callable to_plain, nb::callable as_list) {
            new (self) RequestScorer(schema, embeddings,
                                     {std::move(inputs), batch_rows, std::move(run),
                                      std::move(to_plain), std::move(as_list)});
          },
          nb::keep_alive<1, 3>())
      .def("score", &RequestScorer::score, nb::arg("rows").none(), nb::arg("context").none(),
           nb::arg("is_matched"), nb::arg("on_counts").none(),
           nb::sig("def score(self, rows: object, context: object, is_matched: bool, on_counts: "
                   "object) -> list[typing.Any] | None"))
      .def("score_batch", &RequestScorer::score_batch, nb::arg("batch"), nb::arg("context"),
           nb::arg("on_counts").none(),
           nb::sig("def score_batch(self, batch: Batch, context: dict[str, typing.Any], on_counts: "
                   "object) -> typing.Any"))
      .def("counted_columns", &RequestScorer::counted_columns);
}

}  // namespace headrace::bindings
