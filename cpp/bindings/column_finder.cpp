#include "bindings/column_finder.h"

#include <algorithm>
#include <utility>

namespace headrace::bindings {
namespace {

nb::list nulls(Py_ssize_t count) {
  auto list = nb::steal<nb::list>(PyList_New(count));
  if (!list.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < count; ++i) PyList_SetItem(list.ptr(), i, Py_NewRef(Py_None));
  return list;
}

}  // namespace

ColumnFinder::ColumnFinder(const std::vector<std::string>& columns, nb::callable as_list)
    : as_list_(std::move(as_list)) {
  for (const std::string& column : columns) {
    const nb::str name(column.data(), column.size());
    indices_[name] = names_.size();
    names_.push_back(name);
    for (std::size_t dot = column.find('.'); dot != std::string::npos;
         dot = column.find('.', dot + 1)) {
      prefixes_.insert(column.substr(0, dot));
    }
  }
  for (const std::string& column : columns) is_parent_.push_back(prefixes_.contains(column));
  prefixes_.insert(columns.begin(), columns.end());
}

std::optional<std::size_t> ColumnFinder::match(nb::handle key, bool is_matched) const {
  if (!PyUnicode_CheckExact(key.ptr())) return std::nullopt;
  if (PyObject* found = PyDict_GetItem(indices_.ptr(), key.ptr())) {
    const std::size_t index = PyLong_AsSize_t(found);
    if (is_parent_[index] && !is_matched) return std::nullopt;
    return index;
  }
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(key.ptr(), &size);
  if (text == nullptr) PyErr_Clear();
  if (text == nullptr || prefixes_.contains({text, static_cast<std::size_t>(size)}))
    return std::nullopt;
  return kUnread;
}

std::optional<FoundColumns> ColumnFinder::in_columns(nb::handle mapping, bool is_matched) const {
  if (!PyDict_CheckExact(mapping.ptr())) return std::nullopt;
  std::vector<nb::object> given(names_.size());
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(mapping.ptr(), &position, &key, &value) != 0;) {
    const std::optional<std::size_t> index = match(key, is_matched);
    if (!index) return std::nullopt;
    if (*index != kUnread) given[*index] = nb::borrow(value);
  }

  FoundColumns found{std::vector<std::optional<RequestColumn>>(names_.size())};
  std::optional<std::size_t> rows;
  for (std::size_t index = 0; index < given.size(); ++index) {
    const nb::object& cells = given[index];
    if (!cells.is_valid()) continue;
    std::optional<RequestColumn>& column = found.columns[index];
    column = PyList_Check(cells.ptr()) ? RequestColumn(nb::borrow<nb::list>(cells))
                                       : RequestColumn::of_array(cells);
    if (!column) column.emplace(nb::cast<nb::list>(as_list_(names_[index], cells)));
    if (rows && *rows != column->size()) return std::nullopt;
    rows = column->size();
  }
  if (!rows) return std::nullopt;
  found.rows = *rows;
  return found;
}

std::optional<FoundColumns> ColumnFinder::in_records(nb::handle records, bool is_matched) const {
  // A copy, because making a list may collect garbage, and so run any Python code.
  const nb::tuple rows(records);
  const auto count = static_cast<Py_ssize_t>(rows.size());
  std::vector<nb::object> lists(names_.size());
  // Rows usually have the same key objects in the same order, so each is matched once.
  std::vector<std::pair<nb::object, std::size_t>> recent_keys;
  for (Py_ssize_t row = 0; row < count; ++row) {
    PyObject* record = PyTuple_GetItem(rows.ptr(), row);
    if (!PyDict_CheckExact(record)) return std::nullopt;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t position = 0;
    for (std::size_t slot = 0; PyDict_Next(record, &position, &key, &value) != 0; ++slot) {
      if (slot == recent_keys.size()) recent_keys.emplace_back();
      auto& [recent, index] = recent_keys[slot];
      if (recent.ptr() != key) {
        const std::optional<std::size_t> matched = match(key, is_matched);
        if (!matched) return std::nullopt;
        recent = nb::borrow(key);
        index = *matched;
      }
      if (index == kUnread) continue;
      nb::object cell = nb::borrow(value);
      if (!lists[index].is_valid()) lists[index] = nulls(count);
      PyList_SetItem(lists[index].ptr(), row, cell.release().ptr());
    }
  }

  FoundColumns found{std::vector<std::optional<RequestColumn>>(names_.size()), rows.size()};
  for (std::size_t index = 0; index < lists.size(); ++index) {
    if (lists[index].is_valid()) found.columns[index].emplace(nb::borrow<nb::list>(lists[index]));
  }
  return found;
}

}  // namespace headrace::bindings
