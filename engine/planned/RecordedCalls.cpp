/// \file
/// What the planned engine does for a model that runs in every call.

#include "engine/planned/PlannedEngine.h"

#include "runtime/Tensors.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>

namespace memopt::engine {
namespace {

/// More would take longer to free than a backward pass does to run.
constexpr size_t kMostSpent = 7;

/// Whether it can be kept without keeping the caller's objects, or much of the caller's memory.
bool holdsLittle(const frontend::Recording &recording) {
  constexpr size_t kLittle = 1 << 20;
  return !recording.backwardHasUserCode() &&
         llvm::all_of(runtime::tensorsIn(recording.inputs()), [](const at::Tensor &input) {
           return !input.defined() || (!input.requires_grad() && input.storage().nbytes() <= kLittle);
         });
}

bool defersResults(const Plan &plan) {
  return llvm::any_of(plan.compiled.captured.outputs,
                      [](const frontend::Port &port) { return port.buffer.empty(); });
}

} // namespace

PlannedEngine::RecordingPtr PlannedEngine::recordForward(const Inputs &inputs, const Inputs &values,
                                                         Purpose purpose) {
  RecordingPtr recording;
  ranks.record(topicOf(purpose), [&]() -> std::string & {
    recording = compiler.recordForward(inputs, values, kindFor(purpose), [this] { prepareToCompile(); });
    return recording->forwardKey;
  });
  return recording;
}

void PlannedEngine::recordBackward(frontend::Recording &recording, const StepKind &kind) {
  ranks.record("recording backward", [&]() -> std::string & {
    compiler.recordBackward(recording, kind, [this] { prepareToCompile(); });
    return recording.backwardKey;
  });
}

std::optional<Speculation::Guess> PlannedEngine::guessFor(const Speculation::Call &call, Purpose purpose) {
  std::optional<Speculation::Guess> guess = speculation.guess(call);
  if (!guess || !cache.find(call.key, [&](const Plan &plan) { return &plan == guess->plan.get(); }))
    return std::nullopt;
  if (purpose != Purpose::Loop) // Its run waits for the device, so only the launcher can overlap it.
    return mayUseLauncher() ? guess : std::nullopt;
  const bool movesGradients = step.plan && (!wide || step.reached != guess->plan->updated);
  return movesGradients ? std::nullopt : guess;
}

c10::IValue PlannedEngine::startGuess(const Speculation::Guess &guess, Inputs inputs, Purpose purpose) {
  llvm::append_range(inputs, guess.outsideInputs);
  const Overlap overlap{.records = mayUseLauncher()};
  if (purpose != Purpose::Loop) {
    c10::IValue result =
        launch(guess.plan, inputs, runtime::kModel, runtime::Stop::End, /*onDevice=*/true, overlap);
    run = Run{guess.plan, runtime::Stop::End};
    return result;
  }
  c10::IValue result = startRun(guess.plan, inputs, purpose, overlap);
  if (mayStartBackwardEarly(*guess.plan))
    if (const auto seed = earlyBackward.guess(*guess.plan, control->controls()))
      guess.plan->executor->allowEarlyBackward(*seed);
  return result;
}

/// It pays where the device may finish the forward pass before the recording ends, whose time varies.
bool PlannedEngine::mayStartBackwardEarly(const Plan &plan) const {
  return mayUseLauncher() && !step.plan && habits.recording * 2 > plan.forwardTime;
}

void PlannedEngine::confirmEarlyBackward(const at::Tensor &gradient) {
  Plan &plan = *run->plan;
  const bool hasStarted = plan.executor->hasStartedBackward();
  if (!hasStarted && (plan.uses == 0 || !mayStartBackwardEarly(plan)))
    return;
  if (!earlyBackward.confirm(gradient, control->controls(), hasStarted) && hasStarted)
    runner.repeatForward(plan, runtime::kModel | (run->updates ? runtime::kUpdate : 0));
}

/// The CPU backend computes on this thread, so only its tests have something to gain.
bool PlannedEngine::mayRunAhead() const {
  return !store.ranks() && (!pool.device().where().is_cpu() || runtime::isUnderStress());
}

/// The update can overlap either the recording or the forward pass, and takes the longer of them.
void PlannedEngine::startDeferredUpdate() {
  const PlanPtr plan = runner.owesUpdate();
  if (!plan || run || !mayRunAhead() || plan->forwardTime > habits.recording ||
      !runtime::canStopAfterForward(plan->compiled.planned))
    return;
  runner.runDeferredUpdate(runtime::Stop::AfterForward);
  run = Run{plan, runtime::Stop::AfterForward};
  ++runs;
}

/// A new shape is likely to be followed by another, so its backward pass pauses if it only accumulates.
void PlannedEngine::startBackward(const runtime::Executor::Outside &outside, const RecordingPtr &recording) {
  constexpr runtime::Stop kStop = runtime::Stop::AfterBackward;
  Plan &plan = *run->plan;
  const bool mayPause = recording && plan.uses == 0 && mayUseLauncher() && !plan.backwardWrites;
  if (mayPause && !run->updates) {
    // The device needs work until the next call, unless it would catch up during that anyway.
    const Seconds ahead =
        std::min(habits.betweenCalls - plan.forwardTime, plan.backwardTime - habits.recording);
    runner.runTo(plan, kStop, outside, {{.after = ahead}});
    if (spent.size() < kMostSpent && holdsLittle(*recording))
      spent.push_back(recording);
    return;
  }
  if (mayPause && !spent.empty()) {
    runner.runTo(plan, kStop, outside, runtime::Executor::Pause{});
    const std::shared_ptr<void> launching = launcher.start(run->plan);
    spent.clear();
  }
  runner.runTo(plan, kStop, outside);
}

/// The launcher runs only within a call of the model. Between calls, the caller may change backend flags for
/// good.
std::shared_ptr<void> PlannedEngine::goOnWithBackward() {
  if (!run || run->stop != runtime::Stop::AfterBackward)
    return nullptr;
  habits.betweenCalls = std::chrono::steady_clock::now() - habits.backwardEnd;
  return run->plan->executor->isPaused() ? launcher.start(run->plan) : nullptr;
}

PlannedEngine::RecordedCall PlannedEngine::recordBesideGuess(const Inputs &inputs, Purpose purpose,
                                                             bool onDevice) {
  std::shared_ptr<void> launching = goOnWithBackward();
  const c10::Device device = pool.device().where();
  std::optional<Speculation::Call> call;
  if (mayRunAhead() && onDevice)
    call = speculation.describe(cache.keyOf(inputs, purpose, kindToPlan(purpose), compiler.source()), inputs);
  const std::optional<Speculation::Guess> guess = call ? guessFor(*call, purpose) : std::nullopt;

  // Without a guess, the device goes on with the last backward pass while the model is recorded.
  if (guess || store.ranks())
    interrupt();
  else if (purpose == Purpose::Loop)
    startDeferredUpdate();

  RecordedCall made;
  const at::Tensor ofDevice = runtime::randomState(device), ofHost = runtime::randomState(c10::kCPU);
  bool isRight = false;
  const auto undo = llvm::make_scope_exit([&] {
    if (!guess || isRight)
      return;
    runtime::setRandomState(device, ofDevice);
    runtime::setRandomState(c10::kCPU, ofHost);
  });
  if (guess) {
    try {
      launching.reset();
      made.result = startGuess(*guess, inputs, purpose);
      if (run->plan->executor->isPaused())
        launching = launcher.start(run->plan);
    } catch (const std::exception &) { // NOLINT(bugprone-empty-catch): if it is right, it fails again.
    }
    ++runs; // No earlier pass may take this run for its own.
  }
  const auto start = std::chrono::steady_clock::now();
  made.recording = recordForward(inputs, call ? call->values : inputs, purpose);
  if (purpose == Purpose::Loop)
    habits.recording = std::chrono::steady_clock::now() - start;
  made.plan = planFor(inputs, purpose, std::nullopt, made.recording.get());
  made.inputs = made.recording->inputs();
  std::vector<at::Tensor> outsideInputs = made.recording->outsideInputs();
  // Freeing it takes milliseconds, which a guessed run can still hide.
  if (purpose != Purpose::Loop && !defersResults(*made.plan))
    made.recording.reset();
  queueRest();
  isRight = guess && run && made.plan == run->plan && guess->isRight(outsideInputs);
  if (!isRight) {
    interrupt();
    made.result.reset();
  }
  if (call && made.plan)
    speculation.learn(*call, made.plan, std::move(outsideInputs));
  return made;
}

ForwardResult PlannedEngine::forwardRecorded(const Inputs &inputs) {
  endDirectCalls();
  auto [recording, all, plan, result] = recordBesideGuess(inputs, Purpose::Loop, /*onDevice=*/true);
  if (!plan) {
    // Code in backward must not run early, so that pass is planned when it comes, and repeats this one.
    plan = planFor(inputs, Purpose::Forward, std::nullopt, recording.get());
    result = launch(plan, all, runtime::kModel, runtime::Stop::End, /*onDevice=*/true, {});
  } else if (!result) {
    result = startRun(plan, all, Purpose::Loop, {});
  }
  return finishForward(std::move(*result), *plan, std::move(recording));
}

ForwardResult PlannedEngine::evaluateRecorded(const Inputs &inputs, Purpose purpose, bool onDevice) {
  auto [recording, all, plan, result] = [&] {
    // A guess reads the caller's inputs where they are, so it must end even if the model raises.
    const auto endGuess = llvm::make_scope_exit([this] {
      queueRest();
      run.reset();
    });
    return recordBesideGuess(inputs, purpose, onDevice);
  }();
  if (!result)
    result = launch(plan, all, runtime::kModel, runtime::Stop::End, onDevice, {});
  return finishEvaluation(*result, plan, std::move(recording));
}

c10::IValue PlannedEngine::computeDeferred(const ForwardPass &pass, const Inputs &inputs) {
  interrupt();
  frontend::Recording &recording = *static_cast<const Pass &>(pass).recording;
  recording.selectDeferred(true);
  const auto goBack = llvm::make_scope_exit([&] { recording.selectDeferred(false); });
  const PlanPtr plan = planFor(inputs, Purpose::Forward, std::nullopt, &recording);
  return launch(plan, recording.inputs(), runtime::kModel, runtime::Stop::End, /*onDevice=*/true, {});
}

void PlannedEngine::prepareBackward(ForwardPass &pass, const BackwardStart &start) {
  const RecordingPtr &recording = static_cast<Pass &>(pass).recording;
  if (!recording)
    return;
  recording->findLateHooks();
  if (!ranks.any(recording->backwardHasUserCode() || !canResume(pass, start) ||
                 run->plan->compiled.captured.backwardMayDiffer || run->plan->compiled.guessesBackward))
    return;
  StepKind kind = kindFor(Purpose::Loop);
  kind.how.seeded = start.seeded;
  kind.how.backwardFlags = start.flags;
  recording->setGradients(start.gradients, ranks.share().weight);
  recordBackward(*recording, kind);
  // Profiling has ended the run on the ranks that needed it, and they must all repeat it or none.
  if (ranks.any(!run))
    interrupt();
  if (canResume(pass, start))
    run->plan->compiled.guessesBackward = false;
}

} // namespace memopt::engine
