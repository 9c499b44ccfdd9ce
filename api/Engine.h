/// \file
/// A way to run a model on its store: from plans, or paged.
#pragma once

#include "api/Compiler.h"
#include "runtime/UpdateControl.h"

namespace memopt::api {

/// What an engine works on. All of it outlives the engine.
struct EngineParts {
  runtime::Store &store;
  const Options &options;
  Compiler &planner;
  std::optional<runtime::UpdateControl> &control; ///< Set once the store has its layout.
};

struct BatchResult {
  double loss = 0;
  Verdict verdict;              ///< Only for the last batch of an update, like the next.
  std::vector<int32_t> updated; ///< The parameters that had a gradient, by rule.
};

class Engine : protected EngineParts {
public:
  explicit Engine(const EngineParts &parts) : EngineParts(parts) {}
  virtual ~Engine() = default;

  /// Runs one batch and, if it is the last of its update, starts the update. The caller advances `control`.
  virtual BatchResult train(const Inputs &inputs) = 0;
  virtual c10::IValue evaluate(const Inputs &inputs, Purpose purpose) = 0;

  /// Finishes the update, and leaves every buffer's data at its home in the store.
  virtual void settle() = 0;

  /// The parameters, by rule, whose gradients the batches of an unfinished update have left in the store.
  virtual std::vector<int32_t> accumulatedRules() const { return {}; }

  /// The model's attributes are not what they were when it was last run.
  virtual void attributesChanged() {}

  /// Everything but what the model, the options and the process decide.
  virtual Report report() const = 0;
};

} // namespace memopt::api
