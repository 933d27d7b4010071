#include "headrace/shard/detail/route.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/near_names.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/embedding/detail/table.h"
#include "headrace/kernels/detail/dedupe.h"

namespace headrace {
namespace {

// A feature is cut only if it would otherwise hold up the rest, or outgrow the cache: an id that is
// in two segments is probed twice and must be merged.
constexpr std::size_t kSegmentsPerBatch = 8;
constexpr std::size_t kMinSegmentIds = std::size_t{1} << 14;
constexpr std::size_t kMaxSegmentIds = std::size_t{1} << 18;
constexpr std::size_t kMinTaskIds = std::size_t{1} << 12;

void validate(const FeatureConfig& feature) {
  const auto fail = [&](const char* problem) {
    throw ConfigError("feature \"", feature.name, "\": ", problem);
  };
  if (feature.max_length && (*feature.max_length < 1 || *feature.max_length > (1 << 24))) {
    fail("max_length must be from 1 to 16777216.");
  }
  if (feature.pooling && (feature.inner_pooling || feature.ragged)) {
    fail("inner_pooling and ragged describe a sequence. Set pooling=None.");
  }
}

std::size_t rows_of(const FeatureInput& input) {
  return input.offsets.empty() ? input.ids.size()
                               : std::max<std::size_t>(input.offsets[0].size(), 1) - 1;
}

void check(const FeatureConfig& feature, const FeatureInput& input) {
  const auto fail = [&](const auto&... problem) {
    throw DataError("feature \"", feature.name, "\": ", problem...);
  };
  if (input.ids.size() > INT32_MAX) fail("it has 2^31 ids or more. Use smaller batches.");
  if (input.weights && input.weights->size() != input.ids.size()) {
    fail("it has ", input.ids.size(), " ids but ", input.weights->size(), " weights.");
  }
  if (feature.inner_pooling && input.offsets.size() < 2)
    fail("inner_pooling needs lists of lists.");
  std::size_t entries = input.ids.size();
  for (std::size_t level = input.offsets.size(); level-- > 0;) {
    const std::span<const std::int64_t> offsets = input.offsets[level];
    if (offsets.empty() || offsets.front() != 0 || std::cmp_not_equal(offsets.back(), entries) ||
        !std::ranges::is_sorted(offsets)) {
      fail("offsets[", level, "] must rise from 0 to ", entries, ".");
    }
    entries = offsets.size() - 1;
  }
}

// A row's items are what `max_length` counts: its ids, or its inner lists if those are pooled.
class Items {
 public:
  Items(const FeatureConfig& feature, const FeatureInput& input)
      : offsets_(input.offsets),
        item_level_(feature.inner_pooling ? 1 : input.offsets.size()),
        max_length_(feature.max_length.value_or(INT64_MAX)) {}

  std::pair<std::int64_t, std::int64_t> of_row(std::size_t row) const {
    const std::int64_t start = descend(static_cast<std::int64_t>(row), 0, item_level_);
    const std::int64_t end = descend(static_cast<std::int64_t>(row) + 1, 0, item_level_);
    return {end - std::min(end - start, max_length_), end};
  }
  std::size_t first_id(std::int64_t item) const {
    return static_cast<std::size_t>(descend(item, item_level_, offsets_.size()));
  }

 private:
  std::int64_t descend(std::int64_t entry, std::size_t level, std::size_t end_level) const {
    for (; level < end_level; ++level) entry = offsets_[level][static_cast<std::size_t>(entry)];
    return entry;
  }

  std::span<const std::span<const std::int64_t>> offsets_;
  std::size_t item_level_;
  std::int64_t max_length_;
};

void set_divisors(Pooling pooling, Segment& segment) {
  const Bags bags = segment.bags();
  auto* divisors = segment.divisors.reset<float>(bags.count);
  for (std::size_t bag = 0; bag < bags.count; ++bag) {
    auto total = static_cast<float>(bags.starts[bag + 1] - bags.starts[bag]);
    if (bags.weights != nullptr) {
      total = 0;
      for (std::size_t id = bags.starts[bag]; id < bags.starts[bag + 1]; ++id) {
        total += pooling == Pooling::kMean ? bags.weights[id] : bags.weights[id] * bags.weights[id];
      }
    }
    divisors[bag] = pooling == Pooling::kMean ? total : std::sqrt(total);
  }
}

template <class T>
void append(std::span<const T> values, Buffer& buffer) {
  std::ranges::copy(values, buffer.extend<T>(values.size()));
}

// Sets the segment's bags and returns their ids, which are copied to `kept` if some are left out.
std::span<const std::int64_t> fill_bags(const FeatureConfig& feature, const FeatureInput& input,
                                        Segment& segment, Buffer& kept) {
  const Items items(feature, input);
  const bool truncates = feature.max_length.has_value();
  const bool single_ids =
      feature.pooling ? input.offsets.empty() : !feature.padded() && !feature.inner_pooling;
  const std::size_t first = items.first_id(items.of_row(segment.first_row).first);
  const std::size_t end = items.first_id(items.of_row(segment.end_row - 1).second);
  if (single_ids && !truncates && !input.weights) return input.ids.subspan(first, end - first);

  auto* start = segment.starts.reset<std::uint32_t>(segment.num_bags + 1);
  *start = 0;
  const auto add_bag = [&](std::size_t ids) {
    start[1] = start[0] + static_cast<std::uint32_t>(ids);
    ++start;
  };
  for (std::size_t row = segment.first_row; row < segment.end_row; ++row) {
    const auto [first_item, end_item] = items.of_row(row);
    const std::size_t first_id = items.first_id(first_item);
    const std::size_t count = items.first_id(end_item) - first_id;
    if (truncates) append(input.ids.subspan(first_id, count), kept);
    if (input.weights) append(input.weights->subspan(first_id, count), segment.weights);
    if (feature.pooling) {
      add_bag(count);
      continue;
    }
    for (std::int64_t item = first_item; item < end_item; ++item) {
      add_bag(items.first_id(item + 1) - items.first_id(item));
    }
    if (!feature.padded()) continue;
    for (std::int64_t item = end_item - first_item; item < feature.max_length; ++item) add_bag(0);
  }
  const Pooling pooling = feature.pooling.value_or(feature.inner_pooling.value_or(Pooling::kSum));
  if (pooling != Pooling::kSum) set_divisors(pooling, segment);
  return truncates ? kept.as<std::int64_t>() : input.ids.subspan(first, end - first);
}

void fill(const FeatureLayout& layout, const FeatureInput& input, Segment& segment,
          const std::shared_ptr<BufferPool>& pool) {
  const FeatureLayout::Feature& feature = layout.features[segment.feature];
  Buffer kept(pool);
  std::span<const std::int64_t> ids = fill_bags(feature.config, input, segment, kept);
  if (const TableConfig& table = layout.tables[feature.table]; table.fixed_rows) {
    map_ids(table, ids, kept.reset<std::int64_t>(ids.size()));
    ids = kept.as<std::int64_t>();
  }
  if (layout.dedupes_on_device(feature.table)) return append(ids, segment.ids);
  auto* distinct = segment.ids.reset<std::int64_t>(ids.size());
  auto* indices = segment.indices.reset<std::uint32_t>(ids.size());
  const std::size_t count =
      are_small(ids) ? dedupe_small(ids, distinct, indices) : dedupe(ids, distinct, indices);
  segment.ids.resize(count * sizeof(std::int64_t));
}

// Among several workers, and on the GPU, occurrences are counted later.
bool is_counted(const FeatureLayout& layout, const Segment& segment) {
  return !layout.sharded && !layout.is_on_device(segment.table) &&
         needs_occurrences(layout.tables[segment.table]);
}

template <class T>
bool is_same_array(std::span<const T> a, std::span<const T> b) {
  return a.data() == b.data() && a.size() == b.size();
}

bool is_same_input(const FeatureInput& a, const FeatureInput& b) {
  const std::span<const float> none;
  return is_same_array(a.ids, b.ids) &&
         std::ranges::equal(a.offsets, b.offsets, is_same_array<std::int64_t>) &&
         is_same_array(a.weights.value_or(none), b.weights.value_or(none));
}

// Whether two features make the same distinct ids and bags of the same input.
bool route_alike(const FeatureLayout& layout, std::size_t a, std::size_t b) {
  const auto settings = [&](std::size_t index) {
    const FeatureConfig& config = layout.features[index].config;
    const std::size_t table = layout.features[index].table;
    return std::tuple(config.pooling, config.inner_pooling, config.max_length, config.ragged,
                      layout.tables[table].fixed_rows, layout.tables[table].id_mapping,
                      layout.dedupes_on_device(table));
  };
  return settings(a) == settings(b);
}

// Sets each segment's `original`, and returns for each segment those that repeat it.
std::vector<std::vector<Segment*>> find_repeats(std::span<const FeatureInput> inputs,
                                                Route& route) {
  std::vector<std::vector<Segment*>> repeats(route.segments.size());
  std::multimap<std::pair<const std::int64_t*, std::size_t>, std::size_t> originals;
  for (std::size_t index = 0; index < route.segments.size(); ++index) {
    Segment& segment = route.segments[index];
    const std::pair key(inputs[segment.feature].ids.data(), segment.first_row);
    const auto [first, end] = originals.equal_range(key);
    const auto same = std::find_if(first, end, [&](const auto& entry) {
      const std::size_t other = route.segments[entry.second].feature;
      return is_same_input(inputs[other], inputs[segment.feature]) &&
             route_alike(*route.layout, other, segment.feature);
    });
    if (same == end) {
      originals.emplace(key, index);
    } else {
      segment.original = &route.segments[same->second];
      repeats[same->second].push_back(&segment);
    }
  }
  return repeats;
}

void measure_sequence(const FeatureConfig& feature, const FeatureInput& input,
                      std::vector<std::int64_t>& offsets) {
  const Items items(feature, input);
  offsets.resize(rows_of(input) + 1);
  for (std::size_t row = 0; row + 1 < offsets.size(); ++row) {
    const auto [start, end] = items.of_row(row);
    offsets[row + 1] = offsets[row] + (end - start);
  }
}

void cut_segments(std::span<const FeatureInput> inputs, Route& route,
                  const std::shared_ptr<BufferPool>& pool) {
  std::size_t all_ids = 0;
  for (const FeatureInput& input : inputs) all_ids += input.ids.size();
  const std::size_t max_ids =
      std::clamp(all_ids / kSegmentsPerBatch, kMinSegmentIds, kMaxSegmentIds);
  const std::size_t task_ids = std::max(kMinTaskIds, all_ids / 64);
  std::size_t task_size = 0;
  route.segments.reserve(inputs.size());
  for (std::size_t feature = 0; feature < inputs.size(); ++feature) {
    const FeatureConfig& config = route.layout->features[feature].config;
    const auto first_bag = [&](std::size_t row) {
      if (config.pooling) return row;
      return config.padded() ? row * static_cast<std::size_t>(config.max_length.value_or(1))
                             : static_cast<std::size_t>(route.sequences[feature].offsets[row]);
    };
    const std::size_t size = std::max(inputs[feature].ids.size(), route.num_rows);
    const std::size_t parts = std::min(ceil_div(size, max_ids), route.num_rows);
    for (std::size_t part = 0; part < parts; ++part) {
      Segment& segment =
          route.segments.emplace_back(feature, route.layout->features[feature].table, pool);
      segment.first_row = route.num_rows * part / parts;
      segment.end_row = route.num_rows * (part + 1) / parts;
      segment.first_bag = first_bag(segment.first_row);
      segment.num_bags = first_bag(segment.end_row) - segment.first_bag;
      task_size += size / parts;
      if (task_size >= task_ids) {
        route.task_starts.push_back(route.segments.size());
        task_size = 0;
      }
    }
  }
  if (task_size > 0) route.task_starts.push_back(route.segments.size());
}

template <class T>
const T* data_or_null(const Buffer& buffer) {
  return buffer.empty() ? nullptr : buffer.as<T>().data();
}

}  // namespace

FeatureLayout::FeatureLayout(std::vector<TableConfig> table_configs,
                             std::vector<FeatureConfig> feature_configs, bool is_sharded)
    : tables(std::move(table_configs)), sharded(is_sharded) {
  std::vector<std::string> names;
  for (const TableConfig& table : tables) {
    headrace::validate(table);
    if (std::ranges::count(names, table.name) > 0) {
      throw ConfigError("two tables are named \"", table.name, "\".");
    }
    names.push_back(table.name);
  }
  for (FeatureConfig& config : feature_configs) {
    validate(config);
    const auto table =
        static_cast<std::size_t>(std::ranges::find(names, config.table) - names.begin());
    if (table == names.size()) {
      throw ConfigError("feature \"", config.name, "\" reads the table \"", config.table,
                        "\", which is not declared. ", suggest(config.table, names));
    }
    const auto dim = static_cast<std::size_t>(tables[table].dim);
    features.push_back({std::move(config), table, dim, packed_width});
    if (features.back().config.pooling) packed_width += dim;
  }
}

std::shared_ptr<const FeatureLayout> FeatureLayout::select(std::shared_ptr<const FeatureLayout> all,
                                                           std::span<const std::size_t> numbers) {
  std::vector<FeatureConfig> configs;
  for (const std::size_t number : numbers) configs.push_back(all->features.at(number).config);
  auto selected = std::make_shared<FeatureLayout>(all->tables, std::move(configs), all->sharded);
  selected->whole = std::move(all);
  return selected;
}

Segment::Segment(std::size_t feature_index, std::size_t table_index,
                 const std::shared_ptr<BufferPool>& pool)
    : feature(feature_index), table(table_index), ids(pool), indices(pool), rows(pool) {}

Bags Segment::bags() const {
  if (original != nullptr) return original->bags();
  return {num_bags, data_or_null<std::uint32_t>(indices), data_or_null<std::uint32_t>(starts),
          data_or_null<float>(weights), data_or_null<float>(divisors)};
}

void Segment::count_occurrences() {
  count_work(num_ids());
  const std::size_t distinct = num_distinct();
  auto* out = counts.reset<std::uint32_t>(distinct);
  std::fill_n(out, distinct, 0);
  const Buffer& occurrences = original == nullptr ? indices : original->indices;
  for (const std::uint32_t index : occurrences.as<std::uint32_t>()) ++out[index];
}

void Route::for_segments(int threads, const std::function<void(std::size_t)>& work) const {
  parallel_for(threads, task_starts.size() - 1, [&](std::size_t task) {
    for (std::size_t index = task_starts[task]; index < task_starts[task + 1]; ++index) work(index);
  });
}

std::size_t Route::count_vectors(std::size_t feature) const {
  const FeatureConfig& config = layout->features[feature].config;
  if (config.pooling) return num_rows;
  return config.padded() ? num_rows * static_cast<std::size_t>(config.max_length.value_or(1))
                         : static_cast<std::size_t>(sequences[feature].offsets.back());
}

void Route::for_outputs(const std::function<void(Output&, std::size_t)>& visit) {
  visit(packed, num_rows * layout->packed_width);
  for (std::size_t feature = 0; feature < sequences.size(); ++feature) {
    const FeatureLayout::Feature& resolved = layout->features[feature];
    if (!resolved.config.pooling)
      visit(sequences[feature].vectors, count_vectors(feature) * resolved.dim);
  }
}

std::shared_ptr<Route> make_route(std::shared_ptr<const FeatureLayout> layout,
                                  std::span<const FeatureInput> inputs, int threads,
                                  const std::shared_ptr<BufferPool>& pool) {
  const std::vector<FeatureLayout::Feature>& features = layout->features;
  if (inputs.size() != features.size()) {
    throw ConfigError("there are ", features.size(), " features, but ", inputs.size(), " inputs.");
  }
  auto route = std::make_shared<Route>();
  route->layout = std::move(layout);
  route->num_rows = inputs.empty() ? 0 : rows_of(inputs[0]);
  route->sequences.resize(inputs.size());
  for (std::size_t feature = 0; feature < inputs.size(); ++feature) {
    const FeatureConfig& config = features[feature].config;
    check(config, inputs[feature]);
    if (rows_of(inputs[feature]) != route->num_rows) {
      throw DataError("feature \"", config.name, "\" has ", rows_of(inputs[feature]),
                      " rows, but \"", features[0].config.name, "\" has ", route->num_rows, ".");
    }
    if (!config.pooling)
      measure_sequence(config, inputs[feature], route->sequences[feature].offsets);
  }
  cut_segments(inputs, *route, pool);
  const std::vector<std::vector<Segment*>> repeats = find_repeats(inputs, *route);
  route->for_segments(threads, [&](std::size_t index) {
    Segment& segment = route->segments[index];
    if (segment.original != nullptr) return;
    fill(*route->layout, inputs[segment.feature], segment, pool);
    if (is_counted(*route->layout, segment)) segment.count_occurrences();
    for (Segment* repeat : repeats[index]) {
      append<std::int64_t>(segment.ids.as<std::int64_t>(), repeat->ids);
      append<std::uint32_t>(segment.counts.as<std::uint32_t>(), repeat->counts);
      if (is_counted(*route->layout, *repeat) && repeat->counts.empty())
        repeat->count_occurrences();
    }
  });
  return route;
}

}  // namespace headrace
