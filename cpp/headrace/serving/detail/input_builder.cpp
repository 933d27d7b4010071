#include "headrace/serving/detail/input_builder.h"

#include <algorithm>
#include <utility>

#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/shard/detail/engine.h"

namespace headrace {
namespace {

// With fewer ids, waking other threads takes longer than the lookups.
constexpr std::size_t kMinParallelIds = std::size_t{1} << 14;
// The inputs are "numbers", "packed", and then the vectors and the lengths of each history.
constexpr std::size_t kPacked = 1;
constexpr std::size_t kFirstHistory = 2;

std::size_t index_in(const std::vector<std::string>& names, const std::string& name) {
  return static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
}

ModelInput allocate_input(std::string name, DType dtype, std::initializer_list<std::size_t> shape) {
  ModelInput input{std::move(name), dtype, {shape.begin(), shape.end()}};
  std::size_t bytes = size_of(dtype);
  for (const std::size_t size : shape) bytes *= size;
  input.values.resize(bytes);
  return input;
}

// Copies `width` values from the first row to all others.
template <class T>
void repeat_first_row(T* data, std::size_t width, std::size_t stride, std::size_t rows) {
  for (std::size_t row = 1; row < rows; ++row) std::copy_n(data, width, data + row * stride);
}

// The length sets the room that a null takes, so it must be one that the model has.
void check_length(const Field& field, const FeatureSchema& features) {
  const auto vector =
      std::ranges::find(features.vectors, field.name, &FeatureSchema::Vector::field);
  if (field.coercion->kind == Coercion::Kind::kVector
          ? vector == features.vectors.end() || field.length != std::ssize(vector->means)
          : field.length.has_value()) {
    throw ConfigError("the length of the export's field \"", field.name,
                      "\" does not fit its vectors.");
  }
}

}  // namespace

InputBuilder::InputBuilder(const ExportSchema& schema, const Embeddings& embeddings)
    : engine_(embeddings.detail()),
      requests_(schema.features.fields),
      encoder_(schema.features),
      histories_(schema.histories.size()) {
  std::vector<std::string> sources;
  std::vector<bool> holds_ids;
  for (const Field& field : fields()) {
    check_length(field, schema.features);
    holds_ids.push_back(field.coercion->kind == Coercion::Kind::kId);
    const std::string column = field.column.value_or(field.name);
    field_columns_.push_back(index_in(columns_, column));
    if (field_columns_.back() == columns_.size()) columns_.push_back(column);
    sources.push_back(field.name);
  }
  // All of the encoder's columns but the first are ids.
  for (std::string& name : encoder_.names()) {
    holds_ids.push_back(sources.size() > fields().size());
    sources.push_back(std::move(name));
  }

  const std::vector<FeatureLayout::Feature>& features = engine_.layout().features;
  const auto is_padded = [](const auto& feature) { return feature.config.padded(); };
  if (fields().empty()) throw ConfigError("the export's schema has no fields.");
  if (features.size() != schema.lookups.size() ||
      std::ranges::count_if(features, is_padded) != std::ssize(histories_)) {
    throw ConfigError("the export's tables and its schema have different features.");
  }
  std::vector<bool> is_counted(columns_.size());
  for (const FeatureLayout::Feature& feature : features) {
    const FeatureConfig& config = feature.config;
    const auto lookup = schema.lookups.find(config.name);
    Plan plan{lookup == schema.lookups.end() ? sources.size() : index_in(sources, lookup->second),
              index_in(schema.histories, config.name)};
    const bool is_history = plan.history < histories_.size();
    if (plan.source == sources.size() || !holds_ids[plan.source] || is_history != config.padded() ||
        is_history == config.pooling.has_value() || engine_.host_table(feature.table) == nullptr) {
      throw ConfigError("the feature \"", config.name,
                        "\" of the export's tables does not fit its schema.");
    }
    if (is_history) histories_[plan.history] = plans_.size();
    if (plan.source < fields().size() && !is_counted[column_of(plan.source)]) {
      plan.counted_column = column_of(plan.source);
      is_counted[column_of(plan.source)] = true;
    }
    plans_.push_back(plan);
  }
}

std::vector<std::size_t> InputBuilder::counted_columns() const {
  std::vector<std::size_t> counted;
  for (const Plan& plan : plans_) {
    if (plan.counted_column) counted.push_back(*plan.counted_column);
  }
  return counted;
}

std::vector<ModelInput> InputBuilder::build(std::span<const FieldValues> values, std::size_t rows,
                                            std::size_t first_row,
                                            std::span<IdCounts> counts) const {
  std::vector<Column> converted;
  std::vector<ColumnView> sources;
  converted.reserve(values.size());
  sources.reserve(values.size());
  for (std::size_t field = 0; field < values.size(); ++field) {
    const FieldValues& given = values[field];
    if (given.converted) {
      sources.push_back(*given.converted);
      continue;
    }
    const auto first = given.is_shared ? std::nullopt : std::optional(first_row);
    sources.emplace_back(converted.emplace_back(requests_.convert(field, given.input, first)));
  }
  std::vector<Column> encoded = encoder_.encode_views(sources, rows);
  for (const Column& column : encoded) sources.emplace_back(column);

  std::vector<ModelInput> inputs;
  Buffer& numbers = encoded.front().values;
  const auto num_rows = static_cast<std::int64_t>(rows);
  const std::int64_t width = std::ssize(numbers.as<float>()) / num_rows;
  inputs.push_back({"numbers", DType::kFloat32, {num_rows, width}, std::move(numbers)});
  const FeatureLayout& layout = engine_.layout();
  inputs.push_back(allocate_input("packed", DType::kFloat32, {rows, layout.packed_width}));
  for (std::size_t history = 0; history < histories_.size(); ++history) {
    const FeatureLayout::Feature& feature = layout.features[histories_[history]];
    const auto length = static_cast<std::size_t>(feature.config.max_length.value_or(0));
    const std::string number = std::to_string(history);
    inputs.push_back(
        allocate_input("history_" + number, DType::kFloat32, {rows, length, feature.dim}));
    inputs.push_back(allocate_input("length_" + number, DType::kInt64, {rows}));
  }
  look_up(sources, rows, inputs, counts);
  return inputs;
}

void InputBuilder::look_up(std::span<const ColumnView> sources, std::size_t rows,
                           std::vector<ModelInput>& inputs, std::span<IdCounts> counts) const {
  const FeatureLayout& layout = engine_.layout();
  std::size_t all_ids = 0;
  for (const Plan& plan : plans_) all_ids += sources[plan.source].values<std::int64_t>().size();
  const int threads = all_ids < kMinParallelIds ? 1 : engine_.threads();

  const auto lock = engine_.lock_shared();
  parallel_for(threads, plans_.size(), [&](std::size_t index) {
    const Plan& plan = plans_[index];
    const FeatureLayout::Feature& feature = layout.features[index];
    LookupOutput out{};
    std::size_t width = feature.dim;
    if (feature.config.pooling) {
      out = {inputs[kPacked].values.as<float>().data() + feature.column, layout.packed_width};
    } else {
      const auto pair = std::span(inputs).subspan(kFirstHistory + 2 * plan.history, 2);
      width *= static_cast<std::size_t>(feature.config.max_length.value_or(0));
      out = {pair[0].values.as<float>().data(), width, pair[1].values.as<std::int64_t>().data()};
    }
    const ColumnView& ids = sources[plan.source];
    const IdCounts found =
        look_up_directly(*engine_.host_table(feature.table), feature.config, ids, out);
    if (ids.rows < rows) {
      repeat_first_row(out.data, width, out.stride, rows);
      if (out.lengths != nullptr) repeat_first_row(out.lengths, 1, 1, rows);
    }
    if (!plan.counted_column || counts.empty()) return;
    counts[*plan.counted_column].ids += found.ids;
    counts[*plan.counted_column].unknown += found.unknown;
  });
}

}  // namespace headrace
