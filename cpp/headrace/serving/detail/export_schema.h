#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/features/encoder.h"

namespace headrace {

/// The "schema" of export.json, which docs/predictor.md specifies.
struct ExportSchema {
  FeatureSchema features;
  /// For each feature of the tables: the field, or the encoder's column, that holds its ids.
  std::map<std::string, std::string> lookups;
  /// The features of the tables that become the inputs history_0, history_1 and so on.
  std::vector<std::string> histories;
  std::vector<std::string> labels;
};

/// Throws CheckpointError.
ExportSchema parse_export_schema(std::string_view json);

/// An export's files but for its tables.
struct ExportFiles {
  ExportSchema schema;
  std::string onnx;
};

/// Checks their checksums. Throws CheckpointError.
ExportFiles read_export_files(const std::filesystem::path& folder);

}  // namespace headrace
