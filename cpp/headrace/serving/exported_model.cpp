#include "headrace/serving/exported_model.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/checkpoint/checkpoint.h"
#include "headrace/data/detail/column_names.h"
#include "headrace/serving/detail/export_schema.h"
#include "headrace/serving/detail/input_builder.h"

namespace headrace {
namespace {

Value value_of(const RawValue& raw) {
  if (const auto* text = std::get_if<std::string>(&raw)) return std::string_view(*text);
  return std::visit([](const auto& held) -> Value { return held; }, raw);
}

// Null if the row lacks the field's column.
const RawCell* find_cell(const RawRow& row, const Field& field, const std::string& column) {
  if (const auto exact = row.find(column); exact != row.end()) return &exact->second;
  if (!field.loose_name) return nullptr;
  const LooseNameOrder precedes;
  const RawRow::value_type* found = nullptr;
  for (const RawRow::value_type& entry : row) {
    if (precedes(entry.first, column) || precedes(column, entry.first)) continue;
    if (found != nullptr) {
      throw DataError("both \"", found->first, "\" and \"", entry.first, "\" may be the column \"",
                      column, "\".");
    }
    found = &entry;
  }
  return found == nullptr ? nullptr : &found->second;
}

void add_row(const RawCell* cell, RequestBuilder::Input& input) {
  const std::size_t first = input.values.size();
  const auto* list = std::get_if<std::vector<RawValue>>(cell);
  if (list != nullptr) {
    for (const RawValue& entry : *list) input.values.push_back(value_of(entry));
  } else {
    input.values.push_back(cell == nullptr ? Value() : value_of(std::get<RawValue>(*cell)));
  }
  input.end_row(first, list != nullptr);
}

}  // namespace

struct ExportedModel::Impl {
  Impl(const std::filesystem::path& folder, const Options& options)
      : files(read_export_files(folder)),
        embeddings(open_embeddings(folder / "tables",
                                   {.verify = options.verify, .threads = options.threads})),
        builder(files.schema, embeddings) {}

  ExportFiles files;
  Embeddings embeddings;
  InputBuilder builder;
};

ExportedModel::ExportedModel(const std::filesystem::path& folder, const Options& options)
    : impl_(std::make_unique<const Impl>(folder, options)) {}

ExportedModel::ExportedModel(const std::filesystem::path& folder) : ExportedModel(folder, {}) {}

ExportedModel::ExportedModel(ExportedModel&&) noexcept = default;
ExportedModel& ExportedModel::operator=(ExportedModel&&) noexcept = default;
ExportedModel::~ExportedModel() = default;

std::string_view ExportedModel::onnx() const { return impl_->files.onnx; }

const std::vector<std::string>& ExportedModel::labels() const { return impl_->files.schema.labels; }

const std::vector<Field>& ExportedModel::fields() const { return impl_->builder.fields(); }

std::vector<ModelInput> ExportedModel::inputs(std::span<const RawRow> rows,
                                              const RawRow& context) const {
  if (rows.empty()) throw DataError("the request has no rows.");
  const InputBuilder& builder = impl_->builder;
  std::vector<InputBuilder::FieldValues> values(fields().size());
  bool has_any_column = false;
  for (std::size_t index = 0; index < values.size(); ++index) {
    const Field& field = fields()[index];
    const std::string& column = builder.columns()[builder.column_of(index)];
    const RawCell* shared = find_cell(context, field, column);
    values[index].is_shared = shared != nullptr;
    if (shared != nullptr) add_row(shared, values[index].input);
    for (const RawRow& row : rows) {
      const RawCell* cell = find_cell(row, field, column);
      if (shared != nullptr && cell != nullptr) {
        throw DataError("column \"", column,
                        "\" is in both the rows and the context. Give it in one of them.");
      }
      if (shared == nullptr) add_row(cell, values[index].input);
      has_any_column = has_any_column || shared != nullptr || cell != nullptr;
    }
  }
  if (!has_any_column) {
    throw DataError("the request has none of the model's columns, such as \"",
                    builder.columns().at(0), "\".");
  }
  return builder.build(values, rows.size(), 0, {});
}

}  // namespace headrace
