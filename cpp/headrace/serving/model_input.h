#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "headrace/base/buffer.h"
#include "headrace/column/dtype.h"

namespace headrace {

/// One input of an export's ONNX model: a dense tensor in row-major order, which owns its values.
struct ModelInput {
  /// As in the ONNX model: "numbers", "packed", "history_0", "length_0" and so on.
  std::string name;
  /// int64 for the length of a history, and otherwise float32.
  DType dtype = DType::kFloat32;
  /// The number of rows comes first.
  std::vector<std::int64_t> shape;
  Buffer values{};
};

}  // namespace headrace
