#include "headrace/kernels/detail/pooling.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/streaming.h"
#include "headrace/kernels/detail/blocks.h"

namespace headrace {
namespace {

// A feature's vectors are a stride apart, often too far for the hardware's own prefetching.
constexpr std::size_t kBagsAhead = 16;
// Neighbouring features take turns of this many bags, so that each cache line is fetched once.
constexpr std::size_t kTurnBags = 256;
// An output of 8 MiB has left the nearer caches before the model reads it.
constexpr std::size_t kMinStreamedFloats = std::size_t{2} << 20;
constexpr std::size_t kPerLine = kCacheLine / sizeof(float);
constexpr std::size_t kPerStream = kStreamedBytes / sizeof(float);
// Vectors that do not fill cache lines are put together in a buffer, and streamed from there.
constexpr std::size_t kStagedFloats = 4096;

template <bool kAhead, class Dim>
void copy_rows(PoolInput input, Dim dim, std::size_t first, std::size_t end, float* out,
               std::size_t stride) {
  for (std::size_t bag = first; bag < end; ++bag, out += stride) {
    if constexpr (kAhead) prefetch(out + kBagsAhead * stride, dim * sizeof(float));
    const float* row = input.rows + input.bags.indices[bag] * dim;
    for_blocks(
        dim, [=](std::size_t start, auto count) { Block<count>(row + start).store(out + start); });
  }
}

template <bool kAhead, bool kWeighted>
void pool_bags(PoolInput input, std::size_t first, std::size_t end, float* out,
               std::size_t stride) {
  const Bags bags = input.bags;
  const std::size_t dim = input.dim;
  const float* rows = input.rows;
  for (std::size_t bag = first; bag < end; ++bag, out += stride) {
    if constexpr (kAhead) prefetch(out + kBagsAhead * stride, dim * sizeof(float));
    const std::size_t last = bags.starts[bag + 1];
    for_blocks(dim, [=](std::size_t start, auto count) {
      Block<count> sum;
      for (std::size_t id = bags.starts[bag]; id < last; ++id) {
        Block<count> row(rows + bags.indices[id] * dim + start);
        if constexpr (kWeighted) row.multiply(bags.weights[id]);
        sum.add(row);
      }
      if (bags.divisors != nullptr) sum.divide_or_clear(bags.divisors[bag]);
      sum.store(out + start);
    });
  }
}

// One turn of every input. `out` is where bag `first` goes.
template <bool kAhead>
void pool_turn(std::span<const PoolInput> inputs, std::size_t first, std::size_t end, float* out,
               std::size_t stride) {
  with_best_isa([=] {
    float* column = out;
    for (const PoolInput& input : inputs) {
      if (input.bags.starts == nullptr) {
        with_dim(input.dim,
                 [&](auto dim) { copy_rows<kAhead>(input, dim, first, end, column, stride); });
      } else if (input.bags.weights == nullptr) {
        pool_bags<kAhead, false>(input, first, end, column, stride);
      } else {
        pool_bags<kAhead, true>(input, first, end, column, stride);
      }
      column += input.dim;
    }
  });
}

void stream_line(float* to, const float* from) {
  for (std::size_t i = 0; i < kPerLine; i += kPerStream) stream(to + i, from + i);
}

void stream_rows(std::span<const PoolInput> inputs, std::size_t first, std::size_t end,
                 PoolOutput out) {
  for (std::size_t bag = first; bag < end; ++bag) {
    float* to = out.data + bag * out.stride;
    for (const PoolInput& input : inputs) {
      const float* row = input.rows + input.bags.indices[bag] * input.dim;
      for (std::size_t line = 0; line < input.dim; line += kPerLine, to += kPerLine)
        stream_line(to, row + line);
    }
  }
}

// Streams the whole lines of `to`. Those at its ends are shared with other features.
void stream_floats(float* to, const float* from, std::size_t count) {
  const auto copy = [=](std::size_t first, std::size_t end) {
    for_blocks(end - first, [=](std::size_t start, auto size) {
      Block<size>(from + first + start).store(to + first + start);
    });
  };
  const std::size_t into_line = reinterpret_cast<std::uintptr_t>(to) / sizeof(float) % kPerLine;
  std::size_t next = std::min(count, (kPerLine - into_line) % kPerLine);
  copy(0, next);
  for (; next + kPerLine <= count; next += kPerLine) stream_line(to + next, from + next);
  copy(next, count);
}

void stage_and_stream(std::span<const PoolInput> inputs, std::size_t width, std::size_t first,
                      std::size_t end, PoolOutput out) {
  alignas(kCacheLine) std::array<float, kStagedFloats> staged;
  const std::size_t stride = round_up(width, kPerLine);
  const std::size_t turn = staged.size() / stride;
  for (std::size_t bag = first; bag < end; bag += turn) {
    const std::size_t bags = std::min(turn, end - bag);
    pool_turn<false>(inputs, bag, bag + bags, staged.data(), stride);
    with_best_isa([&] {
      for (std::size_t i = 0; i < bags; ++i) {
        float* to = out.data + (bag + i) * out.stride;
        __builtin_prefetch(to + kBagsAhead * out.stride, 1);
        __builtin_prefetch(to + kBagsAhead * out.stride + width - 1, 1);
        stream_floats(to, &staged[i * stride], width);
      }
    });
  }
}

template <bool kAhead, class Dim>
void add_rows(UnpoolInput input, Dim dim, std::size_t first, std::size_t end) {
  const std::size_t ahead = dim <= kPerLine ? 2 * kBagsAhead : kBagsAhead;
  const float* gradient = input.gradients + first * input.stride;
  for (std::size_t bag = first; bag < end; ++bag, gradient += input.stride) {
    if constexpr (kAhead) prefetch(gradient + ahead * input.stride, dim * sizeof(float));
    float* sum = input.sums + input.bags.indices[bag] * dim;
    for_blocks(dim, [=](std::size_t start, auto count) {
      Block<count> block(sum + start);
      block.add(Block<count>(gradient + start));
      block.store(sum + start);
    });
  }
}

// Adds the gradient of a bag to the sums of its ids [first, end).
template <bool kWeighted>
void unpool_bag(const UnpoolInput& input, std::size_t bag, std::size_t first, std::size_t end) {
  const Bags& bags = input.bags;
  for_blocks(input.dim, [&](std::size_t start, auto count) {
    Block<count> gradient(input.gradients + bag * input.stride + start);
    if (bags.divisors != nullptr) gradient.divide_or_clear(bags.divisors[bag]);
    for (std::size_t id = first; id < end; ++id) {
      float* sum = input.sums + bags.indices[id] * input.dim + start;
      Block<count> term = gradient;
      if constexpr (kWeighted) term.multiply(bags.weights[id]);
      term.add(Block<count>(sum));
      term.store(sum);
    }
  });
}

template <bool kWeighted>
void unpool_bags(UnpoolInput input, std::size_t first, std::size_t end) {
  for (std::size_t bag = first; bag < end; ++bag) {
    prefetch(input.gradients + (bag + kBagsAhead) * input.stride, input.dim * sizeof(float));
    unpool_bag<kWeighted>(input, bag, input.bags.starts[bag], input.bags.starts[bag + 1]);
  }
}

void unpool_turn(std::span<const UnpoolInput> inputs, std::size_t first, std::size_t end) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const UnpoolInput& input = inputs[i];
    if (input.bags.starts != nullptr && input.bags.weights != nullptr) {
      unpool_bags<true>(input, first, end);
    } else if (input.bags.starts != nullptr) {
      unpool_bags<false>(input, first, end);
    } else if (input.dim == 1 && i % 8 != 0 && i + 1 < inputs.size()) {
      // An earlier feature has asked for this cache line.
      add_rows<false>(input, Count<1>{}, first, end);
    } else {
      with_dim(input.dim, [&](auto dim) { add_rows<true>(input, dim, first, end); });
    }
  }
}

}  // namespace

bool fills_lines(std::size_t dim, const float* data, std::size_t stride) {
  return dim % kPerLine == 0 && stride % kPerLine == 0 &&
         reinterpret_cast<std::uintptr_t>(data) % kCacheLine == 0;
}

void pool(std::span<const PoolInput> inputs, std::size_t first, std::size_t end, PoolOutput out) {
  std::size_t width = 0;
  bool are_lines = true;
  for (const PoolInput& input : inputs) {
    width += input.dim;
    are_lines &= input.bags.starts == nullptr && fills_lines(input.dim, out.data, out.stride);
  }
  const bool is_large = out.all_floats >= kMinStreamedFloats;
  if (is_large && are_lines) {
    stream_rows(inputs, first, end, out);
  } else if (is_large && width >= kPerLine && width <= kStagedFloats) {
    stage_and_stream(inputs, width, first, end, out);
  } else {
    const std::size_t turn = inputs.size() > 1 ? kTurnBags : end - first;
    for (std::size_t bag = first; bag < end; bag += turn)
      pool_turn<true>(inputs, bag, std::min(bag + turn, end), out.data + bag * out.stride,
                      out.stride);
  }
  if (is_large) finish_streaming();
}

void unpool(std::span<const UnpoolInput> inputs) {
  if (inputs.empty()) return;
  with_best_isa([=] {
    const std::size_t bags = inputs.front().bags.count;
    for (std::size_t bag = 0; bag < bags; bag += kTurnBags)
      unpool_turn(inputs, bag, std::min(bag + kTurnBags, bags));
  });
}

void unpool_some(const UnpoolInput& input, std::span<const std::uint32_t> positions,
                 std::span<const std::uint32_t> bags) {
  with_best_isa([=] {
    const auto bag_at = [=](std::size_t i) {
      return bags.empty() ? positions[i] : bags[positions[i]];
    };
    for (std::size_t i = 0; i < positions.size(); ++i) {
      if (i + kBagsAhead < positions.size())
        prefetch(input.gradients + bag_at(i + kBagsAhead) * input.stride,
                 input.dim * sizeof(float));
      if (input.bags.weights == nullptr) {
        unpool_bag<false>(input, bag_at(i), positions[i], positions[i] + 1);
      } else {
        unpool_bag<true>(input, bag_at(i), positions[i], positions[i] + 1);
      }
    }
  });
}

double squared_norm(std::span<const float> values) {
  static constexpr std::size_t kPiece = 512;
  double total = with_best_isa([values] {
    double sum = 0;
    for (std::size_t start = 0; start < values.size(); start += kPiece) {
      sum += sum_of_squares(&values[start], std::min(kPiece, values.size() - start));
    }
    return sum;
  });
  if (!std::isinf(total)) return total;
  // Finite floats can have squares beyond a float's range.
  total = 0;
  for (const double value : values) total += value * value;
  return total;
}

}  // namespace headrace
