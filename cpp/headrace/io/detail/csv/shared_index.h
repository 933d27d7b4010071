#pragma once

#include <functional>
#include <string>

#include "headrace/data/dataset.h"
#include "headrace/io/source.h"

namespace headrace {

/// Indexes this worker's even share of the text files among `mix`'s paths. The result is for
/// TextIndexCache::add_bytes() on all workers. What cannot be read is left out, to be reported when
/// a dataset is opened. `check_interrupt` is as for open_dataset().
std::string index_own_share(const Mix& mix, const DatasetOptions& options,
                            const std::function<void()>& check_interrupt);

}  // namespace headrace
