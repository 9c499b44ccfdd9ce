/// \file
/// What the planned engine does together with the other ranks of a sharded model. Without ranks, each method
/// does just this process's own work.
#pragma once

#include "compiler/PlanCache.h"
#include "engine/ModelContext.h"
#include "engine/sharded/RankShare.h"

namespace memopt::engine {

/// What a rank is doing, for the message if another does something else.
const char *topicOf(Purpose purpose);

class RankSync {
public:
  explicit RankSync(ModelContext &model) : model(model), ranks(model.store.ranks()) {}

  /// This rank's part in the batch under way.
  const RankShare &share() const { return current; }

  /// Compares the ranks' batches, and makes equal what the last training pass wrote to their state.
  /// `finishUpdate` must run any deferred update.
  void beginBatch(const Inputs &inputs, Purpose purpose, const std::string &planKey,
                  llvm::function_ref<void()> finishUpdate);

  /// The batch will run from `plan`.
  void notePlan(const compiler::PlanPtr &plan, bool trains);

  /// Compiles on all ranks, with one order of collectives. See `Compiler::compile`.
  Compiled compile(const Inputs &inputs, const StepKind &kind, const std::function<void()> &freeArena,
                   bool afresh, const frontend::Recording *recording);

  /// Runs `work`, which records a pass and returns its key. That then becomes the keys of all ranks.
  void record(const char *topic, llvm::function_ref<std::string &()> work);

  /// Over all ranks, of their squared gradient norms.
  double sum(double own) const;

  /// Whether `own` is true on some rank.
  bool any(bool own) const;

  /// Runs `work`, which has collectives. If it fails on one rank, the model is of no further use on any.
  void run(llvm::function_ref<void()> work);
  void requireWholeState() const;

private:
  ModelContext &model;
  Ranks *ranks;
  RankShare current;
  compiler::PlanPtr lastTrained; ///< Set while the ranks' module buffers may differ.
  bool isExample = true;         ///< The batch is only planned for.
  bool spoiled = false;          ///< A rank failed in mid-run, and the others went on without its part.
};

} // namespace memopt::engine
