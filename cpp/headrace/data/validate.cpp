#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <string_view>
#include <utility>

#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/data/dataset.h"
#include "headrace/data/detail/validate.h"

namespace headrace {
namespace {

constexpr int kMaxLanes = 4096;

void validate(const CsvOptions& csv) {
  const auto is_usable = [](char c) {
    return c != '\n' && c != '\r' && static_cast<unsigned char>(c) < 128;
  };
  if (!is_usable(csv.separator.value_or(',')) || !is_usable(csv.quote.value_or('"')) ||
      (csv.separator && csv.separator == csv.quote)) {
    throw ConfigError("separator and quote must be two ASCII characters that end no line.");
  }
  if (csv.decimal && csv.decimal != '.' && csv.decimal != ',')
    throw ConfigError(R"(decimal must be "." or ",".)");
  if (csv.skip_lines.value_or(0) < 0) throw ConfigError("skip_lines must not be negative.");
}

void validate_shaping(const DatasetOptions& options) {
  for (const Cross& cross : options.crosses) {
    if (cross.columns.size() < 2 || cross.num_buckets.value_or(1) < 1) {
      throw ConfigError("cross \"", cross.name,
                        "\" needs two columns or more, and at least one bucket.");
    }
  }
  for (const Filter& filter : options.filters) {
    const bool ordered =
        filter.comparison >= Comparison::kLess && filter.comparison <= Comparison::kAtLeast;
    if (ordered && filter.values.size() != 1) {
      throw ConfigError("the filter on \"", filter.column, "\" needs one value to compare with.");
    }
  }
  if (options.bucket_by && !options.shuffle) {
    throw ConfigError("bucket_by reorders rows, so it needs shuffle=True.");
  }
  std::set<std::string_view> expanded;
  for (const auto& [index, columns] : options.expand) {
    for (const std::string& name : columns) {
      if (!expanded.insert(name).second || options.expand.contains(name)) {
        throw ConfigError("expand names \"", name, "\" twice.");
      }
    }
  }
}

}  // namespace

void validate(const Field& field) {
  const auto require = [&](bool holds, const auto&... problem) {
    if (!holds) throw ConfigError("field \"", field.name, "\": ", problem...);
  };
  for (const auto& [option, value] :
       {std::pair{"length", field.length}, std::pair{"max_length", field.max_length}}) {
    require(value.value_or(1) >= 1 && value.value_or(1) <= INT32_MAX, option, " must be from 1 to ",
            INT32_MAX, ", not ", value.value_or(1), ".");
  }
  require(!field.hash || !field.dtype || field.dtype == DType::kInt64,
          "a hash is int64. Drop dtype=.");
  require(field.split != "", "split must not be empty.");
  require(field.num_buckets.value_or(1) >= 1, "num_buckets must be at least 1.");
  require(!field.pad || (field.max_length && !field.length),
          "pad= needs a max_length=, and no length=.");
  require(std::isfinite(field.scale.value_or(1)) && std::isfinite(field.offset.value_or(0)),
          "scale and offset must be finite.");
  require(!field.hash || !(field.log1p || field.scale || field.offset || field.boundaries),
          "a hash is an id, which takes no arithmetic.");
  if (!field.boundaries) return;
  const std::vector<double>& boundaries = *field.boundaries;
  require(std::ranges::adjacent_find(boundaries, std::greater_equal{}) == boundaries.end() &&
              std::ranges::none_of(boundaries, [](double value) { return std::isnan(value); }),
          "boundaries must be ascending numbers.");
}

void validate(const DatasetOptions& options) {
  if (options.batch_size < 1) {
    throw ConfigError("batch_size must be at least 1, not ", options.batch_size, ".");
  }
  if (options.world_size < 1 || options.rank < 0 || options.rank >= options.world_size) {
    throw ConfigError("rank must be from 0 to world_size - 1, but rank is ", options.rank,
                      " and world_size is ", options.world_size, ".");
  }
  if (options.lanes && (*options.lanes < 1 || *options.lanes > kMaxLanes)) {
    throw ConfigError("lanes must be from 1 to ", kMaxLanes, ", not ", *options.lanes, ".");
  }
  if (options.holdout && (options.holdout->period < 2 || options.holdout->period > INT32_MAX))
    throw ConfigError("holdout must be from 2 to ", INT32_MAX, ", not ", options.holdout->period,
                      ".");
  if (options.memory_limit < 1) throw ConfigError("memory_limit must be above 0.");
  resolve_threads(options.threads);
  active_isa();
  validate(options.csv);
  validate_shaping(options);
  if (!options.fields) return;
  if (!options.exclude.empty()) throw ConfigError("give either fields or exclude, not both.");
  if (options.fields->empty() && options.crosses.empty()) {
    throw ConfigError("fields is empty. Leave it out to read all.");
  }
  for (const Field& field : *options.fields) validate(field);
}

}  // namespace headrace
