/// \file
/// The public functions. Each hands its work on, and turns whatever fails into a `memopt::Error`.

#include "api/Session.h"
#include "api/Settings.h"
#include "api/StoredPlan.h"
#include "ir/Text.h"
#include "runtime/Calibration.h"
#include "runtime/HostMemory.h"
#include "runtime/Tensors.h"

#include <cmath>

namespace memopt {
namespace {

template <class Work> auto guarded(Work &&work) {
  try {
    return work();
  } catch (const Error &) {
    throw;
  } catch (const std::bad_alloc &) {
    throw Error("the host ran out of memory\nhint: free some memory, or raise the process's limits");
  } catch (const std::exception &error) {
    throw Error(runtime::causeOf(error));
  }
}

Model::Impl &alive(const std::unique_ptr<Model::Impl> &impl) {
  if (!impl)
    throw Error("this model was moved from, or ended by std::move(model).staticModule()");
  return *impl;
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

Report reportOn(const Model::Impl &model) {
  const api::Compiled &plan = model.examplePlan();
  const passes::Summary &summary = plan.summary;
  const passes::LowerBound bound = passes::lowerBound(plan.captured.graph, plan.request);
  const Amp amp = model.settings().amp;
  Report report{.device = model.settings().device == Backend::Cuda ? "cuda" : "cpu",
                .amp = amp == Amp::Off    ? "off"
                       : amp == Amp::Bf16 ? "bf16"
                                          : "fp16",
                .budgetBytes = plan.request.budget.count,
                .arenaBytes = summary.arena.count,
                .livePeakBytes = summary.livePeak.count,
                .peakBytes = model.peak().count,
                .residentBytes = plan.footprint.resident.count,
                .minBudgetBytes = plan.footprint.minimum.count,
                .contextBytes = model.device().contextMemory().count,
                .hostBytes = runtime::processPeakMemory().count,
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
  for (const frontend::ModelTensor &tensor : model.compiler().tensors()) {
    const int64_t count = tensor.state.role == ir::Role::Parameter ? ir::elementCount(tensor.state.view) : 0;
    report.parameterCount += count;
    report.parameterBytes += count * static_cast<int64_t>(c10::elementSize(tensor.state.originalType));
  }
  for (const auto &[role, size] : summary.atPeak)
    report.categories[categoryOf(role)] += size.count;
  return report;
}

std::vector<SweepPoint> sweepOf(const api::Compiled &plan, int points) {
  const auto smallest = static_cast<double>(plan.footprint.minimum.count);
  const auto ratio = static_cast<double>(plan.footprint.resident.count) / std::max(smallest, 1.0);
  std::vector<Bytes> budgets;
  for (int point = 0; point + 1 < points; ++point)
    budgets.push_back(aligned({std::llround(smallest * std::pow(ratio, point / (points - 1.0)))}));
  budgets.push_back(plan.footprint.resident);
  budgets.erase(std::unique(budgets.begin(), budgets.end()), budgets.end());
  std::vector<SweepPoint> curve;
  for (const passes::SweepPoint &point : passes::sweep(plan.captured.graph, plan.request, budgets))
    curve.push_back({point.budget.count, point.time.count(), point.bound.time.count(), point.bound.resource});
  return curve;
}

} // namespace

Model::Model(std::unique_ptr<Impl> impl) : impl(std::move(impl)) {}
Model::Model(Model &&) noexcept = default;
Model &Model::operator=(Model &&) noexcept = default;
Model::~Model() = default;

StepResult Model::step(const Inputs &inputs) {
  return guarded([&] { return alive(impl).step(inputs); });
}

c10::IValue Model::forward(const Inputs &inputs) {
  return guarded([&] { return alive(impl).forward(inputs); });
}

void Model::setLearningRate(double learningRate) {
  guarded([&] { alive(impl).setLearningRate(learningRate); });
}

NamedTensors Model::state() {
  return guarded([&] {
    const std::vector<at::Tensor> values = alive(impl).readState(false);
    NamedTensors named;
    for (size_t index = 0; index < values.size(); ++index)
      for (const std::string &name : impl->compiler().tensors()[index].names)
        named.emplace_back(name, values[index]);
    return named;
  });
}

torch::jit::Module Model::staticModule() & {
  return guarded([&] { return alive(impl).compiler().source().rebuild(impl->readState(false)); });
}

torch::jit::Module Model::staticModule() && {
  const std::unique_ptr<Impl> ended = std::move(impl);
  return guarded([&] { return alive(ended).compiler().source().rebuild(ended->readState(true)); });
}

Report Model::report() const {
  return guarded([&] { return reportOn(alive(impl)); });
}

std::string Model::ir() const { return ir::print(alive(impl).examplePlan().planned); }

std::string Model::logicalIr() const { return ir::print(alive(impl).examplePlan().captured.graph); }

std::string Model::storedPlan() const {
  const api::Compiled &plan = alive(impl).examplePlan();
  return api::storePlan(plan.captured.graph, plan.planned, impl->settings());
}

std::vector<SweepPoint> Model::sweep(int points) const {
  return guarded([&] { return sweepOf(alive(impl).examplePlan(), points); });
}

void Model::traceNextStep() { alive(impl).traceNextStep(); }

std::string Model::timeline() const { return alive(impl).timeline(); }

Model optimize(const torch::jit::Module &module, const Inputs &example, const Options &options) {
  return guarded([&] {
    return Model(std::make_unique<Model::Impl>(frontend::makeScriptSource(module), example, options));
  });
}

Model optimize(Function function, const NamedTensors &tensors, const Inputs &example,
               const Options &options) {
  return guarded([&] {
    auto source = frontend::makeCallableSource(std::move(function), tensors);
    return Model(std::make_unique<Model::Impl>(std::move(source), example, options));
  });
}

Model optimize(Function function, const std::vector<at::Tensor> &tensors, const Inputs &example,
               const Options &options) {
  NamedTensors named;
  for (const at::Tensor &tensor : tensors)
    named.emplace_back(std::to_string(named.size()), tensor);
  return optimize(std::move(function), named, example, options);
}

int64_t totalMemory(Backend device) {
  return guarded([&] { return api::openDevice(device)->totalMemory().count; });
}

std::string describeMachine(Backend backend) {
  return guarded([&] {
    const std::unique_ptr<runtime::Device> device = api::openDevice(backend);
    const Bytes size = std::min(runtime::kCalibrationBytes, api::largestArena(*device));
    return runtime::describe(runtime::calibrate(*device, device->allocateArena(size).get(), size));
  });
}

Options storedOptions(const std::string &plan) {
  return guarded([&] { return api::optionsOfPlan(plan); });
}

} // namespace memopt
