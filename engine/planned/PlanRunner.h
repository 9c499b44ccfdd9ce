/// \file
/// Takes plans to their executors: it arranges the store for one plan at a time, hands over inputs, settings
/// and results, and runs updates that a plan has deferred.
#pragma once

#include "engine/Engine.h"
#include "engine/sharded/RankSync.h"

namespace memopt::engine {

using compiler::Plan;
using compiler::PlanPtr;

class PlanRunner {
public:
  /// All three must outlive the runner.
  PlanRunner(ModelContext &model, const compiler::PlanCache &cache, RankSync &ranks)
      : model(model), cache(cache), ranks(ranks) {}

  /// Gives `plan` an executor, and the store the arena and the residents that it needs.
  void activate(const PlanPtr &plan);
  /// Gives `plan` its executor while another plan is running, unless that would move anything.
  void prepare(const PlanPtr &plan);
  void dropExecutors();

  /// The profiler or a direct call is about to use the arena.
  void lendArena() {
    inArena.reset();
    model.store.carried.clear();
  }

  /// Starts a run of the active `plan`, which also makes the updates that its last run deferred. Inputs go
  /// to their homes, unless they are `outside`.
  void begin(Plan &plan, const Inputs &inputs, runtime::Parts parts,
             const runtime::Executor::Outside &outside);
  /// Ends a run that has started its backward pass early, and takes another to the end of its forward pass.
  void repeatForward(Plan &plan, runtime::Parts parts);
  /// Starts a run of the update alone. `squares` is the squared norm of the gradients in the store.
  void beginUpdate(const PlanPtr &plan, double squares);
  void runTo(Plan &plan, runtime::Stop stop, const runtime::Executor::Outside &outside = {},
             std::optional<runtime::Executor::Pause> pause = {});

  /// `firstBatch` overrules the update control.
  void writeControls(const Plan &plan, std::optional<bool> firstBatch = std::nullopt) const;

  /// These two follow a run that has ended.
  static c10::IValue readResult(const Plan &plan);
  UpdateResult finishUpdate(const PlanPtr &plan);

  /// The plan whose deferred updates have not run yet, or null.
  const PlanPtr &owesUpdate() const { return pending; }
  void runDeferredUpdate(runtime::Stop stop = runtime::Stop::End);

  /// The end of the highest arena range that has been used, with the caches that were on the device then.
  Bytes peak() const { return highest; }
  void notePeak(Bytes used) { highest = std::max(highest, used + model.pool.caches().onDevice()); }

  void traceNextRun() { tracing = true; }
  /// The last traced run beside its prediction or, if there is none, the example's prediction.
  std::string timeline() const;

private:
  bool hasRoomAsItIs(const Compiled &plan) const;
  void makeRoom(const Compiled &plan);
  void makeExecutor(const PlanPtr &plan);

  ModelContext &model;
  const compiler::PlanCache &cache;
  RankSync &ranks;
  std::vector<std::weak_ptr<Plan>> active; ///< The plans that have an executor.
  PlanPtr pending;
  GradientStats pendingStats;
  std::weak_ptr<Plan> inArena; ///< The plan whose resident constants are in place.
  Bytes highest;
  bool tracing = false;
  std::optional<std::vector<ir::Span>> spans; ///< Of the run that is being traced.
  std::string measuredTimeline;
};

} // namespace memopt::engine
