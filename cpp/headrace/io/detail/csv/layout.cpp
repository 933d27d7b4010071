#include "headrace/io/detail/csv/layout.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <utility>

#include "headrace/column/detail/parse_text.h"
#include "headrace/io/detail/csv/option_names.h"
#include "headrace/io/detail/csv/type_guess.h"
#include "headrace/io/detail/csv/units.h"

namespace headrace {
namespace {

constexpr std::size_t kSampleRows = 200;
constexpr std::size_t kMaxTitleRows = 30;
// The separators that are tried. \x01 and tab win a tie, because text rarely holds them.
constexpr std::string_view kSeparators = "\x01\t;,|";

Evidence evidence_of(std::string_view value) {
  Evidence evidence;
  evidence.add(value);
  return evidence;
}

struct Row {
  std::vector<Cell> cells;
  /// The cells' text, without spaces around it.
  std::vector<std::string_view> values;
  std::size_t start;
  std::size_t end;
  std::int64_t line;
  std::int64_t next_line;

  std::size_t filled() const {
    return values.size() - static_cast<std::size_t>(std::ranges::count(values, ""));
  }
  std::size_t width() const {
    std::size_t count = values.size();
    while (count > 0 && values[count - 1].empty()) --count;
    return count;
  }
  bool is_comment() const { return values.front().starts_with('#') && cells.front().quoted == 0; }
};

// The first rows that are not blank, as one separator cuts them.
struct Sample {
  Sample(std::string_view text, const Dialect& how, bool whole) : dialect(how) {
    RowScanner scanner(text, dialect, whole);
    try {
      while (rows.size() < kSampleRows) {
        const std::size_t start = scanner.position();
        const std::span<const Cell> cells = scanner.next();
        if (cells.empty()) break;
        Row row{{cells.begin(), cells.end()},
                {},
                start,
                scanner.position(),
                scanner.row_line(),
                scanner.lines()};
        for (const Cell cell : cells) row.values.push_back(trim_spaces(cell.in(text)));
        if (row.filled() > 0) rows.push_back(std::move(row));
      }
    } catch (const BadLine&) {
      broken = true;
    }
    // The commonest number of fields. Of two that are as common, the larger: the other is a
    // title's.
    std::map<std::size_t, std::size_t> counts;
    for (const Row& row : rows) {
      const std::size_t count = ++counts[row.cells.size()];
      if (std::pair(count, row.cells.size()) > std::pair(agreeing, fields))
        std::tie(agreeing, fields) = std::pair(count, row.cells.size());
    }
    for (const Row& row : rows) {
      if (row.cells.size() == fields) width = std::max(width, row.width());
    }
  }

  // Rows may differ in the separators at their end.
  bool fits(const Row& row) const { return row.cells.size() >= width && row.width() <= fields; }

  std::tuple<bool, double, double> score() const {
    double cells = 0;
    double typed = 0;
    for (const Row& row : rows) {
      cells += static_cast<double>(row.filled());
      typed += static_cast<double>(std::ranges::count_if(row.values, looks_like_value));
    }
    const auto fitting = static_cast<double>(std::ranges::count_if(
        rows, [this](const Row& row) { return row.cells.size() > 1 && fits(row); }));
    return {fields > 1, fitting / static_cast<double>(rows.size() + (broken ? 1 : 0)),
            typed / cells};
  }

  Dialect dialect;
  std::vector<Row> rows;
  bool broken = false;
  std::size_t fields = 0;
  std::size_t agreeing = 0;
  std::size_t width = 0;
};

// What a column holds below the first of `rows`, apart from repeats of that row and `header`.
Evidence evidence_below(std::span<const Row> rows, std::size_t column,
                        std::span<const std::string> header = {}) {
  Evidence below;
  for (const Row& row : rows.subspan(1)) {
    if (column < row.values.size() && row.values != rows.front().values &&
        !std::ranges::equal(row.values, header))
      below.add(row.values[column]);
  }
  return below;
}

// R's write.table() starts each row with its name, and has no name for those in the header.
bool has_row_names(const Sample& sample) {
  const Row& header = sample.rows.front();
  const std::span<const Row> rows(
      std::ranges::find_if(sample.rows,
                           [&](const Row& row) { return row.values != header.values; }),
      sample.rows.end());
  if (header.cells.size() + 1 != sample.width || rows.empty() ||
      header.filled() != header.cells.size() ||
      std::ranges::any_of(header.values, looks_like_value)) {
    return false;
  }
  // A decimal comma, too, makes one field more. So between commas only R's quotes are proof.
  bool quoted = std::ranges::all_of(header.cells, [](Cell cell) { return cell.quoted != 0; });
  bool counts = sample.dialect.separator != ',' && header.cells.size() > 1;
  std::set<std::string_view> seen;
  for (const Row& row : rows) {
    if (row.values == header.values) break;
    if (row.cells.size() != sample.width || !seen.insert(row.values[0]).second) return false;
    quoted &= row.cells[0].quoted != 0;
    counts &= row.values[0] == std::to_string(seen.size());
  }
  // A title may stand above a header of two names.
  const bool is_title = header.cells.size() == 1 && !looks_like_value(rows[0].values[0]) &&
                        !looks_like_value(rows[0].values[1]);
  return (quoted || counts) && !is_title;
}

bool is_identifier(std::string_view text) {
  return std::ranges::all_of(text,
                             [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

class Detector {
 public:
  Detector(std::string_view text, bool whole, const Scan& scan)
      : text_(text), whole_(whole), scan_(&scan), csv_(&scan.options.csv) {}

  CsvLayout detect() {
    std::optional<char> separator = csv_->separator;
    if (text_.starts_with(kByteOrderMark)) skip(kByteOrderMark.size(), 0);
    for (std::int64_t line = 0; line < csv_->skip_lines.value_or(0) && !text_.empty(); ++line)
      skip_line();
    // Excel's way to name the separator.
    if (text_.starts_with("sep=") && text_.find_first_of("\r\n") == 5) {
      separator = separator.value_or(text_[4]);
      skip_line();
    }
    const Sample sample = separator ? sample_with(*separator) : best_sample();
    layout_.dialect = sample.dialect;
    if (sample.rows.empty()) {
      if (sample.broken || !whole_) RowScanner(text_, sample.dialect, true).next();
      layout_.names = csv_->names;
      return layout_;
    }
    const bool row_names = csv_->header != false && csv_->names.empty() && has_row_names(sample);
    const auto [first, has_header] =
        row_names ? std::pair(std::size_t{0}, true) : find_start(sample);
    const Row& row = sample.rows[first];
    set_names(row, has_header);
    if (row_names) layout_.names.insert(layout_.names.begin(), "");
    std::span<const Row> body = std::span(sample.rows).subspan(first + (has_header ? 1 : 0));
    const Row* last_heading = has_header ? &row : nullptr;
    if (has_header && !body.empty() && starts_with_units(body)) {
      last_heading = &body.front();
      layout_.units.assign(last_heading->values.begin(), last_heading->values.end());
      body = body.subspan(1);
    }
    const auto below = std::span(sample.rows).subspan(layout_.units.empty() ? first : first + 1);
    layout_.is_first_column_typed = evidence_below(below, 0, layout_.header).is_typed();
    layout_.dialect.trim = csv_->trim.value_or(is_padded(body.empty() ? sample.rows : body));
    layout_.dialect.quoted_nulls = is_all_quoted(body);
    if (last_heading != nullptr) {
      skip(last_heading->end, last_heading->next_line);
    } else if (first > 0) {
      skip(row.start, row.line);
    }
    return layout_;
  }

 private:
  void skip(std::size_t bytes, std::int64_t lines) {
    text_.remove_prefix(bytes);
    layout_.start += bytes;
    layout_.lines += lines;
  }

  void skip_line() {
    const std::size_t end = std::min(text_.find_first_of("\r\n"), text_.size());
    if (end == text_.size() && !whole_)
      throw BadLine{layout_.lines,
                    "skip_lines reaches beyond the start of the file that is examined"};
    skip(std::min(end + (text_.substr(end).starts_with("\r\n") ? 2 : 1), text_.size()), 1);
  }

  Sample sample_with(char separator) const {
    return {text_, {.separator = separator, .quote = csv_->quote, .style = csv_->style}, whole_};
  }

  bool is_named(std::string_view value) const {
    return !value.empty() && !looks_like_value(value) &&
           (std::ranges::count(csv_->names, value) > 0 || scan_->expects(std::string(value)));
  }

  Sample best_sample() const {
    std::optional<Sample> best;
    std::string rival;
    for (const char separator : kSeparators) {
      Sample sample = sample_with(separator);
      if (sample.rows.empty() || (sample.fields < 2 && sample.rows.front().cells.size() < 2))
        continue;
      if (best && sample.score() == best->score()) rival = separator;
      if (best && sample.score() <= best->score()) continue;
      best = std::move(sample);
      rival.clear();
    }
    if (!best) return sample_with(',');
    const char separator = best->dialect.separator;
    if (!rival.empty() && separator > '\t') {
      throw BadLine{layout_.lines + best->rows.front().line,
                    std::string("the separator may be \"") + separator + "\" or \"" + rival +
                        "\". Choose with " + setting(csv_->style, "separator")};
    }
    // One name, and below it values that hold a separator: a single column.
    const Row& top = best->rows.front();
    if (top.cells.size() == 1 && is_identifier(top.values[0]) && best->rows.size() > 1 &&
        best->rows[1].line == top.next_line && csv_->names.size() < 2 && csv_->header != false &&
        !header_vote(std::span(best->rows).subspan(1)).value_or(false)) {
      return sample_with(',');
    }
    return *std::move(best);
  }

  // Whether the first row is a header, if the types of the columns or a known name can tell.
  std::optional<bool> header_vote(std::span<const Row> rows) const {
    const Row& first = rows.front();
    if (std::ranges::any_of(first.values,
                            [this](std::string_view value) { return is_named(value); }))
      return true;
    int names = 0;
    int values = 0;
    int nulls = 0;
    int years = 0;
    bool recurs = false;
    for (std::size_t column = 0; column < first.values.size(); ++column) {
      const std::string_view value = first.values[column];
      if (looks_like_value(value)) {
        ++values;
        years += value.size() == 4 && (value.starts_with("19") || value.starts_with("20")) ? 1 : 0;
      } else if (evidence_below(rows, column).is_typed()) {
        names += is_word(value) ? 1 : 0;
        nulls += is_word(value) || value.empty() ? 0 : 1;
      } else if (!value.empty()) {
        recurs |= std::ranges::any_of(rows.subspan(1), [&](const Row& row) {
          return column < row.values.size() && row.values[column] == value &&
                 !std::ranges::is_permutation(row.values, first.values);
        });
      }
    }
    // A word among ids is no proof of a header where the rest of its row looks like data.
    const bool unclear = names <= values || values > years || (names == 1 && recurs);
    if (names > 0 && unclear && !csv_->header) {
      throw BadLine{layout_.lines + first.line,
                    "this may be a header or a row of data. Choose with " + either("header")};
    }
    return names + values + nulls > 0 ? std::optional(names > 0) : std::nullopt;
  }

  bool is_word(std::string_view value) const {
    return evidence_of(value).is_text() && std::ranges::count(csv_->null_values, value) == 0;
  }

  std::string either(std::string_view flag) const {
    return setting(csv_->style, flag, "True") + " or " + setting(csv_->style, flag, "False");
  }

  // Whether the first of the rows below the header has words in place of every column's values.
  bool starts_with_units(std::span<const Row> body) const {
    if (csv_->units) return *csv_->units;
    const Row& row = body.front();
    if (row.cells.size() != layout_.names.size() ||
        std::ranges::equal(row.values, layout_.header) ||
        std::ranges::any_of(row.values, looks_like_value)) {
      return false;
    }
    int units = 0;
    int others = 0;
    int spoiled = 0;
    bool spoils_measure = false;
    for (std::size_t column = 0; column < row.values.size(); ++column) {
      const std::string_view value = row.values[column];
      if (!is_word(value)) continue;
      const Evidence below = evidence_below(body, column, layout_.header);
      const bool unit = is_unit(value);
      units += unit && below.is_typed() ? 1 : 0;
      others += unit ? 0 : 1;
      if (!below.is_typed() || !scan_->wants(layout_.names[column])) continue;
      ++spoiled;
      spoils_measure |= below.is_measure();
    }
    if (units > 1 || (units == 1 && others == 0 && (spoils_measure || row.values.size() > 1)))
      return true;
    if (spoiled < 2 && !spoils_measure) return false;
    throw BadLine{layout_.lines + row.line,
                  "it has words where the rows below have numbers or times, and may be a line of "
                  "units or a second header. Say whether to pass over it with " +
                      either("units")};
  }

  // Where all is text, a header is the custom, unless the first row resembles the others.
  static bool resembles_the_rest(std::span<const Row> rows) {
    const Row& first = rows.front();
    bool all_codes = rows.size() > 3;
    for (std::size_t column = 0; column < first.width(); ++column) {
      const std::string_view value = first.values[column];
      all_codes &= value.find_first_of("0123456789") != std::string_view::npos;
      for (const Row& row : rows.subspan(1)) {
        if (column >= row.values.size() || row.values[column].empty() || row.values == first.values)
          continue;
        if (row.values[column] == value) return true;
        all_codes &= row.values[column].size() == value.size();
      }
    }
    return all_codes;
  }

  // The first row after any title, and whether it is a header. What may be data is never a title.
  std::pair<std::size_t, bool> find_start(const Sample& sample) const {
    const std::span<const Row> rows = sample.rows;
    const auto is_prose = [&](const Row& row) {
      return (row.is_comment() && (!sample.fits(row) || row.filled() == 1)) ||
             (row.cells.size() == 1 && sample.width > 1 && !looks_like_value(row.values[0]));
    };
    const std::size_t most = csv_->skip_lines ? 0 : std::min(kMaxTitleRows, rows.size() - 1);
    std::size_t first = 0;
    while (first < most && is_prose(rows[first])) ++first;

    // Anything sparse or of another length is a title if a sure header follows it.
    const auto is_odd = [&](const Row& row) {
      return !sample.fits(row) || (2 * row.filled() <= sample.width &&
                                   !looks_like_value(row.values[0]) && !row.values[0].empty());
    };
    std::size_t later = first;
    while (later < most && (is_odd(rows[later]) || is_prose(rows[later]))) ++later;
    if (later > first && csv_->header != false) {
      const bool set_apart =
          rows[later].line > rows[later - 1].next_line && rows[later - 1].filled() < sample.width;
      if (header_vote(rows.subspan(later)).value_or(set_apart)) return {later, true};
    }
    if (csv_->header) return {first, *csv_->header};
    return {first, header_vote(rows.subspan(first))
                       .value_or(csv_->names.empty() && !resembles_the_rest(rows.subspan(first)))};
  }

  // Whether most values after the first of a row, or most ends of rows, have spaces beside them.
  bool is_padded(std::span<const Row> rows) const {
    int inner = 0;
    int ends = 0;
    for (const Row& row : rows) {
      for (std::size_t column = 1; column < row.cells.size(); ++column) {
        const Cell cell = row.cells[column];
        if (cell.quoted != 0 || cell.size == 0) continue;
        inner += cell.in(text_).starts_with(' ') || row.cells[column - 1].in(text_).ends_with(' ')
                     ? 1
                     : -1;
      }
      ends += row.cells.back().quoted == 0 && row.cells.back().in(text_).ends_with(' ') ? 1 : -1;
    }
    return inner > 0 || ends > 0;
  }

  static bool is_all_quoted(std::span<const Row> rows) {
    return std::ranges::all_of(rows,
                               [](const Row& row) {
                                 return std::ranges::all_of(
                                     row.cells, [](Cell cell) { return cell.quoted != 0; });
                               }) &&
           std::ranges::any_of(rows, [](const Row& row) {
             return std::ranges::any_of(row.values, looks_like_value);
           });
  }

  void set_names(const Row& row, bool has_header) {
    for (std::size_t column = 0; column < row.cells.size(); ++column) {
      const Cell cell = row.cells[column];
      const std::string name = cell.unescaped(text_, layout_.dialect);
      if (has_header) layout_.header.emplace_back(row.values[column]);
      if (!has_header) {
        layout_.names.push_back("column_" + std::to_string(column + 1));
      } else {
        layout_.names.emplace_back(cell.quoted != 0 || csv_->trim == false ? name
                                                                           : trim_spaces(name));
      }
    }
    if (csv_->names.empty()) return;
    if (csv_->names.size() < row.width() || csv_->names.size() > row.cells.size()) {
      throw WrongNameCount{{layout_.lines + row.line,
                            "it has " + std::to_string(row.cells.size()) + " fields, but " +
                                std::to_string(csv_->names.size()) + " names were given"}};
    }
    layout_.names = csv_->names;
  }

  std::string_view text_;
  bool whole_;
  const Scan* scan_;
  const CsvOptions* csv_;
  CsvLayout layout_;
};

}  // namespace

CsvLayout detect_layout(std::string_view text, bool whole, const Scan& scan) {
  return Detector(text, whole, scan).detect();
}

}  // namespace headrace
