#include "headrace/shard/detail/exchange.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "headrace/base/detail/half.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/kernels/detail/blocks.h"
#include "headrace/kernels/detail/dedupe.h"

namespace headrace {
namespace {

template <class T>
std::span<T> array_at(SendBuffers& buffers, std::size_t offset, std::size_t count) {
  return {reinterpret_cast<T*>(buffers.bytes.data() + offset), count};
}

// Consecutive vectors convert as one long one.
RowFormat times(RowFormat format, std::size_t count) {
  return {format.dim * count, format.precision, 0};
}

// Where the next id and the next row go in the message to one worker.
struct Cursor {
  std::int64_t* ids;
  std::byte* values;
};

// Calls `visit(index, owner)` on each entry of `gradient` that has a row.
template <class Visit>
[[gnu::always_inline]] inline void for_entries(const Gradient& gradient, Shard shard,
                                               const Visit& visit) {
  const auto ids = gradient.ids.as<std::int64_t>();
  const auto rows = gradient.rows.as<RowNumber>();
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (rows[i] != kNoRow) visit(i, shard.owner_of(ids[i]));
  }
}

// Appends each entry of `gradient`, times `factor`, to the message for its owner in `shard`.
void pack(const Gradient& gradient, float factor, RowFormat wire, Shard shard, Cursor* messages) {
  const std::int64_t* ids = gradient.ids.as<std::int64_t>().data();
  const float* values = gradient.values.as<float>().data();
  const auto pack_as = [&, ids, values, factor, messages](auto dim, auto convert) {
    using Value = decltype(convert(factor));
    for_entries(gradient, shard, [=](std::size_t i, std::size_t owner) {
      Cursor& to = messages[owner];
      *to.ids++ = ids[i];
      auto* out = reinterpret_cast<Value*>(to.values);
      to.values += dim * sizeof(Value);
      for_elements(dim, [=](std::size_t k) { out[k] = convert(values[i * dim + k] * factor); });
    });
  };
  // Unlike a weight, a gradient beyond float16 must become infinite, so that the step is skipped.
  with_best_isa([=] {
    if (wire.precision == Precision::kFloat16) {
      pack_as(wire.dim, [](float value) { return to_float16(value); });
    } else if (wire.precision == Precision::kBFloat16) {
      pack_as(wire.dim, [](float value) { return to_bfloat16(value); });
    } else {
      with_dim(wire.dim, [&](auto dim) { pack_as(dim, [](float value) { return value; }); });
    }
  });
}

}  // namespace

// The distinct ids of one table, and where each goes.
struct Exchange::Wanted {
  std::vector<std::int64_t> ids;
  std::vector<std::uint32_t> counts;
  std::vector<std::uint32_t> slots;
  std::vector<std::uint32_t> per_worker;
};

Exchange::Exchange(Engine& engine, Precision wire)
    : engine_(&engine), shard_(engine.shard()), precision_(wire) {
  if (wire == Precision::kInt8) throw ConfigError("rows travel as floats, not as int8.");
  for (const TableConfig& table : engine.layout().tables)
    wire_.push_back({static_cast<std::size_t>(table.dim), wire, 0});
}

std::size_t Exchange::owner_of(std::size_t table, std::int64_t id) const {
  return is_replicated(table) ? shard_.rank : shard_.owner_of(id);
}

MessageLayout::Format Exchange::request_format() const {
  return {true, sizeof(std::int64_t), std::vector(num_tables(), sizeof(std::uint32_t))};
}

// Without ids, each row's key is a byte that says whether it exists.
MessageLayout::Format Exchange::row_format(bool with_ids) const {
  MessageLayout::Format format{with_ids, with_ids ? sizeof(std::int64_t) : 1, {}};
  for (const RowFormat& wire : wire_) format.value_bytes.push_back(wire.weight_bytes());
  return format;
}

MessageLayout Exchange::answer_layout(std::vector<std::uint32_t> requested) const {
  for (std::size_t i = 0; i < requested.size(); ++i) {
    if (is_replicated(i % num_tables()) && i / num_tables() != shard_.rank) requested[i] = 0;
  }
  return {row_format(false), std::move(requested), shard_.workers};
}

Exchange::Wanted Exchange::collect(std::size_t table, const std::vector<Segment*>& segments,
                                   Mode mode) const {
  std::vector<std::int64_t> all;
  for (const Segment* segment : segments) {
    const auto ids = segment->ids.as<std::int64_t>();
    all.insert(all.end(), ids.begin(), ids.end());
  }
  Wanted wanted;
  std::vector<std::uint32_t> indices;
  if (segments.size() > 1) {
    wanted.ids.resize(all.size());
    indices.resize(all.size());
    wanted.ids.resize(dedupe(all, wanted.ids.data(), indices.data()));
  } else {
    wanted.ids = std::move(all);
  }
  wanted.counts.resize(wanted.ids.size());
  wanted.per_worker.resize(shard_.workers);
  wanted.slots.resize(wanted.ids.size());
  if (is_replicated(table)) {
    std::iota(wanted.slots.begin(), wanted.slots.end(), 0U);
    wanted.per_worker[shard_.rank] = static_cast<std::uint32_t>(wanted.ids.size());
  } else {
    std::ranges::transform(wanted.ids, wanted.slots.begin(),
                           [shard = shard_, next = wanted.per_worker.data()](std::int64_t id) {
                             return next[shard.owner_of(id)]++;
                           });
  }
  if (is_replicated(table) && mode == Mode::kTraining && !engine_->layout().tables[table].frozen) {
    std::ranges::fill(wanted.per_worker, wanted.ids.size());
  }

  std::size_t next = 0;
  for (Segment* segment : segments) {
    segment->count_occurrences();
    const auto counts = segment->counts.as<std::uint32_t>();
    auto* slots = segment->slots.reset<std::uint32_t>(counts.size());
    for (std::size_t i = 0; i < counts.size(); ++i, ++next) {
      const std::size_t index = indices.empty() ? next : indices[next];
      wanted.counts[index] += counts[i];
      slots[i] = wanted.slots[index];
    }
  }
  return wanted;
}

SendBuffers Exchange::request(Prepared& prepared, Mode mode) const {
  Route& route = *prepared.route_;
  route.training = mode == Mode::kTraining;
  std::vector<std::vector<Segment*>> segments(num_tables());
  for (Segment& segment : route.segments) segments[segment.table].push_back(&segment);
  std::vector<Wanted> wanted(num_tables());
  parallel_for(engine_->threads(), num_tables(),
               [&](std::size_t table) { wanted[table] = collect(table, segments[table], mode); });

  route.asked.clear();
  for (std::size_t worker = 0; worker < shard_.workers; ++worker) {
    for (const Wanted& each : wanted) route.asked.push_back(each.per_worker[worker]);
  }
  const MessageLayout layout(request_format(), route.asked, shard_.workers);
  SendBuffers buffers = layout.allocate(engine_->buffers());
  parallel_for(engine_->threads(), num_tables(), [&](std::size_t table) {
    const Wanted& each = wanted[table];
    std::vector<std::pair<std::span<std::int64_t>, std::span<std::uint32_t>>> to;
    for (std::size_t worker = 0; worker < shard_.workers; ++worker) {
      const std::size_t count = layout.count(worker, table);
      to.emplace_back(array_at<std::int64_t>(buffers, layout.keys(worker, table), count),
                      array_at<std::uint32_t>(buffers, layout.values(worker, table), count));
      if (!is_replicated(table) || count == 0) continue;
      std::ranges::copy(each.ids, to.back().first.begin());
      std::ranges::copy(each.counts, to.back().second.begin());
    }
    if (is_replicated(table)) return;
    for (std::size_t i = 0; i < each.ids.size(); ++i) {
      const auto& [ids, counts] = to[shard_.owner_of(each.ids[i])];
      ids[each.slots[i]] = each.ids[i];
      counts[each.slots[i]] = each.counts[i];
    }
  });
  return buffers;
}

// The threads that few tables leave idle go to the workers of each.
int Exchange::threads_per_table() const {
  return ceil_div(engine_->threads(), static_cast<int>(num_tables()));
}

void Exchange::require_host() const {
  if (engine_->device() != nullptr) throw ConfigError("these tables exchange through their GPU.");
}

std::vector<std::vector<RowNumber>> Exchange::admit(std::size_t table, const MessageLayout& asked,
                                                    ReceiveBuffers requests, Mode mode) {
  Table& owned = *engine_->host_table(table);
  std::vector<std::vector<RowNumber>> rows(shard_.workers);
  std::vector<Table::Request> per_worker(shard_.workers);
  parallel_for(threads_per_table(), shard_.workers, [&](std::size_t worker) {
    const std::size_t count = asked.count(worker, table);
    const auto ids = array_at<std::int64_t>(requests, asked.keys(worker, table), count);
    rows[worker].resize(count);
    owned.find(ids, rows[worker]);
    per_worker[worker] = {
        ids, array_at<std::uint32_t>(requests, asked.values(worker, table), count), rows[worker],
        static_cast<std::size_t>(std::ranges::count(rows[worker], kNoRow))};
  });
  if (mode == Mode::kTraining) owned.admit(per_worker, engine_->steps());
  return rows;
}

SendBuffers Exchange::serve(ReceiveBuffers requests, Mode mode) {
  const MessageLayout asked = MessageLayout::read(request_format(), requests);
  const MessageLayout layout = answer_layout(asked.counts());
  SendBuffers answers = layout.allocate(engine_->buffers());
  const auto lock = engine_->lock_exclusive();
  require_host();
  parallel_for(engine_->threads(), num_tables(), [&](std::size_t index) {
    const Table& table = *engine_->host_table(index);
    const std::vector<std::vector<RowNumber>> rows = admit(index, asked, requests, mode);
    parallel_for(threads_per_table(), shard_.workers, [&](std::size_t worker) {
      const auto found = std::span(rows[worker]).first(layout.count(worker, index));
      std::ranges::transform(
          found, array_at<std::uint8_t>(answers, layout.keys(worker, index), found.size()).begin(),
          [](RowNumber row) { return row != kNoRow; });
      std::byte* out = answers.bytes.data() + layout.values(worker, index);
      const RowFormat all = times(wire_[index], found.size());
      if (all.precision == Precision::kFloat32)
        return table.gather(found, mode != Mode::kTraining, reinterpret_cast<float*>(out));
      std::vector<float> weights(all.dim);
      table.gather(found, mode != Mode::kTraining, weights.data());
      all.store_weights(weights.data(), out);
    });
  });
  return answers;
}

std::vector<std::int64_t> Exchange::answer_sizes(const Prepared& prepared) const {
  if (!prepared.route_ || prepared.route_->asked.size() != shard_.workers * num_tables())
    throw ConfigError("a prepared batch serves one lookup.");
  return answer_layout(prepared.route_->asked).sizes();
}

Lookup Exchange::pool(Prepared prepared, ReceiveBuffers answers) const {
  if (!std::ranges::equal(answer_sizes(prepared), answers.sizes))
    throw Error("the workers' answers do not fit the request.");
  Route& route = *prepared.route_;
  const MessageLayout layout = answer_layout(route.asked);
  const auto lock = engine_->lock_shared();
  require_host();
  engine_->pool(route, [&](Segment& segment, float* out) {
    const std::size_t table = segment.table;
    const RowFormat wire = wire_[table];
    std::vector<std::pair<const std::byte*, const std::byte*>> from;
    from.reserve(shard_.workers);
    for (std::size_t worker = 0; worker < shard_.workers; ++worker) {
      from.emplace_back(answers.bytes.data() + layout.keys(worker, table),
                        answers.bytes.data() + layout.values(worker, table));
    }
    const auto ids = segment.ids.as<std::int64_t>();
    const auto slots = segment.slots.as<std::uint32_t>();
    // Here a row number only tells whether the owner has one.
    const std::span rows(segment.rows.reset<RowNumber>(ids.size()), ids.size());
    const Shard owners = is_replicated(table) ? Shard{} : shard_;
    const auto* answer = from.data() + (is_replicated(table) ? shard_.rank : 0);
    const auto unpack_with = [=](const auto& load) {
      for (std::size_t i = 0; i < ids.size(); ++i) {
        const auto [exists, weights] = answer[owners.owner_of(ids[i])];
        rows[i] = exists[slots[i]] == std::byte{0} ? kNoRow : 0;
        load(weights, slots[i], i);
      }
    };
    if (wire.precision == Precision::kFloat32) {
      with_dim(wire.dim, [=](auto dim) {
        unpack_with([=](const std::byte* weights, std::size_t slot, std::size_t i) {
          std::memcpy(out + i * dim, weights + slot * dim * sizeof(float), dim * sizeof(float));
        });
      });
    } else {
      unpack_with([=](const std::byte* weights, std::size_t slot, std::size_t i) {
        wire.load_weights(weights + slot * wire.weight_bytes(), out + i * wire.dim);
      });
    }
    segment.missing = static_cast<std::size_t>(std::ranges::count(rows, kNoRow));
  });
  return Lookup(std::move(prepared.route_));
}

SendBuffers Exchange::send_gradients(double scale) {
  const auto lock = engine_->lock_exclusive();
  require_host();
  PendingGradients& produced = engine_->produced();
  produced.merge();
  const std::vector<std::vector<Gradient*>> tables = produced.by_table();
  std::vector<std::uint32_t> counts(shard_.workers * num_tables());
  parallel_for(engine_->threads(), num_tables(), [&](std::size_t table) {
    const bool to_all = is_replicated(table);
    std::vector<std::uint32_t> own(shard_.workers);
    for (const Gradient* gradient : tables[table]) {
      for_entries(*gradient, to_all ? Shard{} : shard_,
                  [&](std::size_t, std::size_t owner) { ++own[owner]; });
    }
    for (std::size_t worker = 0; worker < own.size(); ++worker)
      counts[worker * num_tables() + table] = own[to_all ? 0 : worker];
  });
  const MessageLayout layout(row_format(true), std::move(counts), shard_.workers);
  SendBuffers buffers = layout.allocate(engine_->buffers());
  parallel_for(engine_->threads(), num_tables(), [&](std::size_t table) {
    std::vector<Cursor> messages;
    messages.reserve(shard_.workers);
    for (std::size_t worker = 0; worker < shard_.workers; ++worker) {
      messages.push_back({array_at<std::int64_t>(buffers, layout.keys(worker, table), 0).data(),
                          buffers.bytes.data() + layout.values(worker, table)});
    }
    const auto factor = static_cast<float>(scale);
    for (const Gradient* gradient : tables[table]) {
      if (is_replicated(table)) {
        for (Cursor& message : messages) pack(*gradient, factor, wire_[table], Shard{}, &message);
      } else {
        pack(*gradient, factor, wire_[table], shard_, messages.data());
      }
    }
  });
  produced.clear();
  return buffers;
}

Gradient Exchange::unpack(std::size_t table, std::span<const std::int64_t> ids,
                          const std::byte* values) const {
  const Table& owned = *engine_->host_table(table);
  Gradient gradient(table, wire_[table].dim, engine_->buffers());
  std::ranges::copy(ids, gradient.ids.reset<std::int64_t>(ids.size()));
  const std::span rows(gradient.rows.reset<RowNumber>(ids.size()), ids.size());
  owned.find(ids, rows);
  if (const RowCache* cache = owned.cache())
    std::ranges::replace_if(rows, [cache](RowNumber row) { return cache->holds(row); }, kNoRow);
  const RowFormat all = times(wire_[table], ids.size());
  all.load_weights(values, gradient.values.reset<float>(all.dim));
  gradient.drop_missing_and_measure();
  return gradient;
}

void Exchange::receive_gradients(ReceiveBuffers gradients) {
  const MessageLayout layout = MessageLayout::read(row_format(true), gradients);
  const auto lock = engine_->lock_exclusive();
  require_host();
  std::vector<Gradient> received(shard_.workers * num_tables());
  parallel_for(engine_->threads(), received.size(), [&](std::size_t i) {
    const std::size_t worker = i / num_tables();
    const std::size_t table = i % num_tables();
    const auto ids =
        array_at<std::int64_t>(gradients, layout.keys(worker, table), layout.count(worker, table));
    if (!ids.empty())
      received[i] = unpack(table, ids, gradients.bytes.data() + layout.values(worker, table));
  });
  engine_->pending().add(std::move(received));
}

}  // namespace headrace
