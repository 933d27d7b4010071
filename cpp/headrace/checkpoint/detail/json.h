#pragma once

#include <string_view>

#include "headrace/base/error.h"

namespace headrace {

/// `Json::parse(text)`, for one of nlohmann's classes. Throws Error on nesting so deep that copying
/// or printing the result, which both recurse, could overflow the stack.
template <class Json>
Json parse_json(std::string_view text) {
  return Json::parse(text, [](int depth, auto /*event*/, const Json& /*parsed*/) {
    constexpr int kDeepest = 100;
    if (depth > kDeepest) throw Error("it nests more than ", kDeepest, " deep.");
    return true;
  });
}

}  // namespace headrace
