#include "headrace/data/detail/manifest.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string_view>
#include <utility>

#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/data/detail/holdout_file.h"
#include "headrace/data/detail/reconcile.h"

namespace headrace {
namespace {

// The shuffle's two indices.
constexpr double kBytesPerRow = 8;

double bytes_per_row(const Manifest::RowGroup& group) {
  return group.bytes / static_cast<double>(group.rows);
}

// Data that moves to another folder or store is still the same data.
std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

}  // namespace

Manifest::Manifest(const std::vector<Part>& all_parts, const DatasetOptions& options,
                   std::optional<std::int64_t> epoch_rows) {
  const std::vector<Part> parts =
      options.holdout ? with_holdout(all_parts, *options.holdout) : all_parts;
  std::vector<std::shared_ptr<const DataFile>> files;
  for (const Part& part : parts) files.insert(files.end(), part.files.begin(), part.files.end());
  Reconciler reconciler(files);
  plan_columns(reconciler, options, std::ranges::any_of(files, [](const auto& file) {
                 return file->group_starts.back() > 0;
               }));

  value_bytes.resize(plans.size());
  for (const Part& part : parts) {
    const std::size_t first_group = groups.size();
    const std::int64_t rows_before = num_rows;
    for (const auto& file : part.files) {
      sources.push_back({file, reconciler.indices_in(sources.size())});
      add_groups(static_cast<std::uint32_t>(sources.size() - 1), options.memory_limit);
    }
    shares.push_back({first_group, groups.size(), num_rows - rows_before});
  }
  for (double& bytes : value_bytes)
    bytes /= static_cast<double>(std::max<std::int64_t>(num_rows, 1));
  if (parts.size() > 1 || epoch_rows) apportion(parts, epoch_rows);
}

void Manifest::plan_columns(Reconciler& reconciler, const DatasetOptions& options, bool any_rows) {
  Batch::Schema types;
  for (const Field& field :
       options.fields ? *options.fields : reconciler.all_fields(options.exclude)) {
    types.push_back(plans.emplace_back(reconciler.add(field)).type);
  }
  finish.num_fields = plans.size();
  const auto field_named = [this](const std::string& name) -> std::optional<std::size_t> {
    for (std::size_t field = 0; field < finish.num_fields; ++field) {
      if (plans[field].type.name == name) return field;
    }
    return std::nullopt;
  };

  for (const Filter& filter : options.filters) {
    const std::size_t column = plain_column(reconciler, filter.column, false);
    const ColumnType& type = plans[column].type;
    const std::optional<Condition> condition = Condition::resolve(filter, type.dtype);
    if (any_rows && (!condition || (type.depth > 0 && filter.comparison < Comparison::kNull))) {
      throw ConfigError("the filter on \"", filter.column,
                        "\" has a value that cannot be compared with ",
                        describe_type(type.dtype, type.depth), ".");
    }
    if (condition) finish.conditions.emplace_back(column, *condition);
  }
  for (const Cross& cross : options.crosses) {
    std::vector<std::size_t> inputs;
    int depth = 0;
    for (const std::string& name : cross.columns) {
      const std::optional<std::size_t> field = field_named(name);
      inputs.push_back(field &&
                               (!is_bytes(plans[*field].type.dtype) || plans[*field].type.depth > 0)
                           ? *field
                           : plain_column(reconciler, name, true));
      const ColumnType& type = plans[inputs.back()].type;
      if (is_float(type.dtype) || is_bytes(type.dtype) || type.depth > 1) {
        throw ConfigError("cross \"", cross.name, "\" needs ids or lists of ids, but \"", name,
                          "\" is ", describe_type(type.dtype, type.depth),
                          ". Give that field boundaries= or hash=True.");
      }
      depth = std::max(depth, type.depth);
    }
    finish.crosses.emplace_back(std::move(inputs), cross);
    types.push_back({cross.name, DType::kInt64, depth, {}});
  }
  if (options.bucket_by) {
    bucket_column = field_named(*options.bucket_by);
    if (!bucket_column || (any_rows && plans[*bucket_column].type.depth == 0)) {
      throw ConfigError("bucket_by must name a field of lists, which \"", *options.bucket_by,
                        "\" is not.");
    }
  }
  std::set<std::string_view> names;
  for (const ColumnType& type : types) {
    if (!names.insert(type.name).second)
      throw ConfigError("field \"", type.name, "\" is listed twice.");
  }
  schema = std::make_shared<const Batch::Schema>(std::move(types));
}

// The plan that gives a column as it is stored, or with its text hashed. It may be a field's.
std::size_t Manifest::plain_column(Reconciler& reconciler, const std::string& name, bool as_ids) {
  Field plain{.name = name};
  for (std::size_t column = 0; column < plans.size(); ++column) {
    const ColumnPlan& plan = plans[column];
    const Field& field = plan.field;
    if (plan.stored.type.name != name) continue;
    const bool shaped = field.hash || field.split || field.length || field.max_length ||
                        field.log1p || field.scale || field.offset || field.boundaries ||
                        field.num_buckets;
    if (!shaped && !(as_ids && is_bytes(plan.type.dtype))) return column;
    // Files may lack it, as they may for that field.
    if (field.default_value)
      plain.default_value = field.hash || field.split || is_bytes(plan.type.dtype)
                                ? Scalar("")
                                : Scalar(std::int64_t{0});
    if (field.hash || field.split || is_bytes(plan.read.type.dtype)) plain.dtype = DType::kBinary;
  }
  ColumnPlan& plan = plans.emplace_back(reconciler.add(plain));
  if (as_ids && is_bytes(plan.type.dtype)) {
    plan.field.hash = true;
    plan.type.dtype = DType::kInt64;
    plan.stored = plan.read = {plan.type, true, std::string(sizeof(std::int64_t), '\0')};
  }
  return plans.size() - 1;
}

void Manifest::apportion(const std::vector<Part>& parts, std::optional<std::int64_t> epoch_rows) {
  num_rows = epoch_rows.value_or(num_rows);
  long double total = 0;
  for (const Part& part : parts) total += part.weight;
  long double so_far = 0;
  std::int64_t given = 0;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    if (shares[part].rows == 0 && parts[part].weight > 0) {
      throw DataError("source ", part,
                      " of the mix has no rows. Leave it out, or give it the weight 0.");
    }
    so_far += parts[part].weight;
    shares[part].rows = std::llround(so_far / total * static_cast<long double>(num_rows)) - given;
    given += shares[part].rows;
    fingerprint =
        combine(combine(fingerprint, shares[part].end_group), static_cast<std::uint64_t>(given));
  }
}

int Manifest::threads(const DatasetOptions& options) const {
  const bool remote =
      std::ranges::any_of(sources, [](const Source& source) { return source.file->remote; });
  return std::max(resolve_threads(options.threads),
                  remote && !options.threads ? kRemoteThreads : 1);
}

void Manifest::add_groups(std::uint32_t source, std::int64_t memory_limit) {
  // Where smaller rows do not fit, it is the limit that is at fault.
  constexpr double kOrdinaryRow = 32 << 20;
  const double largest_row = std::max(kOrdinaryRow, static_cast<double>(memory_limit) / 3);
  const DataFile& file = *sources[source].file;
  fingerprint = combine(fingerprint, hash_text(base_name(file.name)));
  fingerprint = combine(fingerprint, static_cast<std::uint64_t>(file.bytes) ^ file.signature);
  for (std::uint32_t index = 0; index + 1 < file.group_starts.size(); ++index) {
    const std::int64_t rows = file.group_starts[index + 1] - file.group_starts[index];
    if (rows == 0) continue;
    if (__builtin_add_overflow(num_rows, rows, &num_rows)) {
      throw DataError(file.name, ": the footer claims an impossible number of rows.");
    }
    fingerprint = combine(fingerprint, static_cast<std::uint64_t>(rows));

    double bytes =
        kBytesPerRow * static_cast<double>(rows) + static_cast<double>(file.loaded_bytes(index));
    auto held = static_cast<double>(file.loaded_bytes(index));
    for (std::size_t column = 0; column < plans.size(); ++column) {
      const int stored = (*sources[source].indices)[column];
      const bool lacking = stored == Reconciler::kLacking;
      const ChunkSize size = lacking ? ChunkSize{.values = rows, .reader_bytes = 0}
                                     : file.chunk_size(index, static_cast<std::size_t>(stored));
      const double decoded = decoded_bytes(column, size, rows);
      bytes += decoded;
      held += size.reader_bytes ? static_cast<double>(*size.reader_bytes) : decoded;
    }
    // A mean over rows, since a lane stays longer in a larger group.
    reader_bytes +=
        (held - reader_bytes) * static_cast<double>(rows) / static_cast<double>(num_rows);
    bytes += static_cast<double>(finish.crosses.size() * sizeof(std::int64_t)) *
             static_cast<double>(rows);
    groups.push_back({source, index, rows, bytes});
    if (bytes_per_row(groups.back()) > largest_row) {
      throw DataError(file.name, ": a single row takes about ",
                      std::ceil(bytes_per_row(groups.back()) / (1 << 20)),
                      " MiB, which is more than a third of memory_limit. Raise that, or leave the "
                      "large column out.");
    }
  }
}

// Also adds the values' part of them to `value_bytes`.
double Manifest::decoded_bytes(std::size_t column, ChunkSize size, std::int64_t rows) {
  // A guess that errs on the safe side for ids: three characters and a separator.
  constexpr double kBytesPerPiece = 4;
  const ColumnPlan& plan = plans[column];
  const auto row_count = static_cast<double>(rows);
  const auto text_bytes = static_cast<double>(size.text_bytes);
  const bool lists_in_text = plan.coercer && plan.type.depth > 0 && size.values <= rows;
  double values = plan.field.split || lists_in_text
                      ? std::max(row_count, text_bytes / kBytesPerPiece)
                      : static_cast<double>(size.values);
  const double text_per_value = text_bytes / std::max(values, 1.0);
  if (plan.type.length) {
    values = row_count * static_cast<double>(*plan.type.length);
  } else if (plan.field.max_length && plan.type.depth == 1) {
    values = std::min(values, row_count * static_cast<double>(*plan.field.max_length));
  }
  const auto in_values = [&](DType dtype) {
    return values * (is_bytes(dtype) ? text_per_value : static_cast<double>(size_of(dtype)));
  };
  value_bytes[column] += in_values(plan.read.type.dtype);
  // Offsets: of the rows' lists, of inner lists (at most one per value), and of strings.
  const int levels_per_value =
      std::max(plan.type.depth - 1, 0) + (is_bytes(plan.type.dtype) ? 1 : 0);
  return std::max(in_values(plan.read.type.dtype), in_values(plan.type.dtype)) +
         row_count * (plan.type.depth > 0 ? 9 : 1) + values * 8 * levels_per_value;
}

std::vector<std::int64_t> Manifest::group_rows() const {
  std::vector<std::int64_t> rows(groups.size());
  std::ranges::transform(groups, rows.begin(), &RowGroup::rows);
  return rows;
}

std::vector<Manifest::RowGroup> Manifest::heaviest_first() const {
  std::vector<RowGroup> sorted = groups;
  std::ranges::stable_sort(sorted, std::ranges::greater{}, bytes_per_row);
  return sorted;
}

double Manifest::max_bytes_in(std::int64_t rows) const {
  double bytes = 0;
  for (const RowGroup& group : heaviest_first()) {
    const std::int64_t taken = std::min(rows, group.rows);
    bytes += bytes_per_row(group) * static_cast<double>(taken);
    rows -= taken;
  }
  // A mix may repeat rows.
  return rows > 0 && !groups.empty()
             ? bytes + bytes_per_row(heaviest_first().front()) * static_cast<double>(rows)
             : bytes;
}

std::int64_t Manifest::min_rows_in(double bytes) const {
  if (shares.size() > 1 && !groups.empty())
    return static_cast<std::int64_t>(bytes / bytes_per_row(heaviest_first().front()));
  std::int64_t rows = 0;
  for (const RowGroup& group : heaviest_first()) {
    if (group.bytes > bytes) return rows + static_cast<std::int64_t>(bytes / bytes_per_row(group));
    bytes -= group.bytes;
    rows += group.rows;
  }
  return rows;
}

}  // namespace headrace
