#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/interrupt.h"
#include "headrace/base/error.h"
#include "headrace/data/detail/survey.h"
#include "headrace/io/detail/csv/shared_index.h"
#include "headrace/io/detail/csv/text_index_cache.h"
#include "headrace/io/detail/opener.h"
#include "headrace/io/detail/table_formats.h"

namespace headrace::bindings {
namespace {

std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// A bool, a float, bytes, or an integer that fits 64 bits.
Scalar to_scalar(nb::handle value) {
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::bytes>(value)) return to_string(nb::borrow<nb::bytes>(value));
  std::int64_t whole = 0;
  if (nb::try_cast(value, whole)) return whole;
  return nb::cast<std::uint64_t>(value);
}

void bind_shaping(nb::module_& module) {
  nb::class_<Field>(module, "Field")
      .def(nb::init<>())
      .def_rw("name", &Field::name)
      .def_rw("hash", &Field::hash)
      .def_rw("length", &Field::length)
      .def_rw("max_length", &Field::max_length)
      .def_rw("column", &Field::column)
      .def_rw("split", &Field::split)
      .def_rw("log1p", &Field::log1p)
      .def_rw("scale", &Field::scale)
      .def_rw("offset", &Field::offset)
      .def_rw("boundaries", &Field::boundaries)
      .def_rw("num_buckets", &Field::num_buckets)
      .def("set_dtype",
           [](Field& field, std::string_view name) { field.dtype = parse_dtype(name); })
      .def("set_default",
           [](Field& field, nb::handle value) { field.default_value = to_scalar(value); })
      .def("set_pad", [](Field& field, nb::handle value) { field.pad = to_scalar(value); });
  nb::class_<Cross>(module, "Cross")
      .def(nb::init<std::string, std::vector<std::string>, std::optional<std::int64_t>>(),
           nb::arg("name"), nb::arg("columns"), nb::arg("num_buckets").none());
  nb::enum_<Comparison>(module, "Comparison")
      .value("IN", Comparison::kIn)
      .value("NOT_IN", Comparison::kNotIn)
      .value("LESS", Comparison::kLess)
      .value("AT_MOST", Comparison::kAtMost)
      .value("GREATER", Comparison::kGreater)
      .value("AT_LEAST", Comparison::kAtLeast)
      .value("NULL", Comparison::kNull)
      .value("NOT_NULL", Comparison::kNotNull);
  nb::class_<Filter>(module, "Filter")
      .def(nb::init<std::string, Comparison>())
      .def("add_value",
           [](Filter& filter, nb::handle value) { filter.values.push_back(to_scalar(value)); });
}

// Decodes with Python's codecs, so that an encoding has the names that it has in open().
TextDecoder make_python_decoder(const std::string& encoding) {
  const nb::gil_scoped_acquire acquire;
  nb::object found = nb::module_::import_("headrace._data.csv").attr("decoder_for")(encoding);
  if (found.is_none()) return {};
  // The decoder is called and dropped on threads that do not hold the GIL.
  const std::shared_ptr<PyObject> decode(found.release().ptr(), [](PyObject* object) {
    const nb::gil_scoped_acquire acquire_to_drop;
    Py_DECREF(object);
  });
  return [decode](std::string_view bytes, bool last) {
    const nb::gil_scoped_acquire acquire_to_decode;
    try {
      const nb::object text = nb::handle(decode.get())(nb::bytes(bytes.data(), bytes.size()), last);
      return to_string(nb::cast<nb::bytes>(text.attr("encode")()));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_UnicodeError)) throw;
      // The full message of a UnicodeDecodeError gives an offset in the block, not in the file.
      throw DataError(nb::str(nb::getattr(error.value(), "reason", error.value())).c_str());
    }
  };
}

// Options share the cache and not its Python object, so that they can be dropped without the GIL.
struct SharedCache {
  std::shared_ptr<TextIndexCache> cache = std::make_shared<TextIndexCache>();
};

void bind_options(nb::module_& module) {
  nb::enum_<OptionStyle>(module, "OptionStyle")
      .value("PYTHON", OptionStyle::kPython)
      .value("YAML", OptionStyle::kYaml)
      .value("FLAGS", OptionStyle::kFlags);
  nb::class_<SharedCache>(module, "TextIndexCache")
      .def(nb::init<>())
      .def("add_bytes", [](SharedCache& shared, const nb::bytes& bytes) {
        shared.cache->add_bytes({bytes.c_str(), bytes.size()});
      });
  nb::class_<CsvOptions>(module, "CsvOptions")
      .def("__init__",
           [](CsvOptions* options) {
             new (options) CsvOptions{.make_decoder = make_python_decoder};
           })
      .def_rw("separator", &CsvOptions::separator)
      .def_rw("header", &CsvOptions::header)
      .def_rw("names", &CsvOptions::names)
      .def_rw("skip_lines", &CsvOptions::skip_lines)
      .def_rw("trim", &CsvOptions::trim)
      .def_rw("decimal", &CsvOptions::decimal)
      .def_rw("quote", &CsvOptions::quote)
      .def_rw("null_values", &CsvOptions::null_values)
      .def_rw("encoding", &CsvOptions::encoding)
      .def_rw("keep_empty_rows", &CsvOptions::keep_empty_rows)
      .def_rw("keep_row_numbers", &CsvOptions::keep_row_numbers)
      .def_rw("date_order", &CsvOptions::date_order)
      .def_rw("units", &CsvOptions::units)
      .def_rw("totals", &CsvOptions::totals)
      .def_rw("multiline", &CsvOptions::multiline)
      .def("use_cache", [](CsvOptions& options,
                           const SharedCache& shared) { options.index_cache = shared.cache; })
      .def_rw("style", &CsvOptions::style);
  nb::class_<DatasetOptions>(module, "DatasetOptions")
      .def(nb::init<>())
      .def_rw("batch_size", &DatasetOptions::batch_size)
      .def_rw("fields", &DatasetOptions::fields)
      .def_rw("exclude", &DatasetOptions::exclude)
      .def_rw("shuffle", &DatasetOptions::shuffle)
      .def_rw("seed", &DatasetOptions::seed)
      .def_rw("drop_remainder", &DatasetOptions::drop_remainder)
      .def_rw("rank", &DatasetOptions::rank)
      .def_rw("world_size", &DatasetOptions::world_size)
      .def_rw("threads", &DatasetOptions::threads)
      .def_rw("memory_limit", &DatasetOptions::memory_limit)
      .def_rw("lanes", &DatasetOptions::lanes)
      .def_rw("crosses", &DatasetOptions::crosses)
      .def_rw("filters", &DatasetOptions::filters)
      .def_rw("bucket_by", &DatasetOptions::bucket_by)
      .def_rw("expand", &DatasetOptions::expand)
      .def_rw("known_columns", &DatasetOptions::known_columns)
      .def("set_holdout", [](DatasetOptions& options, std::int64_t period,
                             bool takes_held_out) { options.holdout = {period, takes_held_out}; })
      .def_rw("csv", &DatasetOptions::csv);
}

// Names and messages may hold any bytes.
nb::object to_text(const std::optional<std::string>& text) {
  return text ? nb::steal(PyUnicode_DecodeFSDefaultAndSize(text->data(), std::ssize(*text)))
              : nb::none();
}

// Returns a list of files, a list of columns, and the number of rows that were read.
nb::tuple survey_mix(const Mix& mix, const DatasetOptions& options, std::int64_t rows) {
  const Survey found = interruptibly([&](const std::function<void()>& check) {
    return survey(describe_parts(mix, options, check).front(), options, rows, check);
  });
  nb::list files;
  for (const Survey::File& file : found.files)
    files.append(nb::make_tuple(to_text(file.name), file.format, file.rows, file.bytes));
  nb::list columns;
  for (const Survey::Summary& column : found.columns) {
    nb::list variants;
    for (const Survey::Variant& variant : column.variants)
      variants.append(nb::make_tuple(variant.type, variant.files, to_text(variant.first_file)));
    columns.append(nb::make_tuple(to_text(column.name), column.type, to_text(column.problem),
                                  variants, column.nulls, column.distinct, column.entries,
                                  column.shortest, column.longest));
  }
  return nb::make_tuple(files, columns, found.rows_read);
}

// The mix borrows the capsule's stream.
void add_stream(Mix& mix, nb::handle capsule, bool in_memory) {
  void* stream = PyCapsule_GetPointer(capsule.ptr(), "arrow_array_stream");
  if (stream == nullptr) throw nb::python_error();
  mix.parts.back().sources.emplace_back(
      StreamSource{static_cast<ArrowArrayStream*>(stream), in_memory});
}

// Returns, for each source, None or its table's format, the table's path and its own.
nb::list tables_of(const std::vector<nb::bytes>& sources) {
  std::vector<std::string> paths;
  paths.reserve(sources.size());
  for (const nb::bytes& source : sources) paths.push_back(to_string(source));
  const auto found =
      interruptibly([&](const std::function<void()>& /*check*/) { return find_tables(paths); });
  nb::list tables;
  for (const std::optional<TableFolder>& table : found) {
    if (table) {
      tables.append(nb::make_tuple(table->format, to_text(table->root), to_text(table->path)));
    } else {
      tables.append(nb::none());
    }
  }
  return tables;
}

void bind_snapshots(nb::module_& module) {
  nb::class_<SnapshotSource>(module, "SnapshotSource")
      .def("__init__",
           [](SnapshotSource* snapshot, const nb::bytes& address) {
             new (snapshot) SnapshotSource{to_string(address), {}, {}};
           })
      .def_rw("columns", &SnapshotSource::columns)
      .def_rw("dropped", &SnapshotSource::dropped)
      .def("add_file",
           [](SnapshotSource& snapshot, const nb::bytes& path, std::int64_t bytes) {
             snapshot.files.push_back({to_string(path), bytes});
           })
      .def(
          "add_key",
          [](SnapshotSource& snapshot, const std::string& name, std::string_view dtype,
             const std::optional<nb::bytes>& value) {
            snapshot.files.back().keys.push_back(
                {name, parse_dtype(dtype),
                 value ? std::optional(to_string(*value)) : std::nullopt});
          },
          nb::arg("name"), nb::arg("dtype"), nb::arg("value").none());
  module.def("find_tables", tables_of,
             nb::sig("def find_tables(sources: list[bytes], /) -> "
                     "list[tuple[str, str, str] | None]"));
}

}  // namespace

void bind_sources(nb::module_& module) {
  bind_shaping(module);
  bind_options(module);
  bind_snapshots(module);
  nb::class_<Mix>(module, "Mix")
      .def(nb::init<>())
      .def_rw("column", &Mix::column)
      .def_rw("rows", &Mix::rows)
      .def("add_part", [](Mix& mix, double weight) { mix.parts.push_back({{}, weight}); })
      .def("add_path",
           [](Mix& mix, const nb::bytes& path) {
             mix.parts.back().sources.emplace_back(to_string(path));
           })
      .def("add_snapshot",
           [](Mix& mix, const SnapshotSource& snapshot) {
             mix.parts.back().sources.emplace_back(snapshot);
           })
      .def("add_stream", add_stream, nb::keep_alive<1, 2>());
  module.def("open_dataset", [](const Mix& mix, const DatasetOptions& options) {
    std::uint64_t contents = 0;
    Dataset dataset = interruptibly([&](const std::function<void()>& check) {
      const auto parts = describe_parts(mix, options, check, &contents);
      return Dataset(std::make_shared<const Manifest>(parts, options, mix.rows), options);
    });
    return std::pair(std::move(dataset), contents);
  });
  module.def("index_own_share", [](const Mix& mix, const DatasetOptions& options) {
    const std::string bytes = interruptibly(
        [&](const std::function<void()>& check) { return index_own_share(mix, options, check); });
    return nb::bytes(bytes.data(), bytes.size());
  });
  module.def("survey", survey_mix,
             nb::sig("def survey(mix: Mix, options: DatasetOptions, rows: int, /) -> "
                     "tuple[list[typing.Any], list[typing.Any], int]"));
}

}  // namespace headrace::bindings
