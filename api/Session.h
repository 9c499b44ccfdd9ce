/// \file
/// What stands behind a `Model`: its state, its plans, and the order in which they may run.
#pragma once

#include "api/Compiler.h"
#include "runtime/Executor.h"
#include "runtime/UpdateControl.h"

#include <list>

namespace memopt {

class Model::Impl {
public:
  Impl(std::unique_ptr<frontend::Source> source, const Inputs &example, const Options &given);

  StepResult step(const Inputs &inputs);
  c10::IValue forward(const Inputs &inputs);
  void setLearningRate(double learningRate);

  /// One host copy for each of the compiler's tensors. After `consume`, nothing else may be called.
  std::vector<at::Tensor> readState(bool consume);

  /// The store, with every update applied and every buffer's data at its home, to read or to overwrite.
  runtime::Store &settledStore();
  runtime::UpdateControl &updateControl() { return *control; }

  /// The attributes that forward has assigned to, pickled; empty if there are none.
  std::string changedAttributes();
  void restoreAttributes(const std::string &pickled);

  const api::Compiled &examplePlan() const { return plans.front().compiled; }
  const api::Compiler &compiler() const { return planner; }
  const Options &settings() const { return options; }
  const runtime::Device &device() const { return store.device(); }
  Bytes peak() const { return highest; }

  void traceNextStep() { tracing = true; }
  std::string timeline() const;

private:
  struct Plan {
    std::string key;
    api::Compiled compiled;
    std::vector<int32_t> updated; ///< The parameters that get a gradient, by rule.
    bool defers = false;          ///< Some updates wait for the next run.
    int64_t lastUse = 0;
    std::unique_ptr<runtime::Executor> executor;
  };

  Plan &planFor(const Inputs &inputs, api::Purpose purpose);
  void activate(Plan &plan);
  void run(Plan &plan, const Inputs &inputs, runtime::Parts parts);
  void writeControls(const Plan &plan) const;
  void flush();
  c10::IValue readResult(const Plan &plan) const;

  runtime::Store store;
  Options options;
  api::Compiler planner;
  size_t exampleSize;
  std::list<Plan> plans; ///< The example's is first, and is never evicted.
  std::optional<runtime::UpdateControl> control;
  Plan *pending = nullptr;          ///< The plan whose deferred updates have not run yet.
  std::vector<int32_t> accumulated; ///< The parameters whose gradients are being accumulated.
  int64_t uses = 0;
  Bytes highest;
  bool tracing = false;
  std::string measuredTimeline;
};

} // namespace memopt
