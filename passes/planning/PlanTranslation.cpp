#include "passes/planning/PlanTranslation.h"

#include "ir/Editing.h"
#include "ir/Spill.h"
#include "passes/planning/Lifetimes.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::passes {
namespace {

using namespace ir;

solver::Lifetime lifetimeOf(Role role, const Lifetime &lifetime) {
  if (role == Role::Input || role == Role::Output)
    return role == Role::Input ? solver::Lifetime::Input : solver::Lifetime::Output;
  // What is read before it is defined, such as an accumulated gradient, comes from the last run.
  return lifetime.isState || lifetime.readAtEntry ? solver::Lifetime::State : solver::Lifetime::Step;
}

solver::Call makeCall(const Node &node) {
  solver::Call call{.time = node.time,
                    .repeatable = !isBuiltin(node) && !node.replays,
                    .traffic = traffic(node),
                    .needsAllGradients = node.op == builtin::kFinish};
  if (isCollective(node)) {
    const std::optional<int32_t> tag = tagOf(node);
    call.collective = !tag                             ? solver::Collective::Fixed
                      : node.op == builtin::kAllGather ? solver::Collective::Gather
                                                       : solver::Collective::Reduce;
    call.tag = tag.value_or(-1);
    call.transfer = std::exchange(call.time, Seconds(0));
  }
  for (const Operand &operand : node.operands) {
    const bool effect = operand.access == Access::Effect;
    const auto known =
        llvm::find_if(call.uses, [&](const auto &use) { return use.buffer == operand.buffer; });
    solver::Use &use = known != call.uses.end()
                           ? *known
                           : call.uses.emplace_back(solver::Use{.buffer = operand.buffer, .effect = effect});
    use.reads |= operand.needsData();
    use.writes |= operand.changes();
    // Scratch memory cannot stand in for a buffer that the results depend on.
    call.repeatable &= use.effect == effect;
  }
  return call;
}

/// The solver moves the updates only if they all stand at the end, as chunking leaves them.
solver::CallIndex findUpdates(llvm::ArrayRef<Node> nodes) {
  const auto isUpdate = [](const Node &node) { return node.op == builtin::kUpdate; };
  const auto first = llvm::find_if(nodes, isUpdate);
  const auto begin = std::all_of(first, nodes.end(), isUpdate) ? first : nodes.end();
  return static_cast<solver::CallIndex>(begin - nodes.begin());
}

void groupUpdates(const Graph &graph, solver::Problem &problem) {
  llvm::DenseMap<BufferId, size_t> chunks;
  for (solver::CallIndex call = problem.updateBegin; call < std::ssize(graph.nodes); ++call) {
    const auto [entry, isNew] = chunks.try_emplace(graph.nodes[call].operands[0].buffer, chunks.size());
    if (isNew)
      problem.chunks.emplace_back();
    problem.chunks[entry->second].updates.push_back(call);
  }
}

/// Per given resident, the graph's first buffer of that role and name, or -1.
std::vector<BufferId> matchResidents(const Graph &graph, llvm::ArrayRef<Buffer> residents) {
  std::map<std::pair<Role, llvm::StringRef>, BufferId> named;
  for (BufferId id = 0; id < std::ssize(graph.buffers); ++id)
    named.try_emplace({graph.buffers[id].role, graph.buffers[id].name}, id);
  std::vector<BufferId> matches;
  for (const Buffer &resident : residents) {
    const auto found = named.find({resident.role, resident.name});
    matches.push_back(found == named.end() ? -1 : found->second);
  }
  return matches;
}

solver::Residents translateResidents(const Graph &graph, llvm::ArrayRef<Buffer> given) {
  solver::Residents residents{std::vector<std::optional<Bytes>>(graph.buffers.size())};
  const std::vector<BufferId> matches = matchResidents(graph, given);
  for (size_t index = 0; index < given.size(); ++index) {
    if (!given[index].resident)
      continue;
    residents.end = std::max(residents.end, *given[index].resident + aligned(given[index].size));
    for (BufferId id = matches[index]; id >= 0 && id < std::ssize(graph.buffers); ++id) {
      const Bytes inWhole = graph.buffers[id].offsetInWhole();
      if (id > matches[index] && inWhole == Bytes{})
        break;
      residents.offsets[id] = *given[index].resident - given[index].offsetInWhole() + inWhole;
    }
  }
  return residents;
}

void addBuffers(Graph &graph, const Graph &logical, const PlanRequest &request, const solver::Plan &plan) {
  for (size_t id = 0; id < graph.buffers.size(); ++id)
    graph.buffers[id].resident = plan.residents.offsets[id];
  for (const solver::Clone &clone : plan.sequence.clones) {
    const Buffer &origin = logical.buffers[clone.origin];
    if (clone.scratch)
      graph.addBuffer({origin.size, origin.role == Role::HostValue ? Role::HostValue : Role::Temporary});
    else
      graph.addBuffer(
          {.size = origin.size, .role = origin.role, .copyOf = origin.copyOf.value_or(clone.origin)});
  }
  if (!request.residents)
    return;
  const std::vector<BufferId> matches = matchResidents(logical, *request.residents);
  for (size_t index = 0; index < matches.size(); ++index)
    if (matches[index] < 0 && (*request.residents)[index].resident)
      graph.addBuffer((*request.residents)[index]);
}

void appendStep(Graph &graph, Node node, const solver::Step &step, llvm::ArrayRef<solver::Use> uses) {
  node.deferred = step.deferred;
  // The step's uses follow the first mention of each buffer among the operands.
  llvm::SmallDenseMap<BufferId, size_t, 16> places;
  for (Operand &operand : node.operands) {
    operand.buffer = uses[places.try_emplace(operand.buffer, places.size()).first->second].buffer;
    if (step.replay && operand.access == Access::Effect) {
      operand.access = Access::Define;
      operand.version = 1;
    }
  }
  if (step.replay) {
    node.replays = std::exchange(node.id, graph.nextId++);
    node.phase = Phase::Backward;
  }
  graph.nodes.push_back(std::move(node));
}

} // namespace

std::optional<int32_t> tagOf(const Node &node) {
  if (node.arguments.empty() || node.operands.size() != 2)
    return std::nullopt;
  const Operand &first = node.operands[0], &second = node.operands[1];
  const bool gathers = node.op == builtin::kAllGather && (node.phase == Phase::Forward || node.replays) &&
                       !first.changes() && second.access == Access::Define && first.buffer != second.buffer;
  const bool reduces = node.op == builtin::kReduceScatter && first.buffer == second.buffer;
  return gathers || reduces ? std::optional(static_cast<int32_t>(node.arguments[0].integer)) : std::nullopt;
}

solver::Problem makeProblem(const Graph &logical, const PlanRequest &request) {
  solver::Problem problem{.updateBegin = findUpdates(logical.nodes),
                          .machine = request.machine,
                          .budget = {request.budget.count / kAlignment.count * kAlignment.count},
                          .hostBudget = request.hostBudget,
                          .stagesState = request.stagesState,
                          .pinnedBefore = request.pinnedBefore,
                          .overlap = request.overlap,
                          .recomputation = request.recomputation,
                          .accumulate = std::max(request.accumulate, 1),
                          .resharded = request.constraints.reshardedShare,
                          .offloadedWeights = request.constraints.offloadedWeightsShare,
                          .offloadedState = request.constraints.offloadedStateShare,
                          .collectiveOrder = request.constraints.collectiveOrder};
  const std::vector<Lifetime> lifetimes = findLifetimes(logical);
  const std::vector<bool> sharers = findSpillSharers(logical);
  for (const auto &[buffer, lifetime] : llvm::zip(logical.buffers, lifetimes))
    problem.buffers.push_back({buffer.size, lifetimeOf(buffer.role, lifetime),
                               buffer.role == Role::OptimizerState, buffer.role == Role::Parameter,
                               buffer.onDisk, request.savingOf(buffer), sharers[problem.buffers.size()],
                               buffer.offsetInWhole() > Bytes{}});
  llvm::transform(logical.nodes, std::back_inserter(problem.calls), makeCall);
  while (problem.backwardBegin < problem.updateBegin &&
         logical.nodes[problem.backwardBegin].phase == Phase::Forward)
    ++problem.backwardBegin;
  groupUpdates(logical, problem);
  if (const auto &deferred = request.constraints.deferredUpdates)
    for (solver::Chunk &chunk : problem.chunks)
      chunk.deferred = std::ranges::binary_search(*deferred, logical.nodes[chunk.updates.front()].id);
  if (!request.residents)
    return problem;
  problem.residents = translateResidents(logical, *request.residents);
  for (BufferId id = 0; id < std::ssize(logical.buffers); ++id)
    if (const auto offset = request.carryOffsets.find(logical.buffers[id].name);
        logical.buffers[id].role == Role::Parameter && offset != request.carryOffsets.end() &&
        offset->second >= problem.residents->end)
      problem.carryOffsets[id] = offset->second;
  return problem;
}

Graph applyPlan(const Graph &logical, const PlanRequest &request, const solver::Plan &plan) {
  using Kind = solver::Action::Kind;
  Graph graph{logical.name, logical.buffers, {}, request.budget, logical.nextId};
  addBuffers(graph, logical, request, plan);
  const auto copyLane = [&](Lane lane) { return request.overlap ? lane : Lane::Compute; };
  graph.nodes.reserve(plan.actions.size() + 1);
  for (const auto &[kind, index, offset] : plan.actions) {
    if (kind == Kind::Run) {
      const solver::Step &step = plan.sequence.steps[index];
      appendStep(graph, logical.nodes[step.call], step, plan.sequence.usesOf(step));
      if (isCollective(graph.nodes.back()))
        graph.nodes.back().lane = copyLane(Lane::Collective);
    } else if (kind == Kind::RunOnHost) {
      const solver::HostStep &step = plan.sequence.hostSteps[index];
      Node &node = graph.nodes.emplace_back(logical.nodes[step.call]);
      node.lane = Lane::Host;
      node.deferred = step.deferred;
      if (!request.overlap && index + 1 == std::ssize(plan.sequence.hostSteps))
        graph.append({.kind = NodeKind::Wait, .lane = Lane::Compute, .target = node.id});
    } else if (kind == Kind::Alloc) {
      graph.append({.kind = NodeKind::Alloc, .buffer = index, .offset = offset});
    } else if (kind == Kind::Free) {
      graph.append({.kind = NodeKind::Free, .buffer = index});
    } else if (kind == Kind::Prefetch) {
      graph.append({.kind = NodeKind::Prefetch, .lane = copyLane(Lane::ToDevice), .buffer = index});
    } else {
      graph.append({.kind = NodeKind::Offload, .lane = copyLane(Lane::ToHost), .buffer = index});
    }
  }
  // An inserted node takes the location of the call that follows it, or else of the last call.
  Location location = logical.nodes.empty() ? Location{} : logical.nodes.back().location;
  for (Node &node : llvm::reverse(graph.nodes))
    location = node.location = node.kind == NodeKind::Call ? node.location : location;
  return graph;
}

} // namespace memopt::passes
