// The exchange when rows and gradients stay in a GPU's memory.

#include <algorithm>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/shard/detail/device_side.h"
#include "headrace/shard/detail/exchange.h"

namespace headrace {

using device::as;
using device::Block;
using device::Source;
using device::U32;

DeviceSide& Exchange::device_side(Stream stream) const {
  if (engine_->device() == nullptr) throw ConfigError("these tables use no GPU.");
  engine_->device()->use_stream(stream);
  return *engine_->device();
}

// Each worker's request of each table is a segment whose bags are single ids.
DeviceSendBuffers Exchange::serve(ReceiveBuffers requests, Mode mode, Stream stream) {
  const MessageLayout asked = MessageLayout::read(request_format(), requests);
  const MessageLayout layout = answer_layout(asked.counts());
  const auto lock = engine_->lock_exclusive();
  DeviceSide& side = device_side(stream);
  side.start_lookup(stream);
  std::vector<std::vector<std::vector<RowNumber>>> rows(num_tables());
  parallel_for(engine_->threads(), num_tables(), [&](std::size_t table) {
    if (engine_->host_table(table) != nullptr) rows[table] = admit(table, asked, requests, mode);
  });
  DeviceSendBuffers answers{side.gpu().lend(layout.bytes()), layout.sizes()};
  std::vector<Source> sources;
  for (std::size_t table = 0; table < num_tables(); ++table) {
    for (std::size_t worker = 0; worker < shard_.workers; ++worker) {
      Source source = side.source_for(table);
      // A replicated table counts every worker's ids, but answers only its own worker.
      source.bags.count = layout.count(worker, table);
      source.num_occurrences =
          source.table == nullptr ? asked.count(worker, table) : source.bags.count;
      if (source.num_occurrences == 0) continue;
      source.ids =
          array_at<std::int64_t>(requests, asked.keys(worker, table), source.num_occurrences);
      source.counts = array_at<U32>(requests, asked.values(worker, table), source.num_occurrences);
      if (source.table != nullptr) source.rows = rows[table][worker];
      device::SegmentView& segment = source.segment;
      segment.out = answers.bytes.get() + layout.values(worker, table);
      segment.out_stride = wire_[table].weight_bytes();
      segment.out_precision = wire_[table].precision;
      if (source.bags.count > 0)
        segment.exists = as<std::uint8_t>(answers.bytes) + layout.keys(worker, table);
      sources.push_back(std::move(source));
    }
  }
  side.queue(sources, mode == Mode::kTraining);
  side.gpu().hand_over();
  return answers;
}

Lookup Exchange::pool(Prepared prepared, DeviceReceiveBuffers answers, Stream stream,
                      bool stays_on_device) const {
  if (!std::ranges::equal(answer_sizes(prepared), answers.sizes))
    throw Error("the workers' answers do not fit the request.");
  Route& route = *prepared.route_;
  const MessageLayout layout = answer_layout(route.asked);
  const auto lock = engine_->lock_exclusive();
  DeviceSide& side = device_side(stream);
  std::vector<Source> sources;
  for (const Segment& segment : route.segments) {
    const std::size_t table = segment.table;
    Source& source = sources.emplace_back(side.source_for(table));
    source.kind = Source::Kind::kLocated;
    source.segment.precision = wire_[table].precision;
    source.segment.is_lazy = false;
    source.locate = [&, table](device::RowLocation* locations) {
      const auto ids = segment.ids.as<std::int64_t>();
      const auto slots = segment.slots.as<std::uint32_t>();
      for (std::size_t i = 0; i < ids.size(); ++i) {
        const std::size_t owner = owner_of(table, ids[i]);
        locations[i] = {
            ids[i],
            answers.bytes + layout.values(owner, table) + slots[i] * wire_[table].weight_bytes(),
            reinterpret_cast<const std::uint8_t*>(answers.bytes + layout.keys(owner, table)) +
                slots[i]};
      }
    };
  }
  side.pool(route, std::move(sources), stays_on_device);
  return Lookup(std::move(prepared.route_));
}

DeviceSendBuffers Exchange::send_gradients(double scale, Stream stream) {
  const auto lock = engine_->lock_exclusive();
  DeviceSide& side = device_side(stream);
  device::Device& gpu = side.gpu();
  const std::size_t tables = num_tables();
  const std::size_t workers = shard_.workers;
  const device::OwnedEntries entries = side.produced().take_by_owner(workers);
  const std::size_t groups = (workers + 1) * tables;
  const Block sent_starts = gpu.scratch<U32>(groups + 1);
  gpu.run(device::FindGroups{entries.view(), as<U32>(sent_starts)}, groups + 1);
  const device::Download download = gpu.download(sent_starts.get(), (groups + 1) * sizeof(U32));
  const U32* starts = download.get<U32>();

  std::vector<U32> counts(workers * tables);
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const std::size_t group = is_replicated(i % tables) ? workers * tables + i % tables : i;
    counts[i] = starts[group + 1] - starts[group];
  }
  const Block sent_counts = gpu.upload<U32>(counts);
  const MessageLayout layout(row_format(true), std::move(counts), workers);
  DeviceSendBuffers buffers{gpu.lend(layout.bytes()), layout.sizes()};
  std::vector<device::Region> regions;
  std::byte* const bytes = buffers.bytes.get();
  std::byte* message = bytes;
  for (std::size_t worker = 0; worker < workers; message += layout.sizes()[worker++]) {
    gpu.copy(message, as<U32>(sent_counts) + worker * tables, tables * sizeof(U32));
    for (std::size_t table = 0; table < tables; ++table) {
      regions.push_back({reinterpret_cast<std::int64_t*>(bytes + layout.keys(worker, table)),
                         bytes + layout.values(worker, table), 0, 0, nullptr});
    }
  }
  const Block sent_regions = gpu.upload<device::Region>(regions);
  gpu.run(
      device::PackEntries{side.device_tables().views(), static_cast<U32>(tables),
                          static_cast<U32>(workers), entries.view(), as<U32>(sent_starts),
                          as<device::Region>(sent_regions), precision_, static_cast<float>(scale)},
      starts[groups], side.device_tables().width());
  gpu.hand_over();
  return buffers;
}

namespace {

MessageLayout read_layout(device::Device& gpu, MessageLayout::Format format,
                          DeviceReceiveBuffers received) {
  const std::size_t tables = format.value_bytes.size();
  const Block gathered = gpu.zeros<U32>(received.sizes.size() * tables);
  const std::byte* message = received.bytes;
  for (std::size_t worker = 0; worker < received.sizes.size();
       message += received.sizes[worker++]) {
    gpu.copy(as<U32>(gathered) + worker * tables, message,
             std::min(tables * sizeof(U32), static_cast<std::size_t>(received.sizes[worker])));
  }
  const device::Download counts =
      gpu.download(gathered.get(), received.sizes.size() * tables * sizeof(U32));
  MessageLayout layout(std::move(format),
                       {counts.get<U32>(), counts.get<U32>() + received.sizes.size() * tables},
                       received.sizes.size());
  if (!std::ranges::equal(layout.sizes(), received.sizes))
    throw Error("the workers' gradients do not fit their tables.");
  return layout;
}

}  // namespace

// Gradients of a table with hot rows go to both the host and the device, and each side drops the
// rows that it does not hold.
void Exchange::receive_gradients(DeviceReceiveBuffers gradients, Stream stream) {
  const auto lock = engine_->lock_exclusive();
  DeviceSide& side = device_side(stream);
  device::Device& gpu = side.gpu();
  side.drop_forgotten();
  const MessageLayout layout = read_layout(gpu, row_format(true), gradients);
  std::vector<device::Download> downloads(shard_.workers * num_tables());
  std::vector<device::Region> regions;
  std::vector<std::size_t> starts{0};
  U32 count = 0;
  for (std::size_t i = 0; i < downloads.size(); ++i) {
    const std::size_t worker = i / num_tables();
    const std::size_t table = i % num_tables();
    const std::size_t size = layout.count(worker, table);
    // Kernels only read the received ids and values.
    auto* ids = const_cast<std::byte*>(gradients.bytes + layout.keys(worker, table));
    if (size == 0) continue;
    if (engine_->host_table(table) != nullptr)
      downloads[i] = gpu.download(ids, size * (sizeof(std::int64_t) + wire_[table].weight_bytes()));
    if (!engine_->layout().tables[table].on_device) continue;
    regions.push_back({reinterpret_cast<std::int64_t*>(ids), ids + size * sizeof(std::int64_t),
                       static_cast<U32>(table), count, nullptr});
    starts.push_back(starts.back() + size * wire_[table].dim);
    count += static_cast<U32>(size);
  }
  device::OwnedEntries entries(gpu, count);
  const Block floats = entries.floats.emplace_back(gpu.scratch<float>(starts.back()));
  for (std::size_t i = 0; i < regions.size(); ++i)
    regions[i].floats = as<float>(floats) + starts[i];
  const Block sent = gpu.upload<device::Region>(regions);
  gpu.run(device::UnpackEntries{side.device_tables().views(), as<device::Region>(sent),
                                static_cast<U32>(regions.size()), precision_, entries.view()},
          count, side.device_tables().width());
  side.pending().add(std::move(entries));
  gpu.hand_over();

  std::vector<const std::int64_t*> ids(downloads.size());
  std::ranges::transform(downloads, ids.begin(),
                         [](const device::Download& each) { return each.get<std::int64_t>(); });
  std::vector<Gradient> received(ids.size());
  parallel_for(engine_->threads(), ids.size(), [&](std::size_t i) {
    const std::size_t size = layout.counts()[i];
    if (ids[i] != nullptr)
      received[i] = unpack(i % num_tables(), {ids[i], size},
                           reinterpret_cast<const std::byte*>(ids[i] + size));
  });
  engine_->pending().add(std::move(received));
}

}  // namespace headrace
