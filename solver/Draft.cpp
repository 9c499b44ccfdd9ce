#include "solver/Draft.h"

#include "solver/Agenda.h"
#include "solver/Sequencing.h"
#include "solver/Timing.h"
#include "support/PageTables.h"
#include "support/Ranges.h"
#include "support/SharedSpace.h"

#include <limits>

namespace memopt::solver {
namespace {

constexpr Bytes kUnlimited{std::numeric_limits<int64_t>::max() / 2};

Bytes largestStep(const Draft &draft) {
  const auto room = [&](const Use &use) {
    return draft.placement.isResident(use.buffer) ? Bytes{}
                                                  : aligned(draft.sequence.buffers[use.buffer].size);
  };
  return largestOf(draft.sequence.steps,
                   [&](const Step &step) { return sumOf(draft.sequence.usesOf(step), room); });
}

/// The first or the last stay of the same buffer.
const Stay &outermost(const Draft &draft, const Stay &from, int32_t Stay::*link) {
  const Stay *stay = &from;
  while (stay->*link >= 0)
    stay = &draft.stays[stay->*link];
  return *stay;
}

void countCopies(const Problem &problem, Draft &draft) {
  std::vector<bool> onHost(draft.sequence.buffers.size());
  const auto giveHostCopy = [&](BufferIndex buffer) {
    if (onHost[buffer] || draft.sequence.buffers[buffer].onDisk)
      return;
    for (BufferIndex part : partsOf(draft.sequence.buffers, buffer)) {
      draft.host += draft.sequence.buffers[part].size;
      onHost[part] = true;
    }
  };
  std::vector<Tenant> tenants;
  for (const Stay &stay : draft.stays) {
    const Buffer &buffer = draft.sequence.buffers[stay.buffer];
    const bool fetches = stay.prefetched || stay.isCarriedIn(); // Not every run follows another.
    if (fetches)
      draft.linkTime += prefetchTime(problem.machine, stay.room - buffer.saving, buffer.onDisk);
    if (stay.offloaded())
      draft.linkTime += offloadTime(problem.machine, stay.room, buffer.onDisk);
    if (!fetches && !stay.offloaded())
      continue;
    if (buffer.sharesSpill && !onHost[stay.buffer])
      tenants.push_back({outermost(draft, stay, &Stay::previous).first,
                         outermost(draft, stay, &Stay::next).last, buffer.size});
    onHost[stay.buffer] = onHost[stay.buffer] || buffer.sharesSpill;
    giveHostCopy(stay.buffer);
  }
  draft.host += shareSpace(tenants).size;
  for (const Step &step : draft.sequence.steps)
    draft.linkTime += problem.calls[step.call].transfer;
  for (const HostStep &step : draft.sequence.hostSteps)
    for (const Use &use : problem.calls[step.call].uses)
      giveHostCopy(use.buffer);
  Bytes whole;
  for (BufferIndex index = 0; problem.stagesState && index < std::ssize(problem.buffers); ++index) {
    const Buffer &buffer = problem.buffers[index];
    whole = (buffer.continues ? whole : Bytes{}) + buffer.size;
    if (draft.placement.isResident(index) || buffer.onDisk)
      draft.staging = std::max(draft.staging, whole);
  }
}

} // namespace

Draft Drafter::arrange(const Strategy &strategy) {
  if (problem.checkInterrupt)
    problem.checkInterrupt();
  Draft draft{placer.place(strategy.placement),
              sequenceCalls(problem, recomputer.rules(), recomputer.choose(strategy.recompute))};
  if (sharded)
    scheduleCollectives(problem, strategy.collectives, draft.sequence);
  insertUpdates(problem, draft.placement, draft.sequence);
  return draft;
}

Draft Drafter::draft(const Strategy &strategy) {
  Draft draft = arrange(strategy);
  const Bytes room = problem.budget - draft.placement.residents.end;
  const Bytes spare = room - largestStep(draft);
  draft.shortfall = std::max(Bytes{} - spare, Bytes{});
  if (draft.shortfall > Bytes{})
    return draft;
  const Bytes limit = std::max(room - strategy.margin, Bytes{});
  const Bytes slack = problem.overlap ? scaled(limit, strategy.slack) : Bytes{};
  draft.stays = chooseStays(problem, draft.placement, draft.sequence, {limit, slack, strategy.stateFirst},
                            carrier.choose(draft.placement, draft.sequence, scaled(limit, strategy.carried)));
  draft.time = timeStays(problem, draft.sequence, draft.stays, limit - strategy.copyMargin);
  countCopies(problem, draft);
  draft.pageTables = std::min(pageTablesFor(std::max(draft.host, problem.pinnedBefore)), spare);
  return draft;
}

Draft Drafter::draftUnlimited() {
  Draft draft = arrange({.placement = {.resident = kUnlimited}});
  draft.stays = chooseStays(problem, draft.placement, draft.sequence, {kUnlimited});
  countCopies(problem, draft);
  return draft;
}

std::vector<Block> blocksOf(const Draft &draft) {
  std::vector<Block> blocks;
  blocks.reserve(draft.stays.size());
  for (const Stay &stay : draft.stays)
    blocks.push_back({stay.begin, stay.end, stay.room, stay.offset});
  return blocks;
}

Plan finish(Draft draft, const Packing &packing) {
  const Bytes base = draft.placement.residents.end;
  std::vector<Action> actions = listActions(draft.sequence, draft.stays);
  for (Action &action : actions) {
    if (action.kind == Action::Kind::Alloc)
      action.offset = base + packing.offsets[action.index];
    if (action.kind != Action::Kind::Run && action.kind != Action::Kind::RunOnHost)
      action.index = draft.stays[action.index].buffer;
  }
  return {std::move(draft.sequence), std::move(draft.placement.residents), std::move(actions),
          base + packing.height};
}

} // namespace memopt::solver
