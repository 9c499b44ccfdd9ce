#include "engine/planned/PlanRunner.h"

#include "frontend/StorageLayouts.h"
#include "ir/UpdateCalls.h"
#include "report/Timeline.h"
#include "runtime/SerialKernels.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <cstring>
#include <set>

namespace memopt::engine {
namespace {

std::set<std::tuple<ir::Role, std::string, Bytes>> residentsAmong(llvm::ArrayRef<ir::Buffer> buffers) {
  std::set<std::tuple<ir::Role, std::string, Bytes>> found;
  for (const ir::Buffer &buffer : buffers)
    if (buffer.resident && buffer.role != ir::Role::Constant)
      found.emplace(buffer.role, buffer.name, *buffer.resident - buffer.offsetInWhole());
  return found;
}

/// Writes only the values that differ, since a stopped run may still be reading the others. `size` leaves out
/// a value's padding.
template <class Value>
void writeIfPresent(runtime::Executor &executor, llvm::StringRef name, llvm::ArrayRef<Value> values,
                    size_t size = sizeof(Value)) {
  std::byte *home = executor.home(name);
  bool awaited = false;
  for (size_t index = 0; home && index < values.size(); ++index, home += sizeof(Value)) {
    const auto *bytes = reinterpret_cast<const std::byte *>(&values[index]);
    if (std::equal(bytes, bytes + size, home))
      continue;
    if (!std::exchange(awaited, true))
      executor.awaitFetches(name);
    std::memcpy(home, bytes, size);
  }
}

} // namespace

void PlanRunner::dropExecutors() {
  for (const std::weak_ptr<Plan> &each : std::exchange(active, {}))
    if (const PlanPtr plan = each.lock())
      plan->executor.reset();
}

void PlanRunner::activate(const PlanPtr &plan) {
  if (pending && pending->deferred != plan->deferred)
    runDeferredUpdate();
  if (!plan->executor) {
    makeRoom(plan->compiled);
    makeExecutor(plan);
  }
  if (std::exchange(inArena, plan).lock() != plan)
    plan->executor->loadConstants();
}

void PlanRunner::prepare(const PlanPtr &plan) {
  if (hasRoomAsItIs(plan->compiled) && model.store.diskBytes() == Bytes{})
    makeExecutor(plan);
}

bool PlanRunner::hasRoomAsItIs(const Compiled &plan) const {
  return plan.summary.arena <= model.pool.arenaSize() && plan.spill <= model.pool.spillSize() &&
         residentsAmong(plan.planned.buffers) == residentsAmong(model.store.residents());
}

void PlanRunner::makeRoom(const Compiled &plan) {
  inArena.reset();
  const Bytes arena = plan.summary.arena, limit = model.pool.arenaLimit();
  if (arena > limit)
    throw Failure("the plan needs " + toString(arena) + ", and this device has " + toString(limit),
                  "lower the budget");
  // An executor holds addresses, so none survives a move of the arena, of a resident or of the spill space.
  if (!hasRoomAsItIs(plan)) {
    dropExecutors();
    model.pool.releaseSpillSpace(); // The state may need its room.
  }
  // Growing moves every resident, so a model with several plans takes a quarter more than it needs.
  if (arena > model.pool.arenaSize())
    model.store.resizeArena(model.pool.arenaSizeFor(arena, {cache.size() == 1 ? 0 : arena.count / 4}));
  model.pool.freeUnplanned();
  if (model.pool.unplannedOnHost() > Bytes{})
    if (const Bytes shortfall = model.compiler.hostShortfallOf(plan); shortfall > Bytes{})
      model.pool.refuseHost(shortfall);
  model.store.arrange(plan.planned.buffers);
  model.pool.spillSpace(plan.spill);
}

void PlanRunner::makeExecutor(const PlanPtr &plan) {
  plan->executor =
      std::make_unique<runtime::Executor>(plan->compiled.planned, model.store, model.options.cudaGraphs);
  std::erase_if(active, std::mem_fn(&std::weak_ptr<Plan>::expired));
  active.push_back(plan);
}

void PlanRunner::writeControls(const Plan &plan, std::optional<bool> firstBatch) const {
  const runtime::UpdateControl &control = *model.control;
  writeIfPresent<double>(*plan.executor, frontend::kSeedName, control.seed() * ranks.share().weight);
  writeIfPresent<Controls>(*plan.executor, ir::kPlainControlsName, Controls{});
  if (pending)
    writeIfPresent<GradientStats>(*plan.executor, ir::kStatsName, pendingStats);
  Controls controls = control.controls();
  controls.firstBatch = firstBatch.value_or(controls.firstBatch);
  writeIfPresent<Controls>(*plan.executor, ir::kControlsName, controls);
  writeIfPresent<UpdateSettings>(*plan.executor, ir::kSettingsName, control.settingsTable(),
                                 offsetof(UpdateSettings, kind) + sizeof(Optimizer));
}

void PlanRunner::runDeferredUpdate(runtime::Stop stop) {
  if (const PlanPtr plan = pending) {
    activate(plan);
    writeControls(*plan);
    pending.reset();
    plan->executor->begin(runtime::kDeferredUpdate);
    plan->executor->runTo(stop);
  }
}

void PlanRunner::begin(Plan &plan, const Inputs &inputs, runtime::Parts parts,
                       const runtime::Executor::Outside &outside) {
  auto port = plan.compiled.captured.inputs.begin();
  for (const at::Tensor &input : runtime::tensorsIn(inputs)) {
    if (!input.defined() || ranks.share().isIdle())
      continue;
    const runtime::PlainDispatch plain;
    const runtime::SerialKernels serial(runtime::extent(port->view));
    if (std::byte *home = outside.contains(port->buffer) ? nullptr : plan.executor->home(port->buffer))
      runtime::copyInto(runtime::tensorAt(home, port->view, c10::kCPU),
                        port->storageStart ? frontend::bytesOfStorage(input).narrow(
                                                 0, port->storageStart->count, port->view.sizes[0])
                                           : input);
    ++port;
  }
  writeControls(plan);
  if (std::exchange(pending, nullptr))
    parts |= runtime::kDeferredUpdate;
  spans.reset();
  plan.executor->begin(parts, std::exchange(tracing, false) ? &spans.emplace() : nullptr,
                       ranks.share().isIdle());
}

/// The inputs are still at their homes, and the caller has the results.
void PlanRunner::repeatForward(Plan &plan, runtime::Parts parts) {
  plan.executor->abandon();
  writeControls(plan);
  plan.executor->begin(parts);
  runTo(plan, runtime::Stop::AfterForward);
}

void PlanRunner::beginUpdate(const PlanPtr &plan, double squares) {
  activate(plan);
  writeControls(*plan); // Another plan may have used their homes since.
  spans.reset();
  plan->executor->resumeForUpdate(squares);
}

void PlanRunner::runTo(Plan &plan, runtime::Stop stop, const runtime::Executor::Outside &outside,
                       std::optional<runtime::Executor::Pause> pause) {
  const runtime::FlagScope flags(plan.compiled.captured.flags);
  ranks.run([&] { plan.executor->runTo(stop, outside, pause); });
  notePeak(plan.executor->peak());
  if (!plan.executor->isRunning() && spans)
    measuredTimeline = report::timeline(plan.compiled.planned, plan.compiled.summary.spans,
                                        *std::exchange(spans, std::nullopt));
}

c10::IValue PlanRunner::readResult(const Plan &plan) {
  const runtime::PlainDispatch plain;
  auto port = plan.compiled.captured.outputs.begin();
  return runtime::mapTensors(plan.compiled.captured.result, [&](const at::Tensor &standIn) {
    if (!standIn.defined())
      return standIn;
    const frontend::Port &output = *port++;
    return runtime::tensorAt(plan.executor->home(output.buffer), output.view, c10::kCPU).clone();
  });
}

UpdateResult PlanRunner::finishUpdate(const PlanPtr &plan) {
  UpdateResult result{.updated = plan->updated};
  if (const std::byte *home = plan->executor->home(ir::kStatsName))
    std::memcpy(&result.stats, home, sizeof result.stats);
  pending = plan->deferred.empty() || result.stats.skip ? nullptr : plan;
  pendingStats = result.stats;
  return result;
}

std::string PlanRunner::timeline() const {
  const Compiled &example = cache.example()->compiled;
  return measuredTimeline.empty() ? report::timeline(example.planned, example.summary.spans, {})
                                  : measuredTimeline;
}

} // namespace memopt::engine
