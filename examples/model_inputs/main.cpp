// Prints the inputs of an export's ONNX model for raw rows:
//
//     model_inputs EXPORT [COLUMN=VALUE...] --row COLUMN=VALUE... [--row ...]
//
// The values before the first --row are the context, which all rows share. A list is written as
// history=3|17|4. A server would hand each input to its ONNX Runtime instead of printing it.

#include <cstdint>
#include <cstdio>
#include <exception>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "headrace/serving/exported_model.h"

namespace {

void add_value(const std::string& argument, headrace::RawRow& row) {
  const std::size_t equals = argument.find('=');
  if (equals == std::string::npos) throw std::runtime_error(argument + " is not COLUMN=VALUE.");
  const std::string text = argument.substr(equals + 1);
  headrace::RawCell& cell = row[argument.substr(0, equals)];
  // Text is converted to the feature's kind, as it is in a CSV file.
  cell = text;
  if (text.find('|') == std::string::npos) return;
  std::vector<headrace::RawValue> list;
  std::istringstream entries(text);
  for (std::string entry; std::getline(entries, entry, '|');) list.emplace_back(entry);
  cell = list;
}

// One line: the name, the shape, and the values.
void print(const headrace::ModelInput& input) {
  std::cout << input.name << '\t';
  for (const std::int64_t size : input.shape) std::cout << size << ' ';
  std::cout << '\t';
  if (input.dtype == headrace::DType::kInt64) {
    for (const std::int64_t value : input.values.as<std::int64_t>()) std::cout << value << ' ';
  } else {
    for (const float value : input.values.as<float>()) std::cout << value << ' ';
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::fputs("usage: model_inputs EXPORT [COLUMN=VALUE...] --row COLUMN=VALUE...\n", stderr);
    return 2;
  }
  headrace::RawRow context;
  std::vector<headrace::RawRow> rows;
  for (const std::string& argument : std::vector<std::string>(argv + 2, argv + argc)) {
    if (argument == "--row") {
      rows.emplace_back();
    } else {
      add_value(argument, rows.empty() ? context : rows.back());
    }
  }

  const headrace::ExportedModel model(argv[1]);
  std::cout.precision(9);
  for (const headrace::ModelInput& input : model.inputs(rows, context)) print(input);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
