/// \file
/// Runs a model from plans: one for each layout of inputs, all on one store.
#pragma once

#include "api/Engine.h"
#include "runtime/Executor.h"

#include <list>

namespace memopt::api {

/// Any method that captures may throw `NotReplayable`, which leaves the model as it was.
class PlannedEngine final : public Engine {
public:
  PlannedEngine(const EngineParts &parts, const Inputs &example, Purpose purpose);

  BatchResult train(const Inputs &inputs) override;
  c10::IValue evaluate(const Inputs &inputs, Purpose purpose) override;
  void settle() override;
  void attributesChanged() override { ++epoch; }
  std::vector<int32_t> accumulatedRules() const override { return accumulated; }
  Report report() const override;

  const Compiled &examplePlan() const { return plans.front().compiled; }
  void traceNextStep() { tracing = true; }
  std::string timeline() const;

private:
  struct Plan {
    std::string key;
    Compiled compiled;
    int64_t epoch = 0;            ///< Of the attributes that it was captured with.
    std::vector<int32_t> updated; ///< The parameters that get a gradient, by rule.
    bool defers = false;          ///< Some updates wait for the next run.
    int64_t lastUse = 0;
    std::unique_ptr<runtime::Executor> executor;
  };

  Plan &planFor(const Inputs &inputs, Purpose purpose);
  Plan makePlan(std::string key, Compiled compiled) const;
  void activate(Plan &plan);
  void run(Plan &plan, const Inputs &inputs, runtime::Parts parts);
  void writeControls(const Plan &plan) const;
  void flush();
  c10::IValue readResult(const Plan &plan) const;

  std::list<Plan> plans;            ///< The example's is first, and is never evicted.
  Plan *pending = nullptr;          ///< The plan whose deferred updates have not run yet.
  std::vector<int32_t> accumulated; ///< The parameters whose gradients are being accumulated.
  int64_t uses = 0, epoch = 0;
  Bytes highest, largestSpill;
  bool tracing = false;
  std::string measuredTimeline;
};

} // namespace memopt::api
