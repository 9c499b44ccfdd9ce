#include "engine/planned/Launcher.h"

#include "ir/ops/OpInfo.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {

std::shared_ptr<void> Launcher::start(const compiler::PlanPtr &paused) {
  if (!thread)
    thread.emplace();
  plan = paused;
  thread->push([this] {
    plan->executor->goOn(mustStop, [this](const ir::Node &node, llvm::function_ref<void()> call) {
      callUnderPlanFlags(node, call);
    });
  });
  return {nullptr, [this](void *) { stop(); }};
}

bool Launcher::seesOtherFlags() const {
  return !mustStop && !runtime::BackendFlags::current().changesFrom(plan->compiled.captured.flags).empty();
}

/// Backend flags belong to the process, and the model that is being recorded may change them at any moment.
void Launcher::callUnderPlanFlags(const ir::Node &node, llvm::function_ref<void()> call) {
  if (ir::atenName(node).empty() || ir::opInfo(node.op).family == ir::Family::Pointwise)
    return call(); // These read no flag.
  const auto updatesInPlace = [](const ir::Operand &view) { return view.changes() && view.needsData(); };
  for (;; metOtherFlags = true) {
    const int64_t seen = runtime::flagChangesSeen;
    const auto haveChanged = [&] { return seesOtherFlags() || runtime::flagChangesSeen != seen; };
    if (haveChanged()) {
      std::this_thread::sleep_for(runtime::kCounterPoll);
      continue;
    }
    try {
      call();
      if (!haveChanged())
        return;
    } catch (const std::exception &) {
      if (!haveChanged())
        throw;
    }
    metOtherFlags = true;
    if (node.draw >= 0 || llvm::any_of(node.operands, updatesInPlace))
      throw Failure("the model changed a backend flag while " + node.op +
                        " of the last batch was being launched",
                    "set the flag between calls, or from the model's first call on");
  }
}

void Launcher::stop() {
  if (!plan)
    return;
  if (seesOtherFlags())
    ++runtime::flagChangesSeen;
  const runtime::FlagScope flags(plan->compiled.captured.flags);
  mustStop = true;
  thread->mark().wait();
  mustStop = false;
  plan.reset();
}

} // namespace memopt::engine
