#include "headrace/io/detail/parquet/leaf.h"

#include <bit>
#include <string>
#include <utility>

namespace headrace {
namespace {

using parquet::LogicalType;
using parquet::schema::GroupNode;
using parquet::schema::Node;
using parquet::schema::PrimitiveNode;

// Levels are decoded into bytes.
constexpr int kMaxDefinition = 254;

DType integer_type(const parquet::IntLogicalType& type) {
  const int doublings = std::countr_zero(static_cast<unsigned>(type.bit_width()) / 8);
  return static_cast<DType>(static_cast<int>(type.is_signed() ? DType::kInt8 : DType::kUInt8) +
                            doublings);
}

DType timestamp_type(const parquet::TimestampLogicalType& type) {
  if (type.time_unit() == LogicalType::TimeUnit::MILLIS) return DType::kMilliseconds;
  return type.time_unit() == LogicalType::TimeUnit::MICROS ? DType::kMicroseconds
                                                           : DType::kNanoseconds;
}

DType physical_type(parquet::Type::type type) {
  switch (type) {
    case parquet::Type::BOOLEAN:
      return DType::kBool;
    case parquet::Type::INT32:
      return DType::kInt32;
    case parquet::Type::INT64:
      return DType::kInt64;
    case parquet::Type::INT96:
      return DType::kNanoseconds;
    case parquet::Type::FLOAT:
      return DType::kFloat32;
    case parquet::Type::DOUBLE:
      return DType::kFloat64;
    default:
      return DType::kBinary;
  }
}

void set_type(const PrimitiveNode& node, Leaf& leaf) {
  leaf.physical = node.physical_type();
  leaf.type_length = node.type_length();
  if (leaf.physical > parquet::Type::FIXED_LEN_BYTE_ARRAY)
    leaf.column.problem = "its physical type is unknown, so the file may be damaged";
  const LogicalType& logical = *node.logical_type();
  std::optional<DType>& dtype = leaf.column.dtype;
  if (logical.is_null()) {
    dtype = std::nullopt;
  } else if (logical.is_int()) {
    dtype = integer_type(static_cast<const parquet::IntLogicalType&>(logical));
  } else if (logical.is_decimal()) {
    leaf.scale = static_cast<const parquet::DecimalLogicalType&>(logical).scale();
    dtype = leaf.scale == 0 ? DType::kInt64 : DType::kFloat64;
  } else if (logical.is_timestamp()) {
    dtype = timestamp_type(static_cast<const parquet::TimestampLogicalType&>(logical));
  } else if (logical.is_date()) {
    dtype = DType::kDate;
  } else if (logical.is_float16()) {
    dtype = DType::kFloat16;
  } else if (logical.is_string() || logical.is_enum() || logical.is_JSON()) {
    dtype = DType::kText;
  } else {
    dtype = physical_type(leaf.physical);
  }
}

const GroupNode* as_group(const Node& node) {
  return node.is_group() ? static_cast<const GroupNode*>(&node) : nullptr;
}

// What a node is to its parent decides how its own children are named.
enum class Role : std::uint8_t { kMember, kListEntry, kMapEntry };

// By the format's rules for old files, a repeated group with one child is usually a mere wrapper
// around the element, but not if its name shows that it is a struct of one member.
bool wraps_element(const GroupNode& entry, Role role) {
  if (role == Role::kMember || entry.field_count() != 1) return false;
  return role == Role::kMapEntry || (entry.name() != "array" && !entry.name().ends_with("_tuple") &&
                                     !entry.field(0)->is_repeated());
}

void walk(const Node& node, Role role, Leaf leaf, std::vector<Leaf>& leaves) {
  if (!node.is_required()) {
    if (leaf.max_definition == kMaxDefinition) {
      leaf.column.problem = "it is nested more than " + std::to_string(kMaxDefinition) + " deep";
    } else {
      ++leaf.max_definition;
    }
  }
  if (node.is_repeated()) {
    leaf.list_definitions.push_back(leaf.max_definition);
    if (++leaf.column.depth > kMaxDepth)
      leaf.column.problem = "its lists nest more than " + std::to_string(kMaxDepth) + " deep";
  }
  const GroupNode* group = as_group(node);
  if (group == nullptr) {
    set_type(static_cast<const PrimitiveNode&>(node), leaf);
    leaves.push_back(std::move(leaf));
    return;
  }

  const LogicalType& logical = *group->logical_type();
  const bool holds_entries = group->field_count() == 1 && group->field(0)->is_repeated();
  if (holds_entries && (logical.is_list() || logical.is_map())) {
    walk(*group->field(0), logical.is_map() ? Role::kMapEntry : Role::kListEntry, leaf, leaves);
  } else if (wraps_element(*group, role)) {
    walk(*group->field(0), Role::kMember, leaf, leaves);
  } else {
    const bool pair = role == Role::kMapEntry && group->field_count() == 2;
    if (pair && !group->field(0)->is_required())
      leaf.column.problem = "its keys may be null, which Parquet forbids";
    for (int i = 0; i < group->field_count(); ++i) {
      Leaf member = leaf;
      member.column.name += "." + (pair ? (i == 0 ? "key" : "value") : group->field(i)->name());
      walk(*group->field(i), Role::kMember, std::move(member), leaves);
    }
  }
}

}  // namespace

std::vector<Leaf> leaves_of(const parquet::SchemaDescriptor& schema) {
  std::vector<Leaf> leaves;
  const GroupNode& root = *schema.group_node();
  for (int i = 0; i < root.field_count(); ++i) {
    Leaf leaf;
    leaf.column.name = root.field(i)->name();
    walk(*root.field(i), Role::kMember, std::move(leaf), leaves);
  }
  return leaves;
}

}  // namespace headrace
