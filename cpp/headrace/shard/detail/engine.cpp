#include "headrace/shard/detail/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "headrace/base/detail/buffer_pool.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/near_names.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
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

// Calls `work(segment, first vector, bags)` until all bags of a tile have had their turn.
template <class Work>
void in_turns(const Route& route, std::size_t first, std::size_t end, const Work& work) {
  constexpr std::size_t kTurnBags = 256;
  const std::size_t bags = route.segments[first].num_bags;
  const std::size_t turn = end - first > 1 ? kTurnBags : bags;
  for (std::size_t bag = 0; bag < bags; bag += turn) {
    for (std::size_t index = first; index < end; ++index) {
      const Segment& segment = route.segments[index];
      if (bag == 0) count_work(segment.num_ids());
      work(index, segment.first_bag + bag, segment.bags(bag, turn));
    }
  }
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

Vectors vectors_of(Route& route, std::size_t feature) {
  const FeatureLayout::Feature& resolved = route.layout->features.at(feature);
  const std::size_t count = route.count_vectors(feature);
  if (resolved.config.pooling) {
    return {route.packed.data + (count > 0 ? resolved.column : 0), count, resolved.dim,
            route.layout->packed_width};
  }
  return {route.sequences[feature].vectors.data, count, resolved.dim, resolved.dim};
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

std::shared_ptr<Route> Engine::route(std::span<const FeatureInput> inputs) const {
  fork_guard_.check("Embeddings");
  return make_route(layout_, inputs, threads_, pool_);
}

void Engine::look_up(Route& route, Mode mode, std::optional<Stream> stream) {
  if (route.layout != layout_ || shard_.workers > 1)
    throw ConfigError("this batch was routed for other tables.");
  route.training = mode == Mode::kTraining;
  route.generation = generation_;
  if (device_) device_->start_lookup(stream);
  serve(route);
  if (device_) {
    device_->pool_served(route, stream.has_value());
  } else {
    pool(route);
  }
}

void Engine::serve(Route& route) {
  route.for_segments(threads_, [&](std::size_t index) {
    Segment& segment = route.segments[index];
    if (table_of(segment) == nullptr) return;
    const Table& table = *table_of(segment);
    const auto ids = segment.ids.as<std::int64_t>();
    const std::span rows(segment.rows.reset<RowNumber>(ids.size()), ids.size());
    table.find(ids, rows);
    segment.missing = static_cast<std::size_t>(std::ranges::count(rows, kNoRow));
    if (segment.missing > 0 || (route.training && table.keeps_counts()))
      segment.count_occurrences();
  });
  if (route.training) admit(route);
}

void Engine::admit(Route& route) {
  std::vector<std::pair<std::size_t, Segment*>> waiting;
  for (Segment& segment : route.segments) {
    const Table* table = table_of(segment);
    if (table == nullptr || (segment.missing == 0 && !table->keeps_ages())) continue;
    waiting.emplace_back(layout_->features[segment.feature].table, &segment);
  }
  std::ranges::sort(waiting);
  std::vector<Table::Request> requests;
  std::vector<std::size_t> starts;
  for (const auto& [table, segment] : waiting) {
    if (starts.empty() || waiting[starts.back()].first != table) starts.push_back(requests.size());
    requests.push_back({segment->ids.as<std::int64_t>(), segment->counts.as<std::uint32_t>(),
                        segment->rows.as<RowNumber>(), segment->missing});
  }
  starts.push_back(requests.size());
  parallel_for(route.task_starts.size() > 2 ? threads_ : 1, starts.size() - 1, [&](std::size_t i) {
    host_table(waiting[starts[i]].first)
        ->admit(std::span(requests).subspan(starts[i], starts[i + 1] - starts[i]), steps_);
  });
}

void Engine::pool(Route& route, const std::function<void(Segment&, float*)>& gather) const {
  route.for_outputs([this](Route::Output& output, std::size_t floats) {
    output.memory = Buffer(pool_);
    output.data = output.memory.reset<float>(floats);
  });
  route.for_tiles(threads_, [&](std::size_t first, std::size_t end) {
    std::vector<Buffer> gathered;
    for (Segment& segment : std::span(route.segments).subspan(first, end - first)) {
      const Table& table = *table_of(segment);
      auto* weights = gathered.emplace_back(pool_).reset<float>(
          segment.ids.as<std::int64_t>().size() * table.format().dim);
      if (gather) {
        gather(segment, weights);
      } else {
        table.gather(segment.rows.as<RowNumber>(), !route.training, weights);
      }
      table.count_lookups(segment.num_ids(), count_unknown(segment));
    }
    in_turns(route, first, end, [&](std::size_t index, std::size_t bag, const Bags& bags) {
      const Vectors out = vectors_of(route, route.segments[index].feature);
      headrace::pool(bags, gathered[index - first].as<float>().data(), out.dim,
                     out.data + bag * out.stride, out.stride, out.count * out.stride);
    });
  });
}

Gradient Engine::start_gradient(const Route& route, const Segment& segment) const {
  const FeatureLayout::Feature& feature = layout_->features[segment.feature];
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
  if (route.layout != layout_) throw ConfigError("this lookup was made by other Embeddings.");
  if (!route.training) throw ConfigError("a lookup with training=False takes no gradient.");
  if (gradients.size() != layout_->features.size()) {
    throw ConfigError("there are ", layout_->features.size(), " features, but ", gradients.size(),
                      " gradients.");
  }
  if (route.device) return device_->backward(route, gradients, stream);
  if (device_ && (stream || shard_.workers > 1))
    throw ConfigError("this lookup was made before the tables used a GPU.");
  if (stream) throw ConfigError("this lookup was not made on a GPU.");
  std::vector<Gradient> reduced(route.segments.size());
  route.for_tiles(threads_, [&](std::size_t first, std::size_t end) {
    for (std::size_t index = first; index < end; ++index) {
      const Segment& segment = route.segments[index];
      if (gradients[segment.feature].data == nullptr || segment.ids.empty() ||
          table_of(segment)->config().frozen)
        continue;
      reduced[index] = start_gradient(route, segment);
      std::ranges::fill(reduced[index].values.as<float>(), 0.0F);
    }
    in_turns(route, first, end, [&](std::size_t index, std::size_t bag, const Bags& bags) {
      const auto [data, stride] = gradients[route.segments[index].feature];
      Gradient& gradient = reduced[index];
      if (gradient.size() > 0)
        unpool(bags, data + bag * stride, stride, gradient.dim, gradient.values.as<float>().data());
    });
    for (std::size_t index = first; index < end; ++index) reduced[index].drop_missing_and_measure();
  });
  produced().add(std::move(reduced));
}

bool Engine::gradients_are_finite() const {
  return std::isfinite((shard_.workers > 1 ? outgoing_ : pending_).squared_norm()) &&
         (!device_ || device_->produced().are_finite());
}

double Engine::merge(const Clipping& clipping) {
  if (!device_) return pending_.clip(clipping);
  device_->pending().merge_and_clip(
      {.scale = static_cast<float>(clipping.scale),
       .value = static_cast<float>(clipping.clipvalue.value_or(INFINITY)),
       .row_norm = clipping.row_clipnorm.value_or(INFINITY)});
  double total = pending_.clip(clipping);
  const std::vector<double> squares = device_->pending().squares_by_table();
  for (std::size_t table = 0; table < squares.size(); ++table) {
    if (pending_.counts(table) || !std::isfinite(squares[table])) total += squares[table];
  }
  return total;
}

std::vector<double> Engine::squares_by_table() {
  std::vector<double> squares = pending_.squares_by_table();
  const std::vector<double> more =
      device_ ? device_->pending().squares_by_table() : std::vector<double>();
  for (std::size_t table = 0; table < more.size(); ++table)
    squares[table] += pending_.counts(table) ? more[table] : 0;
  return squares;
}

void Engine::scale_gradients(std::span<const double> factors) {
  pending_.scale(factors);
  if (!device_) return;
  const std::vector<float> floats(factors.begin(), factors.end());
  const device::Block sent = device_->device_tables().device().upload<float>(floats);
  device_->pending().merge_and_clip({.factors = device::as<float>(sent)});
}

void Engine::zero_grad() {
  pending_.clear();
  outgoing_.clear();
  if (!device_) return;
  device_->pending().clear();
  device_->produced().clear();
}

void Engine::apply(double scale) {
  if (steps_ >= UINT32_MAX)
    throw CapacityError("tables cannot count more than ", steps_, " steps.");
  const UpdateStep step{steps_ + 1, static_cast<float>(scale)};
  if (device_) device_->pending().apply(tables_, step);
  pending_.merge();
  pending_.for_each([&](Gradient& gradient) {
    host_table(gradient.table)
        ->update(gradient.ids.as<std::int64_t>(), gradient.rows.as<RowNumber>(),
                 gradient.values.as<float>().data(), step);
  });
  pending_.clear();

  const std::int64_t finished = steps_++;
  std::vector<AnyTable*> bounded;
  for (const auto& table : tables_) {
    table->set_run_steps(table->run_steps() + 1);
    if (table->needs_eviction(finished)) bounded.push_back(table.get());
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
