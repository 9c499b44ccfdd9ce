#include "ir/Editing.h"
#include "passes/simplify/Simplify.h"
#include "support/OptimizerData.h"

#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace memopt::passes {
namespace {

using namespace ir;

class GradientWriter {
public:
  explicit GradientWriter(Graph &graph) : graph(graph), users(findUsers(graph)) {
    for (const Node &call : graph.nodes)
      if (call.op != builtin::kUpdate)
        largestCall = std::max(largestCall, roomOf(graph, call));
  }

  void run() {
    for (size_t position = 0; position < graph.nodes.size(); ++position) {
      if (!onlyMoves(position) || !(takeOverChunk(position) || multiplyIntoChunk(position)))
        continue;
      Node &collect = graph.nodes[position];
      collect.operands[1].access = Access::Write;
      collect.time /= 2;
    }
    groupSmallCollects();
    dropUnusedBuffers(graph);
    numberVersions(graph);
  }

private:
  /// A collect that neither adds nor converts, and is the last to use a whole temporary of the backward pass.
  bool onlyMoves(size_t position) const {
    const Node &call = graph.nodes[position];
    if (call.op != builtin::kCollect || call.operands.size() < 2 || integerArgument(call, 1) != 0)
      return false;
    const Operand &source = call.operands[0], &target = call.operands[1];
    const auto &all = users[source.buffer].all;
    const auto makesIt = [&](size_t user) {
      const Node &other = graph.nodes[user];
      return other.phase == Phase::Backward && !isBuiltin(other);
    };
    return source.dtype == target.dtype && source.sizes == target.sizes && source.buffer != target.buffer &&
           graph.buffers[source.buffer].role == Role::Temporary && coversBuffer(graph, source) &&
           all.size() > 1 && all.back() == position && std::all_of(all.begin(), all.end() - 1, makesIt);
  }

  /// Where the chunk holds just this gradient, whatever made the temporary can make the chunk.
  bool takeOverChunk(size_t position) {
    const Node &collect = graph.nodes[position];
    const Operand &target = collect.operands[1];
    if (target.access != Access::Define || !coversBuffer(graph, target) ||
        users[target.buffer].all.front() != position)
      return false;
    replaceBuffer(graph, users, collect.operands[0].buffer, target.buffer);
    return true;
  }

  bool multiplyIntoChunk(size_t position) {
    Node &collect = graph.nodes[position];
    const Operand target = collect.operands[1];
    const BufferId temporary = collect.operands[0].buffer;
    const size_t made = users[temporary].all.front();
    Node &product = graph.nodes[made];
    const Operand *result = soleResult(product);
    if (product.op != "aten.mm" || users[temporary].all.size() != 2 || !result ||
        result - product.operands.data() != 2 || result->dtype != target.dtype ||
        !coversBuffer(graph, *result) || !mayWriteEarlier(target, made, position))
      return false;
    // A product runs on another kernel, and a slower one, if its result is not aligned.
    if (target.offset * elementSize(target.dtype) % kAlignment.count != 0)
      return false;
    // The smallest budget must not rise.
    if (roomOf(graph, product) - aligned(graph.buffers[temporary].nominalSize()) +
            aligned(graph.buffers[target.buffer].size) >
        largestCall)
      return false;

    auto &others = users[target.buffer].all;
    const bool isFirst = made < others.front();
    if (isFirst)
      for (Operand &view : graph.nodes[others.front()].operands)
        if (view.buffer == target.buffer && view.access == Access::Define)
          view.access = Access::Write;
    others.insert(llvm::upper_bound(others, made), made);
    product.op = "aten.mm.out";
    product.arguments.push_back(operandAt(2));
    product.operands.resize(3);
    product.operands[2] = {.buffer = target.buffer,
                           .access = isFirst ? Access::Define : Access::Write,
                           .dtype = target.dtype,
                           .sizes = result->sizes,
                           .strides = result->strides,
                           .offset = target.offset};
    markUnmeasured(product);
    redirected.insert(made);
    collect.operands[0] = target;
    collect.operands[0].access = Access::Read;
    return true;
  }

  /// Whether the chunk starts each run empty, and between the two calls only gets other members' gradients.
  bool mayWriteEarlier(const Operand &target, size_t from, size_t to) const {
    const auto &all = users[target.buffer].all;
    const auto defines = [&](size_t user) {
      return llvm::any_of(graph.nodes[user].operands, [&](const Operand &view) {
        return view.buffer == target.buffer && view.access == Access::Define;
      });
    };
    return defines(all.front()) && llvm::all_of(all, [&](size_t user) {
             return user < from || user > to || (fills(user) && (user == all.front() || !defines(user)));
           });
  }

  /// A collect that only reads its chunk holds no memory by waiting for the chunk's last one, and neighbours
  /// share a kernel. This invalidates `users`.
  void groupSmallCollects() {
    std::vector<std::pair<size_t, size_t>> order; // Where each node goes, and where it is.
    for (size_t position = 0; position < graph.nodes.size(); ++position)
      order.emplace_back(placeOf(position), position);
    llvm::sort(order);
    std::vector<Node> nodes;
    nodes.reserve(order.size());
    for (size_t position : llvm::make_second_range(order))
      nodes.push_back(std::move(graph.nodes[position]));
    graph.nodes = std::move(nodes);
  }

  size_t placeOf(size_t position) const {
    const Node &call = graph.nodes[position];
    const auto defines = [](const Operand &view) { return view.access == Access::Define; };
    if (call.op != builtin::kCollect || call.operands.size() < 2 ||
        call.operands[0].buffer != call.operands[1].buffer ||
        elementCount(call.operands[0]) > kMostElementsToShareKernel || llvm::any_of(call.operands, defines))
      return position;
    const auto &all = users[call.operands[1].buffer].all;
    size_t place = position;
    for (auto user = llvm::upper_bound(all, position); user != all.end() && fills(*user); ++user)
      place = graph.nodes[*user].op == builtin::kCollect ? *user : place;
    return place;
  }

  bool fills(size_t user) const {
    return graph.nodes[user].op == builtin::kCollect || redirected.contains(user);
  }

  Graph &graph;
  std::vector<Users> users;
  llvm::DenseSet<size_t> redirected;
  Bytes largestCall;
};

} // namespace

void writeGradientsDirectly(Graph &graph) { GradientWriter(graph).run(); }

} // namespace memopt::passes
