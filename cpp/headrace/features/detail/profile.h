#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "headrace/data/detail/manifest.h"

// The evidence from which features and labels are inferred.

namespace headrace {

/// What a value is, whatever type its file gives it.
enum class ValueClass : std::uint8_t {
  kMissing,
  kBool,
  kInteger,
  kFraction,
  kDate,
  kDateAndTime,
  kSpreadsheetError,
  kWord,
};
inline constexpr std::size_t kValueClasses = 8;

/// A label's values in each stretch of consecutive rows, which show whether the data is sorted.
struct LabelStretches {
  /// The rows of each stretch but the last.
  std::int64_t length = 1;
  /// The number of the first stretch. It is 0 in a whole profile.
  std::size_t first = 0;
  /// The count, mean and sum of squared deviations of the signed log1p of the values that are not
  /// missing. A word counts as a number from 0 to 1 that its hash gives.
  std::vector<std::int64_t> counts{};
  std::vector<double> means{};
  std::vector<double> squares{};
  /// How often each value occurs in each stretch, by its text. Unset if there are too many values.
  std::optional<std::map<std::string, std::vector<std::int32_t>>> classes{};
};

struct ColumnProfile {
  std::string name;
  /// Why it cannot be read, if it cannot. Nothing below is set then.
  std::optional<std::string> problem{};
  /// Where and why a text file's numbers may be lists of ids instead.
  std::optional<std::string> doubt{};
  /// Whether some file stores it as text, or is a text file in which it has no other type.
  bool is_text = false;
  bool is_float = false;
  /// Whether it is in a text file or a folder's name, where its type is a guess.
  bool is_guessed = false;

  // Of all rows that were read.
  std::int64_t rows = 0;
  /// Rows that hold a list, and the lengths of those lists that are not empty.
  std::int64_t lists = 0;
  std::int64_t shortest = INT64_MAX;
  std::int64_t longest = 0;
  /// Values of each class; and of the first, where it is and what it is, for a message.
  std::array<std::int64_t, kValueClasses> counts{};
  std::array<std::string, kValueClasses> examples{};
  /// Of the finite numbers.
  double minimum = std::numeric_limits<double>::infinity();
  double maximum = -std::numeric_limits<double>::infinity();
  /// For a label: how often each value occurs, by its text. Unset if there are too many.
  std::optional<std::map<std::string, std::int64_t>> distinct{};
  /// Set for a label.
  std::optional<LabelStretches> stretches{};

  // The sample, in file order. Columns of long lists keep only some rows.
  /// Each kept row's number among the sampled rows, and where its values start.
  std::vector<std::int64_t> sample_rows{};
  std::vector<std::int64_t> offsets{0};
  /// Each value as a number or NaN, and as an id that is equal for equal values.
  std::vector<double> numbers{};
  std::vector<std::int64_t> ids{};
};

struct ProfileOptions {
  /// Only these are read, if it is set. Names match as LooseNameOrder has it.
  std::optional<std::vector<std::string>> columns{};
  /// Columns that are not read.
  std::vector<std::string> skipped{};
  /// Columns of which every row is read.
  std::vector<std::string> labels{};
  /// With it, the workers of `DatasetOptions` share the reading. It runs the work on each, and
  /// returns all their results by rank. `data` describes what all must be reading.
  using Work = std::function<std::string(const std::function<void()>& check_interrupt)>;
  std::function<std::vector<std::string>(const Work& work, const std::string& data)> on_all{};
};

struct Profile {
  std::int64_t rows = 0;
  /// Every column, in the files' order; one that was not read has only its name.
  std::vector<ColumnProfile> columns;
};

/// Samples up to 65,536 rows, in 256 stretches spread evenly over all the data. It then reads the
/// columns that showed no words again in full, or 2^28 of their values, for their range and their
/// rare values. The result does not depend on the threads or the workers. Throws DataError.
Profile profile(const Manifest::Part& part, const ProfileOptions& wanted,
                const DatasetOptions& options, const std::function<void()>& check_interrupt);

}  // namespace headrace
