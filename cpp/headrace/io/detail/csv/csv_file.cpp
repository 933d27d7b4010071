#include "headrace/io/detail/csv/csv_file.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "headrace/column/detail/append.h"
#include "headrace/data/detail/convert.h"
#include "headrace/io/detail/csv/data_rows.h"
#include "headrace/io/detail/csv/text_index.h"

namespace headrace {
namespace {

// One piece of a file, cut into fields.
struct Fields {
  explicit Fields(const std::shared_ptr<BufferPool>& pool) : bytes(pool), cells(pool) {}
  std::string_view text() const { return {bytes.as<char>().data(), bytes.size()}; }

  Buffer bytes;
  // The wanted columns, one after another. A null is an empty field without quotes.
  Buffer cells;
};

class CsvFile final : public DataFile {
 public:
  CsvFile(Location location, TextIndex index, const Scan& scan)
      : location_(std::move(location)),
        options_(scan.options.csv),
        layout_(std::move(index.layout)),
        pieces_(std::move(index.pieces)),
        spool_(index.verbatim ? nullptr : scan.spool) {
    name = location_.name;
    format = "text";
    bytes = location_.info.size();
    double text_bytes = 0;
    for (const TextIndex::Piece& piece : pieces_) {
      group_starts.push_back(group_starts.back() + piece.rows);
      text_bytes += static_cast<double>(piece.extent.bytes);
    }
    std::vector<Evidence> evidence;
    evidence.reserve(index.columns.size());
    for (const TextIndex::ColumnFacts& facts : index.columns) evidence.push_back(facts.evidence);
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
      constexpr std::size_t kRowsAtOnce = 2048;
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
      const auto cells = fields_->cells.as<Cell>().subspan(
          column_->index * static_cast<std::size_t>(file_->rows_in(group_)) + row_, rows);
      const std::string_view text = fields_->text();
      texts_.resize(rows);
      valid_.resize(rows);
      std::vector<std::unique_ptr<std::string>> unescaped;
      for (std::size_t i = 0; i < rows; ++i) {
        texts_[i] = cells[i].in(text);
        // Each is in a cache line of its own, and parsing would wait for them one by one.
        __builtin_prefetch(texts_[i].data());
        valid_[i] = (cells[i].size | cells[i].quoted) != 0 ? 1 : 0;
        if (cells[i].escaped != 0)
          texts_[i] = *unescaped.emplace_back(
              std::make_unique<std::string>(cells[i].unescaped(text, file_->layout_.dialect)));
      }
      TextType type = column_->type;
      type.has_slack = unescaped.empty();
      try {
        append_parsed(texts_, valid_, type, *request_, column);
      } catch (const CastFailure& failure) {
        const std::int64_t line = file_->pieces_[group_].lines_before +
                                  count_line_ends(text.substr(0, cells[failure.index].start)) + 1;
        throw does_not_fit(file_->where(request_->type.name) + ", line " + std::to_string(line),
                           failure, column.dtype);
      }
      append_validity(valid_, column);
      row_ += rows;
    }

    const CsvFile* file_;
    std::size_t group_;
    const ColumnInfo* column_;
    const ColumnRequest* request_;
    ReadContext* context_;
    std::shared_ptr<Fields> fields_;
    std::vector<std::string_view> texts_;
    std::vector<std::uint8_t> valid_;
    std::size_t row_ = 0;
  };

  std::shared_ptr<Fields> fields_of(std::size_t group, ReadContext& context) const {
    return context.shared<Fields>(this, group, [&] {
      auto fields = std::make_shared<Fields>(context.pool());
      read_piece(location_, spool_.get(), pieces_[group], fields->bytes);
      if (!cut(*fields, pieces_[group])) {
        throw DataError(name, " has changed since the dataset was created. Create it again.");
      }
      return fields;
    });
  }

  // Returns whether the text still has the piece's number of rows.
  bool cut(Fields& fields, const TextIndex::Piece& piece) const {
    const auto count = static_cast<std::size_t>(piece.rows);
    Cell* out = fields.cells.reset<Cell>(count * wanted_.size());
    DataRows rows(fields.text(), layout_, options_);
    const bool has_other_nulls = layout_.dialect.quoted_nulls || !options_.null_values.empty();
    try {
      for (std::size_t row = 0; row < count; ++row) {
        const std::span<const Cell> cells = rows.next();
        if (cells.empty()) return false;
        for (std::size_t index = 0; index < wanted_.size(); ++index) {
          const Cell cell = cells[wanted_[index]];
          out[index * count + row] =
              has_other_nulls && rows.is_null(cell) ? Cell{cell.start, 0, 0, 0} : cell;
        }
      }
      std::int64_t dropped = 0;
      while (!rows.next().empty()) ++dropped;
      return dropped == piece.dropped_rows;
    } catch (const BadLine&) {
      return false;
    }
  }

  Location location_;
  CsvOptions options_;
  CsvLayout layout_;
  std::vector<TextIndex::Piece> pieces_;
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
