#include "ir/Editing.h"
#include "passes/simplify/Simplify.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::passes {
namespace {

using namespace ir;
using Kind = Argument::Kind;

/// The target, the indices and the values of a call that does `target[indices] = values`, or `+=`.
struct Scatter {
  Operand target, indices, values;
  bool accumulates;
};

std::optional<Scatter> asScatter(const Node &call) {
  if ((call.op != "aten.index_put_" && call.op != "aten._index_put_impl_") || call.arguments.size() < 4)
    return std::nullopt;
  const Argument &list = call.arguments[1], &values = call.arguments[2];
  if (list.items.size() != 1 || list.items[0].kind != Kind::Operand || values.kind != Kind::Operand)
    return std::nullopt;
  return Scatter{call.operands.front(), call.operands[list.items[0].integer], call.operands[values.integer],
                 integerArgument(call, 3) != 0};
}

class Inverter {
public:
  explicit Inverter(Graph &graph)
      : graph(graph), users(findUsers(graph)), calls(std::exchange(graph.nodes, {})),
        holdsPermutation(graph.buffers.size()) {}

  void run() {
    for (size_t position = 0; position < calls.size(); ++position) {
      const Node &call = calls[position];
      const std::optional<Scatter> scatter = asScatter(call);
      const bool permutes = scatter && fillsEachRowOnce(*scatter);
      if (permutes && scatter->target.sizes.size() > 1 && startsFromZeros(scatter->target, position))
        appendGather(*scatter, position);
      else
        graph.nodes.push_back(call);
      const bool inverts = permutes && !scatter->accumulates && isPermutation(scatter->values);
      for (const Operand &view : call.operands)
        if (view.changes())
          holdsPermutation[view.buffer] = isWholeList(view) && (inverts || makesPermutation(call, view));
    }
    eliminateDeadCode(graph);
  }

private:
  bool isWholeList(const Operand &view) const {
    return view.dtype == DType::I64 && view.sizes.size() == 1 && coversBuffer(graph, view);
  }

  bool isPermutation(const Operand &view) const { return isWholeList(view) && holdsPermutation[view.buffer]; }

  static bool makesPermutation(const Node &call, const Operand &result) {
    return (atenName(call) == "sort" && result.result == 1) || call.op == "aten.arange";
  }

  bool fillsEachRowOnce(const Scatter &scatter) const {
    const auto &[target, indices, values, accumulates] = scatter;
    return isPermutation(indices) && !target.sizes.empty() && target.sizes[0] == indices.sizes[0] &&
           values.sizes == target.sizes && values.dtype == target.dtype && values.buffer != target.buffer &&
           isRowMajor(target) && coversBuffer(graph, target);
  }

  bool startsFromZeros(const Operand &target, size_t position) const {
    const auto &all = users[target.buffer].all;
    const llvm::StringRef maker = atenName(calls[all.front()]);
    return isTransient(graph.buffers[target.buffer]) && all.size() > 1 && all[1] == position &&
           (maker == "zeros" || maker == "new_zeros" || maker == "zeros_like");
  }

  /// If `rows` is a copy that repeats each row of another tensor, that tensor with its second dimension
  /// broadcast. The backward of a sum over each token's experts makes such a copy.
  std::optional<Operand> findRepeated(const Operand &rows, size_t position) const {
    const auto &writers = users[rows.buffer].writers;
    if (writers.size() != 1 || calls[writers.front()].op != "aten.clone")
      return std::nullopt;
    const Node &clone = calls[writers.front()];
    const Operand &source = clone.operands.front(), *copy = soleResult(clone);
    const auto isBetween = [&](size_t writer) { return writers.front() < writer && writer < position; };
    if (!copy || !isRowMajor(*copy) || !isRowMajor(rows) || !coversBuffer(graph, rows) ||
        rows.dtype != source.dtype || source.sizes.size() != rows.sizes.size() + 1 ||
        source.strides[1] != 0 || source.sizes[0] * source.sizes[1] != rows.sizes[0] ||
        !std::ranges::equal(llvm::drop_begin(source.sizes, 2), llvm::drop_begin(rows.sizes)) ||
        !isTransient(graph.buffers[source.buffer]) || llvm::any_of(users[source.buffer].writers, isBetween))
      return std::nullopt;
    return source;
  }

  void appendGather(const Scatter &scatter, size_t position) {
    const Node &origin = calls[position];
    const auto makeIndices = [&](std::string op, const Operand &from, std::vector<Argument> arguments) {
      return appendCall(graph, origin, std::move(op), {from}, std::move(arguments),
                        freshLike(graph, from, DType::I64, origin.phase));
    };
    Operand rows = scatter.values;
    Operand indices =
        makeIndices("aten.argsort", scatter.indices, {operandAt(0), integer(0), {.kind = Kind::Bool}});
    if (const std::optional<Operand> repeated = findRepeated(rows, position)) {
      const Argument repeats{.kind = Kind::Wrapped, .dtype = DType::I64, .integer = repeated->sizes[1]};
      indices = makeIndices("aten.floor_divide", indices, {operandAt(0), repeats});
      rows = *repeated;
      rows.sizes.erase(rows.sizes.begin() + 1);
      rows.strides.erase(rows.strides.begin() + 1);
    }
    appendCall(graph, origin, "aten.index_select", {rows, indices}, {operandAt(0), integer(0), operandAt(1)},
               scatter.target);
  }

  Graph &graph;
  const std::vector<Users> users;
  const std::vector<Node> calls;
  std::vector<bool> holdsPermutation; ///< Of 0, 1, 2 and so on, at the call that has been reached.
};

} // namespace

void invertPermutations(Graph &graph) { Inverter(graph).run(); }

} // namespace memopt::passes
