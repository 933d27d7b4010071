#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/features/detail/request_builder.h"
#include "headrace/features/encoder.h"
#include "headrace/serving/detail/direct_lookup.h"
#include "headrace/serving/detail/export_schema.h"
#include "headrace/serving/model_input.h"
#include "headrace/shard/embeddings.h"

namespace headrace {

/// Turns the values of a request into the inputs of an export's dense model. It never changes, and
/// any number of threads may use it.
class InputBuilder {
 public:
  /// What a request holds for one field.
  struct FieldValues {
    RequestBuilder::Input input;
    /// Whether `input` is one row that all rows share.
    bool is_shared = false;
    /// Takes the place of `input`: the field as a Dataset has read it.
    std::optional<ColumnView> converted{};
  };

  /// `embeddings` must outlive it. Throws ConfigError if they do not fit the schema.
  InputBuilder(const ExportSchema& schema, const Embeddings& embeddings);

  const std::vector<Field>& fields() const { return encoder_.fields(); }
  /// The columns that the fields read, each once.
  const std::vector<std::string>& columns() const { return columns_; }
  /// The index among columns() of the one that a field reads.
  std::size_t column_of(std::size_t field) const { return field_columns_[field]; }
  /// The indices of those columns whose ids build() counts.
  std::vector<std::size_t> counted_columns() const;

  /// Takes one entry per field, for at least one row. Adds to `counts`, which is empty or has one
  /// entry per column. Throws DataError, which counts rows from `first_row`.
  std::vector<ModelInput> build(std::span<const FieldValues> values, std::size_t rows,
                                std::size_t first_row, std::span<IdCounts> counts) const;

 private:
  // How one feature of the tables is looked up.
  struct Plan {
    // An index among the fields, followed by the encoder's columns.
    std::size_t source = 0;
    // For a sequence: its number among the histories.
    std::size_t history = 0;
    // Set for the first feature that takes its ids straight from that column.
    std::optional<std::size_t> counted_column{};
  };

  void look_up(std::span<const ColumnView> sources, std::size_t rows,
               std::vector<ModelInput>& inputs, std::span<IdCounts> counts) const;

  Engine& engine_;
  RequestBuilder requests_;
  Encoder encoder_;
  std::vector<std::string> columns_;
  std::vector<std::size_t> field_columns_;
  std::vector<Plan> plans_;
  // The index among the tables' features of each history.
  std::vector<std::size_t> histories_;
};

}  // namespace headrace
