#include "headrace/device/detail/device.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <new>
#include <string>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/error.h"
#include "headrace/device/detail/thread.h"

namespace headrace::device {
namespace {

constexpr const char* kLibrary = "libheadrace_cuda.so";
// A caller that never waits for us must not pin more and more.
constexpr std::size_t kMaxPinnedBetweenWaits = std::size_t{256} << 20;
// The caller's allocator has a cache of its own, which it can empty when it runs out, so ours only
// saves calls. CUDA's has none, and waits for the device whenever it frees.
constexpr std::size_t kMaxIdleOfCallers = std::size_t{32} << 20;
constexpr std::size_t kMaxIdleOfCudas = std::size_t{1} << 30;

std::string library_path() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (const char* named = std::getenv("HEADRACE_CUDA_LIBRARY")) return named;
  Dl_info ours{};
  if (dladdr(kLibrary, &ours) == 0) return kLibrary;
  const std::filesystem::path beside =
      std::filesystem::path(ours.dli_fname).replace_filename(kLibrary);
  std::error_code ignored;
  return std::filesystem::exists(beside, ignored) ? beside.string() : kLibrary;
}

std::unique_ptr<Backend> open_backend(int ordinal) {
  void* library = dlopen(library_path().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = library == nullptr ? nullptr : dlsym(library, "headrace_open_backend");
  if (symbol == nullptr) {
    throw ConfigError("this Headrace has no GPU support (",
                      dlerror(),  // NOLINT(concurrency-mt-unsafe)
                      "). Install it again with nvcc on the PATH, or use the CPU.");
  }
  try {
    return std::unique_ptr<Backend>(reinterpret_cast<OpenBackend>(symbol)(ordinal, sizeof(Kernel)));
  } catch (const std::bad_alloc&) {
    throw CapacityError("GPU ", ordinal, " is full. Choose another, or use the CPU.");
  } catch (const std::runtime_error& error) {
    throw ConfigError("cannot use GPU ", ordinal, ": ", error.what(),
                      ". Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU.");
  }
}

// Four sizes for each power of two, so that batches of varying size reuse their blocks.
std::size_t size_class(std::size_t bytes) {
  bytes = std::max<std::size_t>(bytes, 512);
  return round_up(bytes, std::bit_floor(bytes) / 4);
}

}  // namespace

bool Download::has_arrived() const {
  return device_ == nullptr || device_->traffic().waits > waits_;
}

void Download::wait() const {
  if (!has_arrived()) device_->synchronize();
}

class Device::SortScratch final : public Allocator {
 public:
  explicit SortScratch(Device* device) : device_(device) {}

  void* allocate(std::size_t bytes) override {
    return blocks_.emplace_back(device_->scratch(bytes)).get();
  }
  void release(void* /*memory*/, std::size_t /*bytes*/) noexcept override {}

 private:
  Device* device_;
  std::vector<Block> blocks_;
};

Device::Device(DeviceOptions options)
    : ordinal_(options.ordinal),
      backend_(open_backend(ordinal_)),
      allocator_(std::move(options.allocator)) {
  allocator().set_stream(backend_->stream());
}

Device::~Device() {
  try {
    trim(true);
  } catch (const std::exception&) {
    // CUDA has failed or is shutting down, and its memory goes with it.
    return;
  }
  for (const Piece& piece : idle_pinned_) backend_->release_pinned(piece.memory);
}

template <class Work>
void Device::call(const Work& work) const {
  try {
    work();
  } catch (const Error&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw Error("GPU ", ordinal_, " failed: ", error.what(), ".");
  }
}

void* Device::allocate(std::size_t bytes) {
  for (const bool is_last : {false, true}) {
    try {
      void* memory = nullptr;
      call([&] { memory = allocator().allocate(bytes); });
      return memory;
    } catch (const std::bad_alloc&) {
      if (!is_last) trim(true);
    }
  }
  throw CapacityError("GPU ", ordinal_, " is full: it has no room for ",
                      ceil_div(bytes, std::size_t{1} << 20),
                      " MiB more. Use smaller batches, or give tables a device_memory.");
}

void* Device::take(Idle& idle, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(idle.rbegin(), idle.rend(), bytes, &Piece::bytes);
  if (found == idle.rend()) return nullptr;
  void* memory = found->memory;
  idle.erase(std::prev(found.base()));
  return memory;
}

Device::Idle Device::take_all(Idle& idle) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(idle, {});
}

void Device::give(Idle& idle, Idle pieces) noexcept {
  const std::scoped_lock lock(mutex_);
  idle.splice(idle.end(), pieces);
}

Block Device::block_of(Idle& idle, void* memory, std::size_t bytes) {
  return {static_cast<std::byte*>(memory),
          [self = shared_from_this(), &idle, bytes, stream = caller_](void* dropped) {
            self->give(idle, {Piece{dropped, bytes, stream}});
          }};
}

Block Device::recycled(Idle& when_dropped, std::size_t bytes) {
  bytes = size_class(bytes);
  void* memory = take(idle_scratch_, bytes);
  return block_of(when_dropped, memory != nullptr ? memory : allocate(bytes), bytes);
}

Block Device::lend(std::size_t bytes) { return recycled(returned_, bytes); }

Block Device::allocate_persistent(std::size_t bytes) {
  return bytes == 0 ? nullptr : block_of(dropped_, allocate(bytes), bytes);
}

void Device::trim(bool scratch) {
  Idle unused = take_all(dropped_);
  if (scratch) {
    unused.splice(unused.end(), take_all(idle_scratch_));
    Idle returned = take_all(returned_);
    if (!returned.empty()) call([&] { backend_->synchronize_all(); });
    unused.splice(unused.end(), returned);
  }
  if (unused.empty() && !scratch) return;
  synchronize();
  for (const Piece& piece : unused) allocator().release(piece.memory, piece.bytes);
}

void Device::shed() {
  Idle unused;
  {
    const std::scoped_lock lock(mutex_);
    std::size_t room = allocator_ ? kMaxIdleOfCallers : kMaxIdleOfCudas;
    for (auto end = idle_scratch_.end(); end != idle_scratch_.begin();) {
      const auto piece = std::prev(end);
      if (piece->bytes > room) {
        unused.splice(unused.end(), idle_scratch_, piece);
      } else {
        room -= piece->bytes;
        end = piece;
      }
    }
  }
  // The host's allocators know nothing of a stream's order.
  if (!unused.empty() && is_emulated()) call([&] { backend_->synchronize(); });
  for (const Piece& piece : unused) allocator().release(piece.memory, piece.bytes);
}

void Device::use_stream(std::uintptr_t stream) {
  // Taken first, so that all work that used them was queued before the point that we follow.
  Idle returned = take_all(returned_);
  call([&] { backend_->use_stream(stream); });
  caller_ = stream;
  // Another stream may have been destroyed with work under way, so there is no asking it.
  if (std::ranges::any_of(returned, [&](const Piece& piece) { return piece.lent_to != stream; })) {
    call([&] { backend_->synchronize_all(); });
    synchronize();
  }
  give(idle_scratch_, std::move(returned));
}

void Device::copy(void* to, const void* from, std::size_t bytes) {
  if (bytes > 0) call([&] { backend_->copy(to, from, bytes); });
}

void Device::fill(void* to, std::uint8_t value, std::size_t bytes) {
  if (bytes > 0) call([&] { backend_->fill(to, value, bytes); });
}

void Device::run(const Kernel& kernel, std::size_t items, std::size_t width) {
  if (items == 0) return;
  const auto count = static_cast<U32>(items);
  const U32 shift = lane_shift_for(width);
  call([&] { backend_->run(kernel, count, shift); });
  traffic_.items += items;
  traffic_.threads += std::visit(
      [&]<class Work>(const Work& work) { return Thread<Work>{work, count, shift}.count(); },
      kernel);
}

void Device::sort(Key* keys, std::size_t count, U32 id_bits, std::size_t groups) {
  if (count < 2) return;
  // In this many bits, Key::kLeftOut is still above every group.
  const KeyBits bits{id_bits, static_cast<U32>(std::bit_width(groups))};
  SortScratch scratch(this);
  call([&] { backend_->sort(keys, static_cast<U32>(count), bits, scratch); });
  traffic_.sorted_bits += count * (bits.id + bits.group);
}

void Device::synchronize() {
  call([&] { backend_->synchronize(); });
  ++traffic_.waits;
  pinned_since_wait_ = 0;
  give(idle_pinned_, take_all(dropped_pinned_));
  shed();
}

void Device::hand_over() {
  call([&] { backend_->hand_over(caller_); });
  shed();
}

Block Device::pinned(std::size_t bytes) {
  bytes = size_class(bytes);
  if (pinned_since_wait_ > kMaxPinnedBetweenWaits) synchronize();
  pinned_since_wait_ += bytes;
  void* memory = take(idle_pinned_, bytes);
  if (memory == nullptr) call([&] { memory = backend_->allocate_pinned(bytes); });
  return block_of(dropped_pinned_, memory, bytes);
}

void Device::send(void* to, const Block& pinned, std::size_t bytes) {
  copy(to, pinned.get(), bytes);
  traffic_.bytes_up += bytes;
  ++traffic_.uploads;
}

void Device::upload_to(void* to, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  const Block staged = pinned(bytes.size());
  std::ranges::copy(bytes, staged.get());
  send(to, staged, bytes.size());
}

Download Device::download(const void* from, std::size_t bytes) {
  Block staged = pinned(bytes);
  copy(staged.get(), from, bytes);
  traffic_.bytes_down += bytes;
  return {this, std::move(staged), traffic_.waits};
}

}  // namespace headrace::device
