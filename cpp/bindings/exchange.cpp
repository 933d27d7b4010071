#include "headrace/shard/detail/exchange.h"
#include "headrace/shard/detail/device_side.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "headrace/shard/detail/sharded_eviction.h"

namespace headrace::bindings {
namespace {

using Bytes = Contiguous<const std::uint8_t>;
using Integers = Contiguous<const std::int64_t>;
using Sizes = std::vector<std::int64_t>;

ReceiveBuffers receive_buffers(const Bytes& bytes, const Sizes& sizes) {
  return {std::as_bytes(span_of(bytes)), sizes};
}

template <class Make>
std::pair<NumPy, Sizes> make_send_buffers(const Make& make) {
  SendBuffers buffers = without_gil(make);
  std::byte* data = buffers.bytes.data();
  const std::size_t size = buffers.bytes.size();
  return {{data, {size}, make_owner(std::move(buffers.bytes)), {}, nb::dtype<std::uint8_t>()},
          buffers.sizes};
}

template <class Work>
auto with_table(Embeddings& embeddings, std::string_view name, const Work& work) {
  return without_gil([&] {
    const auto lock = embeddings.detail().lock_exclusive();
    return work(embeddings.detail().table(name));
  });
}

void bind_eviction(nb::module_& module) {
  nb::class_<ShardedEviction>(module, "ShardedEviction")
      .def(
          "__init__",
          [](ShardedEviction* self, Embeddings& embeddings) {
            const GilReleased release;
            new (self) ShardedEviction(embeddings.detail());
          },
          nb::keep_alive<1, 2>())
      .def("done", &ShardedEviction::done)
      .def("send",
           [](ShardedEviction& eviction) {
             std::vector<NumPy> arrays;
             for (auto& message : without_gil([&] { return eviction.send(); }))
               arrays.push_back(to_numpy(std::move(message)));
             return arrays;
           })
      .def("receive", [](ShardedEviction& eviction, const std::vector<Integers>& arrays) {
        const GilReleased release;
        std::vector<std::span<const std::int64_t>> messages;
        messages.reserve(arrays.size());
        for (const Integers& array : arrays) messages.push_back(span_of(array));
        eviction.receive(std::move(messages));
      });
}

// For each worker, the positions of the ids whose rows it holds.
std::vector<std::vector<std::int64_t>> split_by_owner(const AnyTable& table, std::size_t workers,
                                                      std::vector<std::int64_t> ids) {
  if (table.config().fixed_rows) map_ids(table.config(), ids, ids.data());
  std::vector<std::vector<std::int64_t>> positions(workers);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const std::size_t owner = table.config().replicated ? 0 : Shard{0, workers}.owner_of(ids[i]);
    positions[owner].push_back(static_cast<std::int64_t>(i));
  }
  if (table.config().replicated) std::fill(positions.begin() + 1, positions.end(), positions[0]);
  return positions;
}

void bind_ownership(nb::module_& module) {
  module.def("split_by_owner",
             [](Embeddings& embeddings, std::string_view name, const Integers& ids) {
               auto positions = with_table(embeddings, name, [&](AnyTable& table) {
                 return split_by_owner(table, embeddings.detail().shard().workers,
                                       {ids.data(), ids.data() + ids.size()});
               });
               std::vector<NumPy> arrays;
               arrays.reserve(positions.size());
               for (auto& each : positions) arrays.push_back(to_numpy(std::move(each)));
               return arrays;
             });
}

}  // namespace

void bind_exchange(nb::module_& module) {
  bind_eviction(module);
  bind_ownership(module);
  // From then on, a wait of the tables also finishes what has been queued on `stream` so far.
  module.def(
      "follow_stream",
      [](Embeddings& embeddings, std::uintptr_t stream) {
        const auto lock = embeddings.detail().lock_exclusive();
        if (DeviceSide* side = embeddings.detail().device()) side->gpu().use_stream(stream);
      },
      WithoutGil());
  module.def(
      "table_squares",
      [](Embeddings& embeddings) {
        const auto lock = embeddings.detail().lock_exclusive();
        return embeddings.detail().squares_by_table();
      },
      WithoutGil());
  module.def(
      "scale_gradients",
      [](Embeddings& embeddings, const std::vector<double>& factors) {
        const auto lock = embeddings.detail().lock_exclusive();
        embeddings.detail().scale_gradients(factors);
      },
      WithoutGil());
  nb::class_<Exchange>(module, "Exchange")
      .def(
          "__init__",
          [](Exchange* self, Embeddings& embeddings, Precision wire) {
            new (self) Exchange(embeddings.detail(), wire);
          },
          nb::keep_alive<1, 2>())
      .def(
          "request",
          [](const Exchange& exchange, Prepared& prepared, bool training) {
            return make_send_buffers([&] { return exchange.request(prepared, mode_of(training)); });
          })
      .def("serve",
           [](Exchange& exchange, const Bytes& bytes, const Sizes& sizes, bool training) {
             return make_send_buffers(
                 [&] { return exchange.serve(receive_buffers(bytes, sizes), mode_of(training)); });
           })
      .def("answer_sizes", &Exchange::answer_sizes)
      .def(
          "pool",
          [](const Exchange& exchange, Prepared& prepared, const Bytes& bytes, const Sizes& sizes) {
            return without_gil(
                [&] { return exchange.pool(std::move(prepared), receive_buffers(bytes, sizes)); });
          })
      .def("send_gradients",
           [](Exchange& exchange, double scale) {
             return make_send_buffers([&] { return exchange.send_gradients(scale); });
           })
      .def("receive_gradients", [](Exchange& exchange, const Bytes& bytes, const Sizes& sizes) {
        without_gil([&] { exchange.receive_gradients(receive_buffers(bytes, sizes)); });
      });
}

}  // namespace headrace::bindings
