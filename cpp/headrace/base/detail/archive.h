#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "headrace/base/error.h"

namespace headrace {

/// Copies values to bytes or back, for a message between the workers of one job. It is no format
/// for files. A struct takes part through a function `transfer(Archive&, T&)` beside it, which
/// passes its members to the archive and so serves both directions.
class Archive {
 public:
  /// Appends to `out`.
  static Archive writing(std::string& out) { return {&out, {}}; }
  /// Borrows `in`. Reading past its end throws Error.
  static Archive reading(std::string_view in) { return {nullptr, in}; }

  bool is_at_end() const { return in_.empty(); }

  template <class... T>
  void operator()(T&... values) {
    (pass(values), ...);
  }

 private:
  Archive(std::string* out, std::string_view in) : out_(out), in_(in) {}

  void require(std::size_t bytes) const {
    if (out_ == nullptr && bytes > in_.size()) throw Error("a worker's message is cut short.");
  }

  void copy(void* data, std::size_t bytes) {
    if (bytes == 0) return;
    if (out_ != nullptr) {
      out_->append(static_cast<const char*>(data), bytes);
      return;
    }
    require(bytes);
    std::memcpy(data, in_.data(), bytes);
    in_.remove_prefix(bytes);
  }

  // Every element takes at least a byte.
  std::size_t pass_size(std::size_t size) {
    pass(size);
    require(size);
    return size;
  }

  template <class T>
  void pass(T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      copy(&value, sizeof(T));
    } else if constexpr (requires { value.data(); }) {
      if constexpr (requires { value.resize(0); }) value.resize(pass_size(value.size()));
      if constexpr (std::is_arithmetic_v<typename T::value_type>) {
        copy(value.data(), value.size() * sizeof(typename T::value_type));
      } else {
        for (auto& element : value) pass(element);
      }
    } else {
      transfer(*this, value);
    }
  }

  template <class T>
  void pass(std::optional<T>& value) {
    std::uint8_t is_set = value ? 1 : 0;
    pass(is_set);
    if (is_set != 0) pass(value ? *value : value.emplace(T{}));
  }

  template <class T>
  void pass(std::map<std::string, T>& entries) {
    std::size_t size = pass_size(entries.size());
    for (auto next = entries.begin(); size > 0; --size) {
      std::string key = out_ != nullptr ? (next++)->first : std::string();
      pass(key);
      pass(entries[key]);
    }
  }

  std::string* out_;
  std::string_view in_;
};

}  // namespace headrace
