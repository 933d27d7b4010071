#pragma once

#include <filesystem>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/base/error.h"

namespace headrace::fuzz {

using Seeds = std::vector<std::string>;

/// One parser. `run` may return or throw an Error; anything else is a finding.
struct Target {
  std::string_view name;
  void (*run)(std::string_view input);
  /// Valid inputs, on which `run` must not throw.
  Seeds (*seeds)();
  /// Whether its inputs are mostly JSON, which few changes of single bytes leave valid.
  bool is_json = false;
  /// Inputs on which `run` must throw an Error.
  Seeds (*refused)() = [] { return Seeds(); };
};

std::vector<Target> decoder_targets();
std::vector<Target> data_targets();
std::vector<Target> saved_targets();

/// Ends the process unless an invariant holds.
void require(bool holds, std::source_location where = std::source_location::current());

/// Whether `call` returns, rather than throw an Error.
template <class Call>
bool succeeds(const Call& call) {
  try {
    call();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// These remove the start of `input`, and return it. Past its end, bytes are zeros.
unsigned take_byte(std::string_view& input);
std::string_view take_until(std::string_view& input, std::string_view mark);

/// A folder of this process's own. No target opens a path that its input names.
const std::filesystem::path& scratch_folder();
/// `path` starts at the repository's folder of tests.
std::string read_sample(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace headrace::fuzz
