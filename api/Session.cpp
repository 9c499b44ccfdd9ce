#include "api/Session.h"

#include "api/Settings.h"
#include "passes/Timeline.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <cstring>
#include <set>
#include <sstream>

namespace memopt {
namespace {

using api::Purpose;

constexpr size_t kMostPlans = 16;

/// Equal for inputs that one plan serves: tensors by their layout, other values by what they are.
std::string keyOf(const Inputs &inputs, Purpose purpose) {
  std::ostringstream key;
  key << static_cast<int>(purpose);
  const auto describe = [&key](const at::Tensor &tensor) {
    if (tensor.defined())
      key << tensor.dtype() << tensor.sizes()
          << (tensor.is_non_overlapping_and_dense() ? tensor.strides() : 0);
    key << ';';
    return at::Tensor();
  };
  for (const c10::IValue &input : inputs) {
    const c10::IValue rest = runtime::mapTensors(input, describe);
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

} // namespace

Model::Impl::Impl(std::unique_ptr<frontend::Source> source, const Inputs &example, const Options &given)
    : store(api::openDevice(given.device)), options(api::resolve(given, store.device())),
      planner(std::move(source), options, store), exampleSize(example.size()) {
  Plan &plan = planFor(example, !options.infer ? Purpose::Train
                                : options.loss ? Purpose::Loss
                                               : Purpose::Forward);
  control = api::makeUpdateControl(options, store.layout().ruleCount);
  // Profiling had the whole budget. From here on the model holds only what its plans need.
  store.resizeArena(options.planOnly ? Bytes{} : plan.compiled.summary.arena);
  if (!options.planOnly)
    activate(plan);
}

Model::Impl::Plan &Model::Impl::planFor(const Inputs &inputs, Purpose purpose) {
  const std::string key = keyOf(inputs, purpose);
  auto found = llvm::find_if(plans, [&](const Plan &plan) { return plan.key == key; });
  if (found == plans.end()) {
    flush();
    if (!plans.empty() && store.arenaSize() == Bytes{})
      activate(plans.front());
    Plan plan{key, planner.compile(inputs, purpose)};
    std::set<int32_t> updated;
    for (const ir::Node &node : plan.compiled.planned.nodes) {
      plan.defers |= node.deferred;
      if (node.op == ir::builtin::kUpdate)
        updated.insert(passes::ruleOf(node));
    }
    plan.updated.assign(updated.begin(), updated.end());
    if (plans.size() == kMostPlans)
      plans.erase(std::min_element(std::next(plans.begin()), plans.end(),
                                   [](const Plan &a, const Plan &b) { return a.lastUse < b.lastUse; }));
    found = plans.insert(plans.end(), std::move(plan));
  }
  found->lastUse = ++uses;
  return *found;
}

void Model::Impl::activate(Plan &plan) {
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
  // An executor holds addresses, so none survives a move of the arena or of a resident.
  if (arena > store.arenaSize() || residentsAmong(planned.buffers) != residentsAmong(store.residents()))
    for (Plan &other : plans)
      other.executor.reset();
  if (arena > store.arenaSize())
    store.resizeArena(plans.size() == 1 ? arena : planner.arenaLimit());
  store.arrange(planned.buffers);
  plan.executor = std::make_unique<runtime::Executor>(planned, store, options.cudaGraphs);
}

void Model::Impl::writeControls(const Plan &plan) const {
  writeIfPresent(plan.executor->home(frontend::kSeedName), control->seed());
  writeIfPresent(plan.executor->home(passes::kControlsName), control->controls());
  if (std::byte *rules = plan.executor->home(passes::kRulesName))
    control->writeRules(reinterpret_cast<Rule *>(rules));
}

void Model::Impl::flush() {
  if (Plan *plan = std::exchange(pending, nullptr)) {
    writeControls(*plan);
    plan->executor->run(runtime::kDeferredUpdate);
  }
}

void Model::Impl::run(Plan &plan, const Inputs &inputs, runtime::Parts parts) {
  activate(plan);
  auto port = plan.compiled.captured.inputs.begin();
  for (const at::Tensor &input : runtime::tensorsIn(inputs)) {
    if (!input.defined())
      continue;
    const runtime::PlainDispatch plain;
    if (std::byte *home = plan.executor->home(port->buffer))
      runtime::tensorAt(home, port->view, c10::kCPU).copy_(input);
    ++port;
  }
  writeControls(plan);
  if (std::exchange(pending, nullptr))
    parts |= runtime::kDeferredUpdate;
  std::vector<passes::Span> spans;
  const bool traced = std::exchange(tracing, false);
  plan.executor->run(parts, traced ? &spans : nullptr);
  highest = std::max(highest, plan.executor->peak());
  if (traced)
    measuredTimeline = passes::timeline(plan.compiled.planned, plan.compiled.summary.spans, spans);
}

c10::IValue Model::Impl::readResult(const Plan &plan) const {
  const runtime::PlainDispatch plain;
  auto port = plan.compiled.captured.outputs.begin();
  return runtime::mapTensors(plan.compiled.captured.result, [&](const at::Tensor &standIn) {
    if (!standIn.defined())
      return standIn;
    const frontend::Port &output = *port++;
    return runtime::tensorAt(plan.executor->home(output.buffer), output.view, c10::kCPU).clone();
  });
}

StepResult Model::Impl::step(const Inputs &inputs) {
  if (options.infer)
    throw Failure("this model was planned for inference, so it cannot take a training step",
                  "call forward, or optimize it without `infer`");
  Plan &plan = planFor(inputs, Purpose::Train);
  if (control->isFirstBatch())
    accumulated = plan.updated;
  if (accumulated != plan.updated)
    throw Failure("the batches of one accumulated step give gradients to different parameters",
                  "use batches that take the same path through the model");
  StepResult result{.finished = control->isLastBatch(), .lossScale = control->lossScale()};
  try {
    run(plan, inputs, runtime::kModel | (result.finished ? runtime::kUpdate : 0));
  } catch (...) {
    control->abandonUpdate();
    throw;
  }
  result.loss = readResult(plan).toTensor().item<double>();
  if (!result.finished) {
    control->finishBatch();
    return result;
  }
  Verdict verdict;
  if (const std::byte *home = plan.executor->home(passes::kVerdictName))
    std::memcpy(&verdict, home, sizeof verdict);
  control->finishUpdate(verdict, plan.updated);
  result.gradientNorm = verdict.norm;
  result.skipped = verdict.skip != 0;
  pending = plan.defers && !result.skipped ? &plan : nullptr;
  return result;
}

c10::IValue Model::Impl::forward(const Inputs &inputs) {
  Plan &plan =
      planFor(inputs, options.loss && inputs.size() == exampleSize ? Purpose::Loss : Purpose::Forward);
  run(plan, inputs, runtime::kModel);
  return readResult(plan);
}

void Model::Impl::setLearningRate(double learningRate) {
  if (!std::isfinite(learningRate) || learningRate < 0)
    throw Failure("the learning rate must be 0 or more");
  control->setLearningRate(learningRate);
}

runtime::Store &Model::Impl::settledStore() {
  flush();
  store.arrange(store.residents());
  return store;
}

std::string Model::Impl::changedAttributes() { return {}; }

void Model::Impl::restoreAttributes(const std::string &) {}

std::vector<at::Tensor> Model::Impl::readState(bool consume) {
  settledStore();
  if (consume)
    for (Plan &plan : plans)
      plan.executor.reset();
  std::map<std::string, at::Tensor> byName = store.read(consume);
  std::vector<at::Tensor> values;
  for (const frontend::ModelTensor &tensor : planner.tensors())
    values.push_back(byName.at(tensor.state.name).set_requires_grad(tensor.requiresGrad));
  return values;
}

std::string Model::Impl::timeline() const {
  return measuredTimeline.empty() ? passes::timeline(examplePlan().planned, examplePlan().summary.spans, {})
                                  : measuredTimeline;
}

} // namespace memopt
