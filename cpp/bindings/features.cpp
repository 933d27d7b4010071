#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/interrupt.h"
#include "bindings/request_reader.h"
#include "headrace/features/detail/profile.h"
#include "headrace/features/detail/request_builder.h"
#include "headrace/features/encoder.h"
#include "headrace/io/detail/opener.h"

namespace headrace::bindings {
namespace {

Batch build_request(const RequestBuilder& builder, const std::vector<nb::list>& columns,
                    std::size_t rows, std::size_t first_row, const nb::callable& to_plain) {
  RequestReader reader(to_plain);
  std::vector<RequestBuilder::Input> inputs;
  inputs.reserve(columns.size());
  for (const nb::list& cells : columns) {
    const Field& field = builder.fields().at(inputs.size());
    inputs.push_back(reader.read(field, RequestColumn(cells), first_row, rows));
  }
  return without_gil([&] { return builder.build(inputs, rows, first_row); });
}

void bind_encoder(nb::module_& module) {
  using Floats = std::vector<double>;
  nb::enum_<Coercion::Kind>(module, "CoercionKind")
      .value("id", Coercion::Kind::kId)
      .value("number", Coercion::Kind::kNumber)
      .value("time", Coercion::Kind::kTime)
      .value("vector", Coercion::Kind::kVector);
  module.def(
      "coerce",
      [](Field& field, Coercion::Kind kind, std::optional<bool> list, bool verbatim, bool round,
         double minimum, double maximum, bool stored_units) {
        field.coercion = {kind, list, verbatim, round, minimum, maximum, stored_units};
      },
      nb::arg("field"), nb::arg("kind"), nb::arg("lists").none(), nb::arg("verbatim"),
      nb::arg("rounds"), nb::arg("minimum"), nb::arg("maximum"), nb::arg("stored_units"));
  module.def(
      "match_column",
      [](Field& field, bool loosely, bool required) {
        field.loose_name = loosely;
        field.required = required;
      },
      nb::arg("field"), nb::arg("loosely"), nb::arg("required"));
  nb::class_<FeatureSchema::Number>(module, "NumberFeature")
      .def(nb::init<std::string, double, double, Floats, double, double>());
  nb::class_<FeatureSchema::Vector>(module, "VectorFeature")
      .def(nb::init<std::string, Floats, Floats>());
  nb::class_<Encoder>(module, "Encoder")
      .def("__init__",
           [](Encoder* self, std::vector<Field> fields, std::vector<FeatureSchema::Number> numbers,
              std::vector<FeatureSchema::Vector> vectors, std::vector<std::string> times,
              std::vector<Cross> crosses) {
             new (self) Encoder({std::move(fields), std::move(numbers), std::move(vectors),
                                 std::move(times), std::move(crosses)});
           })
      .def("encode", &Encoder::encode, WithoutGil());
  nb::class_<RequestBuilder>(module, "RequestBuilder")
      .def(nb::init<std::vector<Field>>())
      .def("build", build_request);
}

// Names and values may hold any bytes.
nb::str to_str(const std::string& text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

nb::dict to_dict(LabelStretches& stretches) {
  nb::dict facts;
  facts["length"] = stretches.length;
  facts["counts"] = to_numpy(std::move(stretches.counts));
  facts["means"] = to_numpy(std::move(stretches.means));
  facts["squares"] = to_numpy(std::move(stretches.squares));
  facts["classes"] = nb::none();
  if (stretches.classes) {
    const nb::dict classes;
    for (auto& [text, counts] : *stretches.classes)
      classes[to_str(text)] = to_numpy(std::move(counts));
    facts["classes"] = classes;
  }
  return facts;
}

nb::dict to_dict(ColumnProfile& column) {
  nb::dict facts;
  facts["name"] = to_str(column.name);
  facts["doubt"] = column.doubt ? nb::object(to_str(*column.doubt)) : nb::none();
  facts["problem"] = column.problem ? nb::object(to_str(*column.problem)) : nb::none();
  facts["is_text"] = column.is_text;
  facts["is_float"] = column.is_float;
  facts["is_guessed"] = column.is_guessed;
  facts["rows"] = column.rows;
  facts["lists"] = column.lists;
  facts["shortest"] = column.shortest;
  facts["longest"] = column.longest;
  facts["counts"] = column.counts;
  nb::list examples;
  for (const std::string& example : column.examples) examples.append(to_str(example));
  facts["examples"] = examples;
  facts["minimum"] = column.minimum;
  facts["maximum"] = column.maximum;
  facts["distinct"] = nb::none();
  if (column.distinct) {
    const nb::dict distinct;
    for (const auto& [text, count] : *column.distinct) distinct[to_str(text)] = count;
    facts["distinct"] = distinct;
  }
  facts["stretches"] = column.stretches ? nb::object(to_dict(*column.stretches)) : nb::none();
  facts["sample_rows"] = to_numpy(std::move(column.sample_rows));
  facts["offsets"] = to_numpy(std::move(column.offsets));
  facts["numbers"] = to_numpy(std::move(column.numbers));
  facts["ids"] = to_numpy(std::move(column.ids));
  return facts;
}

nb::tuple profile_mix(const Mix& mix, const DatasetOptions& options,
                      std::optional<std::vector<std::string>> columns,
                      std::vector<std::string> skipped, std::vector<std::string> labels,
                      const std::optional<nb::callable>& on_all) {
  ProfileOptions wanted{std::move(columns), std::move(skipped), std::move(labels)};
  if (on_all) {
    wanted.on_all = [&on_all](const ProfileOptions::Work& work, const std::string& data) {
      const nb::gil_scoped_acquire acquire;
      const nb::object run = nb::cpp_function([&work] {
        const std::string bytes = interruptibly(work);
        return nb::bytes(bytes.data(), bytes.size());
      });
      std::vector<std::string> results;
      for (const nb::bytes& bytes : nb::cast<std::vector<nb::bytes>>((*on_all)(run, data)))
        results.emplace_back(bytes.c_str(), bytes.size());
      return results;
    };
  }
  Profile found = interruptibly([&](const std::function<void()>& check) {
    return profile(describe_parts(mix, options, check).front(), wanted, options, check);
  });
  nb::list profiles;
  for (ColumnProfile& column : found.columns) profiles.append(to_dict(column));
  return nb::make_tuple(found.rows, profiles);
}

}  // namespace

void bind_features(nb::module_& module) {
  bind_encoder(module);
  module.attr("MISSING_ID") = kMissingId;
  module.def("profile", profile_mix, nb::arg("mix"), nb::arg("options"), nb::arg("columns").none(),
             nb::arg("skipped"), nb::arg("labels"), nb::arg("on_all").none(),
             nb::sig("def profile(mix: Mix, options: DatasetOptions, columns: list[str] | None, "
                     "skipped: list[str], labels: list[str], on_all: typing.Any) -> tuple[int, "
                     "list[typing.Any]]"));
}

}  // namespace headrace::bindings
