/// \file
/// A low-rank adapter's products are thin, so the scaling and the sums around them move far more bytes than
/// they do. A product's kernel can do both as it writes its result.

#include "ir/Editing.h"
#include "passes/simplify/Simplify.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::passes {
namespace {

using namespace ir;

/// fp16 must overflow where it does eagerly, since that steers the loss scale.
bool isFoldable(DType dtype) { return dtype == DType::BF16 || dtype == DType::F32; }

Argument real(double value) { return {.kind = Argument::Kind::Float, .real = value}; }

/// The factor of a call that only multiplies its first operand by a number.
std::optional<double> factorOf(const Graph &graph, const Node &call) {
  const Operand *result = soleResult(call);
  if ((call.op != "aten.mul.Tensor" && call.op != "aten.mul.Scalar") || !result ||
      result != &call.operands[1] || call.arguments[0].kind != Argument::Kind::Operand)
    return std::nullopt;
  Operand source = call.operands[0];
  source.offset = 0;
  const std::optional<double> factor = numberOf(call.arguments[1]);
  // A product by zero does not read its operands, and would lose their NaNs.
  const bool suits = factor && std::isnormal(static_cast<float>(*factor)) && isFoldable(result->dtype) &&
                     source.dtype == result->dtype && sameLayout(source, *result) &&
                     coversBuffer(graph, *result) && isTransient(graph.buffers[result->buffer]) &&
                     isTransient(graph.buffers[source.buffer]);
  return suits ? factor : std::nullopt;
}

/// The argument that scales a product which adds to its first operand.
std::optional<size_t> alphaOf(const Node &call) {
  if (call.op == "aten.addmm" || call.op == "aten.addmm_")
    return 4;
  return call.op == "aten.addmm.dtype_out" ? std::optional<size_t>(5) : std::nullopt;
}

/// Makes `product`, an `aten.mm`, one that takes a factor. With a beta of 0, the kernel ignores the values of
/// what it adds to.
void makeScalable(Node &product) {
  Operand ignored = product.operands[0];
  ignored.sizes = ignored.strides = {};
  product.operands.insert(product.operands.begin(), ignored);
  product.op = "aten.addmm";
  product.arguments = {operandAt(0), operandAt(1), operandAt(2), integer(0), integer(1)};
}

/// A thin product that adds to a large result spends its time reading that, which a thick one does in the
/// shadow of its arithmetic. So the thin one goes first. A result that fits the cache gains nothing.
void putThinProductsFirst(Graph &graph) {
  constexpr Bytes kLargeResult{64 << 20};
  constexpr int64_t kThinness = 16;
  const std::vector<Users> users = findUsers(graph);
  std::map<size_t, size_t> moves; // By the position of a thin product, that of the one which now follows it.
  for (BufferId id = 0; id < std::ssize(users); ++id) {
    const auto &all = users[id].all;
    if (all.size() < 2 || graph.buffers[id].nominalSize() < kLargeResult)
      continue;
    Node &thick = graph.nodes[all[0]], &thin = graph.nodes[all[1]];
    if (thick.op != "aten.mm" || thin.op != "aten.addmm_" || thick.phase != thin.phase ||
        !soleResult(thick) || thick.operands[2].buffer != id || thin.operands[0].buffer != id ||
        !sameLayout(thick.operands[2], thin.operands[0]) || numberOf(thin.arguments[3]) != 1 ||
        !isFoldable(thin.operands[0].dtype) || thick.flags != thin.flags ||
        thin.operands[1].sizes[1] * kThinness > thick.operands[0].sizes[1])
      continue;
    const auto staysAsItIs = [&](const Operand &view) {
      return view.buffer != id && llvm::none_of(users[view.buffer].writers, [&](size_t writer) {
               return writer > all[0] && writer <= all[1];
             });
    };
    if (!staysAsItIs(thick.operands[0]) || !staysAsItIs(thick.operands[1]) || thin.operands[1].buffer == id ||
        thin.operands[2].buffer == id)
      continue;
    const Operand result = thick.operands[2];
    const Argument alpha = thin.arguments[4];
    thick.op = thin.op;
    thick.arguments = {operandAt(0), operandAt(1), operandAt(2), integer(1), integer(1)};
    thick.operands = {thin.operands[0], thick.operands[0], thick.operands[1]};
    thin.operands = {thin.operands[1], thin.operands[2], result};
    makeScalable(thin);
    thin.arguments[4] = alpha;
    markUnmeasured(thick);
    markUnmeasured(thin);
    moves.emplace(all[1], all[0]);
  }
  if (moves.empty())
    return;
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  std::vector<bool> waits(nodes.size());
  for (const auto &[after, moved] : moves)
    waits[moved] = true;
  for (size_t position = 0; position < nodes.size(); ++position) {
    if (!waits[position])
      graph.nodes.push_back(std::move(nodes[position]));
    if (const auto moved = moves.find(position); moved != moves.end())
      graph.nodes.push_back(std::move(nodes[moved->second]));
  }
}

class Folder {
public:
  explicit Folder(Graph &graph) : graph(graph), users(findUsers(graph)), isGone(graph.nodes.size()) {}

  void run() && {
    for (size_t position = 0; position < graph.nodes.size(); ++position)
      if (!foldSum(position))
        foldScaledFactor(position);
    std::vector<Node> nodes = std::exchange(graph.nodes, {});
    for (size_t position = 0; position < nodes.size(); ++position) {
      if (!isGone[position])
        graph.nodes.push_back(std::move(nodes[position]));
      if (const auto late = scaledLater.find(position); late != scaledLater.end()) {
        const Node product = graph.nodes.back();
        appendInPlace(graph, product, "aten.mul_.Scalar", *soleResult(product), {},
                      {operandAt(0), real(late->second)});
      }
    }
    dropUnusedBuffers(graph);
  }

private:
  void remove(size_t position) {
    isGone[position] = true;
    for (const Operand &view : graph.nodes[position].operands) {
      llvm::erase_value(users[view.buffer].all, position);
      llvm::erase_value(users[view.buffer].writers, position);
    }
  }

  static void insert(llvm::SmallVectorImpl<size_t> &positions, size_t position) {
    if (const auto *place = llvm::lower_bound(positions, position);
        place == positions.end() || *place != position)
      positions.insert(positions.begin() + (place - positions.begin()), position);
  }

  /// `mm(x * s, w)` becomes a scaled `mm(x, w)`, if only products read `x * s`.
  void foldScaledFactor(size_t position) {
    const std::optional<double> factor = factorOf(graph, graph.nodes[position]);
    if (!factor)
      return;
    const Operand source = graph.nodes[position].operands[0];
    const BufferId scaled = graph.nodes[position].operands[1].buffer;
    const auto readers = llvm::to_vector(llvm::drop_begin(users[scaled].all));
    const auto isScaled = [&](const Operand &view) { return view.buffer == scaled; };
    const auto takesAsFactor = [&](size_t reader) {
      const Node &call = graph.nodes[reader];
      return llvm::count_if(call.operands, isScaled) == 1 && !isScaled(call.operands.back()) &&
             (alphaOf(call) ? !isScaled(call.operands[0]) && numberOf(call.arguments[*alphaOf(call)])
                            : call.op == "aten.mm" || call.op == "aten.mm.dtype") &&
             llvm::find_if(call.operands, isScaled)->dtype == source.dtype;
    };
    const auto &writers = users[source.buffer].writers;
    if (users[scaled].writers.size() != 1 || readers.empty() || writers.empty() ||
        writers.back() > position || !llvm::all_of(readers, takesAsFactor))
      return;
    for (size_t reader : readers) {
      Operand &view = *llvm::find_if(graph.nodes[reader].operands, isScaled);
      view.buffer = source.buffer;
      view.offset += source.offset;
      insert(users[source.buffer].all, reader);
      scale(reader, *factor);
    }
    remove(position);
  }

  void scale(size_t position, double factor) {
    Node &product = graph.nodes[position];
    markUnmeasured(product);
    if (product.op == "aten.mm.dtype") {
      scaledLater.try_emplace(position, 1).first->second *= factor;
      return;
    }
    if (product.op == "aten.mm")
      makeScalable(product);
    Argument &alpha = product.arguments[*alphaOf(product)];
    alpha = real(*numberOf(alpha) * factor);
  }

  /// The call that makes all of a buffer which only one other call uses.
  std::optional<size_t> soleMaker(BufferId buffer) const {
    const auto &all = users[buffer].all;
    if (all.size() != 2 || !isTransient(graph.buffers[buffer]))
      return std::nullopt;
    const Operand *result = soleResult(graph.nodes[all.front()]);
    return result && result->buffer == buffer && coversBuffer(graph, *result) ? std::optional(all.front())
                                                                              : std::nullopt;
  }

  /// `y + mm(a, b) * s` becomes a product that adds to `y` in place, where the product stood.
  bool foldSum(size_t position) {
    const Node &sum = graph.nodes[position];
    const bool isInPlace = sum.op == "aten.add_.Tensor";
    if ((!isInPlace && sum.op != "aten.add.Tensor") || sum.arguments[1].kind != Argument::Kind::Operand ||
        sum.arguments[1].integer != 1 || numberOf(sum.arguments[2]) != 1)
      return false;
    const Operand &first = sum.operands[0], &second = sum.operands[1],
                  &result = sum.operands[isInPlace ? 0 : 2];
    for (const Operand *view : {&first, &second, &result})
      if (view->dtype != result.dtype || !sameLayout(*view, result) || !coversBuffer(graph, *view) ||
          !isTransient(graph.buffers[view->buffer]))
        return false;
    return isFoldable(result.dtype) && first.buffer != second.buffer &&
           (addInto(position, first.buffer, second.buffer, result) ||
            (!isInPlace && addInto(position, second.buffer, first.buffer, result)));
  }

  bool addInto(size_t position, BufferId target, BufferId term, const Operand &result) {
    std::optional<size_t> made = soleMaker(term), scaling;
    std::optional<double> factor = made ? factorOf(graph, graph.nodes[*made]) : std::nullopt;
    if (factor && coversBuffer(graph, graph.nodes[*made].operands[0]))
      made = soleMaker(graph.nodes[*(scaling = made)].operands[0].buffer);
    if (!made || graph.nodes[*made].phase != graph.nodes[position].phase ||
        !canOverwrite(target, *made, position, /*isInPlace=*/result.buffer == target))
      return false;
    Node &product = graph.nodes[*made];
    const bool isScaled = product.op == "aten.addmm" && numberOf(product.arguments[3]) == 0;
    if ((product.op != "aten.mm" && !isScaled) || soleResult(product)->dtype != result.dtype)
      return false;
    Operand written = asArgument(*soleResult(product), Access::Write);
    written.buffer = target;
    const double alpha = factor.value_or(1) * (isScaled ? numberOf(product.arguments[4]).value_or(1) : 1);
    product.operands = {written, product.operands[isScaled ? 1 : 0], product.operands[isScaled ? 2 : 1]};
    product.op = "aten.addmm_";
    product.arguments = {operandAt(0), operandAt(1), operandAt(2), integer(1), real(alpha)};
    markUnmeasured(product);
    if (scaling)
      remove(*scaling);
    remove(position);
    insert(users[target].all, *made);
    insert(users[target].writers, *made);
    if (result.buffer != target)
      replaceBuffer(graph, users, result.buffer, target);
    return true;
  }

  /// A replay must find what its original read, so nothing else may have read a buffer of the forward pass.
  bool canOverwrite(BufferId buffer, size_t product, size_t sum, bool isInPlace) const {
    const Users &used = users[buffer];
    const auto *atSum = llvm::lower_bound(used.all, sum);
    if (atSum == used.all.begin() || *std::prev(atSum) >= product)
      return false;
    if (isInPlace || used.all.back() != sum)
      return isInPlace;
    const Phase phase = graph.nodes[sum].phase;
    return graph.nodes[used.all.front()].phase == phase &&
           (phase == Phase::Backward || used.all.size() == used.writers.size() + 1);
  }

  Graph &graph;
  std::vector<Users> users;
  std::vector<bool> isGone;
  std::map<size_t, double> scaledLater; ///< The products that take no factor, with theirs.
};

} // namespace

void foldIntoProducts(Graph &graph) {
  Folder(graph).run();
  putThinProductsFirst(graph);
  numberVersions(graph);
}

} // namespace memopt::passes
