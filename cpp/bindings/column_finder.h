#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/request_reader.h"
#include "headrace/data/detail/column_names.h"

namespace headrace::bindings {

/// The columns of a model that a request holds. Nothing stands for one that it lacks.
struct FoundColumns {
  std::vector<std::optional<RequestColumn>> columns;
  std::size_t rows = 0;
};

/// Finds a model's columns in plain dicts that name them exactly. It gives nothing for any other
/// request, a faulty one included: _recipe/requests.py matches those. It needs the GIL.
class ColumnFinder {
 public:
  /// `as_list(name, column)` makes a list of a column of any other type.
  ColumnFinder(const std::vector<std::string>& columns, nb::callable as_list);

  /// If `is_matched`, the keys are known to hold no column but the one that each names.
  std::optional<FoundColumns> in_columns(nb::handle mapping, bool is_matched) const;
  /// `records` is a list or a tuple.
  std::optional<FoundColumns> in_records(nb::handle records, bool is_matched) const;

 private:
  static constexpr std::size_t kUnread = SIZE_MAX;

  // The index of the key's column, or kUnread. Nothing if it may hold one under another name.
  std::optional<std::size_t> match(nb::handle key, bool is_matched) const;

  std::vector<nb::str> names_;
  nb::dict indices_;
  // Every name that may hold a column: "a", "a.b" and "a.b.c" for the last of these.
  LooseNames prefixes_;
  // Whether each column may hold another as a member of its structs.
  std::vector<bool> is_parent_;
  nb::callable as_list_;
};

}  // namespace headrace::bindings
