#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "headrace/embedding/detail/table.h"

namespace headrace {

/// What one training lookup asks of a table that follows no other.
struct TableRequests {
  Table* table;
  std::vector<Table::Request> requests;
};

/// Table::admit() for each of some distinct tables. One with many new ids is split by id among the
/// threads, which changes the numbers of its rows and nothing else.
void admit_all(std::span<const TableRequests> tables, std::int64_t step, int threads);

}  // namespace headrace
