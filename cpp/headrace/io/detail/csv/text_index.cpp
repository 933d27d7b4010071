#include "headrace/io/detail/csv/text_index.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/io/detail/csv/data_rows.h"
#include "headrace/io/detail/csv/option_names.h"
#include "headrace/io/detail/csv/span_finder.h"
#include "headrace/io/detail/csv/text_input.h"
#include "headrace/io/detail/csv/totals.h"

namespace headrace {
namespace {

// One thread decompresses or decodes a stream, and cannot feed more than a few others.
constexpr std::size_t kStreamedPiecesAtOnce = 4;
// A bad line is reported once a round of so many blocks for each thread is over.
constexpr std::int64_t kRoundBlocks = 64;
// Lines to read for detecting the layout: enough for a title, a header and some rows, however long
// they are.
constexpr std::int64_t kMinSampleLines = 8;

std::string_view view_of(const Buffer& text) { return {text.as<char>().data(), text.size()}; }

// Joins `span` to the last of `spans` if it continues that.
void add_span(TextSpan span, std::vector<TextSpan>& spans) {
  if (!spans.empty() && spans.back().end == span.start) return spans.back().append(std::move(span));
  spans.push_back(std::move(span));
}

class Indexer {
 public:
  Indexer(const Location& location, std::string_view head, const Scan& scan)
      : location_(&location),
        scan_(&scan),
        input_(location, head, scan.options.csv),
        cutter_(
            [this](Buffer& text) {
              scan_->check_interrupt();
              return input_.read(PieceCutter::kBlockBytes, text);
            },
            0) {}

  TextIndex index_all() {
    reporting_lines([&] {
      find_layout();
      find_span();
      finish();
    });
    return std::move(index_);
  }

  void index_blocks(std::int64_t first, std::int64_t end, TextIndexCache& found) {
    if (!input_.is_verbatim()) return;
    reporting_lines([&] {
      find_layout();
      const TextIndexCache* cache = csv().index_cache.get();
      if (cache != nullptr && !cache->find(cache_key(), wanted_).spans.empty()) return;
      const SpanFinder finder(*location_, index_.layout, wanted_, *scan_);
      TextIndexCache::Entry entry{wanted_, {}};
      std::optional<std::int64_t> start;
      if (first == 0) {
        finder.add_piece(cutter_, span_);
        entry.spans.push_back(span_);
        start = span_.end;
        first = cutter_.is_done() ? end : SpanFinder::block_from(span_.end);
      }
      for (; first < end; first += round_blocks()) {
        for (TextSpan& span : finder.find(first, std::min(first + round_blocks(), end), start))
          add_span(std::move(span), entry.spans);
        start.reset();
      }
      found.add(cache_key(), std::move(entry));
    });
  }

 private:
  const CsvOptions& csv() const { return scan_->options.csv; }
  std::int64_t round_blocks() const {
    return kRoundBlocks * resolve_threads(scan_->options.threads);
  }

  std::int64_t lines_so_far() const { return index_.layout.lines + span_.lines; }

  // The line of a BadLine counts from the end of `span_`.
  template <class Work>
  void reporting_lines(const Work& work) {
    const auto describe = [this](const BadLine& bad) {
      return location_->name + ", line " + std::to_string(lines_so_far() + bad.line + 1) + ": " +
             bad.problem + ".";
    };
    try {
      work();
    } catch (const WrongNameCount& bad) {
      throw ColumnCountError(describe(bad));
    } catch (const BadLine& bad) {
      throw DataError(describe(bad));
    }
  }

  void find_layout() {
    cutter_.read_more();
    const std::string_view start = cutter_.text().substr(0, 1024);
    if (looks_binary(start)) {
      throw DataError(location_->name,
                      " is not Parquet, ORC or delimited text, plain or compressed with gzip, "
                      "zstd, bzip2 or LZ4.",
                      " It holds control characters, such as NUL. If it is text, remove them, or "
                      "name its encoding with ",
                      setting(csv().style, "encoding"), ".");
    }
    if (!csv().separator &&
        (start.starts_with("{\"") || start.starts_with("[{") || start.starts_with("{\n"))) {
      throw DataError(location_->name,
                      " looks like JSON. Convert it to Parquet, or pass an Arrow table.");
    }
    const std::int64_t wanted_lines =
        kMinSampleLines + std::min<std::int64_t>(csv().skip_lines.value_or(0), kLongestLine);
    while (cutter_.has_more() && cutter_.text().size() <= kLongestLine &&
           count_line_ends(cutter_.text()) < wanted_lines)
      cutter_.read_more();
    CsvLayout detected = detect_layout(cutter_.text(), !cutter_.has_more(), *scan_);
    check_utf8(cutter_.text().substr(0, detected.start), csv().style);
    const CsvLayout& layout = index_.layout = std::move(detected);
    cutter_.drop(layout.start);
    span_ = TextSpan::empty_at(cutter_.offset());
    for (std::size_t column = 0; column < layout.names.size(); ++column) {
      if (layout.names[column].empty() || scan_->wants(layout.names[column]))
        wanted_.push_back(column);
    }
  }

  // A hash of the file's version, and of all that examine_piece() depends on but the columns.
  std::uint64_t cache_key() const {
    std::uint64_t key = location_->first->tail;
    const auto add = [&key](auto... values) {
      ((key = combine(key, static_cast<std::uint64_t>(values))), ...);
    };
    const CsvLayout& layout = index_.layout;
    const Dialect& dialect = layout.dialect;
    add(hash_text(location_->name), location_->info.size(),
        hash_text(location_->first->version.value_or(FileVersion()).stamp));
    add(dialect.separator, dialect.quote.has_value(), dialect.quote.value_or(0), dialect.trim,
        dialect.quoted_nulls);
    add(layout.start, layout.names.size(), layout.is_first_column_typed);
    add(csv().keep_empty_rows || csv().keep_row_numbers, csv().multiline.has_value(),
        csv().multiline.value_or(false), hash_text(csv().encoding.value_or("")));
    for (const auto* texts : {&layout.header, &layout.units, &csv().null_values}) {
      add(texts->size());
      for (const std::string& text : *texts) add(hash_text(text));
    }
    return key;
  }

  void find_span() {
    TextIndexCache* cache = csv().index_cache.get();
    TextIndexCache::Entry known;
    if (cache != nullptr) known = cache->find(cache_key(), wanted_);
    if (input_.is_verbatim()) {
      if (!follow_file(std::move(known.spans))) return;
    } else if (known.spool) {
      index_.spool = std::move(known.spool);
      return span_.append(std::move(known.spans.front()));
    } else {
      index_.spool = scan_->spool;
      while (!cutter_.is_done()) add_streamed_pieces();
    }
    if (cache != nullptr) cache->add(cache_key(), {wanted_, {span_}, index_.spool});
  }

  // Goes from each span to the one that starts at its end, and finds those that are not `known`.
  // Returns whether there were any.
  bool follow_file(std::vector<TextSpan> known) {
    std::map<std::int64_t, TextSpan> ahead;
    const auto add = [&ahead](std::vector<TextSpan> spans) {
      for (TextSpan& span : spans) {
        TextSpan& longest = ahead[span.start];
        if (span.end > longest.end) longest = std::move(span);
      }
    };
    add(std::move(known));
    const std::int64_t size = location_->info.size();
    std::optional<SpanFinder> finder;
    while (span_.end < size) {
      ahead.erase(ahead.begin(), ahead.lower_bound(span_.end));
      if (auto next = ahead.extract(span_.end); next && next.mapped().end > span_.end) {
        span_.append(std::move(next.mapped()));
        continue;
      }
      if (!finder) finder.emplace(*location_, index_.layout, wanted_, *scan_);
      if (span_.end == span_.start) {
        finder->add_piece(cutter_, span_);
        continue;
      }
      const std::int64_t first = SpanFinder::block_from(span_.end);
      const std::int64_t end = ahead.empty() ? SpanFinder::num_blocks(size)
                                             : SpanFinder::block_from(ahead.begin()->first);
      add(finder->find(first, std::clamp(end, first + 1, first + round_blocks()), span_.end));
      if (ahead.contains(span_.end)) continue;
      // The next piece has a bad line, which this reports.
      PieceCutter cutter = finder->cutter_at(span_.end);
      finder->add_piece(cutter, span_);
    }
    return finder.has_value();
  }

  void add_streamed_pieces() {
    struct Work {
      Buffer text;
      TextSpan span;
      std::optional<BadLine> bad;
    };
    std::vector<Work> works;
    while (works.size() < kStreamedPiecesAtOnce && !cutter_.is_done() &&
           (works.empty() || !works.back().bad)) {
      Work& work = works.emplace_back();
      work.span = TextSpan::empty_at(cutter_.offset());
      try {
        const std::string_view text = cutter_.next(index_.layout.dialect);
        std::ranges::copy(text, work.text.reset<char>(text.size()));
        cutter_.drop(text.size());
      } catch (BadLine& bad) {
        work.bad = std::move(bad);
      }
    }
    parallel_for(resolve_threads(scan_->options.threads), works.size(), [&](std::size_t i) {
      auto& [text, span, bad] = works[i];
      if (bad) return;
      try {
        span = examine_piece(view_of(text), span.start, index_.layout, csv(), wanted_);
      } catch (BadLine& found) {
        bad = std::move(found);
      }
      for (TextPiece& piece : span.pieces)
        piece.extent = index_.spool->append(text.as<std::byte>(), location_->name);
    });
    for (Work& work : works) {
      if (work.bad) throw BadLine(*work.bad);
      span_.append(std::move(work.span));
    }
  }

  void finish() {
    index_.pieces = std::move(span_.pieces);
    for (TextPiece& piece : index_.pieces) piece.lines_before += index_.layout.lines;
    std::vector<ColumnFacts> columns = std::move(span_.columns);
    if (const std::optional<TextSpan::Last>& last = span_.last) {
      if (!csv().keep_empty_rows) end_after(last->piece, last->filled_rows);
      merge_facts(ends_with_totals(*last) ? drop_totals(*last) : last->columns, columns);
    } else if (!csv().keep_empty_rows) {
      index_.pieces.clear();
    }
    // The cache may know more columns. Those that are not read must not sway the others' types.
    columns.resize(index_.layout.names.size());
    index_.columns.resize(columns.size());
    for (const std::size_t column : wanted_) index_.columns[column] = std::move(columns[column]);
  }

  // Ends the file after the first `rows` of a piece.
  void end_after(std::size_t last_piece, std::int64_t rows) {
    TextPiece& piece = index_.pieces[last_piece];
    piece.dropped_rows += std::exchange(piece.rows, rows) - rows;
    index_.pieces.resize(last_piece + (rows > 0 ? 1 : 0));
  }

  // The piece's text from `start` on, which `buffer` then holds.
  std::string_view text_of(std::size_t piece, std::size_t start, Buffer& buffer) const {
    scan_->check_interrupt();
    Spool::Extent extent = index_.pieces[piece].extent;
    if (!index_.spool) {
      extent.offset += static_cast<std::int64_t>(start);
      extent.bytes -= std::exchange(start, 0);
    }
    read_piece(*location_, index_.spool.get(), extent, buffer);
    return view_of(buffer).substr(std::min(start, buffer.size()));
  }

  TotalsCheck::Verdict judge_last_row(const TextSpan::Last& last) const {
    Buffer row_buffer;
    const std::string_view row = text_of(last.piece, last.row_start, row_buffer);
    DataRows only(row, index_.layout, csv());
    TotalsCheck check(only.next(), row);
    const auto add = [&](std::string_view text) {
      DataRows rows(text, index_.layout, csv());
      for (auto cells = rows.next(); check.is_open() && !cells.empty(); cells = rows.next()) {
        if (!rows.is_empty()) check.add(cells, text);
      }
    };
    Buffer buffer;
    if (check.is_open()) add(text_of(last.piece, 0, buffer).substr(0, last.row_start));
    for (std::size_t i = 0; i < last.piece && check.is_open(); ++i) add(text_of(i, 0, buffer));
    return check.verdict();
  }

  bool ends_with_totals(const TextSpan::Last& last) const {
    if (const std::optional<bool> given = csv().totals) return *given;
    const TotalsCheck::Verdict verdict = judge_last_row(last);
    if (verdict == TotalsCheck::Verdict::kUnclear) {
      throw BadLine{index_.pieces[last.piece].lines_before + last.row_line - lines_so_far(),
                    "this may be a line of totals or a row of data. Remove it, or choose with " +
                        setting(csv().style, "totals", "True") + " or " +
                        setting(csv().style, "totals", "False")};
    }
    return verdict == TotalsCheck::Verdict::kTotals;
  }

  // Returns the facts of the rest of the last piece.
  std::vector<ColumnFacts> drop_totals(const TextSpan::Last& last) {
    Buffer buffer;
    const std::string_view text = text_of(last.piece, 0, buffer).substr(0, last.row_start);
    const TextSpan rest = examine_piece(text, 0, index_.layout, csv(), wanted_);
    const TextSpan::Last filled = rest.last.value_or(TextSpan::Last());
    const std::int64_t rows = rest.pieces.empty() ? 0 : rest.pieces.front().rows;
    end_after(last.piece, csv().keep_empty_rows ? rows : filled.filled_rows);
    return filled.columns;
  }

  const Location* location_;
  const Scan* scan_;
  TextInput input_;
  // Reads `input_`: all of it if that is a stream, and otherwise only the first piece.
  PieceCutter cutter_;
  TextIndex index_;
  std::vector<std::size_t> wanted_;
  // From the first row to where the file has been followed.
  TextSpan span_;
};

}  // namespace

void read_piece(const Location& location, const Spool* spool, Spool::Extent extent, Buffer& text) {
  std::byte* out = text.reset(extent.bytes);
  if (spool != nullptr) return spool->read(extent, out, location.name);
  const auto got =
      location.open()->ReadAt(extent.offset, static_cast<std::int64_t>(extent.bytes), out);
  text.resize(static_cast<std::size_t>(value_or_throw(got, location.name)));
}

TextIndex index_text(const Location& location, std::string_view head, const Scan& scan) {
  return Indexer(location, head, scan).index_all();
}

void index_blocks(const Location& location, std::string_view head, const Scan& scan,
                  std::int64_t first, std::int64_t end, TextIndexCache& found) {
  Indexer(location, head, scan).index_blocks(first, end, found);
}

}  // namespace headrace
