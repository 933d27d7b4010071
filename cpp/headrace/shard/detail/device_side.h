#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "headrace/device/detail/device_lookup.h"
#include "headrace/device/detail/hot_rows.h"
#include "headrace/shard/detail/engine.h"

namespace headrace {

/// What a route leaves on the GPU: its lookup and its vectors.
struct DeviceRoute {
  device::DeviceLookup lookup;
  device::Block vectors;
};

/// An engine's phases when it pools on a GPU, wherever its tables are. All need a lock.
///
/// Of a table on the host, only distinct rows and their summed gradients cross the bus.
class DeviceSide {
 public:
  using Tables = std::vector<std::unique_ptr<AnyTable>>;

  DeviceSide(Engine& engine, device::DeviceOptions options);

  device::Device& gpu() const { return device_tables_.device(); }
  device::DeviceTables& device_tables() { return device_tables_; }
  device::DeviceGradients& pending() { return pending_; }
  device::DeviceGradients& produced() {
    return engine_->shard().workers > 1 ? outgoing_ : pending_;
  }
  /// Null unless the table has a `device_memory`.
  device::HotRows* hot_rows(std::size_t table) const;

  /// Takes host tables, and moves them or their hot rows to where their configs say. If it throws,
  /// they are as they were.
  void move_to_device(Tables& tables);
  /// Replaces `tables` by `others`. The old tables leave the GPU first. If the new ones do not fit,
  /// they come back.
  void replace(Tables& tables, Tables others);

  void use_stream(std::optional<Stream> stream) const;
  void drop_forgotten() const;
  /// Starts a lookup. Call it before any table is asked for rows.
  void start_lookup(std::optional<Stream> stream);
  /// A source with the table and its types filled in, and no bags yet.
  device::Source source_for(std::size_t table) const;
  /// Makes room for a training lookup, counts the occurrences of hot rows, and queues it.
  device::DeviceLookup queue(std::span<const device::Source> sources, bool training);

  /// Pools on one worker, after its engine has served the segments of host tables.
  void pool_served(Route& route, bool stays_on_device);
  /// Pools from one source for each segment, whose bags it fills in.
  void pool(Route& route, std::vector<device::Source> sources, bool stays_on_device);
  /// The gradients of host rows reach the engine only with receive(), so that this does not wait.
  void backward(const Route& route, std::span<const FeatureGradient> gradients,
                std::optional<Stream> stream);
  /// Waits for the gradients of host rows, and adds them to the engine's pending ones.
  void receive();
  /// Discards all gradients that wait on the GPU, or are on their way from it.
  void zero_grad();

 private:
  /// One backward pass's gradients, whose values are the download's, one after another.
  struct Arriving {
    std::vector<Gradient> gradients;
    device::Download download;
  };

  /// Replaces gradients on the host by copies, which lie in the result.
  device::Block upload(const Route& route, std::vector<FeatureGradient>& gradients) const;
  Gradient plan_copies(const Route& route, const Segment& segment, device::Sink& sink) const;

  Engine* engine_;
  device::DeviceTables device_tables_;
  device::DeviceGradients pending_;
  device::DeviceGradients outgoing_;
  std::vector<Arriving> arriving_;
};

}  // namespace headrace
