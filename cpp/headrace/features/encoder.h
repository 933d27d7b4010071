#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/column/batch.h"
#include "headrace/data/field.h"

namespace headrace {

/// The features of a model, as training fixed them. Features name their columns by field.
struct FeatureSchema {
  /// Gives the model one standardised number, and the ids `FIELD:bucket`.
  struct Number {
    std::string field;
    /// Of the signed log1p of the values.
    double mean = 0;
    double deviation = 1;
    /// Ascending. A value's bucket is 1 plus the number of these that it reaches.
    std::vector<double> boundaries{};
    /// Values are clamped to this range first. One that is still infinite counts as missing.
    double minimum = -std::numeric_limits<double>::infinity();
    double maximum = std::numeric_limits<double>::infinity();
  };

  /// Gives the model a standardised number for each element, and the ids `FIELD:present`.
  struct Vector {
    std::string field;
    std::vector<double> means;
    std::vector<double> deviations;
  };

  /// The columns to read, each with a Coercion. Those of ids are a model's input as they are.
  std::vector<Field> fields;
  std::vector<Number> numbers{};
  std::vector<Vector> vectors{};
  /// Fields of times. Each gives the ids `FIELD:hour` and `FIELD:weekday`, in UTC.
  std::vector<std::string> times{};
  /// Their columns are fields of ids, or ids that the features above give.
  std::vector<Cross> crosses{};
};

/// Borrowed rows of a column of numbers, or of lists of them.
struct ColumnView {
  ColumnView() = default;
  explicit ColumnView(const Column& column);
  ColumnView(const BatchColumn& column, std::size_t num_rows);

  /// `T` must match the column's dtype.
  template <class T>
  std::span<const T> values() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  std::size_t rows = 0;
  std::span<const std::byte> bytes;
  /// Starts at 0. Empty unless the rows are lists.
  std::span<const std::int64_t> offsets;
};

/// Turns a batch of a schema's fields into the rest of a model's input. The batch may come from a
/// Dataset that was opened with those fields, or from a RequestBuilder.
///
/// It never changes, and any number of threads may use it.
class Encoder {
 public:
  /// The name of the `[rows, numbers]` float32 matrix: the numbers, and then the vectors' elements.
  static constexpr std::string_view kNumbers = ":numbers";

  /// Throws ConfigError if a feature names no field of its kind.
  explicit Encoder(FeatureSchema schema);

  const std::vector<Field>& fields() const { return schema_.fields; }

  /// The matrix, and the ids of buckets, vectors, times and crosses. A missing value is 0 in the
  /// matrix and in all those ids but a cross's. `batch` must start with the schema's fields.
  Batch encode(const Batch& batch) const;

  /// The same columns, in the order of names(), from one view per field. A view has `rows` rows, or
  /// one that all rows share. Ids that come only from shared rows have one row too.
  std::vector<Column> encode_views(std::span<const ColumnView> fields, std::size_t rows) const;
  std::vector<std::string> names() const;

 private:
  std::size_t index_of(const std::string& field, Coercion::Kind kind) const;

  FeatureSchema schema_;
  // The index among the fields of each number, vector and time.
  std::vector<std::size_t> numbers_;
  std::vector<std::size_t> vectors_;
  std::vector<std::size_t> times_;
  // Each cross's inputs. Indices beyond the fields count the columns of `derived_`.
  std::vector<std::vector<std::size_t>> crosses_;
  // The columns that encode() gives before the crosses.
  Batch::Schema derived_;
};

}  // namespace headrace
