#include "api/PlannedEngine.h"

#include "frontend/Overlap.h"
#include "passes/Timeline.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <cstring>
#include <set>
#include <sstream>

namespace memopt::api {
namespace {

constexpr size_t kMostPlans = 16;

/// Equal for inputs that one plan serves: tensors by their layout, other values by what they are.
std::string keyOf(const Inputs &inputs, Purpose purpose) {
  std::ostringstream key;
  key << static_cast<int>(purpose) << frontend::describeLayout(runtime::tensorsIn(inputs));
  for (const c10::IValue &input : inputs) {
    const c10::IValue rest = runtime::mapTensors(input, [](const at::Tensor &) { return at::Tensor(); });
    if (!input.isTensor())
      key << rest;
    key << '|';
  }
  return key.str();
}

std::set<std::tuple<ir::Role, std::string, Bytes>> residentsAmong(llvm::ArrayRef<ir::Buffer> buffers) {
  std::set<std::tuple<ir::Role, std::string, Bytes>> found;
  for (const ir::Buffer &buffer : buffers)
    if (buffer.resident)
      found.emplace(buffer.role, buffer.name, *buffer.resident);
  return found;
}

template <class Value> void writeIfPresent(std::byte *home, const Value &value) {
  if (home)
    std::memcpy(home, &value, sizeof value);
}

const char *categoryOf(ir::Role role) {
  switch (role) {
  case ir::Role::Parameter:
    return "parameters";
  case ir::Role::Gradient:
    return "gradients";
  case ir::Role::OptimizerState:
    return "optimizer_state";
  case ir::Role::Activation:
    return "activations";
  case ir::Role::ModuleBuffer:
  case ir::Role::Constant:
    return "buffers";
  case ir::Role::Input:
    return "inputs";
  case ir::Role::Output:
    return "outputs";
  default:
    return "temporaries";
  }
}

} // namespace

PlannedEngine::PlannedEngine(const EngineParts &parts, const Inputs &example, Purpose purpose)
    : Engine(parts) {
  Plan &plan = planFor(example, purpose);
  // Profiling had the whole budget. From here on the model holds only what its plans need.
  store.resizeArena(options.planOnly ? Bytes{} : plan.compiled.summary.arena);
  if (!options.planOnly)
    activate(plan);
}

PlannedEngine::Plan &PlannedEngine::planFor(const Inputs &inputs, Purpose purpose) {
  const std::string key = keyOf(inputs, purpose);
  auto found = llvm::find_if(plans, [&](const Plan &plan) { return plan.key == key; });
  const bool stale = found != plans.end() && found->epoch != epoch;
  if (found == plans.end() || stale) {
    flush();
    if (!plans.empty() && store.arenaSize() == Bytes{})
      activate(plans.front());
    const StepKind kind = kindOf(purpose, options);
    Compiled compiled =
        stale ? planner.refresh(found->compiled, inputs, kind) : planner.compile(inputs, kind);
    if (stale)
      found = plans.insert(plans.erase(found), makePlan(key, std::move(compiled)));
    else
      found = plans.insert(plans.end(), makePlan(key, std::move(compiled)));
  }
  found->lastUse = ++uses;
  if (plans.size() > kMostPlans)
    plans.erase(std::min_element(std::next(plans.begin()), plans.end(),
                                 [](const Plan &a, const Plan &b) { return a.lastUse < b.lastUse; }));
  return *found;
}

PlannedEngine::Plan PlannedEngine::makePlan(std::string key, Compiled compiled) const {
  Plan plan{std::move(key), std::move(compiled), epoch};
  std::set<int32_t> updated;
  for (const ir::Node &node : plan.compiled.planned.nodes) {
    plan.defers |= node.deferred;
    if (node.op == ir::builtin::kUpdate)
      updated.insert(passes::ruleOf(node));
  }
  plan.updated.assign(updated.begin(), updated.end());
  return plan;
}

void PlannedEngine::activate(Plan &plan) {
  if (pending != &plan)
    flush();
  if (plan.executor)
    return;
  const ir::Graph &planned = plan.compiled.planned;
  const Bytes arena = plan.compiled.summary.arena;
  if (arena > planner.arenaLimit())
    throw Failure("the plan needs " + toString(arena) + ", and this device has " +
                      toString(planner.arenaLimit()),
                  "lower the budget");
  // An executor holds addresses, so none survives a move of the arena, of a resident or of the spill space.
  const Bytes spill = plan.compiled.summary.offloaded;
  if (arena > store.arenaSize() || spill > largestSpill ||
      residentsAmong(planned.buffers) != residentsAmong(store.residents()))
    for (Plan &other : plans)
      other.executor.reset();
  largestSpill = std::max(largestSpill, spill);
  // Growing moves every resident, so a model with several plans takes a quarter more than it needs.
  if (arena > store.arenaSize())
    store.resizeArena(plans.size() == 1 ? arena
                                        : std::min(planner.arenaLimit(), arena + Bytes{arena.count / 4}));
  store.arrange(planned.buffers);
  plan.executor = std::make_unique<runtime::Executor>(planned, store, options.cudaGraphs);
}

void PlannedEngine::writeControls(const Plan &plan) const {
  writeIfPresent(plan.executor->home(frontend::kSeedName), control->seed());
  writeIfPresent(plan.executor->home(passes::kControlsName), control->controls());
  if (std::byte *rules = plan.executor->home(passes::kRulesName))
    control->writeRules(reinterpret_cast<Rule *>(rules));
}

void PlannedEngine::flush() {
  if (Plan *plan = std::exchange(pending, nullptr)) {
    writeControls(*plan);
    plan->executor->run(runtime::kDeferredUpdate);
  }
}

void PlannedEngine::run(Plan &plan, const Inputs &inputs, runtime::Parts parts) {
  activate(plan);
  auto port = plan.compiled.captured.inputs.begin();
  for (const at::Tensor &input : runtime::tensorsIn(inputs)) {
    if (!input.defined())
      continue;
    const runtime::PlainDispatch plain;
    if (std::byte *home = plan.executor->home(port->buffer))
      runtime::copyInto(runtime::tensorAt(home, port->view, c10::kCPU), input);
    ++port;
  }
  writeControls(plan);
  if (std::exchange(pending, nullptr))
    parts |= runtime::kDeferredUpdate;
  std::vector<passes::Span> spans;
  const bool traced = std::exchange(tracing, false);
  plan.executor->run(parts, traced ? &spans : nullptr);
  highest = std::max(highest, plan.executor->peak());
  if (!plan.compiled.captured.assignments.empty()) {
    planner.source().assign(plan.compiled.captured.assignments);
    attributesChanged();
  }
  if (traced)
    measuredTimeline = passes::timeline(plan.compiled.planned, plan.compiled.summary.spans, spans);
}

c10::IValue PlannedEngine::readResult(const Plan &plan) const {
  const runtime::PlainDispatch plain;
  auto port = plan.compiled.captured.outputs.begin();
  return runtime::mapTensors(plan.compiled.captured.result, [&](const at::Tensor &standIn) {
    if (!standIn.defined())
      return standIn;
    const frontend::Port &output = *port++;
    return runtime::tensorAt(plan.executor->home(output.buffer), output.view, c10::kCPU).clone();
  });
}

BatchResult PlannedEngine::train(const Inputs &inputs) {
  Plan &plan = planFor(inputs, Purpose::Train);
  if (control->isFirstBatch())
    accumulated = plan.updated;
  if (accumulated != plan.updated)
    throw NotReplayable("the batches of one accumulated step give gradients to different parameters");
  const bool last = control->isLastBatch();
  try {
    run(plan, inputs, runtime::kModel | (last ? runtime::kUpdate : 0));
  } catch (...) {
    control->abandonUpdate();
    throw;
  }
  BatchResult result{readResult(plan).toTensor().item<double>()};
  if (!last)
    return result;
  if (const std::byte *home = plan.executor->home(passes::kVerdictName))
    std::memcpy(&result.verdict, home, sizeof result.verdict);
  result.updated = plan.updated;
  pending = plan.defers && !result.verdict.skip ? &plan : nullptr;
  return result;
}

c10::IValue PlannedEngine::evaluate(const Inputs &inputs, Purpose purpose) {
  Plan &plan = planFor(inputs, purpose);
  run(plan, inputs, runtime::kModel);
  return readResult(plan);
}

void PlannedEngine::settle() {
  flush();
  store.arrange(store.residents());
}

std::string PlannedEngine::timeline() const {
  return measuredTimeline.empty() ? passes::timeline(examplePlan().planned, examplePlan().summary.spans, {})
                                  : measuredTimeline;
}

Report PlannedEngine::report() const {
  const Compiled &plan = examplePlan();
  const passes::Summary &summary = plan.summary;
  const passes::LowerBound bound = passes::lowerBound(plan.captured.graph, plan.request);
  Report report{.mode = "planned",
                .budgetBytes = plan.request.budget.count,
                .arenaBytes = summary.arena.count,
                .livePeakBytes = summary.livePeak.count,
                .peakBytes = highest.count,
                .residentBytes = plan.footprint.resident.count,
                .minBudgetBytes = plan.footprint.minimum.count,
                .plannedHostBytes = summary.host.count,
                .toDeviceBytes = summary.toDevice.count,
                .toHostBytes = summary.toHost.count,
                .offloadedBytes = summary.offloaded.count,
                .recomputedBytes = summary.recomputed.count,
                .stateResidentBytes = summary.stateResident.count,
                .stateStreamedBytes = summary.stateStreamed.count,
                .stateOnHostBytes = summary.stateOnHost.count,
                .usedStoredPlan = plan.wasStored,
                .captureSeconds = plan.captureTime.count(),
                .planSeconds = plan.planTime.count(),
                .predictedStepSeconds = summary.time.count(),
                .recomputeSeconds = summary.recomputeTime.count(),
                .lowerBoundSeconds = bound.time.count(),
                .boundBy = bound.resource};
  for (const auto &[role, size] : summary.atPeak)
    report.categories[categoryOf(role)] += size.count;
  return report;
}

} // namespace memopt::api
