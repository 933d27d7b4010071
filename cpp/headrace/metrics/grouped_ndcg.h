#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/metrics/observations.h"

namespace headrace {

/// The mean NDCG of the groups whose labels differ. A label is its row's gain, and rows with equal
/// scores share their places. A group weighs the mean of its rows' weights, and a row of weight 0
/// is left out. A group's rows may come at any time, so it keeps 32 bytes for each row.
class GroupedNdcg {
 public:
  /// Labels are 0 or more. Throws DataError, changing nothing.
  void update(const Observations& observations, std::span<const std::int64_t> groups);
  void merge(const GroupedNdcg& other);
  /// Over the first `k` places of each group, or all. NaN if no group has two different labels.
  double result(std::optional<std::size_t> k = {});

  /// For a copy in another process of the same build. from_bytes() throws DataError.
  std::string to_bytes() const;
  static GroupedNdcg from_bytes(std::string_view bytes);

 private:
  struct Row {
    std::int64_t group;
    double score;
    double label;
    double weight;
  };

  std::vector<Row> rows_;
};

}  // namespace headrace
