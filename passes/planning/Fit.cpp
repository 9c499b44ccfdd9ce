#include "passes/planning/Fit.h"

#include "ir/Editing.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::passes {
namespace {

using namespace ir;

bool dependsOnBatch(const Buffer &buffer) {
  return isTransient(buffer) || buffer.role == Role::Input || buffer.role == Role::Output ||
         buffer.role == Role::Constant;
}

bool hasWorkspace(const Node &call) {
  return !call.operands.empty() && call.operands.back().access == Access::Workspace;
}

llvm::ArrayRef<Operand> withoutWorkspace(const Node &call) {
  return llvm::ArrayRef<Operand>(call.operands).drop_back(hasWorkspace(call) ? 1 : 0);
}

bool isSameKind(const Buffer &a, const Buffer &b) {
  return a.role == b.role && (a.role == Role::Constant || a.name == b.name) &&
         (dependsOnBatch(a) ? (a.size == Bytes{}) == (b.size == Bytes{}) : a.size == b.size);
}

class Fitter {
public:
  Fitter(const Graph &logical, const Graph &planned, Bytes &arena)
      : logical(logical), planEnd(aligned(arena)), arena(arena),
        planned(planned), fitted{planned.name, planned.buffers, {}, planned.budget, planned.nextId},
        offsets(planned.buffers.size()) {}

  std::optional<Graph> run(const BufferMap &match) && {
    for (const auto &[buffer, place] : llvm::zip(logical.buffers, match)) {
      if (place >= 0) {
        fitted.buffers[place].size = buffer.size;
        fitted.buffers[place].name = buffer.name;
      }
    }
    for (Buffer &buffer : fitted.buffers)
      if (buffer.copyOf)
        buffer.size = fitted.buffers[*buffer.copyOf].size;
    fitted.nodes.reserve(planned.nodes.size());
    for (const Node &node : planned.nodes) {
      if (node.kind == NodeKind::Alloc)
        offsets[node.buffer] = node.offset;
      if (node.kind != NodeKind::Call)
        fitted.nodes.push_back(node);
      else if (!addCall(node))
        return std::nullopt;
    }
    return std::move(fitted);
  }

private:
  bool addCall(const Node &scheduled) {
    const NodeId id = scheduled.replays.value_or(scheduled.id);
    Node call = logical.nodes[id];
    const Bytes workspace = workspaceOf(logical, call);
    call.operands.resize(withoutWorkspace(call).size());
    for (size_t index = 0; index < call.operands.size(); ++index) {
      Operand &operand = call.operands[index];
      const Operand &placed = scheduled.operands[index];
      // A replay writes its side effects to a buffer of its own, whose size does not depend on the batch.
      if (placed.access != operand.access)
        operand = placed;
      operand.buffer = placed.buffer;
      operand.version = placed.version;
    }
    call.id = scheduled.id;
    call.lane = scheduled.lane;
    call.phase = scheduled.phase;
    call.time = scheduled.time;
    call.replays = scheduled.replays;
    call.deferred = scheduled.deferred;
    if (hasWorkspace(scheduled))
      call.operands.push_back(scheduled.operands.back());
    if (workspace > workspaceOf(planned, scheduled))
      return addWithSpareRoom(std::move(call), workspace);
    fitted.nodes.push_back(std::move(call));
    return true;
  }

  /// A library may want more workspace for a smaller call. It gets the end of a range that one of the call's
  /// operands no longer fills, since nothing else can be using that, or else what the plan leaves of the
  /// budget.
  bool addWithSpareRoom(Node call, Bytes size) {
    const auto used = [&](const Operand &view) { return aligned(fitted.buffers[view.buffer].size); };
    const auto lender = llvm::find_if(call.operands, [&](const Operand &view) {
      return offsets[view.buffer] && used(view) + aligned(size) <= aligned(planned.buffers[view.buffer].size);
    });
    const Bytes offset = lender == call.operands.end() ? planEnd : *offsets[lender->buffer] + used(*lender);
    arena = std::max(arena, offset + aligned(size));
    if (arena > *planned.budget)
      return false;
    call.operands.resize(withoutWorkspace(call).size());
    addWorkspace(fitted, call, size);
    const BufferId spare = call.operands.back().buffer;
    fitted.append({.kind = NodeKind::Alloc, .buffer = spare, .offset = offset});
    fitted.nodes.push_back(std::move(call));
    fitted.append({.kind = NodeKind::Free, .buffer = spare});
    return true;
  }

  const Graph &logical;
  const Bytes planEnd;
  Bytes &arena;
  const Graph &planned;
  Graph fitted;
  std::vector<std::optional<Bytes>> offsets; ///< Of each buffer's last allocation.
};

} // namespace

std::optional<BufferMap> matchBuffers(const Graph &graph, const Graph &other) {
  if (graph.nodes.size() != other.nodes.size())
    return std::nullopt;
  BufferMap match(graph.buffers.size(), -1), inverse(other.buffers.size(), -1);
  for (const auto &[call, twin] : llvm::zip(graph.nodes, other.nodes)) {
    const llvm::ArrayRef<Operand> operands = withoutWorkspace(call), twins = withoutWorkspace(twin);
    if (call.op != twin.op || call.phase != twin.phase || call.draw != twin.draw ||
        operands.size() != twins.size())
      return std::nullopt;
    for (const auto &[a, b] : llvm::zip(operands, twins)) {
      if (match[a.buffer] < 0 && inverse[b.buffer] < 0 &&
          isSameKind(graph.buffers[a.buffer], other.buffers[b.buffer])) {
        match[a.buffer] = b.buffer;
        inverse[b.buffer] = a.buffer;
      }
      if (match[a.buffer] != b.buffer || a.access != b.access)
        return std::nullopt;
    }
  }
  return match;
}

bool isWithin(const Graph &graph, const Graph &larger, const BufferMap &match) {
  for (const auto &[buffer, place] : llvm::zip(graph.buffers, match))
    if (place >= 0 && buffer.size > larger.buffers[place].nominalSize())
      return false;
  return true;
}

bool startsWithin(const Graph &graph, size_t calls, const Graph &larger) {
  const auto hasRoom = [&](const Operand &view, const Operand &twin) {
    return graph.buffers[view.buffer].size <= larger.buffers[twin.buffer].nominalSize();
  };
  return calls <= larger.nodes.size() &&
         std::equal(graph.nodes.data(), graph.nodes.data() + calls, larger.nodes.begin(),
                    [&](const Node &call, const Node &twin) {
                      return call.op == twin.op &&
                             std::ranges::equal(withoutWorkspace(call), withoutWorkspace(twin), hasRoom);
                    });
}

void adoptNominalSizes(Graph &graph, const Graph &larger, const BufferMap &match) {
  for (const auto &[buffer, place] : llvm::zip(graph.buffers, match))
    if (place >= 0 && buffer.size > Bytes{})
      buffer.growth = static_cast<double>(larger.buffers[place].nominalSize().count) /
                      static_cast<double>(buffer.size.count);
}

void expectGrowth(Graph &graph, const Graph &other, const BufferMap &match, double factor, double mostPower) {
  const auto logOfRatio = [](Bytes a, Bytes b) {
    return std::log(static_cast<double>(a.count + 1) / static_cast<double>(b.count + 1));
  };
  const double overall = logOfRatio(batchBytes(graph), batchBytes(other));
  for (const auto &[buffer, place] : llvm::zip(graph.buffers, match)) {
    if (place < 0)
      continue;
    const Bytes size = other.buffers[place].size;
    const double power =
        overall == 0 ? 1 : std::clamp(logOfRatio(buffer.size, size) / overall, 1.0, mostPower);
    buffer.growth = buffer.size == size ? 1 : std::pow(factor, power);
  }
}

void addHeadroom(Graph &graph, double factor) {
  for (Buffer &buffer : graph.buffers) {
    if (dependsOnBatch(buffer) && !buffer.growth)
      buffer.growth = factor;
    buffer.size = buffer.nominalSize();
    buffer.growth.reset();
  }
}

Graph withRoomToGrow(Graph logical, const Graph &larger, double factor) {
  const auto ratio = [](Bytes a, Bytes b) {
    return static_cast<double>(a.count) / static_cast<double>(b.count);
  };
  // Each buffer goes the same part of the way, on a logarithmic scale, so one that grows faster gets more.
  const double part =
      std::min(1.0, std::log(factor) / std::log(ratio(batchBytes(larger), batchBytes(logical))));
  const BufferMap match = matchBuffers(logical, larger).value();
  for (const auto &[buffer, place] : llvm::zip(logical.buffers, match)) {
    if (place < 0 || buffer.size == Bytes{})
      continue;
    buffer.growth = std::pow(ratio(larger.buffers[place].size, buffer.size), part);
    buffer.size = buffer.nominalSize();
    buffer.growth.reset();
  }
  for (const auto &[call, twin] : llvm::zip(logical.nodes, larger.nodes)) {
    call.operands.resize(withoutWorkspace(call).size());
    Bytes own, whole;
    for (const Operand &view : call.operands) {
      if (const Bytes size = logical.buffers[view.buffer].size,
          most = larger.buffers[match[view.buffer]].size;
          size != most) {
        own += size;
        whole += most;
      }
    }
    call.time = whole == Bytes{} ? twin.time : twin.time * ratio(own, whole);
    if (hasWorkspace(twin))
      addWorkspace(logical, call, workspaceOf(larger, twin));
  }
  dropUnusedBuffers(logical);
  return logical;
}

Bytes batchBytes(const Graph &graph) {
  Bytes total;
  for (const Buffer &buffer : graph.buffers)
    if (buffer.role == Role::Activation || buffer.role == Role::Input || buffer.role == Role::Output)
      total += buffer.nominalSize();
  return total;
}

std::optional<Graph> fitPlan(const Graph &logical, const Graph &larger, const Graph &planned, Bytes &arena) {
  const std::optional<BufferMap> match = matchBuffers(logical, larger);
  if (!match || !isWithin(logical, larger, *match))
    return std::nullopt;
  return Fitter(logical, planned, arena).run(*match);
}

} // namespace memopt::passes
