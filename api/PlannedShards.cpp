/// \file
/// What the planned engine does together with the other ranks of a sharded model.

#include "api/Agreement.h"
#include "api/PlannedEngine.h"

namespace memopt::api {

void PlannedEngine::beginBatch(const Inputs &inputs, Purpose purpose, const std::string &key) {
  Ranks *const ranks = store.ranks();
  if (!ranks)
    return;
  requireWholeState();
  if (ranks->isSimulated() && !plans.empty())
    throw Failure("simulated ranks can plan a model, but not run it", "use joinRanks or useProcessGroup");
  const bool trains = purpose == Purpose::Train || purpose == Purpose::Loop;
  share = shareBatch(*ranks, trains ? "training on a batch" : "evaluating a batch", inputs, key);
  if (purpose == Purpose::Loop && share.someAreIdle)
    throw Failure("a rank has no rows of this batch, so it has no loss to start backward from",
                  "drop batches with fewer rows than there are ranks, or train with step");
  if (lastTrained) {
    // The ranks' plans may defer different updates, so one that came after the copy would be lost or doubled.
    if (lastTrained->writesWeights)
      flush();
    shareBuffers(store, lastTrained->compiled.planned, /*evaluates=*/!trains);
  }
  if (!trains)
    lastTrained.reset();
}

Compiled PlannedEngine::compileFor(const Inputs &inputs, const StepKind &kind, const Compiled *old) {
  const auto compile = [&](const StepKind &agreed, bool afresh) {
    return old && !afresh ? planner.refresh(*old, inputs, agreed) : planner.compile(inputs, agreed);
  };
  return store.ranks() ? compileTogether(store, share.leader, kind, compile) : compile(kind, false);
}

void PlannedEngine::runWithOthers(llvm::function_ref<void()> run) {
  if (!store.ranks())
    return run();
  spoiled = true;
  together(store.ranks(), "running a batch", run);
  spoiled = false;
}

void PlannedEngine::requireWholeState() const {
  if (spoiled)
    throw Failure("a rank failed in the middle of a step, so the ranks' shards no longer belong together",
                  "start all ranks again from the last checkpoint");
}

} // namespace memopt::api
