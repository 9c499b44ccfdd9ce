/// \file
/// A model's plans, by what each was made for: the entry point, the inputs' layout and the backend's flags.
#pragma once

#include "compiler/Compiler.h"
#include "runtime/executor/Executor.h"

namespace memopt::compiler {

/// A compiled step, with what an engine needs to know of it.
struct Plan {
  Plan(std::string key, Compiled compiled, int64_t epoch);

  std::string key;
  Compiled compiled;
  int64_t epoch, lastUse = 0, uses = 0;
  std::vector<int32_t> updated; ///< The `trainedIndex` of each parameter that gets a gradient.
  /// Describes the updates that wait for the next run. Any plan for which it is the same can make them.
  std::string deferred;
  std::vector<ir::Buffer> written;             ///< The state that the model itself changes.
  bool writesWeights = false;                  ///< Some of that is parameters.
  bool backwardWrites = false;                 ///< The backward pass changes some of that.
  bool isRepeatable = true;                    ///< It neither draws numbers nor writes to an input.
  Seconds forwardTime{0}, backwardTime{0};     ///< Of the kernels, in the plan that it has been fitted into.
  std::unique_ptr<runtime::Executor> executor; ///< Set while the store is arranged for this plan.
};

using PlanPtr = std::shared_ptr<Plan>;

class PlanCache {
public:
  /// Equal for calls that one plan serves. Tensors count by their layout, and other inputs by their values.
  std::string keyOf(const Inputs &inputs, Purpose purpose, const StepKind &kind,
                    const frontend::Source &model) const;

  /// From now on keys include the storages behind the inputs. Returns whether that is new.
  bool keyByStorages() { return !std::exchange(keysStorages, true); }

  /// Of the plans with this key that `serves` accepts, the one that was used last; or null.
  PlanPtr find(const std::string &key, llvm::function_ref<bool(const Plan &)> serves);

  bool has(const std::string &key) const {
    return std::ranges::any_of(plans, [&](const PlanPtr &plan) { return plan->key == key; });
  }

  /// The plan takes the place of `stale`, if that is set. When the cache is full, the least recently used
  /// goes, but evaluations can only take half of it from training. Only the example's keeps its logical
  /// graph.
  PlanPtr insert(std::string key, Compiled compiled, const PlanPtr &stale);

  /// A plan is stale if it was captured before the model's attributes last changed.
  void markAllStale() { ++epoch; }
  bool isStale(const Plan &plan) const { return plan.epoch != epoch; }

  /// Drops all plans but `kept`. The example's stays for reports.
  void keepOnly(const PlanPtr &kept);

  void keepLastUsed();

  /// The plan for the example inputs, which is the first and is never evicted.
  const PlanPtr &example() const { return plans.front(); }
  bool hasSeenFlagsSet() const { return flagsWereSet; }
  size_t size() const { return plans.size(); }

private:
  std::vector<PlanPtr> plans;
  int64_t uses = 0, epoch = 0;
  bool keysStorages = false, flagsWereSet = false;
};

} // namespace memopt::compiler
