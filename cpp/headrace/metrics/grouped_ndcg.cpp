#include "headrace/metrics/grouped_ndcg.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <tuple>

#include "headrace/base/error.h"
#include "headrace/metrics/detail/bytes.h"

namespace headrace {
namespace {

// The discounted sum of the first `k` gains.
double dcg(std::span<const double> gains, std::size_t k) {
  double sum = 0;
  for (std::size_t place = 0; place < std::min(k, gains.size()); ++place) {
    if (gains[place] > 0) sum += gains[place] / std::log2(static_cast<double>(place + 2));
  }
  return sum;
}

}  // namespace

void GroupedNdcg::update(const Observations& observations, std::span<const std::int64_t> groups) {
  observations.check_regression();
  if (groups.size() != observations.labels.size()) {
    throw DataError("there are ", observations.labels.size(), " labels but ", groups.size(),
                    " groups.");
  }
  for (std::size_t row = 0; row < groups.size(); ++row) {
    if (observations.labels[row] < 0) {
      throw DataError("row ", row, ": the label is ", observations.labels[row],
                      ", but must not be negative.");
    }
  }
  for (std::size_t row = 0; row < groups.size(); ++row) {
    const double weight = observations.weight(row);
    if (weight > 0)
      rows_.push_back({groups[row], observations.scores[row], observations.labels[row], weight});
  }
}

void GroupedNdcg::merge(const GroupedNdcg& other) {
  const std::vector<Row> added = other.rows_;
  rows_.insert(rows_.end(), added.begin(), added.end());
}

double GroupedNdcg::result(std::optional<std::size_t> k) {
  // All fields take part, so that the sums do not depend on the order in which rows came.
  const auto key = [](const Row& row) {
    return std::tuple(row.group, -row.score, row.label, row.weight);
  };
  if (!std::ranges::is_sorted(rows_, {}, key)) std::ranges::sort(rows_, {}, key);
  double sum = 0;
  double total_weight = 0;
  std::vector<double> gains;
  std::vector<double> ideal;
  for (auto row = rows_.begin(); row != rows_.end();) {
    gains.clear();
    ideal.clear();
    double weights = 0;
    for (const std::int64_t group = row->group; row != rows_.end() && row->group == group;) {
      double tied = 0;
      for (const double score = row->score;
           row != rows_.end() && row->group == group && row->score == score; ++row) {
        tied += row->label;
        weights += row->weight;
        ideal.push_back(row->label);
      }
      gains.resize(ideal.size(), tied / static_cast<double>(ideal.size() - gains.size()));
    }
    std::ranges::sort(ideal, std::greater());
    if (ideal.front() == ideal.back()) continue;
    const double weight = weights / static_cast<double>(ideal.size());
    const std::size_t places = k.value_or(ideal.size());
    sum += weight * dcg(gains, places) / dcg(ideal, places);
    total_weight += weight;
  }
  return total_weight > 0 ? sum / total_weight : std::numeric_limits<double>::quiet_NaN();
}

std::string GroupedNdcg::to_bytes() const { return bytes_of<Row>(rows_); }

GroupedNdcg GroupedNdcg::from_bytes(std::string_view bytes) {
  GroupedNdcg metric;
  metric.rows_ = values_in<Row>(bytes);
  return metric;
}

}  // namespace headrace
