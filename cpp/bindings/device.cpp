// What PyTorch needs to work with tables through a GPU. Addresses and streams are plain integers.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstdint>
#include <map>
#include <new>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "headrace/base/error.h"
#include "headrace/shard/detail/device_side.h"
#include "headrace/shard/detail/exchange.h"

namespace headrace::bindings {
namespace {

using Tensor = nb::ndarray<nb::pytorch>;
using Sizes = std::vector<std::int64_t>;
// An address and a stride in floats.
using Matrix = std::pair<std::uintptr_t, std::size_t>;

// The one place where C++ calls Python: PyTorch offers its allocator no other way. The Device
// recycles its small blocks, to make that rarer.
class PythonAllocator final : public device::Allocator {
 public:
  explicit PythonAllocator(nb::object source) : source_(std::move(source)) {}
  PythonAllocator(const PythonAllocator&) = delete;
  PythonAllocator& operator=(const PythonAllocator&) = delete;
  ~PythonAllocator() override {
    const nb::handle source = source_.release();
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    source.dec_ref();
  }

  void set_stream(std::uintptr_t stream) override {
    const nb::gil_scoped_acquire gil;
    source_.attr("stream") = stream;
  }

  void* allocate(std::size_t bytes) override {
    const nb::gil_scoped_acquire gil;
    const auto address = nb::cast<std::uintptr_t>(source_.attr("allocate")(bytes));
    if (address == 0) throw std::bad_alloc();
    return std::bit_cast<void*>(address);
  }

  void release(void* memory, std::size_t /*bytes*/) noexcept override {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    // An exception may be on its way. This call's own can only come from an interpreter that ends.
    const nb::error_scope pending;
    Py_XDECREF(PyObject_CallMethod(source_.ptr(), "release", "K",
                                   std::bit_cast<unsigned long long>(memory)));
    PyErr_Clear();
  }

 private:
  nb::object source_;
};

device::Device& gpu_of(const Embeddings& embeddings) {
  if (embeddings.detail().device() == nullptr) throw ConfigError("these tables use no GPU.");
  return embeddings.detail().device()->gpu();
}

int kind_of(const device::Device& gpu) {
  return gpu.is_emulated() ? nb::device::cpu::value : nb::device::cuda::value;
}

int number_of(const device::Device& gpu) { return gpu.is_emulated() ? 0 : gpu.ordinal(); }

Tensor to_tensor(const Embeddings& embeddings, const Lookup& found, Vectors vectors) {
  if (!found.is_on_device()) throw ConfigError("these vectors are not on the GPU.");
  const device::Device& gpu = gpu_of(embeddings);
  return {vectors.data,       {vectors.count, vectors.dim},
          make_owner(found),  {static_cast<std::int64_t>(vectors.stride), 1},
          nb::dtype<float>(), kind_of(gpu),
          number_of(gpu)};
}

std::pair<Tensor, Sizes> to_tensor(const Embeddings& embeddings, const DeviceSendBuffers& buffers) {
  const device::Device& gpu = gpu_of(embeddings);
  const auto size =
      static_cast<std::size_t>(std::reduce(buffers.sizes.begin(), buffers.sizes.end()));
  return {{buffers.bytes.get(),
           {size},
           make_owner(buffers.bytes),
           {},
           nb::dtype<std::uint8_t>(),
           kind_of(gpu),
           number_of(gpu)},
          buffers.sizes};
}

FeatureGradient to_gradient(Matrix matrix) {
  return {std::bit_cast<const float*>(matrix.first), matrix.second};
}

void bind_lookups(nb::module_& module) {
  module.def(
      "gpu_look_up",
      [](Embeddings& embeddings, Prepared& prepared, bool training, std::uintptr_t stream) {
        return embeddings.lookup(std::move(prepared), mode_of(training), Stream{stream});
      },
      WithoutGil());
  module.def("gpu_packed", [](const Embeddings& embeddings, const Lookup& found) {
    return to_tensor(embeddings, found, found.packed());
  });
  module.def("gpu_vectors",
             [](const Embeddings& embeddings, const Lookup& found, std::size_t feature) {
               return to_tensor(embeddings, found, found.vectors(feature));
             });
  module.def(
      "gpu_backward",
      [](Embeddings& embeddings, const Lookup& found, const std::vector<Matrix>& matrices,
         std::uintptr_t stream) {
        std::vector<FeatureGradient> gradients(matrices.size());
        std::ranges::transform(matrices, gradients.begin(), to_gradient);
        embeddings.backward(found, gradients, Stream{stream});
      },
      WithoutGil());
  module.def(
      "gpu_backward_packed",
      [](Embeddings& embeddings, const Lookup& found, Matrix matrix, std::uintptr_t stream) {
        embeddings.backward(found, to_gradient(matrix), Stream{stream});
      },
      WithoutGil());
}

void bind_device_exchange(nb::module_& module) {
  module.def("gpu_serve", [](const Embeddings& embeddings, Exchange& exchange,
                             const Contiguous<const std::uint8_t>& bytes, const Sizes& sizes,
                             bool training, std::uintptr_t stream) {
    return to_tensor(embeddings, without_gil([&] {
                       return exchange.serve({std::as_bytes(span_of(bytes)), sizes},
                                             mode_of(training), Stream{stream});
                     }));
  });
  module.def(
      "gpu_pool",
      [](const Exchange& exchange, Prepared& prepared, std::uintptr_t address, const Sizes& sizes,
         std::uintptr_t stream, bool stays_on_device) {
        return exchange.pool(std::move(prepared), {std::bit_cast<const std::byte*>(address), sizes},
                             Stream{stream}, stays_on_device);
      },
      WithoutGil());
  module.def("gpu_send_gradients", [](const Embeddings& embeddings, Exchange& exchange,
                                      double scale, std::uintptr_t stream) {
    return to_tensor(embeddings,
                     without_gil([&] { return exchange.send_gradients(scale, Stream{stream}); }));
  });
  module.def(
      "gpu_receive_gradients",
      [](Exchange& exchange, std::uintptr_t address, const Sizes& sizes, std::uintptr_t stream) {
        exchange.receive_gradients({std::bit_cast<const std::byte*>(address), sizes},
                                   Stream{stream});
      },
      WithoutGil());
}

}  // namespace

std::shared_ptr<device::Allocator> to_allocator(const nb::object& source) {
  return source.is_none() ? nullptr : std::make_shared<PythonAllocator>(source);
}

void bind_device(nb::module_& module) {
  module.def(
      "gpu_attach",
      [](Embeddings& embeddings, int gpu, const nb::object& source) {
        std::shared_ptr<device::Allocator> allocator = to_allocator(source);
        const GilReleased release;
        const auto lock = embeddings.detail().lock_exclusive();
        embeddings.detail().use_device(gpu, std::move(allocator));
        return gpu_of(embeddings).is_emulated();
      },
      nb::arg("embeddings"), nb::arg("gpu"), nb::arg("allocator").none());
  module.def(
      "gpu_traffic",
      [](const Embeddings& embeddings) {
        const auto lock = embeddings.detail().lock_shared();
        const device::Traffic traffic = gpu_of(embeddings).traffic();
        return std::map<std::string, std::uint64_t>{{"bytes_up", traffic.bytes_up},
                                                    {"bytes_down", traffic.bytes_down},
                                                    {"uploads", traffic.uploads},
                                                    {"waits", traffic.waits},
                                                    {"items", traffic.items},
                                                    {"threads", traffic.threads},
                                                    {"sorted_bits", traffic.sorted_bits}};
      },
      WithoutGil());
  bind_lookups(module);
  bind_device_exchange(module);
}

}  // namespace headrace::bindings
