/// \file
/// What stands behind a `Model`: its state, the engine that runs it, and the change from plans to paged mode.
#pragma once

#include "engine/Fork.h"
#include "engine/TrainingLoop.h"
#include "engine/planned/PlannedEngine.h"
#include "engine/state/FileWeights.h"
#include "engine/state/TensorNames.h"

namespace memopt::engine {

/// Everything here throws `Failure` or `BudgetError`.
class Session : public ModelContext {
public:
  Session(std::unique_ptr<frontend::Source> source, const std::optional<Inputs> &example,
          const Options &given);

  /// Comes first in each call of the model. Without an example, the first call takes its place.
  void beginCall(const Inputs &inputs, Purpose purpose);

  /// Makes frozen parameters trained. That changes how the state is stored, so the next call plans anew.
  void unfreeze(const std::vector<std::string> &names);

  /// Autograd's nodes refer to the loop, and may outlive the model.
  TrainingLoop &loop() const { return *trainingLoop; }
  Engine &engine() const { return *current; }
  const TensorNames &names() const { return *tensorNames; }

  /// Without gradients. The result is on the host.
  c10::IValue evaluate(const Inputs &inputs);

  /// Runs `work`, and again in paged mode if the model turns out not to be plannable.
  void withFallback(const Inputs &inputs, Purpose purpose, llvm::function_ref<void()> work);

  /// Readies the engine for the caller's own loop, which may sum the gradients of any number of batches.
  void prepareForOwnLoop();

  /// Gives SGD the state slot that it does without until it has momentum.
  void reserveMomentum();

  /// The store, with every update applied and every buffer's data at its home, to read or to overwrite.
  runtime::Store &settledStore();

  /// The parameters and buffers that the model's own code may have written to since this was last called.
  std::set<std::string> takeWrittenNames();

  /// One host copy for each of the compiler's tensors. After `consume`, nothing else may be called.
  std::vector<at::Tensor> readState(bool consume, const Gather &gather = {});

  bool isPaged() const { return !pagedBecause.empty(); }

  bool hasPlans() const { return !unplanned && !isPaged(); }

  /// Throws for a paged model, which has none.
  PlannedEngine &plans() const;

  Report report() const;

  /// Throws if a tensor still has no value. `what` is what cannot be done then.
  void requireValues(const char *what) const;

  /// Before the first call, state takes host memory only once it is written. Throws if these tensors' would
  /// not fit.
  void requireHostRoomFor(const std::set<std::string> &names) const;

  std::set<std::string> empty; ///< The tensors that came with no value, and have not been given one.
  FileWeights fileWeights{store};
  const pid_t owner = claimForThisProcess();

private:
  void startPaging(const std::string &reason, const Inputs &inputs, Purpose purpose);

  class Carried;

  void plan(const Inputs &example, Purpose purpose);
  void awaitFirstCall();

  std::optional<size_t> exampleSize; ///< The inputs of a step, with the targets.
  /// Until the first call: the model's tensors as they were described, with first values of their own.
  std::optional<std::vector<frontend::ModelTensor>> unplanned;
  std::unique_ptr<Engine> current;
  std::shared_ptr<TrainingLoop> trainingLoop = std::make_shared<TrainingLoop>(*this);
  std::optional<TensorNames> tensorNames;
  std::string pagedBecause;
};

} // namespace memopt::engine
