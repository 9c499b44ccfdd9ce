/// \file
/// How the compiler finds a plan for a shape after the first: from a template, by fitting it into a rung of
/// the ladder, or by adding a rung. See docs/internals/solver.md.

#include "compiler/Compiler.h"
#include "compiler/Measure.h"
#include "compiler/Rewriter.h"
#include "ir/Editing.h"
#include "ir/fusion/Program.h"
#include "ir/verify/Verifier.h"
#include "runtime/executor/Executor.h"

namespace memopt::compiler {
namespace {

/// How much larger than its own batch a plan is made once shapes are seen to vary.
constexpr double kHeadroom = 1.3;

/// With no example, the first such plan gets as much as the batches have differed by, up to this.
constexpr double kMostFirstHeadroom = 2;

/// An evaluation may keep growing, as decoding does. It gets more, up to one such share of the budget.
constexpr double kMostHeadroom = 16, kSmallShare = 4;

/// A batch gets a smaller plan solved for it if it fills less than this part of the one that it runs in.
constexpr double kWorthOwnPlan = 0.55;

std::vector<ir::Buffer> residentsOf(const ir::Graph &planned) {
  std::vector<ir::Buffer> residents;
  llvm::copy_if(planned.buffers, std::back_inserter(residents), [](const ir::Buffer &buffer) {
    return buffer.resident && buffer.role != ir::Role::Constant;
  });
  return residents;
}

bool movesActivations(const Compiled &plan) {
  return plan.summary.offloaded + plan.summary.recomputed > Bytes{};
}

} // namespace

/// Leaves its graph in `step`.
std::optional<Compiled> Compiler::fitInto(const Compiled &solved, Lowered &step) {
  const ir::Graph &logical = step.captured.graph;
  passes::Summary summary = solved.summary;
  std::optional<ir::Graph> planned =
      passes::fitPlan(logical, solved.captured.graph, solved.planned, summary.arena);
  if (!planned || llvm::errorToBool(ir::verify(*planned, ir::Stage::Planned)))
    return std::nullopt;
  if (hostShortfallOf(solved) > Bytes{})
    return std::nullopt;
  // Smaller buffers can leave larger gaps.
  const Bytes spill = std::max(solved.spill, runtime::Executor::spillSize(*planned));
  return Compiled{.captured = withoutGraph(step.captured),
                  .planned = std::move(*planned),
                  .constants = step.constants,
                  .request = solved.request,
                  .footprint = solved.footprint,
                  .summary = std::move(summary),
                  .spill = spill,
                  .tiles = solved.tiles,
                  .isRoomy = (movesActivations(solved) || solved.tiles.any()) &&
                             passes::batchBytes(logical) < passes::batchBytes(solved.captured.graph)};
}

/// Takes the smallest of the rung's plans that has room. A short batch should not pay for the offloading that
/// a long one needs, so it may have a smaller one solved for later batches.
std::optional<Compiled> Compiler::fitLowered(Lowered &step, Rung &rung) {
  const ir::Graph &logical = step.captured.graph;
  const Bytes size = passes::batchBytes(logical);
  const auto nearest = rung.shorter.lower_bound(size);
  std::optional<Compiled> fitted;
  const Compiled *plan = nullptr;
  for (auto next = nearest; !fitted && next != rung.shorter.end(); ++next)
    if (next->second)
      fitted = fitInto(*(plan = &*next->second), step);
  if (!fitted)
    fitted = fitInto(*(plan = &*rung.solved), step);
  if (!fitted)
    return std::nullopt;
  ladder.noteUse(rung);

  const Bytes room =
      nearest == rung.shorter.end() ? passes::batchBytes(plan->captured.graph) : nearest->first;
  if (!movesActivations(*plan) || store.ranks() || ladder.isSolving() ||
      (rung.headroom > kHeadroom && !rung.kind.how.train) ||
      static_cast<double>(size.count) > kWorthOwnPlan * static_cast<double>(room.count))
    return fitted;
  Compiled candidate{.request = plan->request, .footprint = plan->footprint, .tiles = plan->tiles};
  candidate.request.carryOffsets = carryOffsets;
  candidate.request.constraints.deferredUpdates = passes::deferredUpdates(plan->planned);
  candidate.captured.graph = passes::withRoomToGrow(logical, plan->captured.graph, kHeadroom);
  const Bytes grown = passes::batchBytes(candidate.captured.graph);
  const Search search{pool, searches, residentsOf(plan->planned), /*mustKeepResidents=*/true};
  ladder.solveInBackground(
      rung, grown, [search, candidate = std::move(candidate)](const std::function<void()> &check) mutable {
        candidate.request.checkInterrupt = check;
        return search.fastest({std::move(candidate)});
      });
  return fitted;
}

std::optional<Compiled> Compiler::fit(const frontend::Captured &captured, const StepKind &kind,
                                      const Ladder::Match &match) {
  if (!match.isWithin || !match.rung.serves(kind))
    return std::nullopt;
  profiler->timing = frontend::Timing::None;
  frontend::Captured own = captured;
  passes::adoptNominalSizes(own.graph, match.rung.captured.graph, match.buffers);
  Lowered step{withoutGraph(own), match.rung.solved->tiles};
  Rewriter rewriter = rewriterFor(std::move(own), kind);
  std::optional<ir::Graph> logical = rewriter.lower(step.tiles);
  if (!logical || frontend::hasOversizedCall(*logical, profiler->largestUsable))
    return std::nullopt;
  step.captured.graph = std::move(*logical);
  for (ir::Buffer &buffer : step.captured.graph.buffers)
    buffer.growth.reset();
  step.grids = rewriter.grids();
  step.origins = std::move(rewriter.origins);
  step.constants = std::move(rewriter.constants);
  std::optional<Compiled> fitted = fitLowered(step, match.rung);
  if (!fitted)
    return std::nullopt;
  fitted->captured.graph = step.captured.graph;
  const ir::Graph &larger = match.rung.solved->captured.graph;
  for (const auto &[call, twin] : llvm::zip(step.captured.graph.nodes, larger.nodes))
    if (const Bytes wanted = ir::workspaceOf(step.captured.graph, call);
        call.op != fusion::kOperator && wanted > ir::workspaceOf(larger, twin))
      pool.unevenWorkspaces[call.op] = std::max(pool.unevenWorkspaces[call.op], wanted);
  if (captured.forwardOutline && !store.ranks()) {
    step.captured.forwardOutline = captured.forwardOutline;
    step.captured.backwardOutline = captured.backwardOutline;
    templates.learn(std::move(step), kind);
  }
  return fitted;
}

/// A template's calls get the plan's workspaces unseen. An operator for which that has not always been enough
/// gets twice what it has ever wanted or, if the budget has no room for that, is profiled.
void Compiler::allowForUnevenWorkspaces(ir::Graph &logical, const Compiled &plan) const {
  const ir::Graph &larger = plan.captured.graph;
  for (auto [call, twin] : llvm::zip(logical.nodes, larger.nodes)) {
    const auto most = pool.unevenWorkspaces.find(call.op);
    const Bytes ample = most == pool.unevenWorkspaces.end() ? Bytes{} : aligned(most->second * 2);
    if (ample <= ir::workspaceOf(larger, twin))
      continue;
    if (aligned(plan.summary.arena) + ample <= planningBudget)
      ir::addWorkspace(logical, call, ample);
    else
      ir::markUnmeasured(call);
  }
}

/// Empty unless the smallest plan that has room has a template that is sure of this shape.
std::optional<Compiled> Compiler::instantiate(const frontend::StepSoFar &forward, const StepKind &kind) {
  if (kind.ownResidents || store.ranks())
    return std::nullopt;
  for (Rung *rung : ladder.withRoomFor(forward)) {
    if (!rung->serves(kind))
      continue;
    std::optional<Compiled> fitted;
    bool wasTried = false;
    templates.instantiate(forward, kind, rung->solved->tiles, [&](Lowered step) {
      wasTried = true;
      allowForUnevenWorkspaces(step.captured.graph, *rung->solved);
      step.constants.merge(addConstants(store, std::exchange(step.captured.constants, {})));
      if (measureCalls(step.captured.graph, *profiler, options.notice))
        fitted = fitLowered(step, *rung);
      if (fitted)
        fitted->captured.graph = std::move(step.captured.graph);
      return fitted.has_value();
    });
    if (fitted || !wasTried)
      return fitted;
  }
  return std::nullopt;
}

std::optional<Compiled> Compiler::fromTemplate(const frontend::Recording &recording, const StepKind &kind,
                                               const std::function<void()> &freeArena) {
  const std::optional<frontend::StepSoFar> forward = recording.soFar();
  std::optional<Compiled> compiled;
  if (forward)
    record(freeArena, [&] { compiled = instantiate(*forward, kind); });
  if (!compiled ||
      (!recording.backwardKey.empty() && recording.backwardKey != compiled->captured.backwardKey))
    return std::nullopt;
  noteNewShape(/*isFromTemplate=*/true);
  compiled->guessesBackward = !forward->rest.backwardIsRegular;
  return compiled;
}

Compiled Compiler::fromTemplate(const Inputs &inputs, const StepKind &kind) {
  frontend::StepOptions how = kind.how;
  how.watchesGenerator = model->mayUseGenerator();
  const auto giveUp = [] { throw Failure("the shape needs more than a template"); };
  std::optional<Compiled> compiled;
  const auto suffices = [&](const frontend::StepSoFar &forward) {
    if (compiled = instantiate(forward, kind); !compiled)
      giveUp();
    return true;
  };
  record(giveUp, [&] {
    if (frontend::captureUnless(suffices, *model, state, inputs, how, *profiler))
      giveUp();
  });
  noteNewShape(/*isFromTemplate=*/true, /*mayInterrupt=*/false);
  return std::move(*compiled);
}

void Compiler::noteNewShape(bool isFromTemplate, bool mayInterrupt) {
  store.dropUnusedConstants();
  instances += isFromTemplate ? 1 : 0;
  profiler->forgetOldCalls();
  ladder.tick(isFromTemplate, mayInterrupt ? options.checkInterrupt : nullptr);
}

/// Takes the smallest plan that has room.
std::optional<Compiled> Compiler::fitIntoLadder(const frontend::Captured &captured, const StepKind &kind) {
  for (const Ladder::Match &match : ladder.find(captured.graph))
    if (std::optional<Compiled> fitted = fit(captured, kind, match))
      return fitted;
  return std::nullopt;
}

/// Solves a plan that will serve other shapes too, and fits the step into it. Empty if there is no sign of
/// any.
std::optional<Compiled> Compiler::extendLadder(frontend::Captured &captured, const StepKind &kind) {
  const std::vector<Ladder::Match> matches = ladder.find(captured.graph);
  if (matches.empty())
    return std::nullopt;
  const Ladder::Match &top = matches.back();
  const auto isSuitable = [&](const Ladder::Match &match) { return match.rung.serves(kind); };
  Rung rung{top.rung.captured, top.rung.headroom, kind, top.rung.largestTried};
  profiler->timing = frontend::Timing::Rough;
  bool mayMove = false;
  const Bytes size = passes::batchBytes(captured.graph),
              topSize = passes::batchBytes(top.rung.captured.graph);
  const double spread = static_cast<double>(std::max(size, topSize).count) /
                        static_cast<double>(std::max(smallestBatch, Bytes{1}).count);
  const bool guessesLargest =
      kind.how.train && spread > kHeadroom && !store.ranks() && std::exchange(lacksLargest, false);
  const bool grows = !top.isWithin || isSuitable(top);
  if (grows || guessesLargest) {
    if (store.ranks())
      return std::nullopt;
    const double roomy = static_cast<double>(planningBudget.count) / kSmallShare /
                         static_cast<double>(std::max(size, Bytes{1}).count);
    rung.headroom = guessesLargest   ? std::min(spread, kMostFirstHeadroom)
                    : kind.how.train ? kHeadroom
                                     : std::clamp(roomy, kHeadroom, kMostHeadroom);
    if (grows) {
      rung = {captured, rung.headroom, kind, profiler->largestUsable};
      passes::expectGrowth(rung.captured.graph, top.rung.captured.graph, top.buffers, rung.headroom,
                           kind.how.train ? 2 : 1);
    } else if (const auto match = passes::matchBuffers(rung.captured.graph, captured.graph)) {
      passes::expectGrowth(rung.captured.graph, captured.graph, *match, rung.headroom, 2);
    }
    profiler->complete(rung.captured.graph);
    // What stays resident must leave room for the largest batch, so that batch chooses it. But residents move
    // by way of the host, which must then hold all of the state.
    const bool canMove = !pool.hostRoom() || store.hostBytesBeside({}) <= *pool.hostRoom();
    mayMove = canMove && (kind.how.train || options.infer) && ladder.isLargest(captured);
  }
  rung.kind.ownResidents |= mayMove && kind.how.train;
  Compiled solved;
  const auto withLess = [&] { return guessesLargest ? extendLadder(captured, kind) : std::nullopt; };
  try {
    solved = solve(rung);
    // Moving takes longer than many an evaluation, so that first tries the room that there is.
    if (mayMove && !std::exchange(rung.kind.ownResidents, true) && movesActivations(solved))
      solved = solve(std::move(rung));
  } catch (const TooLarge &) {
    return withLess();
  } catch (const BudgetError &) {
    return withLess();
  } catch (const Failure &) { // Such as too little host memory. The step alone may still fit.
    return withLess();
  }
  profiler->timing = frontend::Timing::None;
  profiler->complete(captured.graph); // The solver may have found room for calls that had none.
  std::optional<Compiled> fitted = fitIntoLadder(captured, kind);
  if (fitted) {
    fitted->movedResidents = solved.movedResidents;
    fitted->planTime = solved.planTime;
  }
  return fitted;
}

} // namespace memopt::compiler
