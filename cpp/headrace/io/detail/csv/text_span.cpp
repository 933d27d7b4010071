#include "headrace/io/detail/csv/text_span.h"

#include <arrow/util/utf8.h>

#include <algorithm>
#include <utility>

#include "headrace/base/detail/isa.h"
#include "headrace/io/detail/csv/option_names.h"

namespace headrace {
namespace {

// Collects the facts of one piece's columns, row by row.
class FactFinder {
 public:
  FactFinder(std::size_t num_columns, std::span<const std::size_t> wanted)
      : facts_(num_columns), bytes_(num_columns), open_(wanted.begin(), wanted.end()) {}

  void add(std::span<const Cell> cells, std::string_view text) {
    std::uint32_t* bytes = bytes_.data();
    for (std::size_t column = 0; column < cells.size(); ++column)
      bytes[column] += cells[column].size;
    bool ruled_out = false;
    for (const std::size_t column : open_) {
      const Cell cell = cells[column];
      Evidence& evidence = facts_[column].evidence;
      if (evidence.add_if_plain(cell.in(text), cell.quoted != 0)) continue;
      evidence.add(trim_spaces(cell.in(text)));
      ruled_out |= evidence.is_text();
    }
    if (ruled_out)
      std::erase_if(open_, [this](std::size_t i) { return facts_[i].evidence.is_text(); });
  }

  std::vector<ColumnFacts> take() {
    for (std::size_t column = 0; column < facts_.size(); ++column)
      facts_[column].bytes = bytes_[column];
    return std::move(facts_);
  }

 private:
  std::vector<ColumnFacts> facts_;
  std::vector<std::uint32_t> bytes_;
  // The wanted columns that may yet be something other than text.
  std::vector<std::size_t> open_;
};

}  // namespace

void TextSpan::append(TextSpan next) {
  if (next.last) {
    if (last) merge_facts(last->columns, columns);
    merge_facts(next.columns, columns);
    next.last->piece += pieces.size();
    last = std::move(next.last);
  }
  for (TextPiece piece : next.pieces) {
    piece.lines_before += lines;
    pieces.push_back(piece);
  }
  lines += next.lines;
  end = next.end;
}

void merge_facts(std::span<const ColumnFacts> more, std::vector<ColumnFacts>& columns) {
  columns.resize(std::max(columns.size(), more.size()));
  for (std::size_t column = 0; column < more.size(); ++column) {
    columns[column].evidence.merge(more[column].evidence);
    columns[column].bytes += more[column].bytes;
  }
}

void check_utf8(std::string_view text, OptionStyle style) {
  arrow::util::InitializeUTF8();
  if (arrow::util::ValidateUTF8(text)) return;
  std::size_t start = 0;
  for (std::size_t end = 0; end != std::string_view::npos; start = end + 1) {
    end = text.find_first_of("\r\n", start);
    if (!arrow::util::ValidateUTF8(text.substr(start, end - start))) break;
  }
  throw BadLine{
      count_line_ends(text.substr(0, start)),
      "this is not UTF-8. Name the encoding, such as " + setting(style, "encoding", R"("cp1252")")};
}

TextSpan examine_piece(std::string_view text, std::int64_t offset, const CsvLayout& layout,
                       const CsvOptions& options, std::span<const std::size_t> wanted) {
  check_utf8(text, options.style);
  TextPiece piece{.extent = {offset, text.size(), text.size()}};
  TextSpan::Last last;
  FactFinder finder(layout.names.size(), wanted);
  DataRows rows(text, layout, options);
  for (std::span<const Cell> cells = rows.next(); !cells.empty(); cells = rows.next()) {
    ++piece.rows;
    if (rows.is_empty()) continue;
    last.filled_rows = piece.rows;
    last.row_start = rows.row_start();
    last.row_line = rows.scanner().row_line();
    cells = rows.with_nulls_emptied(cells);
    with_best_isa([&] { finder.add(cells, text); });
  }
  TextSpan span{.start = offset, .end = offset + std::ssize(text), .lines = rows.scanner().lines()};
  if (piece.rows > 0) span.pieces.push_back(piece);
  if (last.filled_rows > 0) {
    last.columns = finder.take();
    span.last = std::move(last);
  }
  return span;
}

}  // namespace headrace
