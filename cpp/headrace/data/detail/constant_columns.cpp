#include "headrace/data/detail/constant_columns.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "headrace/base/detail/hash.h"
#include "headrace/column/detail/append.h"
#include "headrace/data/detail/convert.h"

namespace headrace {
namespace {

class ConstantReader final : public ColumnReader {
 public:
  ConstantReader(const std::optional<std::string>& text, const ColumnRequest& request)
      : valid_(text ? 1 : 0) {
    Column one(request.type.dtype, 0);
    std::string_view view = text ? std::string_view(*text) : "";
    append_parsed({&view, 1}, {&valid_, 1}, {}, request, one);
    value_.assign(one.values.as<char>().data(), one.values.size());
  }

  void read(std::size_t rows, Column& column) override {
    append_copies(value_, rows, column);
    append_validity(std::vector<std::uint8_t>(rows, valid_), column);
  }

  void skip(std::size_t /*rows*/) override {}

 private:
  std::uint8_t valid_;
  std::string value_;
};

class FileWithConstants final : public DataFile {
 public:
  FileWithConstants(std::shared_ptr<const DataFile> inner, const std::vector<Constant>& constants)
      : DataFile(*inner), inner_(std::move(inner)), own_columns_(columns->size()) {
    std::vector<StoredColumn> all = *columns;
    for (const Constant& constant : constants) {
      all.push_back(constant.column);
      texts_.push_back(constant.text);
      if (!constant.column.hidden)
        signature = combine(signature, hash_text(constant.text.value_or("")));
    }
    columns = std::make_shared<const std::vector<StoredColumn>>(std::move(all));
  }

  ChunkSize chunk_size(std::size_t group, std::size_t column) const override {
    if (column < own_columns_) return inner_->chunk_size(group, column);
    return {rows_in(group), rows_in(group) * std::ssize(texts_[column - own_columns_].value_or("")),
            0};
  }

  std::unique_ptr<ColumnReader> open(std::size_t group, std::size_t column,
                                     const ColumnRequest& request,
                                     ReadContext& context) const override {
    if (column < own_columns_) return inner_->open(group, column, request, context);
    try {
      return std::make_unique<ConstantReader>(texts_[column - own_columns_], request);
    } catch (const CastFailure& failure) {
      throw does_not_fit(where(request.type.name), failure, request.type.dtype);
    }
  }

  std::shared_ptr<void> load(std::size_t group, ReadContext& context) const override {
    return inner_->load(group, context);
  }
  std::int64_t loaded_bytes(std::size_t group) const override {
    return inner_->loaded_bytes(group);
  }

 private:
  std::shared_ptr<const DataFile> inner_;
  std::size_t own_columns_;
  std::vector<std::optional<std::string>> texts_;
};

}  // namespace

std::shared_ptr<DataFile> with_constants(std::shared_ptr<DataFile> file,
                                         std::vector<Constant> constants) {
  std::erase_if(constants, [&](const Constant& constant) {
    return std::ranges::count(*file->columns, constant.column.name, &StoredColumn::name) > 0;
  });
  if (constants.empty()) return file;
  return std::make_shared<FileWithConstants>(std::move(file), constants);
}

}  // namespace headrace
