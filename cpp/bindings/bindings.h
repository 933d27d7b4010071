#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <unistd.h>

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "headrace/shard/embeddings.h"

namespace headrace::bindings {

namespace nb = nanobind;

void bind_data(nb::module_& module);
void bind_sources(nb::module_& module);
void bind_features(nb::module_& module);
void bind_tables(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_table_files(nb::module_& module);
void bind_device(nb::module_& module);
void bind_dense(nb::module_& module);
void bind_metrics(nb::module_& module);
void bind_serving(nb::module_& module);

/// From None, or an object with `allocate(bytes)`, which gives an address or 0, and
/// `release(address)`.
std::shared_ptr<device::Allocator> to_allocator(const nb::object& source);

/// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which
/// aborts the process inside a destructor. Such a thread sleeps here until the exit instead.
class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased(GilReleased&&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  GilReleased& operator=(GilReleased&&) = delete;
  ~GilReleased() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

using WithoutGil = nb::call_guard<GilReleased>;
using NumPy = nb::ndarray<nb::numpy>;

template <class T>
using Contiguous = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> span_of(const Contiguous<T>& array) {
  return {array.data(), array.size()};
}

template <class Work>
auto without_gil(const Work& work) {
  const GilReleased release;
  return work();
}

inline Mode mode_of(bool training) { return training ? Mode::kTraining : Mode::kInference; }

/// Moves `value` into a Python object, for arrays that point into it.
template <class T>
nb::capsule make_owner(T value) {
  auto held = std::make_unique<T>(std::move(value));
  nb::capsule owner(held.get(), [](void* pointer) noexcept { delete static_cast<T*>(pointer); });
  [[maybe_unused]] const T* owned = held.release();
  return owner;
}

/// An array that takes over `values`.
template <class T>
NumPy to_numpy(std::vector<T> values) {
  values.reserve(1);
  T* data = values.data();
  const std::size_t size = values.size();
  return {data, {size}, make_owner(std::move(values)), {}, nb::dtype<T>()};
}

}  // namespace headrace::bindings
