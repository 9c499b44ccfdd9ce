/// \file
/// Runs a model from plans: one for each layout of inputs, solved or fitted into a larger one, all on one
/// store.
///
/// A training plan is one run through forward, backward and update. For the caller's own loop the run stops
/// after each pass and waits. Whatever else needs the store ends it there: a forward pass is then lost, and
/// gradients go to their homes.
///
/// A model that runs in every call is recorded first, and the recording selects the plan. Those methods are
/// in RecordedCalls.cpp, and those for direct calls in DirectCalls.cpp.
#pragma once

#include "engine/planned/DirectRun.h"
#include "engine/planned/EarlyBackward.h"
#include "engine/planned/Launcher.h"
#include "engine/planned/OutsideMemory.h"
#include "engine/planned/PlanRunner.h"
#include "engine/planned/Speculation.h"

namespace memopt::engine {

/// What a planned call, and the direct ones like it since, tell of the next.
struct Precedent {
  std::vector<std::string> chunks;    ///< The weights that it reads, in order.
  std::vector<int64_t> inputElements; ///< The most that each has had, caches aside.
  Bytes memory;                       ///< That much was enough.
  bool isSpent = false;               ///< A call has proved it wrong.
};

/// Any method that captures may throw `NotPlannable`, which leaves the model as it was.
class PlannedEngine final : public Engine {
public:
  PlannedEngine(ModelContext &model, const Inputs &example, Purpose purpose);

  ForwardResult evaluate(const Inputs &inputs, Purpose purpose, bool onDevice) override;
  ForwardResult forward(const Inputs &inputs, Purpose purpose, const Inputs *next) override;
  std::unique_ptr<ForwardPass> repeat(const ForwardPass &pass, const Inputs &inputs,
                                      const BackwardStart &start) override;
  c10::IValue computeDeferred(const ForwardPass &pass, const Inputs &inputs) override;
  void prepareBackward(ForwardPass &pass, const BackwardStart &start) override;
  bool canResume(const ForwardPass &pass, const BackwardStart &start) const override;
  std::vector<at::Tensor> backward(ForwardPass &pass, const std::vector<at::Tensor> &gradients) override;
  UpdateResult update() override;
  void discardGradients() override;
  double gradientNorm() override;
  void settle() override;
  bool hasWideGradients() const override { return wide; }
  void attributesChanged() override { cache.markAllStale(); }
  std::vector<int32_t> parametersWithGradients() const override { return step.reached; }
  Report report() const override;

  /// Settles, and forgets every plan, so that the store's layout may change.
  void dropPlans();

  /// For the last evaluation, which had those inputs. Empty if it did more than compute.
  std::optional<Precedent> precedent(llvm::ArrayRef<at::Tensor> inputs) const;
  /// Runs `work` in a `DirectRun`, or returns false if the call may be too large, or a weight is out of
  /// reach.
  bool callDirectly(Precedent &precedent, llvm::ArrayRef<at::Tensor> inputs, std::vector<at::Tensor> caches,
                    llvm::function_ref<void()> work, frontend::NamedTensors &written);

  const Compiled &examplePlan() const { return cache.example()->compiled; }
  void traceNextStep() { runner.traceNextRun(); }
  std::string timeline() const { return runner.timeline(); }

private:
  using RecordingPtr = std::shared_ptr<frontend::Recording>;

  struct Pass final : ForwardPass {
    bool reads(llvm::ArrayRef<size_t> tensors) const override {
      return !recording || recording->reads(tensors);
    }

    int64_t run = 0;        ///< Its number in `runs`, or 0 if its plan had no backward pass.
    RecordingPtr recording; ///< As in `RecordedCall`. Null unless the model runs in every call.
  };

  /// The run of the last forward pass, while the engine has done nothing else.
  struct Run {
    PlanPtr plan;
    runtime::Stop stop;        ///< How far it has come.
    bool updates;              ///< It includes the update.
    frontend::Indices leftOut; ///< As it was when the plan was chosen.
  };

  /// What the caller's thread does while the launcher queues a run, if anything.
  struct Overlap {
    const Inputs *next = nullptr; ///< It plans this batch. The run goes to its end.
    bool records = false;         ///< It records the call. The run is a guess, and is left paused.
  };

  /// A call of a model that runs in every call.
  struct RecordedCall {
    RecordingPtr recording;            ///< Null for an evaluation that leaves no result for later.
    Inputs inputs;                     ///< The caller's, and those from outside.
    PlanPtr plan;                      ///< As from `planFor`.
    std::optional<c10::IValue> result; ///< Set if the plan was guessed, and so has run.
  };

  /// The batches of the coming update.
  struct StepState {
    PlanPtr plan;                 ///< The last one's, which can apply their gradients. Null if there is none.
    std::vector<int32_t> reached; ///< The parameters that have a gradient.
    double squares = 0;           ///< The gradients' squared norm, once their run has been interrupted.
    int batches = 0;
  };

  /// What the caller's loop did last time, which is the best guess for the next.
  struct Habits {
    int batches = 1; ///< Per update.
    frontend::Indices seeded;
    runtime::FlagChanges flagChanges; ///< Between forward and backward.
    Seconds recording{0};             ///< How long its model took to record.
    Seconds betweenCalls{0};          ///< From `backwardEnd` to the next forward pass.
    std::chrono::steady_clock::time_point backwardEnd;
  };

  StepKind kindToPlan(Purpose purpose) const;
  static bool serves(const Plan &plan, const BackwardStart &start, const frontend::Recording *recording);
  PlanPtr planFor(const Inputs &inputs, Purpose purpose, const std::optional<BackwardStart> &start = {},
                  frontend::Recording *recording = nullptr);
  PlanPtr findOrCompile(const Inputs &inputs, Purpose purpose, const std::optional<BackwardStart> &start,
                        frontend::Recording *recording);
  void makeRoomOnHost();
  bool isWorthPlanningAhead(const Inputs &next);
  void planAhead(const Inputs &next);
  c10::IValue startRun(const PlanPtr &plan, const Inputs &inputs, Purpose purpose, Overlap overlap);
  ForwardResult finishEvaluation(const c10::IValue &result, const PlanPtr &plan, RecordingPtr recording);
  ForwardResult finishForward(c10::IValue result, const Plan &plan, RecordingPtr recording);

  ForwardResult forwardRecorded(const Inputs &inputs);
  ForwardResult evaluateRecorded(const Inputs &inputs, Purpose purpose, bool onDevice);
  RecordedCall recordBesideGuess(const Inputs &inputs, Purpose purpose, bool onDevice);
  c10::IValue startGuess(const Speculation::Guess &guess, Inputs inputs, Purpose purpose);
  bool mayRunAhead() const;
  bool mayUseLauncher() const {
    return mayRunAhead() && !cache.hasSeenFlagsSet() && !launcher.hasMetOtherFlags();
  }
  void startDeferredUpdate();
  RecordingPtr recordForward(const Inputs &inputs, const Inputs &values, Purpose purpose);
  void recordBackward(frontend::Recording &recording, const StepKind &kind);
  std::optional<Speculation::Guess> guessFor(const Speculation::Call &call, Purpose purpose);

  Bytes roomForWeights(Bytes forHeap) const;
  void evictResidentsBeyond(Bytes end);
  void startDirectCalls(const Precedent &precedent, Bytes forHeap);
  void endDirectCalls();

  void prepareToCompile();
  c10::IValue launch(const PlanPtr &plan, const Inputs &inputs, runtime::Parts parts, runtime::Stop stop,
                     bool onDevice, Overlap overlap);
  std::vector<at::Tensor> resumeBackward(const std::vector<at::Tensor> &gradients,
                                         const RecordingPtr &recording);
  void applyEffectsOfForward(const Plan &plan);
  void widenFor(const PlanPtr &plan);
  bool mayStartBackwardEarly(const Plan &plan) const;
  void confirmEarlyBackward(const at::Tensor &gradient);
  void startBackward(const runtime::Executor::Outside &outside, const RecordingPtr &recording);
  std::shared_ptr<void> goOnWithBackward();
  void queueRest();
  void interrupt();
  void abandonUpdate();

  ModelContext &context;
  std::optional<OutsideMemory> resultsOfGuess; ///< While its run is paused.
  compiler::PlanCache cache;
  RankSync ranks;
  PlanRunner runner;
  Launcher launcher;
  Speculation speculation;
  EarlyBackward earlyBackward;
  std::optional<Run> run;
  int64_t runs = 0;     ///< Numbers the forward passes.
  int64_t variants = 0; ///< The recordings that have differed from an earlier one of their shape.
  StepState step;
  /// Recordings of the coming update's batches. Freeing one takes a tenth of a batch's time, so it waits for
  /// the last backward pass, when the caller's thread has nothing else to do.
  std::vector<RecordingPtr> spent;
  Habits habits;
  std::weak_ptr<Plan> lastEvaluation;
  std::unique_ptr<DirectRun> direct; ///< Set while direct calls have the arena.
  int64_t directCalls = 0;
  bool allowsDirectCalls = true;
  bool wide = options.accumulate > 1;
  bool lacksResidents = false; ///< The next training plan is to choose them, as the first one did.
  mutable std::optional<passes::LowerBound> bound; ///< Of the example's plan.
};

} // namespace memopt::engine
