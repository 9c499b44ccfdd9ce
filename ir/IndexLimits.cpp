#include "ir/IndexLimits.h"

#include "ir/Editing.h"

namespace memopt::ir {
namespace {

/// An operator with a result whose elements are places along a dimension of its first operand.
struct Search {
  llvm::StringLiteral op;
  int32_t result;
  size_t dimension; ///< The argument that names it. `None` means all elements.
};

constexpr Search kSearches[] = {{"aten.topk", 1, 2},    {"aten.sort", 1, 1},    {"aten.sort.stable", 1, 2},
                                {"aten.max.dim", 1, 1}, {"aten.min.dim", 1, 1}, {"aten.argmax", 0, 1},
                                {"aten.argmin", 0, 1}};

} // namespace

IndexLimit indexLimit(const Graph &graph, const Node &call, const Operand &result,
                      llvm::function_ref<IndexLimit(const Operand &)> limitOf) {
  const Operand &source = call.operands.front();
  if (source.changes() || result.dtype != DType::I64 || !coversBuffer(graph, result))
    return std::nullopt;
  for (const Search &search : kSearches)
    if (call.op == search.op && result.result == search.result) {
      const std::optional<int64_t> dim = integerArgument(call, search.dimension);
      if (!dim || source.sizes.empty())
        return elementCount(source);
      return source.sizes[*dim < 0 ? *dim + std::ssize(source.sizes) : *dim];
    }
  const bool keepsValues = result.result == 0 && (atenName(call) == "sort" || call.op == "aten.clone");
  return keepsValues && source.dtype == DType::I64 ? limitOf(source) : std::nullopt;
}

} // namespace memopt::ir
