#include "passes/chunking/SplitExperts.h"

#include "ir/Editing.h"
#include "ir/ops/Experts.h"
#include "passes/chunking/GroupProducts.h"

#include <llvm/ADT/STLExtras.h>

#include <set>

namespace memopt::passes {
namespace {

using namespace ir;

/// The operands of a collect.
enum : uint8_t { kSource, kTarget, kSquares };

/// How a chunk's weights or its gradients are cut.
struct Cut {
  int64_t experts, expertsPerPart, expertElements;
  std::vector<BufferId> parts;

  int64_t partElements() const { return expertsPerPart * expertElements; }
  int64_t expertsIn(size_t part) const {
    return std::min(expertsPerPart, experts - static_cast<int64_t>(part) * expertsPerPart);
  }
  bool isWithinPart(const Operand &flat) const {
    return flat.offset % partElements() + elementCount(flat) <= partElements();
  }
  /// `stack`, with only the experts of one part, which start `buffer`.
  Operand partOf(Operand stack, size_t part, BufferId buffer) const {
    stack.buffer = buffer;
    stack.sizes[0] = expertsIn(part);
    return stack;
  }
};

class ExpertSplitter {
public:
  ExpertSplitter(Graph &graph, const Machine &machine)
      : graph(graph), machine(machine), users(findUsers(graph)), writer(graph) {}

  bool run() {
    for (BufferId id = 0; id < std::ssize(users); ++id)
      if (graph.buffers[id].role == Role::Parameter && !graph.buffers[id].part)
        tryToCut(id);
    if (cuts.empty())
      return false;
    calls = std::exchange(graph.nodes, {});
    for (size_t position = 0; position < calls.size(); ++position)
      if (!done.contains(position))
        lower(position);
    numberSquares();
    dropUnusedBuffers(graph);
    numberVersions(graph);
    return true;
  }

private:
  void tryToCut(BufferId weights) {
    std::optional<Cut> cut;
    std::optional<BufferId> gradients;
    for (size_t position : users[weights].all) {
      const Node &call = graph.nodes[position];
      if (call.op == builtin::kUpdate) {
        if (!cut || call.operands.size() < 2 || !cut->isWithinPart(call.operands[0]) ||
            call.operands[0].offset != call.operands[1].offset)
          return;
        gradients = call.operands[1].buffer;
        continue;
      }
      if (!isGroupedProduct(call) || call.operands[0].buffer == weights)
        return;
      const Operand &stack = call.operands[1];
      if (stack.buffer != weights || !isWholeStack(graph, stack) || expertsPerPart(stack) == stack.sizes[0] ||
          (cut && (cut->experts != stack.sizes[0] || cut->expertElements != stack.strides[0])))
        return;
      cut = {stack.sizes[0], expertsPerPart(stack), stack.strides[0]};
    }
    if (!cut || (gradients && !isCollectedWhole(*gradients, *cut)))
      return;
    addParts(weights, *cut);
    if (gradients)
      addParts(*gradients, *cut);
  }

  bool isCollectedWhole(BufferId gradients, const Cut &cut) const {
    return llvm::all_of(users[gradients].all, [&](size_t position) {
      const Node &call = graph.nodes[position];
      if (call.op != builtin::kCollect || call.operands.size() <= kSquares)
        return call.op == builtin::kUpdate;
      const Operand &target = call.operands[kTarget];
      return call.operands[kSource].buffer != gradients && coversBuffer(graph, target) &&
             elementCount(target) == cut.experts * cut.expertElements;
    });
  }

  void addParts(BufferId id, Cut cut) {
    const Buffer whole = graph.buffers[id];
    const Bytes expert{whole.size.count / cut.experts};
    for (int64_t first = 0; first < cut.experts; first += cut.expertsPerPart) {
      Buffer part = whole;
      part.size = expert * cut.expertsIn(cut.parts.size());
      part.part = {expert * first, whole.size};
      cut.parts.push_back(graph.addBuffer(std::move(part)));
    }
    cuts[id] = std::move(cut);
  }

  const Cut *cutOf(const Node &call, size_t operand) const {
    const auto found = operand < call.operands.size() ? cuts.find(call.operands[operand].buffer) : cuts.end();
    return found == cuts.end() ? nullptr : &found->second;
  }

  void lower(size_t position) {
    const Node &call = calls[position];
    const Cut *cut = cutOf(call, 1);
    if (const std::optional<size_t> collect = collectOfProduct(call)) {
      multiplyAndCollect(call, calls[*collect]);
      done.insert(*collect);
    } else if (!cut) {
      graph.nodes.push_back(call);
    } else if (call.op == builtin::kUpdate) {
      update(call);
    } else if (call.op == builtin::kCollect) {
      for (size_t part = 0; part < cut->parts.size(); ++part)
        collectPart(call, part, call.operands[kSource].buffer,
                    call.operands[kSource].offset + static_cast<int64_t>(part) * cut->partElements());
    } else {
      for (size_t part = 0; part < cut->parts.size(); ++part)
        writer.append(call, cut->expertsPerPart, part, cut->partOf(call.operands[1], part, cut->parts[part]),
                      asArgument(call.operands[3], part == 0 ? Access::Define : Access::Write));
    }
  }

  /// If `call` makes the gradient of a stack that is cut, the position of the collect that alone reads it.
  std::optional<size_t> collectOfProduct(const Node &call) const {
    if (!isGroupedProduct(call) || !isWholeStack(graph, call.operands[3]))
      return std::nullopt;
    const Operand &result = call.operands[3];
    const auto &all = users[result.buffer].all;
    const Node &collect = calls[all.back()];
    const Cut *cut = collect.op == builtin::kCollect ? cutOf(collect, kTarget) : nullptr;
    const bool suits = cut && all.size() == 2 && isTransient(graph.buffers[result.buffer]) &&
                       call.phase == collect.phase && result.sizes[0] == cut->experts &&
                       result.strides[0] == cut->expertElements &&
                       result.dtype == collect.operands[kSource].dtype;
    return suits ? std::optional(all.back()) : std::nullopt;
  }

  void multiplyAndCollect(const Node &product, const Node &collect) {
    const Cut &cut = *cutOf(collect, kTarget);
    const Operand result = asArgument(product.operands[3], Access::Define);
    for (size_t part = 0; part < cut.parts.size(); ++part) {
      const Bytes size{cut.expertsIn(part) * cut.expertElements * elementSize(result.dtype)};
      const BufferId gradient = addTransient(graph, size, product.phase);
      writer.append(product, cut.expertsPerPart, part, product.operands[1],
                    cut.partOf(result, part, gradient));
      collectPart(collect, part, gradient, 0);
    }
  }

  void collectPart(Node collect, size_t part, BufferId source, int64_t offset) {
    const Cut &cut = *cutOf(collect, kTarget);
    const int64_t count = cut.expertsIn(part) * cut.expertElements;
    std::vector<Operand> &views = collect.operands;
    views[kSource] = flatView(source, Access::Read, views[kSource].dtype, count, offset);
    views[kTarget] = flatView(cut.parts[part], views[kTarget].access, views[kTarget].dtype, count);
    views[kSquares].sizes = {partialCount(count)};
    collect.time = machine.kernelLatency + traffic(collect) / machine.deviceUpdate;
    graph.append(std::move(collect));
  }

  void update(Node call) {
    for (size_t index : {0, 1}) {
      const Cut &cut = *cutOf(call, index);
      Operand &view = call.operands[index];
      view.buffer = cut.parts[view.offset / cut.partElements()];
      view.offset %= cut.partElements();
    }
    graph.nodes.push_back(std::move(call));
  }

  /// Gives each collect its own range of the partial sums that the norm is made from.
  void numberSquares() {
    const auto finish =
        llvm::find_if(graph.nodes, [](const Node &call) { return call.op == builtin::kFinish; });
    if (finish == graph.nodes.end() || finish->operands.empty())
      return;
    Operand &all = finish->operands.front();
    int64_t total = 0;
    for (Node &call : graph.nodes) {
      if (call.op != builtin::kCollect || call.operands.size() <= kSquares ||
          call.operands[kSquares].buffer != all.buffer)
        continue;
      Operand &squares = call.operands[kSquares];
      squares.access = total == 0 ? Access::Define : Access::Write;
      squares.offset = std::exchange(total, total + elementCount(squares));
    }
    all.sizes = {total};
    graph.buffers[all.buffer].size = {total * elementSize(DType::F64)};
  }

  Graph &graph;
  const Machine &machine;
  const std::vector<Users> users;
  ProductWriter writer;
  std::map<BufferId, Cut> cuts;
  std::vector<Node> calls; ///< The graph's own, while it is rebuilt.
  std::set<size_t> done;   ///< The collects that have moved up to their products.
};

} // namespace

bool splitExperts(Graph &graph, const Machine &machine) { return ExpertSplitter(graph, machine).run(); }

} // namespace memopt::passes
