#include "headrace/shard/detail/engine.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <unordered_set>
#include <utility>

#include "headrace/base/detail/buffer_pool.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/near_names.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/embedding/detail/admission.h"
#include "headrace/shard/detail/device_side.h"

namespace headrace {
namespace {

// A replicated table's gradient counts towards the norm on the first worker only.
std::vector<bool> counted_tables(const FeatureLayout& layout, Shard shard) {
  std::vector<bool> counted;
  counted.reserve(layout.tables.size());
  for (const TableConfig& table : layout.tables)
    counted.push_back(shard.rank == 0 || !table.replicated);
  return counted;
}

// For each table: the one whose segments its own repeat, one for one, or else itself.
std::vector<std::size_t> find_leaders(const Route& route) {
  struct Seen {
    std::size_t segments = 0;
    std::size_t repeats = 0;
    std::size_t leader = 0;
    const Segment* last = nullptr;
  };
  std::vector<Seen> tables(route.layout->tables.size());
  for (const Segment& segment : route.segments) {
    Seen& seen = tables[segment.table];
    ++seen.segments;
    if (segment.original == nullptr) continue;
    const std::size_t leader = segment.original->table;
    if (seen.last != nullptr && (leader != seen.leader || segment.original <= seen.last)) continue;
    seen = {seen.segments, seen.repeats + 1, leader, segment.original};
  }
  std::vector<std::size_t> leaders;
  for (const Seen& seen : tables) {
    const bool follows = seen.repeats > 0 && seen.repeats == seen.segments &&
                         seen.repeats == tables[seen.leader].segments;
    leaders.push_back(follows ? seen.leader : leaders.size());
  }
  return leaders;
}

// After rows were removed, finds the ids again. One that had no row still takes no gradient.
void find_again(const Table& table, Gradient& gradient) {
  const std::span<RowNumber> rows = gradient.rows.as<RowNumber>();
  std::vector<RowNumber> now(rows.size());
  table.find(gradient.ids.as<std::int64_t>(), now);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] != kNoRow) rows[i] = now[i];
  }
}

}  // namespace

std::size_t count_unknown(const Segment& segment) {
  if (segment.missing == 0) return 0;
  const auto rows = segment.rows.as<RowNumber>();
  const auto counts = segment.counts.as<std::uint32_t>();
  std::size_t unknown = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) unknown += rows[i] == kNoRow ? counts[i] : 0;
  return unknown;
}

Engine::Engine(std::vector<TableConfig> tables, std::vector<FeatureConfig> features,
               EmbeddingsOptions options)
    : layout_(std::make_shared<const FeatureLayout>(std::move(tables), std::move(features),
                                                    options.workers > 1)),
      seed_(options.seed),
      threads_(resolve_threads(options.threads)),
      shard_{static_cast<std::size_t>(options.rank), static_cast<std::size_t>(options.workers)},
      pool_(std::make_shared<BufferPool>()),
      gpu_(options.gpu),
      allocator_(std::move(options.allocator)),
      pending_(counted_tables(*layout_, shard_), threads_, pool_),
      outgoing_(counted_tables(*layout_, {}), threads_, pool_) {
  if (options.rank < 0 || options.rank >= options.workers)
    throw ConfigError("there is no worker ", options.rank, " among ", options.workers, ".");
  active_isa();
  for (const TableConfig& config : layout_->tables) {
    table_numbers_.emplace(config.name, tables_.size());
    tables_.push_back(std::make_unique<Table>(config, seed_));
  }
  if (std::ranges::none_of(layout_->tables, &TableConfig::on_device)) return;
  use_device();
  device_->move_to_device(tables_);
}

Engine::~Engine() { pool_->close(); }

void Engine::use_device() {
  if (!device_) use_device(gpu_, allocator_);
}

void Engine::use_device(int gpu, std::shared_ptr<device::Allocator> allocator) {
  if (device_ && gpu != gpu_)
    throw ConfigError("these tables work with GPU ", gpu_, ", so their layer cannot be on GPU ",
                      gpu, ".");
  if (device_) return;
  if (!outgoing_.empty())
    throw ConfigError("tables cannot start to use a GPU in the middle of a step.");
  device_ = std::make_unique<DeviceSide>(*this, device::DeviceOptions{gpu, std::move(allocator)});
  gpu_ = gpu;
}

Engine::SharedLock Engine::lock_shared() const {
  fork_guard_.check("Embeddings");
  std::shared_lock lock(mutex_);
  return {std::move(lock),
          device_ ? std::unique_lock(device_mutex_) : std::unique_lock<std::mutex>()};
}

std::unique_lock<std::shared_mutex> Engine::lock_exclusive() {
  fork_guard_.check("Embeddings");
  return std::unique_lock(mutex_);
}

std::size_t Engine::table_number(std::string_view name) const {
  const auto found = table_numbers_.find(name);
  if (found != table_numbers_.end()) return found->second;
  std::vector<std::string> names;
  for (const TableConfig& config : layout_->tables) names.push_back(config.name);
  throw ConfigError("there is no table \"", name, "\". ", suggest(name, names));
}

TableStats Engine::stats(std::string_view name) const {
  TableStats stats = table(name).stats();
  if (device_)
    stats.ids_unknown +=
        static_cast<std::int64_t>(device_->device_tables().counters(table_number(name)).unknown);
  return stats;
}

std::shared_ptr<Route> Engine::route(std::span<const FeatureInput> inputs,
                                     std::shared_ptr<const FeatureLayout> selected) const {
  fork_guard_.check("Embeddings");
  if (!selected) selected = layout_;
  return make_route(std::move(selected), inputs, threads_, pool_);
}

void Engine::look_up(Route& route, Mode mode, std::optional<Stream> stream) {
  if (!owns(route) || shard_.workers > 1)
    throw ConfigError("this batch was routed for other tables.");
  route.training = mode == Mode::kTraining;
  if (route.training) share_indices(route);
  route.generation = generation_;
  if (device_) device_->start_lookup(stream);
  serve(route);
  if (device_) {
    device_->pool_served(route, stream.has_value());
  } else {
    pool(route);
  }
}

void Engine::share_indices(const Route& route) {
  if (route.segments.empty()) return;
  const std::vector<std::size_t> leaders = find_leaders(route);
  std::unordered_set<const Table*> read;
  if (route.layout->whole) {
    for (const Segment& segment : route.segments) read.insert(table_of(segment));
  }
  // Following renumbers rows, and waiting gradients hold row numbers.
  if (device_ && !has_compared_tables_) device_->receive();
  const bool compares = !has_compared_tables_ && pending_.empty();
  for (std::size_t number = 0; number < leaders.size(); ++number) {
    Table* table = host_table(number);
    Table* leader = host_table(leaders[number]);
    if (table == nullptr) continue;
    // A lookup of other features leaves a table and its leader as alike as they were.
    if (route.layout->whole && !read.contains(table) && !read.contains(table->leader())) continue;
    if (table->leader() != nullptr && table->leader() != leader) table->separate();
    if (compares && leader != nullptr && leader != table) table->follow(*leader);
  }
  if (!compares) return;
  has_compared_tables_ = true;
  ++generation_;
}

bool Engine::follows_original(const Segment& segment) const {
  const Table* table = table_of(segment);
  return segment.original != nullptr && table != nullptr && table->leader() != nullptr &&
         table->leader() == table_of(*segment.original);
}

void Engine::serve(Route& route) {
  const int threads = route.useful_threads(threads_);
  std::vector<std::size_t> sizes;
  for (Segment& segment : route.segments) {
    const bool is_on_host = table_of(segment) != nullptr;
    if (is_on_host) segment.rows.reset<RowNumber>(segment.num_distinct());
    sizes.push_back(is_on_host && !follows_original(segment) ? segment.num_distinct() : 0);
  }
  parallel_ranges(threads, sizes, [&](std::size_t index, std::size_t first, std::size_t end) {
    Segment& segment = route.segments[index];
    const auto rows = segment.rows.as<RowNumber>().subspan(first, end - first);
    table_of(segment)->find(segment.ids.as<std::int64_t>().subspan(first, rows.size()), rows);
    std::atomic_ref(segment.missing) += static_cast<std::size_t>(std::ranges::count(rows, kNoRow));
  });
  if (route.training) admit(route);

  std::vector<Segment*> uncounted;
  for (Segment& segment : route.segments) {
    if (follows_original(segment)) {
      std::ranges::copy(segment.original->rows.as<RowNumber>(),
                        segment.rows.as<RowNumber>().begin());
      segment.missing = segment.original->missing;
    }
    if (segment.missing > 0 && segment.counts.empty()) uncounted.push_back(&segment);
  }
  parallel_for(threads, uncounted.size(),
               [&](std::size_t i) { uncounted[i]->count_occurrences(); });
}

void Engine::admit(Route& route) {
  std::vector<TableRequests> tables(tables_.size());
  for (Segment& segment : route.segments) {
    Table* table = table_of(segment);
    if (table == nullptr || table->config().frozen || table->leader() != nullptr ||
        (segment.missing == 0 && !table->keeps_ages()))
      continue;
    TableRequests& asked = tables[segment.table];
    asked.table = table;
    asked.requests.push_back({segment.ids.as<std::int64_t>(), segment.counts.as<std::uint32_t>(),
                              segment.rows.as<RowNumber>(), segment.missing});
    if (table->config().admit_after == 1) segment.missing = 0;
  }
  std::erase_if(tables, [](const TableRequests& asked) { return asked.requests.empty(); });
  admit_all(tables, steps_, route.useful_threads(threads_));
}

void Engine::pool(Route& route, const std::function<void(Segment&, float*)>& gather) const {
  const auto gather_range = [&](Segment& segment, std::size_t first, std::size_t end, float* out) {
    const Table& table = *table_of(segment);
    if (gather) {
      gather(segment, out);
    } else {
      table.gather(segment.rows.as<RowNumber>().subspan(first, end - first), !route.training, out);
    }
    if (first == 0) table.count_lookups(segment.num_ids(), count_unknown(segment));
  };
  pool_route(route, {gather_range, static_cast<bool>(gather)}, threads_, pool_);
}

Gradient Engine::start_gradient(const Route& route, const Segment& segment) const {
  const FeatureLayout::Feature& feature = route.layout->features[segment.feature];
  const auto ids = segment.ids.as<std::int64_t>();
  Gradient gradient(feature.table, feature.dim, pool_);
  std::ranges::copy(ids, gradient.ids.reset<std::int64_t>(ids.size()));
  std::ranges::copy(segment.rows.as<RowNumber>(), gradient.rows.reset<RowNumber>(ids.size()));
  gradient.values.reset<float>(ids.size() * feature.dim);
  if (shard_.workers == 1 && route.generation != generation_)
    find_again(*table_of(segment), gradient);
  return gradient;
}

void Engine::backward(const Route& route, std::span<const FeatureGradient> gradients,
                      std::optional<Stream> stream) {
  if (!owns(route)) throw ConfigError("this lookup was made by other Embeddings.");
  if (!route.training) throw ConfigError("a lookup with training=False takes no gradient.");
  if (gradients.size() != route.layout->features.size()) {
    throw ConfigError("there are ", route.layout->features.size(), " features, but ",
                      gradients.size(), " gradients.");
  }
  if (route.device) return device_->backward(route, gradients, stream);
  if (device_ && (stream || shard_.workers > 1))
    throw ConfigError("this lookup was made before the tables used a GPU.");
  if (stream) throw ConfigError("this lookup was not made on a GPU.");
  const auto start = [&](const Segment& segment) {
    const bool learns = gradients[segment.feature].data != nullptr && !segment.ids.empty() &&
                        !table_of(segment)->config().frozen;
    return learns ? start_gradient(route, segment) : Gradient();
  };
  if (device_) device_->receive();
  produced().add(unpool_route(route, gradients, start, threads_));
}

bool Engine::gradients_are_finite() const {
  if (device_) device_->receive();
  return std::isfinite((shard_.workers > 1 ? outgoing_ : pending_).squared_norm()) &&
         (!device_ || device_->produced().are_finite());
}

double Engine::merge(const Clipping& clipping) {
  if (!device_) return pending_.clip(clipping);
  device_->pending().merge_and_clip(
      {.scale = static_cast<float>(clipping.scale),
       .value = static_cast<float>(clipping.clipvalue.value_or(INFINITY)),
       .row_norm = clipping.row_clipnorm.value_or(INFINITY)});
  // In this order, one wait brings both.
  const std::vector<double> squares = device_->pending().squares_by_table();
  device_->receive();
  double total = pending_.clip(clipping);
  for (std::size_t table = 0; table < squares.size(); ++table) {
    if (pending_.counts(table) || !std::isfinite(squares[table])) total += squares[table];
  }
  return total;
}

std::vector<double> Engine::squares_by_table() {
  if (device_) device_->receive();
  std::vector<double> squares = pending_.squares_by_table();
  const std::vector<double> more =
      device_ ? device_->pending().squares_by_table() : std::vector<double>();
  for (std::size_t table = 0; table < more.size(); ++table)
    squares[table] += pending_.counts(table) ? more[table] : 0;
  return squares;
}

void Engine::scale_gradients(std::span<const double> factors) {
  if (device_) device_->receive();
  pending_.scale(factors);
  if (!device_) return;
  const std::vector<float> floats(factors.begin(), factors.end());
  const device::Block sent = device_->device_tables().device().upload<float>(floats);
  device_->pending().merge_and_clip({.factors = device::as<float>(sent)});
}

void Engine::zero_grad() {
  pending_.clear();
  outgoing_.clear();
  if (device_) device_->zero_grad();
}

void Engine::apply(double scale) {
  if (steps_ >= UINT32_MAX)
    throw CapacityError("tables cannot count more than ", steps_, " steps.");
  const UpdateStep step{steps_ + 1, static_cast<float>(scale)};
  if (device_) {
    device_->receive();
    device_->pending().apply(tables_, step);
  }
  pending_.merge();
  pending_.for_ranges([&](Gradient& gradient, std::size_t first, std::size_t end) {
    host_table(gradient.table)
        ->update(gradient.ids.as<std::int64_t>().subspan(first, end - first),
                 gradient.rows.as<RowNumber>().subspan(first, end - first),
                 gradient.values.as<float>().data() + first * gradient.dim, step);
  });
  pending_.clear();

  const std::int64_t finished = steps_++;
  std::vector<AnyTable*> bounded;
  for (std::size_t number = 0; number < tables_.size(); ++number) {
    AnyTable& table = *tables_[number];
    table.set_run_steps(table.run_steps() + 1);
    const bool follows = host_table(number) != nullptr && host_table(number)->leader() != nullptr;
    if (!follows && table.needs_eviction(finished)) bounded.push_back(&table);
  }
  if (bounded.empty()) return;
  ++generation_;
  const bool take_turns =
      std::ranges::any_of(bounded, [](const AnyTable* table) { return table->config().on_device; });
  parallel_for(take_turns ? 1 : threads_, bounded.size(), [&](std::size_t i) {
    if (shard_of(*bounded[i]).workers > 1) {
      bounded[i]->expire(finished);
    } else {
      bounded[i]->evict(finished);
    }
  });
}

std::size_t Engine::erase(AnyTable& table, std::span<const std::int64_t> ids) {
  if (device_) device_->receive();
  ++generation_;
  const std::size_t erased = table.erase(ids);
  pending_.for_each([&](Gradient& gradient) {
    if (tables_[gradient.table].get() != &table) return;
    find_again(*host_table(gradient.table), gradient);
    gradient.drop_missing_and_measure();
  });
  if (device_) {
    device_->drop_forgotten();
    device_->pending().merge_and_clip();
  }
  return erased;
}

void Engine::replace(std::vector<std::unique_ptr<Table>> tables, std::int64_t steps) {
  ++generation_;
  has_compared_tables_ = false;
  zero_grad();
  std::vector<std::unique_ptr<AnyTable>> others(std::move_iterator(tables.begin()),
                                                std::move_iterator(tables.end()));
  if (device_) {
    device_->replace(tables_, std::move(others));
  } else {
    tables_ = std::move(others);
  }
  steps_ = steps;
}

}  // namespace headrace
