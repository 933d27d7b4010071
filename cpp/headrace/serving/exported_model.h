#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "headrace/data/field.h"
#include "headrace/serving/model_input.h"

namespace headrace {

/// A value as a file or a request would hold it; std::monostate is a null. It is converted to its
/// feature's kind by the rules of docs/features.md. Give a time as text or as Unix time.
using RawValue =
    std::variant<std::monostate, bool, std::int64_t, std::uint64_t, double, std::string>;

/// One value, or a list of them.
using RawCell = std::variant<RawValue, std::vector<RawValue>>;

/// Values by column. A column that is left out is a null, and one that the model does not read is
/// ignored. The member of a struct goes by its whole name, such as "user.age".
using RawRow = std::map<std::string, RawCell, std::less<>>;

/// A folder that `headrace export` wrote. It turns raw rows into the inputs of the export's ONNX
/// model, for a program that runs that model itself.
///
/// It never changes, and any number of threads may use it. The tables stay in their files,
/// memory-mapped.
class ExportedModel {
 public:
  struct Options {
    /// For the lookups of one large call; by default, all cores.
    std::optional<int> threads{};
    /// Whether the tables' files are read once, to check their checksums.
    bool verify = true;
  };

  /// A delta finds its parents. Throws CheckpointError if a file is missing or damaged.
  ExportedModel(const std::filesystem::path& folder, const Options& options);
  explicit ExportedModel(const std::filesystem::path& folder);
  ExportedModel(ExportedModel&&) noexcept;
  ExportedModel& operator=(ExportedModel&&) noexcept;
  ~ExportedModel();

  /// The bytes of model.onnx. Its output "scores" is float32, in the shape [rows, labels].
  std::string_view onnx() const;
  const std::vector<std::string>& labels() const;
  /// How the features read their columns: see Field::column and Field::coercion.
  const std::vector<Field>& fields() const;

  /// Every input that the ONNX model can have; leave out any that its session does not list.
  /// `context` holds values that all rows share, which are encoded and looked up once.
  ///
  /// Throws DataError, which names the column and the row, if a value cannot be converted. It also
  /// does if there are no rows, if they have none of the model's columns, or if a column is in both
  /// a row and the context.
  std::vector<ModelInput> inputs(std::span<const RawRow> rows, const RawRow& context = {}) const;

 private:
  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

}  // namespace headrace
