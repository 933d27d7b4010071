#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

class TextIndexCache;

/// Converts one file's bytes to UTF-8, a block at a time; `last` marks the final block. A
/// character may span two blocks. Throws DataError with the reason if the bytes are invalid.
using TextDecoder = std::function<std::string(std::string_view bytes, bool last)>;

/// Where the user sets the options of text files: hr.Csv, the YAML, or a command's flags.
enum class OptionStyle : std::uint8_t { kPython, kYaml, kFlags };

/// How delimited text is written. An option that is unset is detected in each file.
struct CsvOptions {
  std::optional<char> separator{};
  std::optional<bool> header{};
  /// The columns' names, in place of those of any header.
  std::vector<std::string> names{};
  /// Lines before the header or the first row, blank ones included.
  std::optional<std::int64_t> skip_lines{};
  /// Whether spaces around text are dropped. Those around numbers always are.
  std::optional<bool> trim{};
  /// The decimal mark: '.' or ','.
  std::optional<char> decimal{};
  /// The character that quotes a field. Unset if nothing is quoted.
  std::optional<char> quote = '"';
  /// What stands for a null in any column, beside an empty field.
  std::vector<std::string> null_values{};
  /// A name that the codec library knows. By default UTF-8, or what a byte-order mark says.
  std::optional<std::string> encoding{};
  /// Whether a line of nothing but separators is a row of nulls, rather than a blank line.
  bool keep_empty_rows = false;
  /// The same, but only before the last row that has a value. Every row then keeps its number.
  bool keep_row_numbers = false;
  /// The order in dates such as 03/04/2026: "dmy", "mdy" or "ymd".
  std::optional<std::string> date_order{};
  /// Whether the line below the header holds units, and whether the last one holds totals.
  std::optional<bool> units{};
  std::optional<bool> totals{};
  /// Whether a quoted field may span lines.
  std::optional<bool> multiline{};
  /// How messages spell these options.
  OptionStyle style = OptionStyle::kPython;
  /// The codec library; iconv if unset. Called on any thread, once for each file that has an
  /// encoding. Returns an empty decoder for UTF-8, and throws ConfigError for an unknown name.
  std::function<TextDecoder(const std::string& encoding)> make_decoder{};
  /// For Headrace's own commands, which open a file several times. Leave it unset.
  std::shared_ptr<TextIndexCache> index_cache{};
};

}  // namespace headrace
