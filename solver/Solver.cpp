#include "solver/Solver.h"

#include "solver/Search.h"
#include "solver/Timing.h"
#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>

#include <functional>

namespace memopt::solver {
namespace {

/// The packer's search gets about this many seconds per block.
constexpr double kPackEffortPerBlock = 1e-5;

/// What shorter copies may cost before the search is asked for a roomier strategy instead.
constexpr double kSlowdownForPacking = 0.02;

/// The host's side is shared, and its rates vary from hour to hour. A plan that hides its copies and host
/// updates at this share of the measured rates costs little when they hold, and does not stall when they sag.
constexpr double kDependableShare = 0.85;

/// A plan that keeps the link busy for this share of the step, and recomputes, is searched for once more at
/// that share of the measured rates.
constexpr double kBusyLinkShare = 0.9, kHopefulShare = 0.95;

/// Earlier prefetches pack worse. They leave this share of the room free, and must gain that share
/// of the step.
constexpr double kRoomLeftByAdvancing = 1.0 / 8, kGainForAdvancing = 0.005;
constexpr int kPackingsForAdvancing = 5;

/// How many collectives a model that fits keeps in flight.
constexpr int kRoomyDepth = 8;

Problem withRatesScaled(Problem problem, double factor) {
  Machine &machine = problem.machine;
  for (Bandwidth *rate :
       {&machine.toDevice, &machine.toHost, &machine.toDeviceDuplex, &machine.toHostDuplex,
        &machine.toDeviceBusy, &machine.toHostBusy, &machine.hostUpdate, &machine.hostUpdateBusy})
    rate->bytesPerSecond *= factor;
  return problem;
}

/// A draft that fits, and what it was made from.
struct Packed {
  Strategy strategy;
  Draft draft;
  Packing packing;
};

Bytes roomForStays(const Problem &problem, const Draft &draft) {
  return problem.budget - draft.placement.residents.end - draft.pageTables;
}

bool fitsHost(const Problem &problem, const Draft &draft) {
  return !problem.hostBudget || draft.host + draft.staging <= *problem.hostBudget;
}

/// If stays overlap only those that begin with them, stacking each such group wastes nothing.
std::optional<Packing> stackGroups(const Draft &draft) {
  Packing packing;
  Position begin = -1, end = 0;
  Bytes top;
  for (const Stay &stay : draft.stays) {
    if (stay.offset)
      return std::nullopt;
    if (stay.begin != begin) {
      if (stay.begin < end)
        return std::nullopt;
      begin = stay.begin;
      top = {};
    }
    end = std::max(end, stay.end);
    packing.offsets.push_back(top);
    packing.height = std::max(packing.height, top += stay.room);
  }
  return packing;
}

Packing packStays(const Problem &problem, const Draft &draft) {
  if (std::optional<Packing> stacked = stackGroups(draft))
    return *stacked;
  return pack(blocksOf(draft), roomForStays(problem, draft),
              kPackEffortPerBlock * static_cast<double>(draft.stays.size()));
}

bool movesState(const Problem &problem, const Draft &draft) {
  return !draft.sequence.hostSteps.empty() || llvm::any_of(draft.stays, [&](const Stay &stay) {
    return problem.buffers[stay.buffer].lifetime == Lifetime::State;
  });
}

/// The plan of a model that fits, if it does.
std::optional<Plan> planInPlace(const Problem &problem, Drafter &drafter) {
  Draft tight = drafter.draftUnlimited();
  const Bytes room = roomForStays(problem, tight);
  if (movesState(problem, tight) || !fitsHost(problem, tight) ||
      std::ranges::max(loadOf(tight.stays, tight.sequence.length())) > room)
    return std::nullopt;
  // The same stays, but with time for the inputs and outputs to be copied.
  Draft roomy = drafter.draft({.placement = {.resident = problem.budget},
                               .collectives = {.depth = problem.overlap ? kRoomyDepth : 0}});
  if (const Packing packing = packQuickly(blocksOf(roomy)); packing.height <= room)
    return finish(std::move(roomy), packing);
  // With no room for collectives to overlap, it is better to make some.
  if (problem.hasCollectives())
    return std::nullopt;
  if (const Packing packing = packStays(problem, tight); packing.height <= room)
    return finish(std::move(tight), packing);
  return std::nullopt;
}

llvm::Error explainFailure(const Problem &problem, const Draft &draft) {
  if (draft.shortfall > Bytes{})
    return llvm::make_error<ShortOfRoom>(problem.budget, draft.shortfall);
  Bytes resident;
  for (BufferIndex index = 0; index < std::ssize(problem.buffers); ++index)
    if (const Buffer &buffer = problem.buffers[index]; draft.placement.isResident(index) && !buffer.onDisk)
      resident += buffer.size;
  return llvm::make_error<OverHostBudget>(*problem.hostBudget, draft.host + draft.staging, resident);
}

/// Stays that wait for copies overlap in ways that pack badly. Shortening only those keeps the arena full
/// where the calls need it.
std::optional<Packed> packWithShorterCopies(const Problem &problem, Drafter &drafter, Strategy strategy,
                                            Seconds time, Bytes excess) {
  for (int times : {1, 2, 4}) {
    strategy.copyMargin = excess * times;
    Draft draft = drafter.draft(strategy);

    if (draft.time > time * (1 + kSlowdownForPacking))
      break;
    if (const Packing packing = packStays(problem, draft); packing.height <= roomForStays(problem, draft))
      return Packed{strategy, std::move(draft), packing};
  }
  return std::nullopt;
}

/// Leaves ever more room unused until the stays pack. At worst each serves one step, and those stack.
llvm::Expected<Packed> searchAndPack(const Problem &problem, Drafter &drafter) {
  Search search(problem, drafter);
  search.explore();
  if (const Bytes tables = drafter.draft(search.best()).pageTables; tables > Bytes{})
    search.widenMargin(search.best().margin + tables);
  for (Bytes leastStep = aligned(scaled(problem.budget, 1.0 / 512) + Bytes{1});; leastStep += leastStep) {
    const Strategy strategy = search.best();
    Draft draft = drafter.draft(strategy);
    if (draft.shortfall > Bytes{} || !fitsHost(problem, draft))
      return explainFailure(problem, draft);
    const Packing packing = packStays(problem, draft);
    const Bytes excess = packing.height - roomForStays(problem, draft);
    if (excess <= Bytes{})
      return Packed{strategy, std::move(draft), packing};

    if (std::optional<Packed> packed = packWithShorterCopies(problem, drafter, strategy, draft.time, excess))
      return std::move(*packed);
    search.widenMargin(strategy.margin + std::max(scaled(excess, 0.5), leastStep));
  }
}

/// The same plan with prefetches that a link above the dependable rates can run ahead on, if that gains at
/// the `measured` ones and packs.
std::optional<Plan> withEarlierPrefetches(const Problem &measured, Drafter &drafter, const Packed &packed) {
  const Problem faster = withRatesScaled(measured, 1 / kDependableShare);
  const Bytes room = roomForStays(measured, packed.draft);
  const Seconds before = timeOf(measured, packed.draft.sequence, packed.draft.stays, room);
  Strategy strategy = packed.strategy;
  for (int packings = 0; packings < kPackingsForAdvancing; ++packings) {
    Draft draft = packings == 0 ? packed.draft : drafter.draft(strategy);
    advancePrefetches(faster, draft.sequence, draft.stays,
                      scaled(room, 1 - kRoomLeftByAdvancing) - strategy.margin);
    if (!fitsHost(measured, draft) ||
        timeOf(measured, draft.sequence, draft.stays, room) > before * (1 - kGainForAdvancing))
      break;
    const Packing packing = packStays(measured, draft);
    if (packing.height <= room)
      return finish(std::move(draft), packing);
    strategy.margin += packing.height - room;
  }
  return std::nullopt;
}

/// Whether a faster link would spare it replays. Long updates on the host would slow the link, and their
/// rates vary the most.
bool replaysForWantOfLink(const Problem &problem, const Draft &draft) {
  const Seconds updates =
      sumOf(llvm::drop_begin(problem.calls, problem.updateBegin), std::mem_fn(&Call::traffic)) /
      problem.machine.hostUpdate;
  return draft.linkTime > draft.time * kBusyLinkShare && updates < draft.time * (1 - kBusyLinkShare) &&
         llvm::any_of(draft.sequence.steps, std::mem_fn(&Step::replay));
}

std::optional<Plan> planForFasterLink(const Problem &measured) {
  const Problem problem = withRatesScaled(measured, kHopefulShare);
  Drafter drafter(problem);
  auto packed = llvm::expectedToOptional(searchAndPack(problem, drafter));
  if (!packed)
    return std::nullopt;
  return finish(std::move(packed->draft), packed->packing);
}

} // namespace

Bytes residentBudget(const Problem &problem) {
  const Draft draft = Drafter(problem).draftUnlimited();
  return draft.placement.residents.end + packQuickly(blocksOf(draft)).height;
}

llvm::Expected<Plan> solve(const Problem &measured, PlanTimer timeOfPlan) {
  const Problem problem = withRatesScaled(measured, kDependableShare);
  Drafter drafter(problem);
  const bool isFree = !problem.resharded && !problem.offloadedWeights && !problem.offloadedState;
  if (isFree && problem.recomputation != Recompute::Always)
    if (std::optional<Plan> plan = planInPlace(problem, drafter))
      return std::move(*plan);
  llvm::Expected<Packed> packed = searchAndPack(problem, drafter);
  if (!packed)
    return packed.takeError();
  std::optional<Plan> earlier =
      problem.overlap ? withEarlierPrefetches(measured, drafter, *packed) : std::nullopt;
  std::optional<Plan> hopeful = problem.overlap && replaysForWantOfLink(problem, packed->draft)
                                    ? planForFasterLink(measured)
                                    : std::nullopt;
  Plan plan = finish(std::move(packed->draft), packed->packing);
  if (earlier && timeOfPlan(*earlier, measured.machine) < timeOfPlan(plan, measured.machine))
    plan = std::move(*earlier);
  // It must gain more while the rates hold than it loses when they sag.
  const auto timeAtBoth = [&](const Plan &each) {
    return timeOfPlan(each, measured.machine) + timeOfPlan(each, problem.machine);
  };
  return hopeful && timeAtBoth(*hopeful) < timeAtBoth(plan) ? std::move(*hopeful) : std::move(plan);
}

} // namespace memopt::solver
