#include "compiler/Ladder.h"

namespace memopt::compiler {
namespace {

constexpr size_t kMostRungs = 16;

/// About as many new shapes as are made from templates and run while the solver searches once, and how many
/// of them take as long as one that goes through the passes.
constexpr int kTicksToSolve = 18, kTicksForPasses = 3;

constexpr std::chrono::milliseconds kWaitBetweenChecks{20};

} // namespace

bool Rung::serves(const StepKind &wanted) const {
  return solved && kind.runs == wanted.runs && kind.update.accumulate == wanted.update.accumulate &&
         kind.update.needsStats == wanted.update.needsStats;
}

std::vector<Rung *> Ladder::rising() {
  std::vector<std::pair<Bytes, Rung *>> sized;
  for (Rung &rung : rungs)
    sized.emplace_back(passes::batchBytes(rung.captured.graph), &rung);
  std::ranges::stable_sort(sized, {}, &std::pair<Bytes, Rung *>::first);
  const auto sorted = llvm::make_second_range(sized);
  return {sorted.begin(), sorted.end()};
}

std::vector<Rung *> Ladder::withRoomFor(const frontend::StepSoFar &forward) {
  std::vector<Rung *> found = rising();
  std::erase_if(found, [&](const Rung *rung) {
    return rung->captured.forwardCalls != forward.rest.forwardCalls ||
           !passes::startsWithin(forward.graph, forward.rest.forwardCalls, rung->captured.graph);
  });
  return found;
}

std::vector<Ladder::Match> Ladder::find(const ir::Graph &captured) {
  std::vector<Match> matches;
  for (Rung *rung : rising())
    if (const std::optional<passes::BufferMap> buffers = passes::matchBuffers(captured, rung->captured.graph))
      matches.push_back({*rung, *buffers, passes::isWithin(captured, rung->captured.graph, *buffers)});
  return matches;
}

bool Ladder::isLargest(const frontend::Captured &step) const {
  const Bytes size = passes::batchBytes(step.graph);
  return std::ranges::all_of(
      rungs, [&](const Rung &rung) { return passes::batchBytes(rung.captured.graph) < size; });
}

void Ladder::add(Rung rung) {
  rungs.push_back(std::move(rung));
  keepLastUsed(kMostRungs);
}

void Ladder::keepLastUsed(size_t count) {
  for (; rungs.size() > count; rungs.pop_front())
    if (background && background->rung == &rungs.front())
      cancel();
}

void Ladder::noteUse(const Rung &rung) {
  rungs.splice(rungs.end(), rungs,
               std::ranges::find_if(rungs, [&](const Rung &each) { return &each == &rung; }));
}

void Ladder::dropPlans() {
  cancel();
  for (Rung &rung : rungs) {
    rung.solved.reset();
    rung.shorter.clear();
  }
}

void Ladder::clear() {
  cancel();
  rungs.clear();
}

void Ladder::solveInBackground(Rung &rung, Bytes size, std::function<Compiled(std::function<void()>)> solve) {
  const auto checkCancelled = [this] {
    if (cancelled)
      throw Failure("the search was cancelled");
  };
  background = {&rung, size, kTicksToSolve, std::async(std::launch::async, std::move(solve), checkCancelled)};
}

void Ladder::tick(bool isFromTemplate, const std::function<void()> &checkInterrupt) {
  if (!background)
    return;
  background->ticksLeft -= isFromTemplate ? 1 : kTicksForPasses;
  if (background->ticksLeft > 0)
    return;
  while (background->solved.wait_for(kWaitBetweenChecks) == std::future_status::timeout)
    if (checkInterrupt)
      checkInterrupt();
  Background done = *std::exchange(background, std::nullopt);
  std::optional<Compiled> &plan = done.rung->shorter[done.size];
  try {
    plan = done.solved.get();
    plan->request.checkInterrupt = done.rung->solved->request.checkInterrupt;
  } catch (const Failure &) { // NOLINT(bugprone-empty-catch): its batches stay in the larger plan.
  }
}

void Ladder::cancel() {
  cancelled = true;
  background.reset(); // Waits for the thread.
  cancelled = false;
}

} // namespace memopt::compiler
