#include "headrace/io/detail/csv/span_finder.h"

#include <algorithm>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/io/detail/csv/text_input.h"

namespace headrace {
namespace {

constexpr auto kBlockBytes = static_cast<std::int64_t>(PieceCutter::kBlockBytes);
// A wrong guess wastes a task, and each task reads a little of the block before it.
constexpr std::int64_t kMaxTaskBlocks = 8;
constexpr std::int64_t kShortLookBack = 8 << 10;
constexpr int kMaxGuesses = 64;

// The blocks are those that TextInput reads, whose first one is longer.
std::int64_t start_of(std::int64_t block) {
  return block == 0 ? 0 : block * kBlockBytes + TextInput::kPeekedBytes;
}

}  // namespace

SpanFinder::SpanFinder(const Location& location, const CsvLayout& layout,
                       std::span<const std::size_t> wanted, const Scan& scan)
    : location_(&location),
      layout_(&layout),
      wanted_(wanted),
      scan_(&scan),
      file_(location.open()) {}

std::int64_t SpanFinder::block_from(std::int64_t offset) {
  if (offset == 0) return 0;
  return ceil_div(std::max<std::int64_t>(offset - TextInput::kPeekedBytes, 1), kBlockBytes);
}

std::int64_t SpanFinder::num_blocks(std::int64_t bytes) { return block_from(bytes + 1); }

bool SpanFinder::read(std::int64_t offset, std::size_t bytes, Buffer& text) const {
  scan_->check_interrupt();
  const auto wanted = static_cast<std::int64_t>(bytes);
  const std::int64_t left = std::clamp<std::int64_t>(location_->info.size() - offset, 0, wanted);
  std::byte* out = text.extend(static_cast<std::size_t>(left));
  if (left > 0 && value_or_throw(file_->ReadAt(offset, left, out), location_->name) != left)
    throw DataError(location_->name, " has changed since it was listed. Try again.");
  return left == wanted;
}

// The cutter has read from `offset` up to the start of `block`.
PieceCutter SpanFinder::cutter_with(std::int64_t offset, std::int64_t block) const {
  Buffer text;
  read(offset, static_cast<std::size_t>(start_of(block) - offset), text);
  const auto read_block = [this, block](Buffer& out) mutable {
    const std::int64_t start = start_of(block++);
    return read(start, static_cast<std::size_t>(start_of(block) - start), out);
  };
  return {read_block, offset, std::move(text)};
}

PieceCutter SpanFinder::cutter_at(std::int64_t start) const {
  return cutter_with(start, block_from(start));
}

// The length of the complete rows at the start of `text`; 0 if one of them is bad.
std::size_t SpanFinder::readable_rows(std::string_view text) const {
  const std::size_t size = complete_rows(text, layout_->dialect);
  try {
    DataRows rows(text.substr(0, size), *layout_, scan_->options.csv);
    while (!rows.next().empty()) {
    }
  } catch (const BadLine&) {
    return 0;
  }
  return size;
}

// A line that is followed by nothing but good rows most likely starts outside quotes.
std::optional<PieceCutter> SpanFinder::guess_cutter(std::int64_t block) const {
  const std::int64_t end = start_of(block);
  for (const std::int64_t look_back : {kShortLookBack, 16 * kShortLookBack, kBlockBytes}) {
    if (end - look_back < static_cast<std::int64_t>(layout_->start)) break;
    PieceCutter cutter = cutter_with(end - look_back, block);
    const std::string_view text = cutter.text();
    std::size_t line = 0;
    for (int guess = 0; guess < kMaxGuesses; ++guess) {
      line = text.find_first_of("\r\n", line) + 1;
      if (line == 0) break;
      if (const std::size_t size = readable_rows(text.substr(line)); size > 0) {
        cutter.drop(line + size);
        return cutter;
      }
    }
  }
  return std::nullopt;
}

// Most rows are one line. If the last line end is inside quotes, the piece ends in an open quote.
void SpanFinder::add_piece(PieceCutter& cutter, TextSpan& span) const {
  const auto add = [&](const Dialect& dialect) {
    const std::string_view text = cutter.next(dialect);
    span.append(examine_piece(text, cutter.offset(), *layout_, scan_->options.csv, wanted_));
    cutter.drop(text.size());
  };
  Dialect unquoted = layout_->dialect;
  unquoted.quote.reset();
  try {
    add(unquoted);
  } catch (const BadLine&) {
    add(layout_->dialect);
  }
}

std::vector<TextSpan> SpanFinder::find(std::int64_t first, std::int64_t end,
                                       std::optional<std::int64_t> start) const {
  const int threads = resolve_threads(scan_->options.threads);
  const std::int64_t tasks =
      std::max(ceil_div(end - first, kMaxTaskBlocks),
               std::min<std::int64_t>(end - first, 4 * std::int64_t{threads}));
  std::vector<TextSpan> spans(static_cast<std::size_t>(tasks));
  parallel_for(threads, spans.size(), [&](std::size_t index) {
    const auto task = static_cast<std::int64_t>(index);
    std::optional<PieceCutter> cutter =
        task == 0 && start ? cutter_at(*start)
                           : guess_cutter(first + part_start(end - first, task, tasks));
    if (!cutter) return;
    TextSpan& span = spans[index] = TextSpan::empty_at(cutter->offset());
    const std::int64_t stop = start_of(first + part_start(end - first, task + 1, tasks));
    try {
      while (!cutter->is_done() && cutter->offset() + std::ssize(cutter->text()) < stop)
        add_piece(*cutter, span);
    } catch (const BadLine&) {  // NOLINT(bugprone-empty-catch)
      // Unless the guess was wrong, the caller comes to this line and knows its number.
    }
  });
  std::erase_if(spans, [](const TextSpan& span) { return span.start == span.end; });
  return spans;
}

}  // namespace headrace
