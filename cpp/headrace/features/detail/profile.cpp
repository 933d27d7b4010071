#include "headrace/features/detail/profile.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/buffer_pool.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/column/detail/cast.h"
#include "headrace/column/detail/formatted_text.h"
#include "headrace/data/detail/column_names.h"
#include "headrace/data/detail/reconcile.h"
#include "headrace/data/detail/value.h"
#include "headrace/features/detail/partial_profile.h"

namespace headrace {
namespace {

constexpr std::int64_t kStretches = 256;
constexpr std::int64_t kMaxSampleRows = 65536;
constexpr std::int64_t kMinSampleRows = 4096;
constexpr std::int64_t kMaxSampleValues = std::int64_t{1} << 23;
constexpr std::int64_t kMaxScannedValues = std::int64_t{1} << 28;
// For each column and stretch of the sample.
constexpr std::size_t kMaxKeptValues = 4096;
constexpr std::int64_t kMaxLabelStretches = 16384;
constexpr std::int64_t kMinLabelStretchRows = 64;
// The visits are cut into tasks. Their number depends on the data alone, and so does the result.
constexpr std::int64_t kMinTasks = 16;
constexpr std::int64_t kMaxTasks = 256;
constexpr std::int64_t kMaxPartialProfiles = 65536;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct Classified {
  ValueClass kind;
  double number = kNaN;
  std::int64_t id = kMissingId;
};

Classified classify_number(double number) {
  if (std::isnan(number)) return {ValueClass::kMissing};
  if (std::abs(number) < 0x1p63 && number == std::trunc(number))
    return {ValueClass::kInteger, number, static_cast<std::int64_t>(number)};
  return {ValueClass::kFraction, number, std::bit_cast<std::int64_t>(number)};
}

Classified classify_time(double seconds) {
  const auto whole = static_cast<std::int64_t>(std::clamp(seconds, -1e18, 1e18));
  return {whole % 86400 == 0 ? ValueClass::kDate : ValueClass::kDateAndTime, kNaN, whole};
}

// An amount or a date in a column that a stray word has left as text.
std::optional<Classified> classify_formatted(std::string_view text) {
  // Each has a digit, and something that ids of letters and digits have not.
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  if (std::ranges::all_of(text, [&](char c) { return is_digit(c) || (c >= 'A' && c <= 'z'); }) ||
      std::ranges::none_of(text, is_digit)) {
    return std::nullopt;
  }
  if (const std::optional<BareNumber> bare = strip_number_format(text);
      bare && !bare->only_spaced) {
    for (const char decimal : {'.', ','}) {
      if (const std::optional<double> number = parse_float(bare->text, decimal))
        return Classified{ValueClass::kFraction, *number, std::bit_cast<std::int64_t>(*number)};
    }
  }
  for (const std::optional<Moment>& moment : read_date(text).moments) {
    if (moment) return classify_time(std::floor(static_cast<double>(moment->nanoseconds) / 1e9));
  }
  return std::nullopt;
}

// In a text file, a comma may be the decimal mark.
Classified classify_text(std::string_view written, bool in_text_file) {
  const std::string_view text = canonical_text(written);
  if (is_missing_marker(text)) return {ValueClass::kMissing};
  // Every fraction and time has one of these, and most words have none.
  const bool has_marks = std::ranges::any_of(text, [](char c) { return c >= '+' && c <= '.'; });
  if (const std::optional<std::int64_t> id = plain_integer(text))
    return {ValueClass::kInteger, parse_float(text).value_or(kNaN), *id};
  if (const std::optional<bool> flag = parse_bool(text))
    return {ValueClass::kBool, *flag ? 1.0 : 0.0, *flag ? 1 : 0};
  for (const char decimal : {'.', ','}) {
    const std::optional<Spelling> spelling = has_marks ? spell_number(text, decimal) : std::nullopt;
    if (spelling && !spelling->padded && (spelling->fraction || spelling->signed_exponent) &&
        (in_text_file || text.find(',') == std::string::npos)) {
      const double number = parse_float(text, decimal).value_or(kNaN);
      return {ValueClass::kFraction, number, std::bit_cast<std::int64_t>(number)};
    }
  }
  if (text == "inf" || text == "-inf") return classify_number(parse_float(text).value_or(kNaN));
  if (const std::optional<Moment> moment = has_marks ? parse_moment(text) : std::nullopt)
    return classify_time(std::floor(static_cast<double>(moment->nanoseconds) / 1e9));
  if (const std::optional<Classified> found =
          in_text_file ? classify_formatted(text) : std::nullopt)
    return *found;
  return {is_spreadsheet_error(text) ? ValueClass::kSpreadsheetError : ValueClass::kWord, kNaN,
          static_cast<std::int64_t>(hash_text(text))};
}

Classified classify(const Value& value, bool in_text_file) {
  if (const auto* whole = std::get_if<std::int64_t>(&value))
    return {ValueClass::kInteger, static_cast<double>(*whole), *whole};
  if (const auto* number = std::get_if<float>(&value)) return classify_number(*number);
  if (const auto* number = std::get_if<double>(&value)) return classify_number(*number);
  if (const auto* text = std::get_if<std::string_view>(&value))
    return classify_text(*text, in_text_file);
  if (const auto* whole = std::get_if<std::uint64_t>(&value))
    return {ValueClass::kInteger, static_cast<double>(*whole), std::bit_cast<std::int64_t>(*whole)};
  if (const auto* flag = std::get_if<bool>(&value))
    return {ValueClass::kBool, *flag ? 1.0 : 0.0, *flag ? 1 : 0};
  if (const auto* time = std::get_if<Timestamp>(&value)) return classify_time(time->seconds());
  return {ValueClass::kMissing};
}

// What classify() would tell of some numbers, in all.
struct NumberSummary {
  std::int64_t integers = 0;
  std::int64_t fractions = 0;
  double minimum = std::numeric_limits<double>::infinity();
  double maximum = -std::numeric_limits<double>::infinity();
};

NumberSummary summarise(std::span<const std::int64_t> values) {
  return with_best_isa([values]() -> NumberSummary {
    std::int64_t count = 0;
    std::int64_t lowest = INT64_MAX;
    std::int64_t highest = INT64_MIN;
    for (const std::int64_t value : values) {
      const std::int64_t present = -static_cast<std::int64_t>(value != kMissingId);
      count -= present;
      lowest = std::min(lowest, (value & present) | (INT64_MAX & ~present));
      highest = std::max(highest, (value & present) | (INT64_MIN & ~present));
    }
    if (count == 0) return {};
    return {count, 0, static_cast<double>(lowest), static_cast<double>(highest)};
  });
}

template <std::floating_point Float>
NumberSummary summarise(std::span<const Float> values) {
  return with_best_isa([values] {
    NumberSummary found;
    for (const double value : values) {
      const Classified each = classify_number(value);
      found.integers += each.kind == ValueClass::kInteger ? 1 : 0;
      found.fractions += each.kind == ValueClass::kFraction ? 1 : 0;
      if (!std::isfinite(value)) continue;
      found.minimum = std::min(found.minimum, value);
      found.maximum = std::max(found.maximum, value);
    }
    return found;
  });
}

void add_to_stretch(const Classified& value, const std::string& text, std::int64_t row,
                    LabelStretches& stretches) {
  const auto index = static_cast<std::size_t>(row / stretches.length) - stretches.first;
  if (stretches.classes) {
    std::vector<std::int32_t>& counts = (*stretches.classes)[text];
    counts.resize(stretches.counts.size());
    ++counts[index];
    if (stretches.classes->size() > kMaxClasses) stretches.classes.reset();
  }
  const double number = value.kind == ValueClass::kWord
                            ? static_cast<double>(static_cast<std::uint64_t>(value.id)) / 0x1p64
                            : std::copysign(std::log1p(std::abs(value.number)), value.number);
  if (!std::isfinite(number)) return;
  const double deviation = number - stretches.means[index];
  stretches.means[index] += deviation / static_cast<double>(++stretches.counts[index]);
  stretches.squares[index] += deviation * (number - stretches.means[index]);
}

// Rows [start, end) of a row group.
struct Stretch {
  std::int64_t start;
  std::int64_t end;
  // The number of its first row among all rows that are read.
  std::int64_t number;
};

struct GroupVisit {
  std::size_t file;
  std::size_t group;
  std::vector<Stretch> stretches;
};

// About `rows` of the `total` rows, in stretches that include the first row and the last.
std::vector<GroupVisit> plan_visits(const Manifest::Part& part, std::int64_t total,
                                    std::int64_t rows) {
  const std::int64_t length = ceil_div(std::min(rows, total), kStretches);
  const auto bounds = [&](std::int64_t i) {
    if (rows >= total)
      return std::pair(part_start(total, i, kStretches), part_start(total, i + 1, kStretches));
    const auto start_of = [&](std::int64_t k) {
      return part_start(total - length, k, kStretches - 1);
    };
    return std::pair(start_of(i),
                     i + 1 < kStretches ? std::min(start_of(i) + length, start_of(i + 1)) : total);
  };
  std::vector<GroupVisit> visits;
  std::int64_t next = 0;
  std::int64_t before = 0;
  std::int64_t number = 0;
  for (std::size_t file = 0; file < part.files.size(); ++file) {
    for (std::size_t group = 0; group < part.files[file]->num_groups(); ++group) {
      const std::int64_t after = before + part.files[file]->rows_in(group);
      GroupVisit visit{file, group, {}};
      for (; next < kStretches && bounds(next).first < after; ++next) {
        const auto [start, end] = bounds(next);
        const Stretch stretch{std::max(start, before) - before, std::min(end, after) - before,
                              number};
        if (stretch.end > stretch.start) visit.stretches.push_back(stretch);
        number += stretch.end - stretch.start;
        if (end > after) break;
      }
      if (!visit.stretches.empty()) visits.push_back(std::move(visit));
      before = after;
    }
  }
  return visits;
}

// Adds one column of one row group to its profile.
class GroupProfiler {
 public:
  GroupProfiler(const DataFile& file, std::size_t column, bool keeps_sample, ColumnProfile& profile)
      : file_(&file),
        column_(column),
        stored_(&(*file.columns)[column]),
        keeps_sample_(keeps_sample),
        profile_(&profile) {}

  void read(const GroupVisit& visit, ReadContext& context) {
    const ColumnRequest request = request_values(*stored_, stored_->dtype.value_or(DType::kInt64));
    const auto reader = file_->open(visit.group, column_, request, context);
    Column piece(request.type.dtype, request.type.depth, context.pool());
    const std::int64_t piece_rows = request.type.depth > 0 ? 64 : 4096;
    std::int64_t row = 0;
    for (const Stretch stretch : visit.stretches) {
      if (stretch.start > row) reader->skip(static_cast<std::size_t>(stretch.start - row));
      kept_limit_ = profile_->ids.size() + kMaxKeptValues;
      for (row = stretch.start; row < stretch.end; row += static_cast<std::int64_t>(piece.rows)) {
        piece.clear();
        reader->read(static_cast<std::size_t>(std::min(piece_rows, stretch.end - row)), piece);
        add_rows(piece, file_->group_starts[visit.group] + row,
                 stretch.number + row - stretch.start);
      }
    }
  }

 private:
  void add_rows(const Column& piece, std::int64_t first_row, std::int64_t first_number) {
    const auto valid = piece.valid.as<std::uint8_t>();
    profile_->rows += static_cast<std::int64_t>(piece.rows);
    if (!keeps_sample_ && !profile_->stretches && add_plain_numbers(piece)) return;
    for (std::size_t row = 0; row < piece.rows; ++row) {
      row_ = first_row + static_cast<std::int64_t>(row);
      number_ = first_number + static_cast<std::int64_t>(row);
      keeps_row_ = keeps_sample_ && profile_->ids.size() < kept_limit_;
      if (stored_->depth > 0) {
        entries_.clear();
        const std::size_t end = first_value_of(piece, 0, stored_->depth, row + 1);
        for (std::size_t i = first_value_of(piece, 0, stored_->depth, row); i < end; ++i)
          entries_.push_back(value_at(piece, i, stored_->per_second));
        if (valid.empty() || valid[row] != 0) add_list();
      } else if (const Value value = value_at(piece, row, stored_->per_second);
                 parses_as_list(value)) {
        add_list();
      } else if (!is_missing(value)) {
        add(value);
      }
      if (!keeps_row_) continue;
      profile_->sample_rows.push_back(number_);
      profile_->offsets.push_back(std::ssize(profile_->ids));
    }
  }

  // Counts a piece of single numbers without a Value for each. Returns false, having changed
  // nothing, if it is another piece or holds the first value of a class, which needs an example.
  bool add_plain_numbers(const Column& piece) {
    if (stored_->depth > 0 || stored_->per_second > 0) return false;
    NumberSummary found;
    if (piece.dtype == DType::kInt64) {
      found = summarise(piece.values.as<std::int64_t>());
    } else if (piece.dtype == DType::kFloat64) {
      found = summarise(piece.values.as<double>());
    } else if (piece.dtype == DType::kFloat32) {
      found = summarise(piece.values.as<float>());
    } else {
      return false;
    }
    std::int64_t& integers = profile_->counts[static_cast<std::size_t>(ValueClass::kInteger)];
    std::int64_t& fractions = profile_->counts[static_cast<std::size_t>(ValueClass::kFraction)];
    if ((integers == 0 && found.integers > 0) || (fractions == 0 && found.fractions > 0))
      return false;
    integers += found.integers;
    fractions += found.fractions;
    profile_->minimum = std::min(profile_->minimum, found.minimum);
    profile_->maximum = std::max(profile_->maximum, found.maximum);
    return true;
  }

  bool parses_as_list(const Value& value) {
    const auto* text = std::get_if<std::string_view>(&value);
    if (text == nullptr || !is_list_text(*text)) return false;
    entries_.clear();
    try {
      parse_list_text(*text, entries_);
    } catch (const CastFailure&) {  // NOLINT(bugprone-empty-catch)
      // The feature's reader reports it.
    }
    return true;
  }

  void add_list() {
    ++profile_->lists;
    if (entries_.empty()) return;
    profile_->shortest = std::min(profile_->shortest, std::ssize(entries_));
    profile_->longest = std::max(profile_->longest, std::ssize(entries_));
    for (const Value& entry : entries_) add(entry);
  }

  void add(const Value& value) {
    ColumnProfile& profile = *profile_;
    const Classified found = classify(value, stored_->guess != Guess::kNone);
    const auto kind = static_cast<std::size_t>(found.kind);
    if (profile.counts[kind]++ == 0)
      profile.examples[kind] = file_->where(stored_->name, row_) + ": " + show(value);
    if (std::isfinite(found.number)) {
      profile.minimum = std::min(profile.minimum, found.number);
      profile.maximum = std::max(profile.maximum, found.number);
    }
    if (keeps_row_) {
      profile.numbers.push_back(found.number);
      profile.ids.push_back(found.id);
    }
    if (!profile.stretches) return;
    const std::string text = profile.distinct ? to_text(value) : std::string();
    add_to_stretch(found, text, number_, *profile.stretches);
    if (profile.distinct) {
      ++(*profile.distinct)[text];
      if (profile.distinct->size() > kMaxDistinct) profile.distinct.reset();
    }
  }

  const DataFile* file_;
  std::size_t column_;
  const StoredColumn* stored_;
  bool keeps_sample_;
  ColumnProfile* profile_;
  std::vector<Value> entries_;
  // The current row's number in its file, and among all rows that are read.
  std::int64_t row_ = 0;
  std::int64_t number_ = 0;
  std::size_t kept_limit_ = 0;
  bool keeps_row_ = false;
};

// A column that is read: its profile, and its number among the reconciler's fields.
struct Target {
  ColumnProfile* profile;
  std::size_t field;
  bool is_label;
};

// Makes room for a label's values in rows [start, end) of those that are read.
void begin_label(std::int64_t start, std::int64_t end, std::int64_t total_rows,
                 ColumnProfile& profile) {
  profile.distinct.emplace();
  LabelStretches& stretches = profile.stretches.emplace();
  stretches.length = std::max(kMinLabelStretchRows, ceil_div(total_rows, kMaxLabelStretches));
  stretches.first = static_cast<std::size_t>(start / stretches.length);
  const auto count = static_cast<std::size_t>(ceil_div(end, stretches.length)) - stretches.first;
  stretches.counts.resize(count);
  stretches.means.resize(count);
  stretches.squares.resize(count);
  stretches.classes.emplace();
}

// Reads rows from all over the data into the profiles of some columns. It borrows its arguments.
class Profiler {
 public:
  Profiler(const Manifest::Part& part, std::int64_t total_rows, Reconciler& reconciler,
           const ProfileOptions& wanted, const DatasetOptions& options)
      : part_(&part),
        total_rows_(total_rows),
        wanted_(&wanted),
        options_(&options),
        context_(std::make_shared<BufferPool>(), options.memory_limit),
        threads_(resolve_threads(options.threads)) {
    for (std::size_t file = 0; file < part.files.size(); ++file) {
      indices_.push_back(reconciler.indices_in(file));
      if (part.files[file]->remote) threads_ = std::max(threads_, kRemoteThreads);
    }
  }

  // Replaces the counts of the `targets` by those of about `rows` rows.
  void read(std::span<const Target> targets, std::int64_t rows, bool keeps_sample,
            const std::function<void()>& check_interrupt) {
    if (targets.empty()) return;
    for (const Target& target : targets) {
      ColumnProfile& profile = *target.profile;
      profile.rows = profile.lists = 0;
      profile.counts = {};
      if (target.is_label) begin_label(0, total_rows_, total_rows_, profile);
    }
    const Pass pass{targets, plan_visits(*part_, total_rows_, rows), keeps_sample};
    const auto merge = [&](const Results& results) {
      parallel_for(threads_, targets.size(), [&](std::size_t i) {
        for (const auto& result : results) merge_profile(result.at(i), *targets[i].profile);
      });
    };
    if (!wanted_->on_all) return merge(read_share(pass, 0, 1, check_interrupt));
    const auto work = [&](const std::function<void()>& check) {
      Results results = read_share(pass, options_->rank, options_->world_size, check);
      std::string bytes;
      Archive::writing(bytes)(results);
      return bytes;
    };
    const std::string data =
        std::to_string(total_rows_) + " rows in " + std::to_string(targets.size()) + " columns";
    for (const std::string& bytes : wanted_->on_all(work, data)) {
      Results results;
      Archive::reading(bytes)(results);
      merge(results);
    }
  }

 private:
  struct Pass {
    std::span<const Target> targets;
    std::vector<GroupVisit> visits;
    bool keeps_sample;
  };
  // By task, and then by target.
  using Results = std::vector<std::vector<ColumnProfile>>;

  Results read_share(const Pass& pass, int rank, int world_size,
                     const std::function<void()>& check_interrupt) {
    const std::int64_t visits = std::ssize(pass.visits);
    if (visits == 0) return {};
    const std::int64_t tasks = std::min(
        visits, std::clamp(kMaxPartialProfiles / std::ssize(pass.targets), kMinTasks, kMaxTasks));
    const std::int64_t first = part_start(tasks, rank, world_size);
    Results results(static_cast<std::size_t>(part_start(tasks, rank + 1, world_size) - first));
    parallel_for(threads_, results.size(), [&](std::size_t i) {
      const std::int64_t task = first + static_cast<std::int64_t>(i);
      results[i] = read_task(pass,
                             {pass.visits.begin() + part_start(visits, task, tasks),
                              pass.visits.begin() + part_start(visits, task + 1, tasks)},
                             check_interrupt);
    });
    return results;
  }

  std::vector<ColumnProfile> read_task(const Pass& pass, std::span<const GroupVisit> visits,
                                       const std::function<void()>& check_interrupt) {
    std::vector<ColumnProfile> profiles(pass.targets.size());
    const Stretch& last = visits.back().stretches.back();
    for (std::size_t i = 0; i < profiles.size(); ++i) {
      if (!pass.targets[i].is_label) continue;
      begin_label(visits.front().stretches.front().number, last.number + last.end - last.start,
                  total_rows_, profiles[i]);
    }
    for (const GroupVisit& visit : visits) {
      check_interrupt();
      const DataFile& file = *part_->files[visit.file];
      const std::shared_ptr<void> loaded = file.load(visit.group, context_);
      parallel_for(threads_, profiles.size(), [&](std::size_t i) {
        const int column = (*indices_[visit.file])[pass.targets[i].field];
        if (column == Reconciler::kLacking) return;
        GroupProfiler(file, static_cast<std::size_t>(column), pass.keeps_sample, profiles[i])
            .read(visit, context_);
      });
    }
    return profiles;
  }

  const Manifest::Part* part_;
  std::int64_t total_rows_;
  const ProfileOptions* wanted_;
  const DatasetOptions* options_;
  ReadContext context_;
  int threads_;
  // By file: where it has each of the reconciler's fields.
  std::vector<std::shared_ptr<const std::vector<int>>> indices_;
};

bool has_no_words(const ColumnProfile& profile) {
  return profile.lists == 0 && profile.counts[static_cast<std::size_t>(ValueClass::kWord)] == 0;
}

void note_types(const std::vector<Occurrence>& occurrences, ColumnProfile& profile) {
  for (const Occurrence each : occurrences) {
    const StoredColumn& stored = *each.column;
    if (!stored.problem.empty() && stored.guess == Guess::kNone) profile.problem = stored.problem;
    if (!stored.doubt.empty()) profile.doubt = each.file->where(stored.name) + ": " + stored.doubt;
    profile.is_guessed |= stored.guess != Guess::kNone;
    if (!stored.dtype || stored.guess == Guess::kMarkers) continue;
    profile.is_text |= is_bytes(*stored.dtype);
    profile.is_float |= is_float(*stored.dtype);
  }
}

}  // namespace

Profile profile(const Manifest::Part& part, const ProfileOptions& wanted,
                const DatasetOptions& options, const std::function<void()>& check_interrupt) {
  Profile result;
  for (const auto& file : part.files)
    result.rows += std::min(file->group_starts.back(), INT64_MAX - result.rows);
  Reconciler reconciler(part.files);
  std::vector<Field> fields = reconciler.all_loose_fields();
  for (const Field& field : fields) result.columns.push_back({.name = field.name});

  const auto loosely = [](const std::vector<std::string>& names) {
    return LooseNames(names.begin(), names.end());
  };
  const LooseNames chosen = loosely(wanted.columns.value_or(std::vector<std::string>()));
  const LooseNames labels = loosely(wanted.labels);
  std::vector<Target> targets;
  for (std::size_t i = 0; i < fields.size(); ++i) {
    ColumnProfile& column = result.columns[i];
    if (wanted.columns ? !chosen.contains(column.name)
                       : std::ranges::count(wanted.skipped, column.name) > 0)
      continue;
    note_types(reconciler.occurrences(fields[i]), column);
    if (column.problem) continue;
    reconciler.locate(fields[i]);
    targets.push_back({&column, targets.size(), labels.contains(column.name)});
  }

  Profiler profiler(part, result.rows, reconciler, wanted, options);
  const std::int64_t sample_rows =
      std::clamp(kMaxSampleValues / std::max<std::int64_t>(std::ssize(targets), 1), kMinSampleRows,
                 kMaxSampleRows);
  profiler.read(targets, sample_rows, true, check_interrupt);
  if (sample_rows >= result.rows) return result;

  std::erase_if(targets,
                [](const Target& each) { return !each.is_label && !has_no_words(*each.profile); });
  const std::int64_t scanned_rows =
      kMaxScannedValues / std::max<std::int64_t>(std::ssize(targets), 1);
  profiler.read(targets, std::max(scanned_rows, sample_rows), false, check_interrupt);
  if (scanned_rows >= result.rows) return result;

  std::erase_if(targets, [](const Target& each) { return !each.is_label; });
  profiler.read(targets, result.rows, false, check_interrupt);
  return result;
}

}  // namespace headrace
