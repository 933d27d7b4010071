#include "headrace/shard/detail/device_side.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/device/detail/device_table.h"

namespace headrace {
namespace {

using device::as;
using device::Block;
using device::Source;

// Libraries of the dense model are fastest on vectors that start on such a boundary.
constexpr std::size_t kAlignedFloats = 64;
// Each holds pinned memory.
constexpr std::size_t kMaxArrivingPasses = 8;

}  // namespace

DeviceSide::DeviceSide(Engine& engine, device::DeviceOptions options)
    : engine_(&engine),
      device_tables_(std::make_shared<device::Device>(std::move(options)), engine.tables()),
      pending_(device_tables_),
      outgoing_(device_tables_) {}

device::HotRows* DeviceSide::hot_rows(std::size_t table) const {
  const Table* on_host = engine_->host_table(table);
  return on_host == nullptr ? nullptr : static_cast<device::HotRows*>(on_host->cache());
}

void DeviceSide::move_to_device(Tables& tables) {
  Tables moved(tables.size());
  std::vector<std::unique_ptr<RowCache>> caches(tables.size());
  for (std::size_t i = 0; i < tables.size(); ++i) {
    auto& table = static_cast<Table&>(*tables[i]);
    if (engine_->layout().is_on_device(i)) {
      moved[i] = std::make_unique<device::DeviceTable>(table, engine_->seed(), device_tables_, i);
    } else if (table.config().on_device) {
      caches[i] = std::make_unique<device::HotRows>(table, device_tables_, i);
    }
  }
  for (std::size_t i = 0; i < tables.size(); ++i) {
    static_cast<Table&>(*tables[i]).set_cache(std::move(caches[i]));
    if (moved[i]) tables[i] = std::move(moved[i]);
  }
}

void DeviceSide::replace(Tables& tables, Tables others) {
  Tables copies(tables.size());
  for (std::size_t i = 0; i < tables.size(); ++i) {
    if (hot_rows(i) != nullptr) hot_rows(i)->write_back_all();
    if (engine_->layout().is_on_device(i))
      copies[i] = static_cast<device::DeviceTable&>(*tables[i]).copy(false);
  }
  // The old tables fit again, unless another process takes their memory meanwhile.
  const auto put_back = [&] {
    device_tables_.clear();
    for (std::size_t i = 0; i < tables.size(); ++i) {
      if (copies[i])
        tables[i] = std::make_unique<device::DeviceTable>(static_cast<Table&>(*copies[i]),
                                                          engine_->seed(), device_tables_, i);
      if (hot_rows(i) != nullptr)
        engine_->host_table(i)->set_cache(
            std::make_unique<device::HotRows>(*engine_->host_table(i), device_tables_, i));
    }
  };
  device_tables_.clear();
  try {
    move_to_device(others);
  } catch (...) {
    put_back();
    throw;
  }
  tables = std::move(others);
}

void DeviceSide::use_stream(std::optional<Stream> stream) const {
  if (stream) gpu().use_stream(static_cast<std::uintptr_t>(*stream));
}

void DeviceSide::drop_forgotten() const {
  for (std::size_t table = 0; table < device_tables_.num_tables(); ++table) {
    if (device::HotRows* hot = hot_rows(table)) hot->drop_forgotten();
  }
}

void DeviceSide::start_lookup(std::optional<Stream> stream) {
  use_stream(stream);
  drop_forgotten();
  if (!pending_.empty() || !arriving_.empty() || !engine_->pending().empty()) return;
  for (std::size_t table = 0; table < device_tables_.num_tables(); ++table) {
    if (device::HotRows* hot = hot_rows(table)) hot->rebalance();
  }
}

Source DeviceSide::source_for(std::size_t table) const {
  const AnyTable& any_table = *engine_->tables()[table];
  Source source{.table = engine_->host_table(table)};
  if (source.table != nullptr) source.kind = Source::Kind::kMixed;
  source.segment.table = static_cast<device::U32>(table);
  source.segment.dim = static_cast<device::U32>(any_table.format().dim);
  source.segment.precision = any_table.format().precision;
  source.segment.is_lazy = any_table.is_lazy();
  source.segment.proximal = any_table.proximal();
  source.segment.learns = !any_table.config().frozen;
  return source;
}

device::DeviceLookup DeviceSide::queue(std::span<const Source> sources, bool training) {
  std::vector<std::size_t> occurrences(device_tables_.num_tables());
  for (const Source& source : sources) {
    if (source.kind == Source::Kind::kOnDevice && training)
      occurrences[source.segment.table] += source.num_occurrences;
    device::HotRows* hot =
        source.kind == Source::Kind::kMixed ? hot_rows(source.segment.table) : nullptr;
    if (hot != nullptr) hot->note(source.ids, source.rows);
  }
  for (const auto phase : {&device::DeviceTable::reserve, &device::DeviceTable::expect}) {
    for (std::size_t table = 0; table < occurrences.size(); ++table) {
      if (occurrences[table] > 0)
        (static_cast<device::DeviceTable&>(*engine_->tables()[table]).*phase)(occurrences[table]);
    }
  }
  return {device_tables_, sources, training ? std::optional(engine_->steps()) : std::nullopt,
          engine_->threads()};
}

void DeviceSide::pool_served(Route& route, bool stays_on_device) {
  std::vector<Source> sources;
  sources.reserve(route.segments.size());
  for (const Segment& segment : route.segments) {
    Source& source = sources.emplace_back(source_for(segment.table));
    source.rows = segment.rows.as<RowNumber>();
    if (source.table != nullptr && source.table->cache() == nullptr)
      source.kind = Source::Kind::kSent;
  }
  pool(route, std::move(sources), stays_on_device);
}

void DeviceSide::pool(Route& route, std::vector<Source> sources, bool stays_on_device) {
  std::size_t total = 0;
  route.for_outputs(
      [&](Route::Output&, std::size_t floats) { total += round_up(floats, kAlignedFloats); });
  Block vectors = stays_on_device ? gpu().lend(total * sizeof(float)) : gpu().scratch<float>(total);
  auto* next = as<float>(vectors);
  route.for_outputs([&](Route::Output& output, std::size_t floats) {
    output.data = std::exchange(next, next + round_up(floats, kAlignedFloats));
  });

  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Segment& segment = route.segments[i];
    const Vectors out = vectors_of(route, segment.feature);
    Source& source = sources[i];
    source.ids = segment.ids.as<std::int64_t>();
    source.num_occurrences = segment.num_ids();
    source.bags = segment.bags();
    source.segment.out = reinterpret_cast<std::byte*>(out.data + segment.first_bag * out.stride);
    source.segment.out_stride = out.stride * sizeof(float);
    source.segment.counts_unknown = source.kind != Source::Kind::kSent;
    engine_->tables()[source.segment.table]->count_lookups(
        source.num_occurrences, source.segment.counts_unknown ? 0 : count_unknown(segment));
  }
  route.device = std::make_shared<DeviceRoute>(queue(sources, route.training),
                                               stays_on_device ? vectors : nullptr);
  if (stays_on_device) return gpu().hand_over();

  const device::Download download = gpu().download(vectors.get(), total * sizeof(float));
  route.for_outputs([&](Route::Output& output, std::size_t floats) {
    const float* from = download.get<float>() + (output.data - as<float>(vectors));
    output.memory = Buffer(engine_->buffers());
    output.data = output.memory.reset<float>(floats);
    std::copy_n(from, floats, output.data);
  });
}

Block DeviceSide::upload(const Route& route, std::vector<FeatureGradient>& gradients) const {
  const auto floats_of = [&](std::size_t feature) {
    return gradients[feature].data == nullptr
               ? 0
               : route.count_vectors(feature) * route.layout->features[feature].dim;
  };
  std::size_t total = 0;
  for (std::size_t feature = 0; feature < gradients.size(); ++feature) total += floats_of(feature);
  Block sent = gpu().scratch<float>(total);
  const Block staged = gpu().pinned(total * sizeof(float));
  std::size_t start = 0;
  for (std::size_t feature = 0; feature < gradients.size(); ++feature) {
    const auto [data, stride] = gradients[feature];
    const std::size_t dim = route.layout->features[feature].dim;
    const std::size_t floats = floats_of(feature);
    for (std::size_t row = 0; row * dim < floats; ++row)
      std::copy_n(data + row * stride, dim, as<float>(staged) + start + row * dim);
    if (data != nullptr) gradients[feature] = {as<float>(sent) + start, dim};
    start += floats;
  }
  gpu().send(sent.get(), staged, total * sizeof(float));
  return sent;
}

// The host takes the sums of all ids, or of a table with hot rows those of the others.
Gradient DeviceSide::plan_copies(const Route& route, const Segment& segment,
                                 device::Sink& sink) const {
  Gradient gradient = engine_->start_gradient(route, segment);
  const device::HotRows* hot = hot_rows(gradient.table);
  if (hot == nullptr) {
    sink.copies = gradient.size();
    return gradient;
  }
  const std::span ids = gradient.ids.as<std::int64_t>();
  const std::span rows = gradient.rows.as<RowNumber>();
  sink.copy_numbers.resize(ids.size(), kNoRow);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (rows[i] == kNoRow || hot->holds(rows[i])) continue;
    ids[sink.copies] = ids[i];
    rows[sink.copies] = rows[i];
    sink.copy_numbers[i] = static_cast<device::U32>(sink.copies++);
  }
  gradient.ids.resize(sink.copies * sizeof(std::int64_t));
  gradient.rows.resize(sink.copies * sizeof(RowNumber));
  gradient.values.resize(sink.copies * gradient.dim * sizeof(float));
  return gradient;
}

void DeviceSide::backward(const Route& route, std::span<const FeatureGradient> gradients,
                          std::optional<Stream> stream) {
  use_stream(stream);
  drop_forgotten();
  std::vector<FeatureGradient> given(gradients.begin(), gradients.end());
  const Block uploaded = stream ? nullptr : upload(route, given);
  std::vector<device::Sink> sinks(route.segments.size());
  std::vector<Gradient> copied(sinks.size());
  route.for_segments(engine_->threads(), [&](std::size_t i) {
    const Segment& segment = route.segments[i];
    const std::size_t table = segment.table;
    const auto [data, stride] = given[segment.feature];
    if (data == nullptr || segment.ids.empty() || route.layout->tables[table].frozen) return;
    sinks[i] = {data + segment.first_bag * stride, stride};
    if (!route.layout->sharded && engine_->host_table(table) != nullptr)
      copied[i] = plan_copies(route, segment, sinks[i]);
  });
  device::Download download = route.device->lookup.reduce(device_tables_, sinks, produced());
  if (stream) gpu().hand_over();

  if (std::ranges::all_of(copied, [](const Gradient& each) { return each.size() == 0; })) return;
  arriving_.push_back({std::move(copied), std::move(download)});
  if (arriving_.size() > kMaxArrivingPasses) receive();
}

void DeviceSide::receive() {
  for (Arriving& pass : std::exchange(arriving_, {})) {
    std::vector<std::size_t> starts{0};
    for (const Gradient& gradient : pass.gradients)
      starts.push_back(starts.back() + gradient.size() * gradient.dim);
    const auto* sums = pass.download.get<float>();
    parallel_for(engine_->threads(), pass.gradients.size(), [&](std::size_t i) {
      Gradient& gradient = pass.gradients[i];
      std::copy(sums + starts[i], sums + starts[i + 1], gradient.values.as<float>().data());
      gradient.drop_missing_and_measure();
    });
    engine_->pending().add(std::move(pass.gradients));
  }
}

void DeviceSide::zero_grad() {
  pending_.clear();
  outgoing_.clear();
  arriving_.clear();
}

}  // namespace headrace
