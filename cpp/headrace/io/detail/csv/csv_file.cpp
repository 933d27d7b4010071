#include "headrace/io/detail/csv/csv_file.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "headrace/column/detail/append.h"
#include "headrace/data/detail/convert.h"
#include "headrace/io/detail/csv/data_rows.h"
#include "headrace/io/detail/csv/piece_fields.h"
#include "headrace/io/detail/csv/text_index.h"

namespace headrace {
namespace {

constexpr std::size_t kRowsAtOnce = 512;

class CsvFile final : public DataFile {
 public:
  CsvFile(Location location, TextIndex index, const Scan& scan)
      : location_(std::move(location)),
        options_(scan.options.csv),
        layout_(std::move(index.layout)),
        pieces_(std::move(index.pieces)),
        spool_(std::move(index.spool)) {
    options_.index_cache.reset();
    name = location_.name;
    format = "text";
    bytes = location_.info.size();
    double text_bytes = 0;
    for (const TextPiece& piece : pieces_) {
      group_starts.push_back(group_starts.back() + piece.rows);
      text_bytes += static_cast<double>(piece.extent.bytes);
    }
    std::vector<Evidence> evidence;
    evidence.reserve(index.columns.size());
    for (const ColumnFacts& facts : index.columns) evidence.push_back(facts.evidence);
    const NumberStyle style = Evidence::style_of(evidence, layout_.dialect.separator, options_);

    std::vector<StoredColumn> stored(index.columns.size());
    for (std::size_t i = 0; i < stored.size(); ++i) {
      const TextType type = evidence[i].infer_type(style, options_, stored[i]);
      // A separator at the end of every line makes a column with neither name nor values.
      const bool unnamed = layout_.names[i].empty();
      stored[i].name = unnamed ? "column_" + std::to_string(i + 1) : layout_.names[i];
      stored[i].hidden = unnamed && !stored[i].dtype;
      columns_.push_back({type,
                          static_cast<double>(index.columns[i].bytes) / std::max(text_bytes, 1.0),
                          wanted_.size()});
      if (scan.wants(stored[i].name)) wanted_.push_back(i);
    }
    columns = std::make_shared<const std::vector<StoredColumn>>(std::move(stored));
  }

  ChunkSize chunk_size(std::size_t group, std::size_t column) const override {
    return {rows_in(group),
            static_cast<std::int64_t>(columns_[column].share *
                                      static_cast<double>(pieces_[group].extent.bytes)),
            0};
  }

  std::int64_t loaded_bytes(std::size_t group) const override {
    return static_cast<std::int64_t>(pieces_[group].extent.bytes) +
           rows_in(group) * static_cast<std::int64_t>(wanted_.size() * sizeof(Cell));
  }

  std::shared_ptr<void> load(std::size_t group, ReadContext& context) const override {
    return fields_of(group, context);
  }

  std::unique_ptr<ColumnReader> open(std::size_t group, std::size_t column,
                                     const ColumnRequest& request,
                                     ReadContext& context) const override {
    return std::make_unique<Reader>(*this, group, column, request, context);
  }

 private:
  struct ColumnInfo {
    TextType type;
    /// The column's fraction of the file's bytes.
    double share;
    /// The column's index among the wanted columns.
    std::size_t index;
  };

  class Reader final : public ColumnReader {
   public:
    Reader(const CsvFile& file, std::size_t group, std::size_t column, const ColumnRequest& request,
           ReadContext& context)
        : file_(&file),
          group_(group),
          column_(&file.columns_[column]),
          request_(&request),
          context_(&context) {}

    void read(std::size_t rows, Column& column) override {
      if (!fields_) fields_ = file_->fields_of(group_, *context_);
      for (std::size_t done = 0; done < rows; done += kRowsAtOnce)
        append(std::min(rows - done, kRowsAtOnce), column);
    }

    void skip(std::size_t rows) override { row_ += rows; }

    // The readers of all columns share the fields.
    std::size_t held_bytes() const override {
      return fields_ ? static_cast<std::size_t>(file_->loaded_bytes(group_)) / file_->wanted_.size()
                     : 0;
    }
    void park() override { fields_.reset(); }

   private:
    void append(std::size_t rows, Column& column) {
      const auto cells = fields_->column(column_->index).subspan(row_, rows);
      const std::string_view text = fields_->text();
      thread_local std::array<std::string_view, kRowsAtOnce> scratch;
      std::string_view* texts = scratch.data();
      std::array<std::uint8_t, kRowsAtOnce> valid;
      for (std::size_t i = 0; i < rows; ++i) {
        const Cell cell = cells[i];
        texts[i] = cell.in(text);
        __builtin_prefetch(texts[i].data());
        __builtin_prefetch(&cells[i] + kRowsAtOnce);
        valid[i] = (cell.size | cell.quoted) != 0 ? 1 : 0;
      }
      TextType type = column_->type;
      type.has_slack = true;
      try {
        append_parsed({texts, rows}, {valid.data(), rows}, type, *request_, column);
      } catch (const CastFailure& failure) {
        const std::int64_t line = file_->line_of(group_, row_ + failure.index, column_->index);
        throw does_not_fit(file_->where(request_->type.name) + ", line " + std::to_string(line),
                           failure, column.dtype);
      }
      append_validity({valid.data(), rows}, column);
      row_ += rows;
    }

    const CsvFile* file_;
    std::size_t group_;
    const ColumnInfo* column_;
    const ColumnRequest* request_;
    ReadContext* context_;
    std::shared_ptr<PieceFields> fields_;
    std::size_t row_ = 0;
  };

  // Reads a piece, and calls `use` with its rows and its text. That returns whether they are as the
  // index has them.
  template <class Use>
  void with_rows(std::size_t group, Buffer buffer, const Use& use) const {
    read_piece(location_, spool_.get(), pieces_[group].extent, buffer);
    const std::string_view text(buffer.as<char>().data(), buffer.size());
    DataRows rows(text, layout_, options_);
    bool is_unchanged = false;
    try {
      is_unchanged = use(rows, text);
    } catch (const BadLine&) {  // NOLINT(bugprone-empty-catch): the index found none.
    }
    if (!is_unchanged)
      throw DataError(name, " has changed since the dataset was created. Create it again.");
  }

  std::shared_ptr<PieceFields> fields_of(std::size_t group, ReadContext& context) const {
    return context.shared<PieceFields>(this, group, [&] {
      auto fields = std::make_shared<PieceFields>(context.pool());
      const TextPiece& piece = pieces_[group];
      with_rows(group, Buffer(context.pool()), [&](DataRows& rows, std::string_view text) {
        if (!fields->take(rows, static_cast<std::size_t>(piece.rows), text, wanted_,
                          layout_.dialect))
          return false;
        std::int64_t dropped = 0;
        while (!rows.next().empty()) ++dropped;
        return dropped == piece.dropped_rows;
      });
      return fields;
    });
  }

  // The line, from 1, on which the field of wanted column `index` starts.
  std::int64_t line_of(std::size_t group, std::size_t row, std::size_t index) const {
    std::int64_t line = pieces_[group].lines_before + 1;
    with_rows(group, Buffer(), [&](DataRows& rows, std::string_view text) {
      for (std::size_t before = 0; before < row; ++before) rows.next();
      const std::span<const Cell> cells = rows.next();
      if (!cells.empty()) line += count_line_ends(text.substr(0, cells[wanted_[index]].start));
      return !cells.empty();
    });
    return line;
  }

  Location location_;
  CsvOptions options_;
  CsvLayout layout_;
  std::vector<TextPiece> pieces_;
  std::shared_ptr<Spool> spool_;
  std::vector<ColumnInfo> columns_;
  std::vector<std::size_t> wanted_;
};

}  // namespace

std::shared_ptr<DataFile> describe_csv(const Location& location, std::string_view head,
                                       const Scan& scan) {
  return std::make_shared<CsvFile>(location, index_text(location, head, scan), scan);
}

}  // namespace headrace
