#include "headrace/features/encoder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <span>
#include <utility>

#include "headrace/base/detail/isa.h"
#include "headrace/base/error.h"
#include "headrace/data/detail/cross.h"

namespace headrace {
namespace {

// A value far beyond those seen while fitting must not swamp the model's other inputs.
constexpr double kMaxDeviations = 10;

// One column of the matrix of numbers, and those to its right.
struct MatrixColumn {
  float* data;
  std::size_t stride;

  float* row(std::size_t index) const { return data + index * stride; }
};

// std::clamp returns a reference, which keeps a loop from being vectorised. NaN stays NaN.
double clamp(double value, double low, double high) {
  value = value < low ? low : value;
  return value > high ? high : value;
}

float standardise(double value, double mean, double deviation) {
  return static_cast<float>(clamp((value - mean) / deviation, -kMaxDeviations, kMaxDeviations));
}

std::int64_t* add_ids(std::size_t rows, std::vector<Column>& columns) {
  Column& column = columns.emplace_back(DType::kInt64, 0);
  column.rows = rows;
  return column.values.extend<std::int64_t>(rows);
}

// Copies `width` numbers of the first row to the rows from `first` to `end`.
void repeat_numbers(MatrixColumn out, std::size_t width, std::size_t first, std::size_t end) {
  for (std::size_t row = first; row < end; ++row) std::copy_n(out.row(0), width, out.row(row));
}

Column repeat_ids(ColumnView shared, std::size_t rows) {
  const auto ids = shared.values<std::int64_t>();
  Column column(DType::kInt64, shared.offsets.empty() ? 0 : 1);
  column.rows = rows;
  for (std::size_t row = 1; row <= rows; ++row) {
    std::ranges::copy(ids, column.values.extend<std::int64_t>(ids.size()));
    if (!shared.offsets.empty())
      *column.offsets[0].extend<std::int64_t>(1) = static_cast<std::int64_t>(row * ids.size());
  }
  return column;
}

Column cross_views(const std::string& name, std::span<const ColumnView> views) {
  const std::size_t rows = std::ranges::max(views, {}, &ColumnView::rows).rows;
  std::vector<Column> repeated;
  std::vector<IdColumn> inputs;
  for (const ColumnView& view : views) {
    inputs.push_back(view.rows == rows ? IdColumn{view.values<std::int64_t>(), view.offsets}
                                       : id_column(repeated.emplace_back(repeat_ids(view, rows))));
  }
  return cross_ids(name, rows, inputs, nullptr);
}

// log(1 + x) for a finite x >= 0, within a few units in the last place. Unlike std::log1p, a loop
// of these is vectorised.
double log1p_of(double x) {
  constexpr auto kLowest = std::bit_cast<std::uint64_t>(std::numbers::sqrt2 / 2);
  constexpr std::uint64_t kFraction = (std::uint64_t{1} << 52) - 1;
  const double sum = 1 + x;
  // sum = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  const std::uint64_t bits = std::bit_cast<std::uint64_t>(sum) - kLowest;
  const auto mantissa = std::bit_cast<double>((bits & kFraction) + kLowest);
  const double exponent =
      std::bit_cast<double>((bits >> 52) | std::bit_cast<std::uint64_t>(0x1p52)) - 0x1p52;
  // log(mantissa) = 2 atanh(s), whose series is 2 (s + s^3 / 3 + s^5 / 5 + ...).
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
#pragma GCC unroll 10
  for (int power = 19; power > 1; power -= 2) series = (series + 2.0 / power) * (s * s);
  const double lost_in_sum = (x - (sum - 1)) / sum;
  return exponent * std::numbers::ln2 + (2 * s + (s * series + lost_in_sum));
}

// Each loop is over a tile that stays in cache, and has no branch.
void encode_number(const FeatureSchema::Number& number, std::span<const double> all,
                   MatrixColumn out, std::int64_t* all_buckets) {
  constexpr std::size_t kTile = 256;
  constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
  const double minimum = number.minimum;
  const double maximum = number.maximum;
  const double mean = number.mean;
  const double deviation = number.deviation;
  std::array<double, kTile> values;
  std::array<float, kTile> scaled;
  for (std::size_t first = 0; first < all.size(); first += kTile) {
    const std::size_t rows = std::min(kTile, all.size() - first);
    std::int64_t* buckets = all_buckets + first;
    for (std::size_t row = 0; row < rows; ++row) {
      const double value = clamp(all[first + row], minimum, maximum);
      const bool finite = std::abs(value) <= std::numeric_limits<double>::max();
      const float result =
          standardise(std::copysign(log1p_of(std::abs(value)), value), mean, deviation);
      scaled[row] = finite ? result : 0;
      values[row] = finite ? value : kNaN;
      buckets[row] = finite ? 1 : 0;
    }
    for (const double boundary : number.boundaries) {
#pragma GCC unroll 4
      for (std::size_t row = 0; row < rows; ++row) buckets[row] += boundary <= values[row] ? 1 : 0;
    }
    for (std::size_t row = 0; row < rows; ++row) *out.row(first + row) = scaled[row];
  }
}

void encode_vector(const FeatureSchema::Vector& vector, std::span<const float> values,
                   MatrixColumn out, std::int64_t* present) {
  const std::size_t length = vector.means.size();
  for (std::size_t row = 0; row < values.size() / length; ++row) {
    present[row] = 0;
    for (std::size_t i = 0; i < length; ++i) {
      const float value = values[row * length + i];
      out.row(row)[i] =
          std::isnan(value) ? 0 : standardise(value, vector.means[i], vector.deviations[i]);
      if (!std::isnan(value)) present[row] = 1;
    }
  }
}

// Hours count from 1 at midnight, and weekdays from 1 on Monday.
void encode_time(std::span<const double> seconds, std::int64_t* hours, std::int64_t* weekdays) {
  constexpr std::int64_t kWeek = 7 * 24;
  // 1970 began on a Thursday.
  constexpr std::int64_t kFirstHour = 3 * 24;
  for (std::size_t row = 0; row < seconds.size(); ++row) {
    hours[row] = weekdays[row] = 0;
    if (!(std::abs(seconds[row]) < 1e18)) continue;
    const auto since_1970 = static_cast<std::int64_t>(std::floor(seconds[row] / 3600));
    const std::int64_t of_week = ((since_1970 + kFirstHour) % kWeek + kWeek) % kWeek;
    hours[row] = 1 + of_week % 24;
    weekdays[row] = 1 + of_week / 24;
  }
}

}  // namespace

ColumnView::ColumnView(const Column& column)
    : rows(column.rows), bytes(column.values.as<std::byte>()) {
  if (!column.offsets.empty()) offsets = column.offsets[0].as<std::int64_t>();
}

ColumnView::ColumnView(const BatchColumn& column, std::size_t num_rows)
    : rows(num_rows), bytes(column.bytes) {
  if (!column.offsets.empty()) offsets = column.offsets[0];
}

Encoder::Encoder(FeatureSchema schema) : schema_(std::move(schema)) {
  auto width = std::ssize(schema_.numbers);
  derived_.push_back({std::string(kNumbers), DType::kFloat32, 1, {}});
  const auto derive = [this](const std::string& name) {
    derived_.push_back({name, DType::kInt64, 0, {}});
  };
  for (const FeatureSchema::Number& number : schema_.numbers) {
    numbers_.push_back(index_of(number.field, Coercion::Kind::kNumber));
    if (!(number.minimum <= number.maximum))
      throw ConfigError("feature \"", number.field, "\" has a minimum above its maximum.");
    derive(number.field + ":bucket");
  }
  for (const FeatureSchema::Vector& vector : schema_.vectors) {
    vectors_.push_back(index_of(vector.field, Coercion::Kind::kVector));
    const std::int64_t length = schema_.fields[vectors_.back()].length.value_or(0);
    if (length < 1 || std::ssize(vector.means) != length ||
        std::ssize(vector.deviations) != length) {
      throw ConfigError("feature \"", vector.field,
                        "\" needs a mean and a deviation for each of its ", length, " elements.");
    }
    width += length;
    derive(vector.field + ":present");
  }
  derived_.front().length = width;
  for (const std::string& time : schema_.times) {
    times_.push_back(index_of(time, Coercion::Kind::kTime));
    derive(time + ":hour");
    derive(time + ":weekday");
  }
  for (const Cross& cross : schema_.crosses) {
    if (cross.columns.empty()) throw ConfigError("cross \"", cross.name, "\" has no columns.");
    std::vector<std::size_t>& inputs = crosses_.emplace_back();
    for (const std::string& name : cross.columns) {
      const auto found =
          std::ranges::find(derived_.begin() + 1, derived_.end(), name, &ColumnType::name);
      inputs.push_back(found == derived_.end()
                           ? index_of(name, Coercion::Kind::kId)
                           : schema_.fields.size() +
                                 static_cast<std::size_t>(found - derived_.begin()));
    }
  }
}

std::size_t Encoder::index_of(const std::string& field, Coercion::Kind kind) const {
  const auto found = std::ranges::find(schema_.fields, field, &Field::name);
  if (found == schema_.fields.end() || !found->coercion || found->coercion->kind != kind)
    throw ConfigError("the schema has no field \"", field,
                      "\" of the kind that its feature needs.");
  return static_cast<std::size_t>(found - schema_.fields.begin());
}

Batch Encoder::encode(const Batch& batch) const {
  const std::vector<Field>& fields = schema_.fields;
  if (batch.schema().size() < fields.size() ||
      !std::ranges::equal(fields, std::span(batch.schema()).first(fields.size()), {}, &Field::name,
                          &ColumnType::name)) {
    throw ConfigError("the batch does not start with the schema's fields.");
  }
  std::vector<BatchColumn> held;
  std::vector<ColumnView> views;
  held.reserve(fields.size());
  views.reserve(fields.size());
  for (std::size_t i = 0; i < fields.size(); ++i)
    views.emplace_back(held.emplace_back(batch.column(i)), batch.num_rows());

  auto columns = std::make_shared<Batch::Columns>();
  for (Column& column : encode_views(views, batch.num_rows()))
    columns->push_back(std::make_shared<Column>(std::move(column)));
  auto types = std::make_shared<Batch::Schema>(derived_);
  for (const Cross& cross : schema_.crosses) {
    const auto depth = static_cast<int>((*columns)[types->size()]->offsets.size());
    types->push_back({cross.name, DType::kInt64, depth, {}});
  }
  return {std::move(types), std::move(columns), 0, batch.num_rows()};
}

std::vector<std::string> Encoder::names() const {
  std::vector<std::string> names;
  for (const ColumnType& type : derived_) names.push_back(type.name);
  for (const Cross& cross : schema_.crosses) names.push_back(cross.name);
  return names;
}

std::vector<Column> Encoder::encode_views(std::span<const ColumnView> fields,
                                          std::size_t rows) const {
  const auto fits = [rows](const ColumnView& view) {
    return view.rows == rows || (view.rows == 1 && rows > 0);
  };
  if (fields.size() != schema_.fields.size() || !std::ranges::all_of(fields, fits))
    throw ConfigError("each of ", schema_.fields.size(), " fields needs 1 or ", rows, " rows.");
  std::vector<Column> columns;
  columns.reserve(derived_.size() + crosses_.size());
  const auto width = static_cast<std::size_t>(derived_.front().length.value_or(0));
  Column& matrix = columns.emplace_back(DType::kFloat32, 1);
  matrix.rows = rows;
  auto* ends = matrix.offsets[0].extend<std::int64_t>(rows);
  for (std::size_t row = 0; row < rows; ++row)
    ends[row] = static_cast<std::int64_t>((row + 1) * width);
  MatrixColumn out{matrix.values.extend<float>(rows * width), width};

  for (std::size_t i = 0; i < numbers_.size(); ++i, ++out.data) {
    const ColumnView& field = fields[numbers_[i]];
    std::int64_t* buckets = add_ids(field.rows, columns);
    with_best_isa([&] { encode_number(schema_.numbers[i], field.values<double>(), out, buckets); });
    repeat_numbers(out, 1, field.rows, rows);
  }
  for (std::size_t i = 0; i < vectors_.size(); ++i) {
    const ColumnView& field = fields[vectors_[i]];
    const std::size_t length = schema_.vectors[i].means.size();
    encode_vector(schema_.vectors[i], field.values<float>(), out, add_ids(field.rows, columns));
    repeat_numbers(out, length, field.rows, rows);
    out.data += length;
  }
  for (const std::size_t time : times_) {
    const ColumnView& field = fields[time];
    std::int64_t* hours = add_ids(field.rows, columns);
    encode_time(field.values<double>(), hours, add_ids(field.rows, columns));
  }
  for (std::size_t i = 0; i < crosses_.size(); ++i) {
    std::vector<ColumnView> inputs;
    for (const std::size_t input : crosses_[i]) {
      inputs.push_back(input < fields.size() ? fields[input]
                                             : ColumnView(columns[input - fields.size()]));
    }
    columns.push_back(cross_views(schema_.crosses[i].name, inputs));
  }
  return columns;
}

}  // namespace headrace
