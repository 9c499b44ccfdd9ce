/// \file
/// A thread that queues the rest of a paused run, while the caller's thread records the next batch. For a new
/// shape each takes about as long as the device does, so neither may wait for the other.
#pragma once

#include "compiler/PlanCache.h"
#include "runtime/device/Worker.h"

namespace memopt::engine {

class Launcher {
public:
  /// Until the result is dropped or `stop` is called, nothing else may use the plan's executor, the device's
  /// lanes or the store's memory.
  [[nodiscard]] std::shared_ptr<void> start(const compiler::PlanPtr &paused);

  /// Leaves the run paused, wherever it has got to.
  void stop();

  /// Whether it has found backend flags other than its plan's.
  bool hasMetOtherFlags() const { return metOtherFlags; }

private:
  bool seesOtherFlags() const;
  void callUnderPlanFlags(const ir::Node &node, llvm::function_ref<void()> call);

  compiler::PlanPtr plan; ///< Set while the thread has a run.
  std::atomic<bool> mustStop = false, metOtherFlags = false;
  std::optional<runtime::Worker> thread; ///< It stays, since libraries keep handles and caches by thread.
};

} // namespace memopt::engine
