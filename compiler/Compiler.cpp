#include "compiler/Compiler.h"

#include "compiler/Measure.h"
#include "compiler/Rewriter.h"
#include "compiler/Settings.h"
#include "compiler/StoredPlan.h"
#include "runtime/Tensors.h"
#include "runtime/device/Calibration.h"
#include "runtime/ranks/Collective.h"
#include "runtime/state/StateValues.h"
#include "support/Failure.h"
#include "support/Size.h"

#include "ir/Editing.h"
#include "ir/verify/Verifier.h"
#include "runtime/executor/Executor.h"
#include "support/Ranges.h"
#include <c10/core/DeviceGuard.h>
#include <llvm/ADT/ScopeExit.h>
#include <set>

namespace memopt::compiler {
namespace {

using Clock = std::chrono::steady_clock;

/// How much larger than its own batch a plan is made once shapes are seen to vary.
constexpr double kHeadroom = 1.3;

/// An evaluation may keep growing, as decoding does. It gets more, up to one such share of the budget.
constexpr double kMostHeadroom = 16, kSmallShare = 4;

/// A batch gets a smaller plan solved for it if it fills less than this part of the one that it runs in.
constexpr double kWorthOwnRung = 0.55;

/// The part of the host's overhead that the constants of fitted plans may take.
constexpr Bytes kRoomForConstants{mib(32)};

/// One part in this many of the host's room is kept for activations, even if state must then go to the disk.
constexpr int64_t kRoomPerOffloads = 4;

/// The step's largest call exceeds the budget.
struct TooLarge {
  passes::Footprint footprint;
};

/// All but the graph, its constants and its outlines.
frontend::Captured withoutGraph(frontend::Captured &captured) {
  ir::Graph graph = std::exchange(captured.graph, {});
  frontend::Captured rest = captured;
  captured.graph = std::move(graph);
  rest.constants.clear();
  rest.forwardOutline = rest.backwardOutline = nullptr;
  return rest;
}

std::vector<ir::Buffer> residentsOf(const ir::Graph &planned) {
  std::vector<ir::Buffer> residents;
  llvm::copy_if(planned.buffers, std::back_inserter(residents), [](const ir::Buffer &buffer) {
    return buffer.resident && buffer.role != ir::Role::Constant;
  });
  return residents;
}

bool movesActivations(const Compiled &plan) {
  return plan.summary.offloaded + plan.summary.recomputed > Bytes{} || plan.tiles.any();
}

} // namespace

Compiler::Compiler(std::unique_ptr<frontend::Source> source, const Options &options, runtime::Store &store)
    : model(std::move(source)), options(options), store(store), pool(store.pool),
      state(describeState(model->takeTensors(), options)) {
  if (options.quantize != Quantization::None &&
      llvm::none_of(state, [](const auto &tensor) { return tensor.state.quantized; }))
    throw Failure("the model has no frozen matrix to quantize",
                  "freeze its weights and add adapters first, or run it for inference");
  runtime::Device &device = pool.device();
  const Bytes budget = pool.budget(), limit = pool.arenaLimit();
  const bool forAnotherMachine = options.planOnly && !options.machineFile.empty();
  planningBudget = forAnotherMachine ? budget : limit;
  if (planningBudget.count < budget.count / 100 * 99)
    options.notice("the device has room for only " + toString(limit) + ", so that is the budget");
  if (!options.machineFile.empty())
    machine = runtime::readMachine(options.machineFile);
  store.resizeArena(limit);
  if (options.machineFile.empty())
    machine = runtime::calibrate(device, pool.arena(), limit);
  if (options.machineFile.empty() && store.ranks())
    runtime::calibrateInterconnect(*store.ranks(), device, pool.arena(), limit, machine);
  profiler.emplace(device, machine).beforeRun = [this](const ir::Node &call) {
    progress.note("measuring " + call.op + (call.module.empty() ? "" : " in " + call.module));
  };
  profiler->largestUsable = std::max(planningBudget, limit);
  runtime::settleAttentionOrder(device.where());
  restart(state);
}

void Compiler::restart(std::vector<frontend::ModelTensor> tensors) {
  state = std::move(tensors);
  store.clear();
  ladder.clear();
  templates.clear();
  isFirst = true;
  provisional = false;
  for (const frontend::ModelTensor &tensor : state) {
    store.add(tensor.state);
    provisional |= runtime::isRounded(tensor.state);
  }
}

void Compiler::dropSources() {
  provisional = false;
  for (frontend::ModelTensor &tensor : state)
    tensor.state.source.reset();
}

/// Takes the working copy from each weight that needs more than it. Returns whether there was one.
bool Compiler::keepInFp32(const frontend::WeightUses &uses) {
  bool changed = false;
  for (size_t index = 0; index < state.size(); ++index) {
    if (runtime::isRounded(state[index].state) && !uses.onlyCast(index)) {
      frontend::keepOwnPrecision(state[index].state);
      store.redescribe(state[index].state);
      changed = true;
    }
  }
  return changed;
}

void Compiler::settleTypes(const frontend::WeightUses &uses) {
  store.clear();
  for (const frontend::ModelTensor &tensor : state)
    store.add(tensor.state);
  keepInFp32(uses);
  dropSources();
}

Compiled Compiler::compile(const Inputs &inputs, const StepKind &kind, bool afresh,
                           const frontend::Recording *recording) {
  const Clock::time_point start = Clock::now();
  const std::shared_ptr<void> active = pool.device().activate();
  const std::shared_ptr<void> preparing = progress.begin();
  afresh |= ladder.empty();
  store.dropUnusedConstants();
  if (kind.ownResidents)
    ladder.dropPlans();
  profiler->timing = afresh ? frontend::Timing::InStep : frontend::Timing::None;
  profiler->guesses = !afresh || model->runsInEveryCall();
  lendScratch();
  std::optional<Compiled> compiled;
  std::optional<frontend::Captured> whole;
  if (recording) {
    whole = recording->captured();
  } else if (afresh || model->runsInEveryCall()) {
    whole = captureStep(inputs, kind);
  } else {
    const auto suffices = [&](const frontend::StepSoFar &forward) {
      return (compiled = instantiate(forward, kind)).has_value();
    };
    whole = frontend::captureUnless(suffices, *model, state, inputs, kind.how, *profiler);
  }
  noteNewShape(/*isFromTemplate=*/!whole);
  if (!whole)
    return std::move(*compiled);
  frontend::Captured &captured = *whole;
  if (recording || (!afresh && !model->runsInEveryCall()))
    profiler->complete(captured.graph);
  compiled = afresh ? std::nullopt : fitIntoLadder(captured, kind);
  if (!compiled && !afresh)
    compiled = extendLadder(captured, kind);
  if (!compiled) {
    profiler->timing = frontend::Timing::InStep;
    if (!afresh)
      profiler->complete(captured.graph);
    try {
      compiled = solveMovingToDisk({std::move(captured), 1, kind});
    } catch (const TooLarge &large) {
      refuseBudget(recording ? large.footprint : footprintOfAllUses(inputs, kind, large.footprint));
    }
  }
  compiled->captureTime = Clock::now() - start - compiled->planTime;
  return std::move(*compiled);
}

/// The first plan may need more of the host for its activations than was kept for them.
Compiled Compiler::solveMovingToDisk(Rung rung) {
  for (Bytes more = std::max(pool.hostRoom().value_or(Bytes{}), kRoomForConstants); isFirst && !store.ranks();
       more += more) {
    try {
      return solve(rung);
    } catch (const Failure &) {
      if (!store.moveToDisk({more.count / kRoomPerOffloads}, options.offloadDir, machine))
        throw;
    }
  }
  return solve(std::move(rung));
}

Rewriter Compiler::rewriterFor(frontend::Captured captured, const StepKind &kind, double headroom) {
  return {std::move(captured), {*profiler, store, options, machine, kind, headroom}};
}

/// `size` is the `batchBytes` of the step as it was captured. Leaves its graph in `step`.
std::optional<Compiled> Compiler::fitLowered(Lowered &step, const Rung &rung, Bytes size) {
  const Compiled &solved = *rung.solved;
  passes::Summary summary = solved.summary;
  std::optional<ir::Graph> planned =
      passes::fitPlan(step.captured.graph, solved.captured.graph, solved.planned, summary.arena);
  if (!planned || llvm::errorToBool(ir::verify(*planned, ir::Stage::Planned)))
    return std::nullopt;
  if (const std::optional<Bytes> room = hostBudgetFor(step.captured.graph, solved.footprint);
      room && solved.summary.host > *room + kRoomForConstants)
    return std::nullopt;
  for (const ir::Node &call : planned->nodes)
    if (!call.operands.empty() &&
        std::cmp_greater_equal(call.operands.back().buffer, solved.planned.buffers.size()))
      pool.opsWithUnevenWorkspace.insert(call.op);
  ladder.noteUse(rung);
  return Compiled{.captured = withoutGraph(step.captured),
                  .planned = std::move(*planned),
                  .constants = step.constants,
                  .request = solved.request,
                  .footprint = solved.footprint,
                  .summary = std::move(summary),
                  .spill = solved.spill,
                  .tiles = solved.tiles,
                  .isRoomy = movesActivations(solved) && size < passes::batchBytes(rung.captured.graph)};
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
  if (!logical)
    return std::nullopt;
  step.captured.graph = std::move(*logical);
  step.grids = rewriter.grids();
  step.origins = std::move(rewriter.origins);
  step.constants = std::move(rewriter.constants);
  std::optional<Compiled> fitted = fitLowered(step, match.rung, passes::batchBytes(captured.graph));
  if (!fitted)
    return std::nullopt;
  fitted->captured.graph = step.captured.graph;
  if (captured.forwardOutline && !store.ranks()) {
    step.captured.forwardOutline = captured.forwardOutline;
    step.captured.backwardOutline = captured.backwardOutline;
    templates.learn(std::move(step), kind);
  }
  return fitted;
}

/// Empty unless the smallest plan that has room has a template that is sure of this shape.
std::optional<Compiled> Compiler::instantiate(const frontend::StepSoFar &forward, const StepKind &kind) {
  if (kind.ownResidents || store.ranks())
    return std::nullopt;
  const Bytes size = passes::batchBytes(forward.graph);
  bool isSmallest = true;
  for (const Rung *rung : ladder.withRoomFor(forward)) {
    if (!rung->serves(kind)) {
      isSmallest &= !rung->isCurrent;
      continue;
    }
    if (isSmallest && movesActivations(*rung->solved) && wantsSmallerRung(size, *rung))
      return std::nullopt; // That needs the whole step.
    std::optional<Compiled> fitted;
    bool wasTried = false;
    templates.instantiate(forward, kind, rung->solved->tiles, [&](Lowered step) {
      wasTried = true;
      for (ir::Node &call : step.captured.graph.nodes)
        if (pool.opsWithUnevenWorkspace.contains(call.op))
          ir::markUnmeasured(call);
      step.constants.merge(addConstants(store, std::exchange(step.captured.constants, {})));
      if (measureCalls(step.captured.graph, *profiler, options.notice))
        fitted = fitLowered(step, *rung, size);
      if (fitted)
        fitted->captured.graph = std::move(step.captured.graph);
      return fitted.has_value();
    });
    if (fitted || !wasTried)
      return fitted;
    isSmallest = false;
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
  return compiled;
}

void Compiler::noteNewShape(bool isFromTemplate) {
  instances += isFromTemplate ? 1 : 0;
  profiler->forgetOldCalls();
  ladder.tick(isFromTemplate, options.checkInterrupt);
}

bool Compiler::wantsSmallerRung(Bytes size, const Rung &rung) const {
  return !store.ranks() && !ladder.isSolving() &&
         static_cast<double>(size.count) <=
             kWorthOwnRung * static_cast<double>(passes::batchBytes(rung.captured.graph).count);
}

/// Takes the smallest plan that has room.
std::optional<Compiled> Compiler::fitIntoLadder(const frontend::Captured &captured, const StepKind &kind) {
  bool isSmallest = true; // Or else a smaller plan has been tried, or could not be found.
  for (const Ladder::Match &match : ladder.find(captured.graph)) {
    if (std::optional<Compiled> fitted = fit(captured, kind, match)) {
      if (fitted->isRoomy && isSmallest)
        solveSmallerRung(captured, kind, match);
      return fitted;
    }
    isSmallest &= !match.isWithin || !match.rung.isCurrent;
  }
  return std::nullopt;
}

/// Solves a plan that will serve other shapes too, and fits the step into it. Empty if there is no sign of
/// any.
std::optional<Compiled> Compiler::extendLadder(const frontend::Captured &captured, const StepKind &kind) {
  const std::vector<Ladder::Match> matches = ladder.find(captured.graph);
  if (matches.empty())
    return std::nullopt;
  const Ladder::Match &top = matches.back();
  const auto isSuitable = [&](const Ladder::Match &match) { return match.rung.serves(kind); };
  Rung rung{top.rung.captured, top.rung.headroom, kind};
  profiler->timing = frontend::Timing::Rough;
  if (!top.isWithin || isSuitable(top)) {
    if (store.ranks())
      return std::nullopt;
    const double roomy = static_cast<double>(planningBudget.count) / kSmallShare /
                         static_cast<double>(std::max(passes::batchBytes(captured.graph), Bytes{1}).count);
    const double headroom = kind.how.train ? kHeadroom : std::clamp(roomy, kHeadroom, kMostHeadroom);
    rung = {captured, headroom, kind};
    passes::expectGrowth(rung.captured.graph, top.rung.captured.graph, top.buffers, headroom);
    profiler->complete(rung.captured.graph);
    // What stays resident must leave room for the largest batch, so that batch chooses it. But residents move
    // by way of the host, which must then hold all of the state.
    const bool canMove = !pool.hostRoom() || store.hostBytesBeside({}) <= *pool.hostRoom();
    rung.kind.ownResidents |= canMove && (kind.how.train || options.infer) && ladder.isLargest(captured);
  }
  Compiled solved;
  try {
    solved = solve(std::move(rung));
  } catch (const TooLarge &) {
    return std::nullopt;
  } catch (const BudgetError &) {
    return std::nullopt;
  } catch (const Failure &) { // Such as too little host memory. The step alone may still fit.
    return std::nullopt;
  }
  std::optional<Compiled> fitted = fitIntoLadder(captured, kind);
  if (fitted) {
    fitted->movedResidents = solved.movedResidents;
    fitted->planTime = solved.planTime;
  }
  return fitted;
}

/// A short batch should not pay for the offloading that a long one needs.
void Compiler::solveSmallerRung(const frontend::Captured &captured, const StepKind &kind,
                                const Ladder::Match &match) {
  if (!wantsSmallerRung(passes::batchBytes(captured.graph), match.rung))
    return;
  Rung rung{captured, kHeadroom, kind};
  passes::expectGrowth(rung.captured.graph, match.rung.captured.graph, match.buffers, kHeadroom);
  profiler->timing = frontend::Timing::Rough;
  profiler->complete(rung.captured.graph);
  Rewriter rewriter = rewriterFor(rung.captured, kind, kHeadroom);
  std::vector<Compiled> candidates = candidatesFor(rung, rewriter, rewriter.candidates(planningBudget));
  if (candidates.empty())
    return;
  const Search search{pool, searches, residentsOf(match.rung.solved->planned), /*mustKeepResidents=*/true};
  ladder.solveInBackground(std::move(rung), [search, candidates = std::move(candidates)](
                                                const std::function<void()> &check) mutable {
    for (Compiled &candidate : candidates)
      candidate.request.checkInterrupt = check;
    return search.fastest(std::move(candidates));
  });
}

/// The largest of `own` and the footprints of the other plans that training on this batch may need: to
/// accumulate gradients, and to evaluate.
passes::Footprint Compiler::footprintOfAllUses(const Inputs &inputs, const StepKind &kind,
                                               passes::Footprint own) {
  if (!kind.how.train)
    return own;
  const bool loops = kind.how.seeded.has_value();
  std::vector<StepKind> others{kindOf(options.loss && !loops ? Purpose::Loss : Purpose::Forward, options)};
  if (loops && !kind.update.accumulate)
    others.emplace_back(kind).update.accumulate = true;
  for (const StepKind &other : others) {
    try {
      Rewriter rewriter = rewriterFor(captureStep(inputs, other), other);
      if (const passes::Footprint footprint = rewriter.exactFootprint(); footprint.minimum > own.minimum)
        own = footprint;
    } catch (const Failure &) { // NOLINT(bugprone-empty-catch): no budget would give that use a plan.
    }
  }
  return own;
}

std::vector<Compiled> Compiler::candidatesFor(const Rung &rung, Rewriter &rewriter,
                                              llvm::ArrayRef<const Variant *> variants) {
  std::vector<Compiled> candidates;
  for (const Variant *variant : variants) {
    Compiled &candidate = candidates.emplace_back(
        Compiled{.footprint = rewriter.smallest().footprint, .tiles = variant->tiles});
    candidate.footprint.resident = rewriter.variant({}).footprint.resident;
    candidate.captured.graph = variant->graph;
    candidate.request = requestFor(candidate, rung.kind);
  }
  return candidates;
}

/// Adds the rung to the ladder. The result can run as it is if the rung has no headroom.
Compiled Compiler::solve(Rung rung) {
  Rewriter rewriter = rewriterFor(rung.captured, rung.kind, rung.headroom);
  if (rewriter.smallest().footprint.minimum > planningBudget)
    throw TooLarge{rewriter.exactFootprint()};
  Search search{pool, searches};
  if (!isFirst && !rung.kind.ownResidents)
    search.residents = store.residents();

  Compiled compiled;
  Clock::time_point start;
  if (isFirst && !options.plan.empty()) {
    compiled = candidatesFor(rung, rewriter, &rewriter.variant(tilesOfPlan(options.plan))).front();
    start = Clock::now();
    compiled.wasStored = restore(compiled);
  }
  if (!compiled.wasStored) {
    std::vector<Compiled> candidates = candidatesFor(rung, rewriter, rewriter.candidates(planningBudget));
    start = Clock::now();
    try {
      compiled = search.fastest(std::move(candidates));
    } catch (const BudgetError &) { // More tiles may fit beside the state that must be resident.
      compiled = search.fastest(candidatesFor(rung, rewriter, &rewriter.smallest()));
    }
  }
  compiled.planTime = Clock::now() - start;
  compiled.movedResidents = rung.kind.ownResidents;
  if (compiled.movedResidents)
    ladder.dropPlans();
  rung.solved = compiled;

  ir::Graph logical = std::move(compiled.captured.graph);
  compiled.captured = withoutGraph(rung.captured);
  rung.captured.forwardOutline = rung.captured.backwardOutline = nullptr;
  compiled.captured.graph = std::move(logical);
  compiled.constants = rewriter.constants;
  if (std::exchange(isFirst, false))
    for (passes::TileCounts tiles : std::set{passes::TileCounts{}, rewriter.smallest().tiles})
      if (tiles != compiled.tiles)
        compiled.alternatives.push_back(rewriter.variant(tiles).graph);
  ladder.add(std::move(rung));
  return compiled;
}

frontend::Captured Compiler::capture(const Inputs &inputs, frontend::StepOptions how) {
  how.provisional = provisional;
  const auto once = [&] {
    if (!model->runsInEveryCall())
      return frontend::capture(*model, state, inputs, how, *profiler);
    frontend::Recording recording(*model, state, inputs, inputs, how, asGiven, *profiler);
    if (how.train)
      recording.recordBackward(how);
    return recording.captured();
  };
  frontend::Captured captured = once();
  while (provisional && keepInFp32(captured.weightUses))
    captured = once();
  dropSources();
  if (profiler->guesses)
    profiler->complete(captured.graph);
  return captured;
}

void Compiler::record(const std::function<void()> &freeArena, llvm::function_ref<void()> work) {
  // Not on the compute lane, where a copy that the model makes for itself would wait for the last step.
  const c10::DeviceGuard onDevice(pool.device().where());
  const auto forget = llvm::make_scope_exit([this] { profiler->findScratch = nullptr; });
  profiler->timing = frontend::Timing::None;
  profiler->guesses = true;
  const std::shared_ptr<void> preparing = progress.begin();
  profiler->findScratch = [&] {
    freeArena();
    lendScratch();
  };
  work();
}

std::shared_ptr<frontend::Recording> Compiler::recordForward(const Inputs &inputs, const Inputs &values,
                                                             const StepKind &kind,
                                                             const std::function<void()> &freeArena) {
  std::shared_ptr<frontend::Recording> recording;
  record(freeArena, [&] {
    recording =
        std::make_shared<frontend::Recording>(*model, state, inputs, values, kind.how, asGiven, *profiler);
  });
  return recording;
}

void Compiler::recordBackward(frontend::Recording &recording, const StepKind &kind,
                              const std::function<void()> &freeArena) {
  record(freeArena, [&] { recording.recordBackward(kind.how); });
}

void Compiler::lendScratch() {
  Bytes held;
  for (const ir::Buffer &resident : store.residents())
    held = std::max(held, *resident.resident + aligned(resident.size));
  profiler->setScratch(pool.arena() + held.count, pool.arenaSize() - held);
}

frontend::Captured Compiler::captureStep(const Inputs &inputs, const StepKind &kind) {
  frontend::Captured captured = capture(inputs, kind.how);
  if (store.layout().chunks.empty()) {
    store.setLayout(ir::layOutChunks(captured.graph, std::nullopt, slotCountFor(options)));
    moveExcessToDisk(captured.graph);
  }
  return captured;
}

/// It counts on nothing being resident. The solver then keeps on the device first what would come from the
/// disk.
void Compiler::moveExcessToDisk(const ir::Graph &step) {
  const std::optional<Bytes> room = hostRoom();
  if (!room || store.ranks())
    return;
  const Bytes activations = sumOf(step.buffers, [](const ir::Buffer &buffer) {
    return runtime::Store::holds(buffer.role) ? Bytes{} : buffer.size;
  });
  const Bytes state = store.hostBytesBeside({}) + store.layout().gradientBytes(options.accumulate > 1);
  const Bytes arena =
      pool.device().where().is_cpu() ? std::min(planningBudget, state + activations) : Bytes{};
  const Bytes forOffloads =
      std::min(activations, Bytes{std::max<int64_t>(room->count, 0) / kRoomPerOffloads});
  if (const Bytes excess = state + arena + forOffloads + kRoomForConstants - *room; excess > Bytes{})
    store.moveToDisk(excess, options.offloadDir, machine);
}

std::optional<Bytes> Compiler::hostRoom() {
  // What went to the disk was chosen for one reading, in which its ring of blocks was not counted yet.
  if (isFirst && store.diskBytes() == Bytes{} && (options.hostBudget || planningBudget == pool.arenaLimit()))
    pool.measureHostRoom();
  return pool.hostRoom();
}

void Compiler::layOutAsDeclared() {
  if (store.layout().chunks.empty()) {
    ir::Graph declared;
    for (const frontend::ModelTensor &tensor : state)
      declared.addBuffer(
          {runtime::extent(tensor.state.view), tensor.state.role, tensor.state.name, tensor.state.format});
    store.setLayout(ir::layOutChunks(declared, std::nullopt, slotCountFor(options)));
  }
}

std::optional<Bytes> Compiler::prepareForPaging(Bytes more) {
  layOutAsDeclared();
  if (!provisional)
    dropSources();
  const std::optional<Bytes> room = hostRoom();
  isFirst = false;
  if (!room)
    return std::nullopt;
  const Bytes needed = store.hostBytesBeside({}) + store.diskBytes() +
                       store.layout().gradientBytes(options.accumulate > 1 || options.ownLoop) + more;
  if (needed > *room)
    pool.refuseHost(needed - *room);
  return *room - needed;
}

passes::PlanRequest Compiler::requestFor(const Compiled &compiled, const StepKind &kind) {
  passes::PlanRequest request{.budget = planningBudget,
                              .machine = machine,
                              .overlap = options.solver == Solver::Async,
                              .recomputation = options.recompute,
                              .accumulate = kind.runs,
                              .constraints = kind.constraints,
                              .checkInterrupt = [this] {
                                progress.note("searching for the fastest plan");
                                if (options.checkInterrupt)
                                  options.checkInterrupt();
                              }};
  request.hostBudget = hostBudgetFor(compiled.captured.graph, compiled.footprint);
  return request;
}

std::optional<Bytes> Compiler::hostBudgetFor(const ir::Graph &logical, const passes::Footprint &footprint) {
  const std::optional<Bytes> room = hostRoom();
  if (!room)
    return std::nullopt;
  const Bytes arena = pool.device().where().is_cpu() ? std::min(planningBudget, footprint.resident) : Bytes{};
  return *room - store.hostBytesBeside(logical) - arena;
}

bool Compiler::restore(Compiled &compiled) const {
  try {
    compiled.planned = restorePlan(options.plan, compiled.captured.graph, options);
    const passes::Summary &summary = compiled.summary = passes::summarize(compiled.planned, compiled.request);
    if (summary.arena > planningBudget || summary.host > compiled.request.hostBudget.value_or(summary.host))
      throw Failure("the stored plan needs more memory than this machine has free");
    compiled.spill = runtime::Executor::spillSize(compiled.planned);
    return true;
  } catch (const Failure &reason) {
    options.notice(reason.cause() + "; planning again");
    return false;
  }
}

void Compiler::refuseBudget(const passes::Footprint &footprint) const {
  const std::string where = footprint.limitingModule.empty() ? "" : " in " + footprint.limitingModule;
  const std::string needs = " needs " + toString(footprint.minimum);
  const bool forWeights = footprint.limitingOp.starts_with("memopt."); // The batch makes no difference.
  const std::string note =
      footprint.limitingOp == ir::builtin::kCollect
          ? "memopt.collect, storing the gradient of one weight" + where + "," + needs +
                " for the gradient and its chunk"
      : forWeights
          ? "the optimizer's update" + where + needs + " for weights, gradients and their state"
          : footprint.limitingOp + where + " alone" + needs + " for its operands, results and workspace";
  throw BudgetError("the model cannot run within " + toString(planningBudget) + "\nnote: " + note +
                        "\nhint: raise --budget to at least " + asBudget(footprint.minimum) +
                        (forWeights ? "" : ", or use a smaller batch"),
                    footprint.minimum.count);
}

} // namespace memopt::compiler
