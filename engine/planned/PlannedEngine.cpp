#include "engine/planned/PlannedEngine.h"

#include "engine/planned/PlanReport.h"
#include "ir/UpdateCalls.h"
#include "runtime/Tensors.h"
#include "runtime/state/Gradients.h"
#include "support/Failure.h"
#include "support/Resources.h"

#include <ATen/ops/scalar_tensor.h>

namespace memopt::engine {
namespace {

using runtime::Stop;

constexpr int64_t kUsesForOwnPlan = 32, kManyVariants = 20;

} // namespace

PlannedEngine::PlannedEngine(ModelContext &model, const Inputs &example, Purpose purpose)
    : Engine(model), context(model), ranks(model), runner(model, cache, ranks) {
  const PlanPtr plan = planFor(example, purpose);
  lacksResidents = !options.infer && !kindFor(purpose).how.train;
  // Profiling had the whole budget. From here on the model holds only what its plans need.
  store.resizeArena(options.planOnly ? Bytes{} : pool.arenaSizeFor(plan->compiled.summary.arena));
  if (!options.planOnly)
    runner.activate(plan);
}

StepKind PlannedEngine::kindToPlan(Purpose purpose) const {
  StepKind kind = kindFor(purpose);
  kind.update.accumulate = wide || (purpose == Purpose::Loop && step.plan);
  kind.ownResidents = kind.update.accumulate != wide || (lacksResidents && kind.how.train);
  kind.addsResidents = !kind.how.train && (options.infer || lacksResidents);
  return kind;
}

bool PlannedEngine::serves(const Plan &plan, const BackwardStart &start,
                           const frontend::Recording *recording) {
  const frontend::Captured &captured = plan.compiled.captured;
  if (recording && !recording->backwardKey.empty() && recording->backwardKey != captured.backwardKey)
    return false;
  return captured.seeded == start.seeded && start.flags.changesFrom(captured.backwardFlags).empty();
}

/// Null if a plan would need a backward pass that cannot be recorded yet.
PlanPtr PlannedEngine::planFor(const Inputs &inputs, Purpose purpose,
                               const std::optional<BackwardStart> &start, frontend::Recording *recording) {
  while (true) {
    try {
      return findOrCompile(inputs, purpose, start, recording);
    } catch (const runtime::ShortOfHost &lack) { // A larger batch needs more of the host for its activations.
      if (cache.size() == 0 || store.ranks() ||
          !store.canMoveToDisk(options.offloadDir, step.plan != nullptr))
        throw;
      dropPlans();
      if (!compiler.moveToDisk(lack.toMove, step.plan != nullptr))
        throw;
    }
  }
}

/// Plans for a deep model take tens of MiB each.
void PlannedEngine::makeRoomOnHost() {
  if (cache.size() <= 2 || store.ranks() || compiler.hasRoomForPlan())
    return;
  cache.keepLastUsed();
  releaseFreedMemory();
  if (compiler.hasRoomForPlan())
    return;
  compiler.forgetOldPlans();
  releaseFreedMemory();
}

PlanPtr PlannedEngine::findOrCompile(const Inputs &inputs, Purpose purpose,
                                     const std::optional<BackwardStart> &start,
                                     frontend::Recording *recording) {
  const bool loops = purpose == Purpose::Loop;
  StepKind kind = kindToPlan(purpose);
  std::string key = cache.keyOf(inputs, purpose, kind, compiler.source());
  ranks.beginBatch(inputs, purpose, key, [this] { runner.runDeferredUpdate(); });
  key += ranks.share().key;
  PlanPtr plan = cache.find(key, [&](const Plan &each) {
    return (!recording || recording->forwardKey == each.compiled.captured.forwardKey) &&
           (!start || serves(each, *start, recording));
  });
  const bool lacksBackward = loops && recording && !start;
  const bool canCompile = !lacksBackward || !recording->backwardHasUserCode();
  // A shape that keeps coming is worth a plan of its own.
  const bool afresh =
      plan && ++plan->uses == kUsesForOwnPlan && plan->compiled.isRoomy && !store.ranks() && canCompile;
  if (!plan || cache.isStale(*plan) || afresh) {
    if (loops) {
      kind.runs = std::max(kind.runs, kind.update.accumulate ? 2 : 1);
      kind.how.seeded = plan ? plan->compiled.captured.seeded : start ? start->seeded : habits.seeded;
      if (start)
        kind.how.backwardFlags = start->flags;
      else if (!habits.flagChanges.empty())
        kind.how.backwardFlags = runtime::BackendFlags::current().with(habits.flagChanges);
    }
    const auto freeArena = [this] { prepareToCompile(); };
    std::optional<Compiled> made;
    if (!plan)
      makeRoomOnHost();
    if (recording && !plan)
      made = compiler.fromTemplate(*recording, kind, freeArena);
    if (!made && !plan && !canCompile)
      return nullptr;
    if (!recording) {
      startDeferredUpdate();
      const auto began = std::chrono::steady_clock::now();
      made = ranks.compile(inputs, kind, freeArena, afresh, nullptr);
      habits.recording = std::chrono::steady_clock::now() - began;
      interrupt();
    } else if (!made) {
      if (lacksBackward)
        recordBackward(*recording, kind);
      made = ranks.compile(inputs, kind, freeArena, afresh, recording);
    }
    if (recording && !plan && !start && cache.has(key) && ++variants == kManyVariants)
      options.notice("the model has made other calls for a known shape " + std::to_string(kManyVariants) +
                     " times, and each needed a plan; pass a number that changes as a tensor");
    Compiled &compiled = *made;
    if (compiled.captured.readsInputStorages && !compiler.source().runsInEveryCall() && cache.keyByStorages())
      return planFor(inputs, purpose, start);
    if (loops && !runtime::canStopAfterForward(compiled.planned))
      throw Failure("the plan mixes the forward and the backward pass",
                    "this is a fault in mem-opt; please report it");
    plan = cache.insert(std::move(key), std::move(compiled), plan);
    lacksResidents &= !kind.how.train;
    if (plan->compiled.movedResidents)
      cache.keepOnly(plan);
    if (plan == cache.example())
      bound.reset();
  }
  ranks.notePlan(plan, kind.how.train);
  return plan;
}

bool PlannedEngine::isWorthPlanningAhead(const Inputs &next) {
  const auto isDense = [](const at::Tensor &tensor) {
    return !tensor.defined() || (tensor.layout() == c10::kStrided && !tensor.is_nested());
  };
  return mayUseLauncher() && compiler.hasTemplates() && llvm::all_of(runtime::tensorsIn(next), isDense) &&
         !cache.has(cache.keyOf(next, Purpose::Train, kindToPlan(Purpose::Train), compiler.source()));
}

/// A run is under way, so this neither uses the device nor fails. What it leaves undone, that batch's step
/// does.
void PlannedEngine::planAhead(const Inputs &next) {
  const StepKind kind = kindToPlan(Purpose::Train);
  try {
    runner.prepare(cache.insert(cache.keyOf(next, Purpose::Train, kind, compiler.source()),
                                compiler.fromTemplate(next, kind), nullptr));
  } catch (const std::exception &) { // NOLINT(bugprone-empty-catch)
  }
}

/// The profiler works in the arena, which a model that has only been planned does not have yet.
void PlannedEngine::prepareToCompile() {
  interrupt();
  if (cache.size() > 0 && pool.arenaSize() == Bytes{})
    runner.activate(cache.example());
  runner.lendArena();
  pool.freeUnplanned();
}

void PlannedEngine::dropPlans() {
  settle();
  prepareToCompile();
  runner.dropExecutors();
  cache.keepOnly(nullptr);
  compiler.forgetPlans();
  lacksResidents = true;
}

/// Runs `plan` up to `stop`, and returns the model's result. That reaches the host only at `Stop::End`.
c10::IValue PlannedEngine::launch(const PlanPtr &plan, const Inputs &inputs, runtime::Parts parts, Stop stop,
                                  bool onDevice, Overlap overlap) {
  const frontend::Captured &captured = plan->compiled.captured;
  OutsideMemory outside(plan->compiled.planned, pool.device().where());
  runner.activate(plan);
  if (onDevice)
    outside.addCaches(captured.outputs, pool.caches());
  c10::IValue result;
  if (auto port = captured.outputs.begin(); onDevice)
    result = runtime::mapTensors(captured.result, [&](const at::Tensor &standIn) {
      return standIn.defined() ? outside.addOutput(*port++) : standIn;
    });
  beforeWrites(plan->written);
  if (stop == Stop::End &&
      !ranks.share().isIdle()) // Backward may read them again, after the caller has changed them.
    outside.borrowInputs(captured.inputs, runtime::tensorsIn(inputs));
  runner.begin(*plan, inputs, parts, outside.addresses());
  if (overlap.records) {
    runner.runTo(*plan, stop, outside.addresses(), {{.keepsOutside = true}});
    resultsOfGuess.emplace(std::move(outside));
    return result;
  }
  if (overlap.next) {
    runner.runTo(*plan, stop, outside.addresses(),
                 {{.keepsGenerator = !compiler.source().mayUseGenerator(), .keepsOutside = true}});
    const std::shared_ptr<void> launching = launcher.start(plan);
    planAhead(*overlap.next);
  }
  runner.runTo(*plan, stop, outside.addresses());
  return onDevice ? result : PlanRunner::readResult(*plan);
}

/// Sets the flags and the attributes that the model's own code would have set.
void PlannedEngine::applyEffectsOfForward(const Plan &plan) {
  const frontend::Captured &captured = plan.compiled.captured;
  if (captured.flagsAfterForward != captured.flags)
    captured.flagsAfterForward.apply();
  if (captured.assignments.empty())
    return;
  compiler.source().assign(captured.assignments);
  attributesChanged();
}

ForwardResult PlannedEngine::evaluate(const Inputs &inputs, Purpose purpose, bool onDevice) {
  interrupt();
  if (compiler.source().runsInEveryCall())
    return evaluateRecorded(inputs, purpose, onDevice);
  const PlanPtr plan = planFor(inputs, purpose);
  return finishEvaluation(launch(plan, inputs, runtime::kModel, Stop::End, onDevice, {}), plan, nullptr);
}

ForwardResult PlannedEngine::finishEvaluation(const c10::IValue &result, const PlanPtr &plan,
                                              RecordingPtr recording) {
  lastEvaluation = plan;
  return finishForward(ranks.share().isIdle() ? withoutRows(result, ranks.share()) : result, *plan,
                       std::move(recording));
}

/// A second batch has come for one update. The other plans have narrow gradients, or keep room for them.
void PlannedEngine::widenFor(const PlanPtr &plan) {
  runner.dropExecutors();
  cache.keepOnly(plan);
  if (!store.ranks() || !options.reduceInFp32) // Otherwise they are wide already.
    runtime::widenGradients(store, step.reached);
  wide = true;
  step.plan = plan;
}

ForwardResult PlannedEngine::forward(const Inputs &inputs, Purpose purpose, const Inputs *next) {
  if (compiler.source().runsInEveryCall())
    return forwardRecorded(inputs);
  interrupt();
  const PlanPtr plan = planFor(inputs, purpose);
  const Overlap overlap{.next = next && isWorthPlanningAhead(*next) ? next : nullptr};
  return finishForward(startRun(plan, inputs, purpose, overlap), *plan, nullptr);
}

std::unique_ptr<ForwardPass> PlannedEngine::repeat(const ForwardPass &pass, const Inputs &inputs,
                                                   const BackwardStart &start) {
  interrupt();
  const RecordingPtr &recording = static_cast<const Pass &>(pass).recording;
  const PlanPtr plan = planFor(inputs, Purpose::Loop, start, recording.get());
  return finishForward(startRun(plan, recording ? recording->inputs() : inputs, Purpose::Loop, {}), *plan,
                       recording)
      .pass;
}

c10::IValue PlannedEngine::startRun(const PlanPtr &plan, const Inputs &inputs, Purpose purpose,
                                    Overlap overlap) {
  const bool loops = purpose == Purpose::Loop;
  const bool differs = step.plan && step.reached != plan->updated;
  if (differs && !loops)
    throw NotPlannable("the batches of one accumulated step give gradients to different parameters");
  if (step.plan && !wide)
    widenFor(plan);
  if (differs)
    beforeOtherParameters();
  // Weights that forward writes to are saved first, and must have had their update by then.
  if (loops && plan->writesWeights)
    runner.runDeferredUpdate();
  // A run that may update fetches optimizer state, which is wasted on a batch that only accumulates.
  const bool updates = loops ? !wide || step.batches + 1 >= habits.batches : control->isLastBatch();
  const Stop stop = loops ? Stop::AfterForward : Stop::End;
  c10::IValue result;
  try {
    result = launch(plan, inputs, runtime::kModel | (updates ? runtime::kUpdate : 0), stop,
                    /*onDevice=*/loops, overlap);
  } catch (...) {
    if (!loops)
      abandonUpdate();
    throw;
  }
  run = Run{plan, stop, updates, control->leftOut};
  if (!loops && store.ranks())
    result = at::scalar_tensor(meanLoss(*store.ranks(), ranks.share(), result.toTensor().item<double>()),
                               c10::kDouble);
  return result;
}

ForwardResult PlannedEngine::finishForward(c10::IValue result, const Plan &plan, RecordingPtr recording) {
  applyEffectsOfForward(plan);
  auto pass = std::make_unique<Pass>();
  pass->differentiable = plan.compiled.captured.differentiable;
  pass->backwardWrites = plan.backwardWrites;
  pass->run = run ? ++runs : 0;
  pass->recording = std::move(recording);
  return {std::move(result), std::move(pass)};
}

bool PlannedEngine::canResume(const ForwardPass &given, const BackwardStart &start) const {
  const auto &pass = static_cast<const Pass &>(given);
  return run && run->stop == Stop::AfterForward && pass.run == runs &&
         serves(*run->plan, start, pass.recording.get()) && run->leftOut == control->leftOut;
}

std::vector<at::Tensor> PlannedEngine::backward(ForwardPass &pass, const std::vector<at::Tensor> &gradients) {
  std::vector<at::Tensor> ofInputs;
  if (run->stop == Stop::AfterForward)
    ofInputs = resumeBackward(gradients, static_cast<Pass &>(pass).recording);
  step.plan = run->plan;
  step.reached = step.plan->updated;
  ++step.batches;
  return ofInputs;
}

std::vector<at::Tensor> PlannedEngine::resumeBackward(const std::vector<at::Tensor> &gradients,
                                                      const RecordingPtr &recording) {
  const PlanPtr plan = run->plan;
  const frontend::Captured &captured = plan->compiled.captured;
  const double weight = ranks.share().weight;
  OutsideMemory outside(plan->compiled.planned, pool.device().where());
  for (size_t index = 0; index < captured.seeded.size(); ++index) {
    const at::Tensor &gradient = gradients[captured.seeded[index]];
    outside.addInput(captured.seeds[index], weight == 1 ? gradient : gradient.mul(weight));
  }
  std::vector<at::Tensor> ofInputs;
  ofInputs.reserve(captured.inputGradients.size());
  for (const std::optional<frontend::Port> &port : captured.inputGradients)
    ofInputs.push_back(port ? outside.addOutput(*port) : at::Tensor());
  std::vector<at::Tensor> kept;
  if (recording) {
    const std::vector<at::Tensor> values = recording->backwardInputs();
    for (const auto &[port, value] : llvm::zip(captured.backwardInputs, values))
      outside.addInput(port, value);
    for (const frontend::Port &port : captured.backwardOutputs)
      kept.push_back(outside.addOutput(port));
  }

  try {
    if (recording && captured.seeded.size() == 1)
      confirmEarlyBackward(gradients[captured.seeded.front()]);
    runner.writeControls(*plan);
    if (!plan->executor->hasStartedBackward())
      plan->executor->refresh(ir::kControlsName);
    startBackward(outside.addresses(), recording);
  } catch (...) {
    abandonUpdate();
    throw;
  }
  run->stop = Stop::AfterBackward;
  habits.backwardEnd = std::chrono::steady_clock::now();
  for (size_t index = 0; index < kept.size(); ++index)
    frontend::giveValue(recording->keptInBackward[index], kept[index]);
  habits.seeded = captured.seeded;
  habits.flagChanges = captured.backwardFlags.changesFrom(captured.flagsAfterForward);
  // As under DistributedDataParallel, an input gets the gradient of its own rank's loss.
  for (at::Tensor &gradient : ofInputs)
    if (gradient.defined() && weight != 1)
      gradient.div_(weight);
  return ofInputs;
}

/// Takes a run that has paused to its stop.
void PlannedEngine::queueRest() {
  launcher.stop();
  if (!run || !run->plan->executor || !run->plan->executor->isPaused())
    return;
  try {
    runner.runTo(*run->plan, run->stop);
  } catch (...) {
    if (run->stop == Stop::AfterBackward) {
      abandonUpdate();
      throw;
    }
    run.reset(); // The right plan fails again, if it is this guess.
  }
  resultsOfGuess.reset();
}

UpdateResult PlannedEngine::update() {
  queueRest();
  const PlanPtr plan = step.plan;
  const bool continues = run && run->stop != Stop::AfterForward && run->updates;
  if (!continues) {
    interrupt();
    runner.beginUpdate(plan, step.squares);
  }
  run.reset();
  spent.clear();
  step.plan.reset();
  habits.batches = std::exchange(step.batches, 0);
  if (plan->executor->isRunning()) {
    // The last backward pass has been counted, but may still be queued and about to fetch the controls.
    runner.writeControls(*plan, continues && habits.batches == 1);
    plan->executor->refresh(ir::kControlsName);
    plan->executor->refresh(ir::kSettingsName);
    runner.runTo(*plan, Stop::End);
  }
  return runner.finishUpdate(plan);
}

double PlannedEngine::gradientNorm() {
  queueRest();
  const bool isStopped = run && run->stop == Stop::AfterBackward;
  const double squares = isStopped ? run->plan->executor->sumOfSquares() : step.squares;
  return std::sqrt(ranks.sum(squares)) / control->controls().lossScale;
}

void PlannedEngine::interrupt() {
  endDirectCalls();
  queueRest();
  const std::optional<Run> ended = std::exchange(run, std::nullopt);
  if (ended && ended->stop == Stop::AfterBackward)
    step.squares = ended->plan->executor->endKeepingGradients(wide);
  if (!ended || ended->stop != Stop::AfterForward)
    return;
  if (ended->plan->executor->hasStartedBackward())
    earlyBackward.noteWaste();
  ended->plan->executor->abandon();
}

/// After a run that failed, and so has ended.
void PlannedEngine::abandonUpdate() {
  run.reset();
  discardGradients();
  control->abandonUpdate();
}

void PlannedEngine::discardGradients() {
  queueRest();
  spent.clear();
  step.plan.reset();
  step.batches = 0;
  if (run && run->stop == Stop::AfterBackward)
    std::exchange(run, std::nullopt)->plan->executor->abandon();
}

void PlannedEngine::settle() {
  ranks.requireWholeState();
  interrupt();
  runner.runDeferredUpdate();
  store.arrange(store.residents());
}

Report PlannedEngine::report() const {
  if (!bound)
    bound = passes::lowerBound(examplePlan().captured.graph, examplePlan().request);
  Report report = reportOf(examplePlan(), store.ranks());
  report.solverRuns = compiler.solverRuns();
  report.plansFromTemplates = compiler.plansFromTemplates();
  report.directCalls = directCalls;
  report.peakBytes = runner.peak().count;
  report.lowerBoundSeconds = bound->time.count();
  report.boundBy = bound->resource;
  return report;
}

} // namespace memopt::engine
