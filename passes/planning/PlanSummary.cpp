#include "ir/Editing.h"
#include "ir/Spill.h"
#include "passes/planning/Planner.h"
#include "solver/Simulator.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/DenseSet.h>

namespace memopt::passes {
namespace {

using namespace ir;
using solver::Runs;
using Updaters = llvm::ArrayRef<const Node *>;
using NodeSet = llvm::DenseSet<NodeId>;

bool isCopy(const Node &node) { return node.kind == NodeKind::Prefetch || node.kind == NodeKind::Offload; }

/// Per buffer, the update that uses it, if it is optimizer state.
std::vector<const Node *> findUpdaters(const Graph &graph) {
  std::vector<const Node *> updaters(graph.buffers.size());
  for (const Node &node : graph.nodes)
    if (node.op == builtin::kUpdate)
      for (const Operand &operand : node.operands)
        if (graph.buffers[operand.buffer].role == Role::OptimizerState)
          updaters[operand.buffer] = &node;
  return updaters;
}

/// The prefetches that a run skips if it follows another.
NodeSet findSkipped(const Graph &graph) {
  NodeSet skipped;
  for (const Carried &weight : findCarried(graph))
    skipped.insert(weight.fetch);
  return skipped;
}

Runs runsOf(const Node &node, Updaters updaters) {
  const Node *call = isCopy(node) ? updaters[node.buffer] : &node;
  return !call || call->op != builtin::kUpdate ? Runs::Every : call->deferred ? Runs::First : Runs::Last;
}

Seconds timeAlone(const Graph &graph, const Node &node, const PlanRequest &request) {
  const Machine &machine = request.machine;
  if (node.kind == NodeKind::Call)
    return node.lane == Lane::Host ? traffic(node) / machine.hostUpdate : node.time;
  const Buffer &buffer = graph.buffers[node.buffer];
  return node.kind == NodeKind::Prefetch
             ? solver::prefetchTime(machine, buffer.size - request.savingOf(buffer), buffer.onDisk)
             : solver::offloadTime(machine, buffer.size, buffer.onDisk);
}

void simulate(const Graph &graph, Updaters updaters, const NodeSet &skipped, const PlanRequest &request,
              int runs, Summary &summary) {
  const Machine &machine = request.machine;
  std::vector<Seconds> expansions(graph.buffers.size()); // What each one's next reader has to spend first.
  std::vector<solver::Task> tasks;
  llvm::DenseMap<NodeId, solver::TaskIndex> taskOf;
  std::array<solver::Task, kLaneCount> upcoming; // Each gathers its lane's waits.
  for (const Node &node : graph.nodes) {
    solver::Task &task = upcoming[indexOf(node.lane)];
    if (node.kind == NodeKind::Wait) {
      const solver::TaskIndex target = taskOf.lookup(node.target);
      task.waitFor(tasks[target].lane, target);
    } else if (node.kind == NodeKind::Call || isCopy(node)) {
      taskOf[node.id] = static_cast<solver::TaskIndex>(tasks.size());
      tasks.push_back({node.lane, runsOf(node, updaters), timeAlone(graph, node, request), task.after});
      if (skipped.contains(node.id)) {
        tasks.back().alone = {};
      } else if (node.kind == NodeKind::Prefetch) {
        const Buffer &buffer = graph.buffers[node.buffer];
        expansions[node.buffer] = solver::expansionTime(machine, buffer.size, request.savingOf(buffer));
      }
      for (const Operand &operand : node.operands)
        tasks.back().alone += std::exchange(expansions[operand.buffer], Seconds(0));
      summary.spans.push_back({node.id});
    }
  }
  const solver::Timeline timeline = solver::simulate(tasks, machine);
  for (size_t task = 0; task < tasks.size(); ++task) {
    summary.spans[task].start = timeline.start[task];
    summary.spans[task].end = timeline.end[task];
  }
  summary.time = runs > 1 ? simulateUpdate(tasks, machine, runs) : timeline.length;
}

void measureArena(const Graph &graph, int runs, Summary &summary) {
  Bytes live;
  std::array<Bytes, static_cast<size_t>(Role::HostValue) + 1> byRole{}, atPeak{};
  Bytes gathered, unreduced;
  std::vector<Bytes *> wholeChunks(graph.buffers.size());
  for (const Node &node : graph.nodes)
    if (!node.operands.empty() && (node.op == builtin::kAllGather || node.op == builtin::kReduceScatter)) {
      const BufferId whole = node.operands.back().buffer;
      const bool gathers = node.op == builtin::kAllGather;
      wholeChunks[whole] = gathers ? &gathered : &unreduced;
      (gathers ? summary.gathered : summary.reduced) += graph.buffers[whole].size * runs;
    }
  const auto change = [&](const Buffer &buffer, int sign, std::optional<Bytes> offset) {
    if (Bytes *sum = wholeChunks[&buffer - graph.buffers.data()])
      *sum += aligned(buffer.size) * sign;
    live += aligned(buffer.size) * sign;
    byRole[static_cast<size_t>(buffer.role)] += aligned(buffer.size) * sign;
    if (offset)
      summary.arena = std::max(summary.arena, *offset + aligned(buffer.size));
    if (live > summary.livePeak) {
      summary.livePeak = live;
      atPeak = byRole;
      summary.gatheredAtPeak = gathered;
      summary.unreducedAtPeak = unreduced;
    }
  };
  for (const Buffer &buffer : graph.buffers)
    if (buffer.resident)
      change(buffer, 1, buffer.resident);
  for (const Node &node : graph.nodes)
    if (node.kind == NodeKind::Alloc || node.kind == NodeKind::Free)
      change(graph.buffers[node.buffer], node.kind == NodeKind::Alloc ? 1 : -1, node.offset);
  for (size_t role = 0; role < atPeak.size(); ++role)
    if (atPeak[role] > Bytes{})
      summary.atPeak[static_cast<Role>(role)] = atPeak[role];
}

void countCopies(const Graph &graph, Updaters updaters, const NodeSet &skipped, const PlanRequest &request,
                 int runs, Summary &summary) {
  std::vector<bool> onHost(graph.buffers.size());
  for (const Node &node : graph.nodes) {
    if (node.lane == Lane::Host)
      for (const Operand &operand : node.operands)
        onHost[operand.buffer] = true;
    if (!isCopy(node))
      continue;
    const Buffer &buffer = graph.buffers[node.buffer];
    const Bytes saving = node.kind == NodeKind::Prefetch ? request.savingOf(buffer) : Bytes{};
    const Bytes copied = (buffer.size - saving) * (runsOf(node, updaters) == Runs::Every ? runs : 1);
    onHost[node.buffer] = !buffer.onDisk;
    if (skipped.contains(node.id))
      continue;
    (node.kind == NodeKind::Prefetch ? summary.toDevice : summary.toHost) += copied;
    if (buffer.onDisk)
      (node.kind == NodeKind::Prefetch ? summary.fromDisk : summary.toDisk) += copied;
  }
  const SharedSpill shared = layOutSharedSpill(graph);
  summary.host += shared.size;
  bool hasHome = false; // Parts share that of their whole.
  for (BufferId id = 0; id < std::ssize(onHost); ++id) {
    const Buffer &buffer = graph.buffers[id];
    hasHome &= buffer.offsetInWhole() > Bytes{};
    if (onHost[id] && !shared.offsets.contains(id) && !std::exchange(hasHome, true))
      summary.host += buffer.whole().size;
    if (onHost[id] && isTransient(buffer))
      summary.offloaded += buffer.size;
  }
}

void countReplays(const Graph &graph, int runs, Summary &summary) {
  std::vector<bool> counted(graph.buffers.size());
  for (const Node &node : graph.nodes) {
    if (!node.replays || isCollective(node))
      continue;
    summary.recomputeTime += node.time * runs;
    for (const Operand &operand : node.operands) {
      const Buffer &buffer = graph.buffers[operand.buffer];
      if (buffer.copyOf && operand.access != Access::Workspace && !counted[operand.buffer])
        summary.recomputed += buffer.size;
      counted[operand.buffer] = true;
    }
  }
}

} // namespace

Summary summarize(const Graph &planned, const PlanRequest &request) {
  const int runs = std::max(request.accumulate, 1);
  const std::vector<const Node *> updaters = findUpdaters(planned);
  const NodeSet skipped = findSkipped(planned);
  Summary summary;
  for (const Buffer &buffer : planned.buffers)
    if (buffer.resident || buffer.onDisk)
      summary.staging = std::max(summary.staging, buffer.whole().size);
  simulate(planned, updaters, skipped, request, runs, summary);
  measureArena(planned, runs, summary);
  countCopies(planned, updaters, skipped, request, runs, summary);
  countReplays(planned, runs, summary);
  for (size_t id = 0; id < updaters.size(); ++id)
    if (updaters[id])
      (planned.buffers[id].resident       ? summary.stateResident
       : updaters[id]->lane == Lane::Host ? summary.stateOnHost
                                          : summary.stateStreamed) += planned.buffers[id].size;
  return summary;
}

} // namespace memopt::passes
