#include "engine/planned/Launcher.h"

namespace memopt::engine {

std::shared_ptr<void> Launcher::start(const compiler::PlanPtr &paused) {
  if (!thread)
    thread.emplace();
  plan = paused;
  thread->push([this, &executor = *plan->executor, &flags = plan->compiled.captured.flags] {
    // Backend flags belong to the process, and the model that is being recorded may change them for a while.
    const auto awaitFlags = [&] {
      while (!mustStop && !runtime::BackendFlags::current().changesFrom(flags).empty()) {
        metOtherFlags = true;
        std::this_thread::sleep_for(runtime::kCounterPoll);
      }
    };
    executor.goOn(mustStop, awaitFlags);
  });
  return {nullptr, [this](void *) { stop(); }};
}

void Launcher::stop() {
  if (!plan)
    return;
  const runtime::FlagScope flags(plan->compiled.captured.flags);
  mustStop = true;
  thread->mark().wait();
  mustStop = false;
  plan.reset();
}

} // namespace memopt::engine
