#include "headrace/io/detail/csv/piece_cutter.h"

#include <cstring>
#include <string>

namespace headrace {

std::string_view PieceCutter::next(const Dialect& dialect) {
  if (more_ && text_.size() < kBlockBytes / 2) read_more();
  std::size_t size = 0;
  while (more_ && (size = complete_rows(text(), dialect)) == 0 && text_.size() <= kLongestLine)
    read_more();
  if (size == 0 && text_.size() > kLongestLine) {
    throw BadLine{0, "it is longer than " + std::to_string(kLongestLine >> 20) +
                         " MiB. Is a quote left open?"};
  }
  return size == 0 ? text() : text().substr(0, size);
}

void PieceCutter::drop(std::size_t bytes) {
  if (bytes == 0) return;
  std::memmove(text_.data(), text_.data() + bytes, text_.size() - bytes);
  text_.resize(text_.size() - bytes);
  offset_ += static_cast<std::int64_t>(bytes);
}

}  // namespace headrace
