#include "compiler/Compiler.h"

#include "compiler/Rewriter.h"
#include "compiler/Settings.h"
#include "compiler/StoredPlan.h"
#include "compiler/Sweep.h"
#include "ir/fusion/Program.h"
#include "passes/chunking/LookUpRows.h"
#include "runtime/Tensors.h"
#include "runtime/device/Calibration.h"
#include "runtime/ranks/Collective.h"
#include "runtime/state/StateValues.h"
#include "support/Failure.h"
#include "support/MachineFile.h"
#include "support/Size.h"

#include "runtime/executor/Executor.h"
#include "support/Ranges.h"
#include <c10/core/DeviceGuard.h>
#include <llvm/ADT/ScopeExit.h>
#include <set>

namespace memopt::compiler {
namespace {

using Clock = std::chrono::steady_clock;

/// One part in this many of the host's room is kept for activations, even if state must then go to the disk.
/// It is small, since recomputing one is far quicker than reading a weight.
constexpr int64_t kRoomPerOffloads = 16;

/// The host memory that a few plans take, with their rungs and templates, for each call in the step, and how
/// much of that the pool allows for by itself.
constexpr Bytes kPlansPerCall{kib(24)}, kPlansInOverhead{mib(96)};

/// Gives the step's other weights a place behind the `residents`, if the rest of the step then still fits
/// whole.
bool addWeights(std::vector<ir::Buffer> &residents, const Variant &step, Bytes end, Bytes budget) {
  std::vector<ir::Buffer> added;
  Bytes rest = step.footprint.resident;
  for (const ir::Buffer &buffer : step.graph.buffers) {
    if (buffer.role != ir::Role::Parameter && buffer.role != ir::Role::ModuleBuffer)
      continue;
    rest -= aligned(buffer.size);
    const auto isSame = [&](const ir::Buffer &each) {
      return each.role == buffer.role && each.name == buffer.name;
    };
    if (buffer.size > Bytes{} && llvm::none_of(residents, isSame))
      added.emplace_back(buffer).resident = std::exchange(end, end + aligned(buffer.size));
  }
  if (added.empty() || end + std::max(rest, Bytes{}) > budget)
    return false;
  llvm::append_range(residents, added);
  return true;
}

/// What the host needs if nothing is resident.
Bytes stateBytes(const runtime::Store &store, const Options &options) {
  return store.hostBytesBeside({}) + store.layout().gradientBytes(options.accumulate > 1);
}

} // namespace

Compiler::Compiler(std::unique_ptr<frontend::Source> source, const Options &options, runtime::Store &store,
                   std::optional<GpuSpec> absentGpu)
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
    machine = findMachine(options.machineFile).machine;
  store.resizeArena(limit);
  if (options.machineFile.empty())
    machine = runtime::calibrate(device, pool.arena(), limit);
  if (options.machineFile.empty() && store.ranks())
    runtime::calibrateInterconnect(*store.ranks(), device, pool.arena(), limit, machine);
  if (options.optimizerState == OptimizerState::EightBit && !store.ranks()) {
    // Arithmetic limits that update, so copies do not slow it.
    machine.hostUpdate.bytesPerSecond *= machine.encodedShare;
    machine.hostUpdateBusy.bytesPerSecond =
        std::min(machine.hostUpdateBusy.bytesPerSecond, machine.hostUpdate.bytesPerSecond);
  }
  store.allowCompression(machine);
  profiler.emplace(device, machine).beforeRun = [this](const ir::Node &call) {
    progress.note("measuring " + call.op + (call.module.empty() ? "" : " in " + call.module));
  };
  profiler->absentGpu = absentGpu;
  profiler->cutsAttention = !options.exact;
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

Compiled Compiler::compile(const Inputs &inputs, const StepKind &kind, const std::function<void()> &freeArena,
                           bool afresh, const frontend::Recording *recording) {
  const Clock::time_point start = Clock::now();
  const std::shared_ptr<void> active = pool.device().activate();
  const std::shared_ptr<void> preparing = progress.begin();
  afresh |= ladder.empty();
  profiler->largestUsable = roomBesideResidents();
  if (kind.ownResidents)
    ladder.dropPlans();
  std::optional<Compiled> compiled;
  std::optional<frontend::Captured> whole;
  if (recording) {
    whole = recording->captured();
  } else if (!afresh && !model->runsInEveryCall()) {
    const auto suffices = [&](const frontend::StepSoFar &forward) {
      return (compiled = instantiate(forward, kind)).has_value();
    };
    record(freeArena,
           [&] { whole = frontend::captureUnless(suffices, *model, state, inputs, kind.how, *profiler); });
    if (!whole) {
      noteNewShape(/*isFromTemplate=*/true);
      return std::move(*compiled);
    }
  }

  freeArena();
  lendScratch();
  noteNewShape(/*isFromTemplate=*/false);
  profiler->timing = afresh ? frontend::Timing::InStep : frontend::Timing::None;
  profiler->guesses = whole || model->runsInEveryCall();
  if (whole)
    profiler->complete(whole->graph);
  frontend::Captured captured = whole ? std::move(*whole) : captureStep(inputs, kind);
  if (kind.how.train)
    smallestBatch = std::min(smallestBatch, passes::batchBytes(captured.graph));
  compiled = afresh ? std::nullopt : fitIntoLadder(captured, kind);
  if (!compiled && !afresh)
    compiled = extendLadder(captured, kind);
  if (!compiled) {
    profiler->timing = frontend::Timing::InStep;
    if (!afresh)
      profiler->complete(captured.graph);
    try {
      compiled = solveMovingToDisk({std::move(captured), 1, kind, profiler->largestUsable});
    } catch (const TooLarge &large) {
      refuseBudget(footprintOfAllUses(inputs, kind, large.footprint, recording));
    }
  }
  compiled->captureTime = Clock::now() - start - compiled->planTime;
  return std::move(*compiled);
}

/// The first plan may need more of the host for its activations than was kept for them.
Compiled Compiler::solveMovingToDisk(Rung rung) {
  while (isFirst && !store.ranks()) {
    try {
      return solve(rung);
    } catch (const runtime::ShortOfHost &lack) {
      if (!moveToDisk(lack.toMove, /*frozenOnly=*/false))
        throw;
    }
  }
  return solve(std::move(rung));
}

/// After the first plan, a still larger batch is likely.
bool Compiler::moveToDisk(Bytes size, bool frozenOnly) {
  const Bytes room = std::max(pool.hostRoom().value_or(Bytes{}), kRoomForConstants);
  const Bytes spare{room.count / kRoomPerOffloads / (isFirst ? 4 : 1)};
  return store.moveToDisk(size + spare, options.offloadDir, machine, frozenOnly);
}

bool Compiler::hasRoomForPlan() const {
  return (pool.freeHostMemory() + kPlansInOverhead) * 2 >= roomForPlans + kPlansInOverhead;
}

void Compiler::forgetOldPlans() {
  ladder.keepLastUsed(2);
  templates.keepLastUsed(2);
}

Rewriter Compiler::rewriterFor(frontend::Captured captured, const StepKind &kind, double headroom) {
  return {std::move(captured), {*profiler, store, options, machine, kind, headroom}};
}

/// The largest of `own` and the footprints of the other plans that training on this batch may need: to
/// accumulate gradients, and to evaluate. The call of a `recording` cannot be made again for the latter.
passes::Footprint Compiler::footprintOfAllUses(const Inputs &inputs, const StepKind &kind,
                                               passes::Footprint own, const frontend::Recording *recording) {
  if (!kind.how.train)
    return own;
  const bool loops = kind.how.seeded.has_value();
  std::vector<StepKind> others;
  if (!recording)
    others.push_back(kindOf(options.loss && !loops ? Purpose::Loss : Purpose::Forward, options));
  if (loops && !kind.update.accumulate)
    others.emplace_back(kind).update.accumulate = true;
  for (const StepKind &other : others) {
    try {
      frontend::Captured captured = recording ? recording->captured() : captureStep(inputs, other);
      if (recording)
        profiler->complete(captured.graph);
      Rewriter rewriter = rewriterFor(std::move(captured), other);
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
  const bool addsResidents =
      search.residents && rung.kind.addsResidents && !store.ranks() &&
      addWeights(*search.residents, rewriter.variant({}), store.residentsEnd(), planningBudget);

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
  // A plan that makes room for a call that had none needs to know its workspace.
  if (rung.largestTried < wholeRoom() &&
      frontend::hasOversizedCall(compiled.captured.graph, rung.largestTried)) {
    rung.largestTried = profiler->largestUsable = wholeRoom();
    profiler->complete(rung.captured.graph);
    return solve(std::move(rung));
  }
  compiled.planTime = Clock::now() - start;
  pool.pinnedByPlans = std::max(pool.pinnedByPlans, compiled.summary.host);
  compiled.movedResidents = rung.kind.ownResidents || addsResidents;
  if (compiled.movedResidents)
    ladder.dropPlans();
  if (!search.residents)
    carryOffsets = ir::carryOffsetsOf(compiled.planned);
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
  profiler->largestUsable = roomBesideResidents();
  const std::shared_ptr<void> preparing = progress.begin();
  std::exception_ptr failure; // A capture may start again after a failure, and must not get past this one.
  profiler->findScratch = [&] {
    if (failure)
      std::rethrow_exception(failure);
    try {
      freeArena();
    } catch (...) {
      failure = std::current_exception();
      throw;
    }
    lendScratch();
  };
  work();
  if (failure)
    std::rethrow_exception(failure);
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

/// The largest tensor that a plan can hold if the arena and its residents stay. It may lie in one of them.
Bytes Compiler::roomBesideResidents() const {
  const std::vector<ir::Buffer> residents = store.residents();
  if (residents.empty())
    return wholeRoom();
  return std::max(pool.arenaSize() - store.residentsEnd(), largestOf(residents, &ir::Buffer::size));
}

void Compiler::lendScratch() {
  const Bytes held = store.residentsEnd();
  profiler->setScratch(pool.arena() + held.count, pool.arenaSize() - held);
}

frontend::Captured Compiler::captureStep(const Inputs &inputs, const StepKind &kind) {
  frontend::Captured captured = capture(inputs, kind.how);
  if (store.layout().chunks.empty()) {
    std::map<std::string, ir::Operand> views;
    for (const frontend::ModelTensor &tensor : state)
      views[tensor.state.name] = tensor.state.view;
    ir::ChunkLayout layout = ir::layOutChunks(captured.graph, std::nullopt, slotCountFor(options),
                                              store.readableFromFiles(), views);
    roomForPlans = std::max(kPlansPerCall * std::ssize(captured.graph.nodes) - kPlansInOverhead, Bytes{});
    if (profiler->absentGpu) {
      store.setLayout(withExcessOnDisk(std::move(layout), captured.graph));
    } else {
      store.setLayout(std::move(layout));
      moveExcessToDisk(captured.graph);
    }
    chooseTablesAtHome(captured.graph);
  }
  return captured;
}

Bytes Compiler::arenaOnHost(Bytes needed) const {
  return pool.device().where().is_cpu() && !profiler->absentGpu ? std::min(planningBudget, needed) : Bytes{};
}

/// Where the weights leave most of the budget free, a table is better off resident. It must also be free to
/// be that if the host has no room for all of the state.
void Compiler::chooseTablesAtHome(const ir::Graph &step) {
  const Bytes state = stateBytes(store, options);
  const std::optional<Bytes> room = hostRoom();
  if (!store.ranks() && store.layout().weightBytes() * 2 > planningBudget &&
      state + arenaOnHost(planningBudget) + roomForPlans <= room.value_or(Bytes{INT64_MAX}))
    store.readAtHome(passes::findSparselyReadTables(step));
}

Bytes Compiler::excessOnHost(const ir::Graph &step, Bytes state) {
  const std::optional<Bytes> room = hostRoom();
  if (!room || store.ranks())
    return {};
  const Bytes activations = sumOf(step.buffers, [](const ir::Buffer &buffer) {
    return runtime::Store::holds(buffer.role) ? Bytes{} : buffer.size;
  });
  const Bytes forOffloads =
      std::min(activations, Bytes{std::max<int64_t>(room->count, 0) / kRoomPerOffloads});
  return state + arenaOnHost(state + activations) + forOffloads + roomForPlans + kRoomForConstants - *room;
}

/// It counts on nothing being resident. The solver then keeps on the device first what would come from the
/// disk.
void Compiler::moveExcessToDisk(const ir::Graph &step) {
  const Bytes state = stateBytes(store, options);
  if (const Bytes excess = excessOnHost(step, state); excess > Bytes{})
    store.moveToDisk(excess, options.offloadDir, machine, /*frozenOnly=*/false);
}

std::optional<Bytes> Compiler::hostRoom() {
  if (profiler->absentGpu)
    return options.hostBudget ? std::optional(Bytes{*options.hostBudget} - kProcessWithCuda) : std::nullopt;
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
    store.setLayout(
        ir::layOutChunks(declared, std::nullopt, slotCountFor(options), store.readableFromFiles()));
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
  request.hostBudget = hostBudgetFor(compiled.captured.graph, compiled.footprint.resident);
  request.stagesState = true;
  request.pinnedBefore = pool.pinnedByPlans;
  request.savings = store.expectedSavings();
  request.carryOffsets = carryOffsets;
  return request;
}

std::optional<Bytes> Compiler::hostBudgetFor(const ir::Graph &step, Bytes arena) {
  const std::optional<Bytes> room = hostRoom();
  if (!room)
    return std::nullopt;
  return *room - store.hostBytesBeside(step) - arenaOnHost(arena) - roomForPlans;
}

Bytes Compiler::hostShortfallOf(const Compiled &plan) {
  // The arena also holds the residents of other plans, which this step's footprint leaves out.
  const std::optional<Bytes> room =
      hostBudgetFor(plan.planned, std::max(plan.footprint.resident, plan.summary.arena));
  return room ? std::max(plan.summary.host + plan.summary.staging - *room - kRoomForConstants, Bytes{})
              : Bytes{};
}

bool Compiler::restore(Compiled &compiled) const {
  try {
    compiled.planned = restorePlan(options.plan, compiled.captured.graph, options);
    const passes::Summary &summary = compiled.summary = passes::summarize(compiled.planned, compiled.request);
    if (summary.arena > planningBudget ||
        summary.host + summary.staging > compiled.request.hostBudget.value_or(Bytes{INT64_MAX}))
      throw Failure("the stored plan needs more memory than this machine has free");
    compiled.spill = runtime::Executor::spillSize(compiled.planned);
    return true;
  } catch (const Failure &reason) {
    options.notice(reason.cause() + "; planning again");
    return false;
  }
}

std::string Compiler::describeShortage(const passes::Footprint &footprint) const {
  const std::string where = footprint.limitingModule.empty() ? "" : " in module " + footprint.limitingModule;
  const std::string op = footprint.limitingOp == fusion::kOperator ? "a fused kernel" : footprint.limitingOp;
  const std::string needs = " needs " + toString(footprint.minimum);
  const bool forWeights = footprint.limitingOp.starts_with("memopt."); // The batch makes no difference.
  const std::string note =
      footprint.limitingOp == ir::builtin::kCollect
          ? "storing the gradient of one weight" + where + needs + " for the gradient and its chunk"
      : forWeights ? "the optimizer's update" + where + needs + " for weights, gradients and their state"
                   : op + where + " alone" + needs + " for its operands, results and workspace";
  return "the model cannot run within " + toString(planningBudget) + "\nnote: " + note +
         "\nhint: raise --budget to at least " + asBudget(footprint.minimum) +
         (forWeights ? "" : ", or use a smaller batch");
}

void Compiler::refuseBudget(const passes::Footprint &footprint) const {
  throw BudgetError(describeShortage(footprint), footprint.minimum.count);
}

} // namespace memopt::compiler
