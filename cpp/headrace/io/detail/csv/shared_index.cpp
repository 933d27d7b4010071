#include "headrace/io/detail/csv/shared_index.h"

#include <algorithm>
#include <cstdint>
#include <variant>
#include <vector>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/io/detail/csv/span_finder.h"
#include "headrace/io/detail/csv/text_index.h"
#include "headrace/io/detail/formats.h"
#include "headrace/io/detail/listing.h"

namespace headrace {
namespace {

std::vector<Location> possible_text_files(const Mix& mix, const Scan& scan, int threads) {
  std::vector<std::string> paths;
  for (const Mix::Part& part : mix.parts) {
    for (const Source& source : part.sources) {
      if (const auto* path = std::get_if<std::string>(&source)) paths.push_back(*path);
    }
  }
  std::vector<Location> files;
  try {
    for (const std::vector<ListedFile>& listed : list_files(paths, {}, scan, threads)) {
      for (const ListedFile& file : listed) {
        if (!has_columnar_suffix(file.location)) files.push_back(file.location);
      }
    }
  } catch (const DataError&) {
    return {};
  }
  return files;
}

}  // namespace

std::string index_own_share(const Mix& mix, const DatasetOptions& options,
                            const std::function<void()>& check_interrupt) {
  const Scan scan(options, check_interrupt);
  const int threads = resolve_threads(options.threads);
  const std::vector<Location> files = possible_text_files(mix, scan, threads);
  std::vector<std::int64_t> starts{0};
  for (const Location& file : files)
    starts.push_back(starts.back() + SpanFinder::num_blocks(file.info.size()));
  const std::int64_t own_start = part_start(starts.back(), options.rank, options.world_size);
  const std::int64_t own_end = part_start(starts.back(), options.rank + 1, options.world_size);

  TextIndexCache found;
  parallel_for(threads, files.size(), [&](std::size_t i) {
    const std::int64_t first = std::max(own_start, starts[i]) - starts[i];
    const std::int64_t end = std::min(own_end, starts[i + 1]) - starts[i];
    if (first >= end) return;
    try {
      // Parquet and ORC under other names are refused as text, by their first block.
      index_blocks(files[i], read_head(files[i]), scan, first, end, found);
    } catch (const DataError&) {  // NOLINT(bugprone-empty-catch)
      // Opening the dataset reports it on every worker.
    }
  });
  return found.to_bytes();
}

}  // namespace headrace
