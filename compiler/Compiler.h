/// \file
/// From a model and a batch to a verified plan: capture, rewrite, chunk, solve. Throws `Failure`, or
/// `BudgetError` where the device budget is at fault. NewShapes.cpp has the methods that use the ladder, and
/// Sweep.cpp those of a sweep.
#pragma once

#include "compiler/Ladder.h"
#include "compiler/Progress.h"
#include "compiler/Search.h"
#include "compiler/Template.h"
#include "frontend/capture/Recording.h"

namespace memopt::compiler {

class Rewriter;
struct BudgetSweep;
struct Variant;

class Compiler {
public:
  /// `options` are resolved. They and `store` must outlive the compiler. Registers the model's state. With
  /// `absentGpu`, the store is on the CPU, and only `sweep` may be called.
  Compiler(std::unique_ptr<frontend::Source> source, const Options &options, runtime::Store &store,
           std::optional<GpuSpec> absentGpu = {});

  /// Plans the step in up to `points` budgets, none above the pool's, and keeps no plan.
  BudgetSweep sweep(const Inputs &inputs, const StepKind &kind, int points);

  /// Captures the step, and fits it into an earlier plan if one has room for it. Otherwise, or if `afresh`,
  /// the solver plans it. The first call lays out the chunks. With a `recording`, that is the captured step.
  ///
  /// A plan may be running meanwhile. `freeArena` is called before a call is profiled, which happens in the
  /// part of the arena that no resident holds, and must leave the lanes idle.
  Compiled compile(const Inputs &inputs, const StepKind &kind, const std::function<void()> &freeArena,
                   bool afresh = false, const frontend::Recording *recording = nullptr);

  /// These record a pass of a model that runs in every call.
  std::shared_ptr<frontend::Recording> recordForward(const Inputs &inputs, const Inputs &values,
                                                     const StepKind &kind,
                                                     const std::function<void()> &freeArena);
  void recordBackward(frontend::Recording &recording, const StepKind &kind,
                      const std::function<void()> &freeArena);

  /// A plan for a recording's shape that needs neither its backward pass nor the passes, if a template has
  /// one. `freeArena` is as above.
  std::optional<Compiled> fromTemplate(const frontend::Recording &recording, const StepKind &kind,
                                       const std::function<void()> &freeArena);

  /// The same for a model that does not run in every call, while a plan is running. Throws `Failure` where it
  /// would need the arena or the passes.
  Compiled fromTemplate(const Inputs &inputs, const StepKind &kind);
  bool hasTemplates() const { return !templates.empty(); }

  /// The first batch is no example, and so is unlikely to be the largest.
  void expectLargerBatches() { lacksLargest = true; }

  /// No later step will be fitted into an earlier plan.
  void forgetPlans() {
    ladder.dropPlans();
    templates.clear();
  }

  bool hasRoomForPlan() const;
  /// Frees host memory, at the cost of solving some shapes again.
  void forgetOldPlans();

  bool carriesWeights() const { return !carryOffsets.empty(); }

  /// How often the solver has searched for a plan.
  int64_t solverRuns() const { return searches; }
  int64_t plansFromTemplates() const { return instances; }

  /// Gives the store a layout, in the order of the model's tensors, if no capture has.
  void layOutAsDeclared();

  /// Gives what of the state the host has no room for, beside that step, its home on the disk.
  void moveExcessToDisk(const ir::Graph &step);

  /// The same for about `size` more. No earlier plan may run the model afterwards, nor
  /// its update unless `frozenOnly`. Returns whether anything has moved.
  bool moveToDisk(Bytes size, bool frozenOnly);

  /// Empties the store and starts again, from what `tensors()` gave at first.
  void restart(std::vector<frontend::ModelTensor> tensors);

  std::optional<Bytes> hostRoom();

  /// Lays the store out, and returns the host memory left once it holds all state and
  /// `more` besides.
  std::optional<Bytes> prepareForPaging(Bytes more = {});

  /// Whether it is still open which weights have a working copy. The first capture settles that.
  bool hasProvisionalTypes() const { return provisional; }

  /// Settles it by what a provisional run in paged mode did, and empties the store of that run's state.
  void settleTypes(const frontend::WeightUses &uses);

  [[noreturn]] void refuseBudget(const passes::Footprint &footprint) const;

  frontend::Source &source() const { return *model; }
  const Machine &rates() const { return machine; }
  const std::vector<frontend::ModelTensor> &tensors() const { return state; }

  /// By how much the host is short of what `plan` needs, now that key-value caches may have taken some of it.
  Bytes hostShortfallOf(const Compiled &plan);

private:
  /// The part of the host's overhead that the constants of fitted plans may take.
  static constexpr Bytes kRoomForConstants{mib(32)};

  /// The step's largest call exceeds the budget.
  struct TooLarge {
    passes::Footprint footprint;
  };

  frontend::Captured capture(const Inputs &inputs, frontend::StepOptions how);
  Bytes wholeRoom() const { return std::max(planningBudget, pool.arenaLimit()); }
  Bytes roomBesideResidents() const;
  void lendScratch();
  void record(const std::function<void()> &freeArena, llvm::function_ref<void()> work);
  bool keepInFp32(const frontend::WeightUses &uses);
  void dropSources();
  passes::Footprint footprintOfAllUses(const Inputs &inputs, const StepKind &kind, passes::Footprint own,
                                       const frontend::Recording *recording);
  /// The device must be active.
  frontend::Captured captureStep(const Inputs &inputs, const StepKind &kind);
  /// That of the arena, if it lies in the host's memory.
  Bytes arenaOnHost(Bytes needed) const;
  /// By how much `state` exceeds the host's room beside that step, with nothing resident.
  Bytes excessOnHost(const ir::Graph &step, Bytes state);
  ir::ChunkLayout withExcessOnDisk(ir::ChunkLayout layout, const ir::Graph &step);
  void chooseTablesAtHome(const ir::Graph &step);
  Compiled solveMovingToDisk(Rung rung);
  passes::PlanRequest requestFor(const Compiled &compiled, const StepKind &kind);
  std::optional<Bytes> hostBudgetFor(const ir::Graph &step, Bytes arena);
  std::string describeShortage(const passes::Footprint &footprint) const;
  bool restore(Compiled &compiled) const;
  Rewriter rewriterFor(frontend::Captured captured, const StepKind &kind, double headroom = 1);
  std::vector<Compiled> candidatesFor(const Rung &rung, Rewriter &rewriter,
                                      llvm::ArrayRef<const Variant *> variants);
  Compiled solve(Rung rung);
  std::optional<Compiled> fit(const frontend::Captured &captured, const StepKind &kind,
                              const Ladder::Match &match);
  std::optional<Compiled> fitInto(const Compiled &solved, Lowered &step);
  std::optional<Compiled> fitLowered(Lowered &step, Rung &rung);
  std::optional<Compiled> instantiate(const frontend::StepSoFar &forward, const StepKind &kind);
  void allowForUnevenWorkspaces(ir::Graph &logical, const Compiled &plan) const;
  void noteNewShape(bool isFromTemplate, bool mayInterrupt = true);
  std::optional<Compiled> fitIntoLadder(const frontend::Captured &captured, const StepKind &kind);
  std::optional<Compiled> extendLadder(frontend::Captured &captured, const StepKind &kind);

  std::unique_ptr<frontend::Source> model;
  const Options &options;
  runtime::Store &store;
  runtime::MemoryPool &pool;
  std::vector<frontend::ModelTensor> state;
  Bytes planningBudget; ///< The pool's limit, unless the plan is for another machine.
  Bytes roomForPlans;   ///< On the host.
  Machine machine;
  std::optional<frontend::Profiler> profiler;
  std::atomic<int64_t> searches = 0;
  Progress progress{options.progress};
  Ladder ladder;
  Templates templates;
  ir::CarryOffsets carryOffsets; ///< Of the plan that has chosen the residents. Later plans share both.
  int64_t instances = 0;
  frontend::AsGiven asGiven; ///< What recordings have needed so far, so that the model seldom runs twice.
  Bytes smallestBatch{INT64_MAX}; ///< Of those that were captured for training.
  bool lacksLargest = false;
  bool isFirst = true;
  bool provisional = false;
};

} // namespace memopt::compiler
