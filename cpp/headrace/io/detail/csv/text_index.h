#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "headrace/io/detail/csv/layout.h"
#include "headrace/io/detail/csv/text_index_cache.h"
#include "headrace/io/detail/csv/text_span.h"
#include "headrace/io/detail/location.h"
#include "headrace/io/detail/scan.h"

namespace headrace {

/// What one pass over a text file finds.
struct TextIndex {
  CsvLayout layout;
  /// Holds the pieces. Null if the file's own bytes are its text.
  std::shared_ptr<Spool> spool;
  std::vector<TextPiece> pieces;
  std::vector<ColumnFacts> columns;
};

/// `head` is the file's first bytes. What the options' cache knows is not read again, and the rest
/// is added to it. Throws DataError.
TextIndex index_text(const Location& location, std::string_view head, const Scan& scan);

/// Adds blocks [first, end) of the file, as SpanFinder counts them, to `found`. It passes over
/// a file that the options' cache knows, and text that is compressed or encoded, which can be read
/// only from its start. Throws DataError.
void index_blocks(const Location& location, std::string_view head, const Scan& scan,
                  std::int64_t first, std::int64_t end, TextIndexCache& found);

/// Replaces `text` by the bytes at `extent` of the spool, or of the file if that is null.
void read_piece(const Location& location, const Spool* spool, Spool::Extent extent, Buffer& text);

}  // namespace headrace
