/// \file
/// The public functions. Each hands its work on, and turns whatever fails into a `memopt::Error`.

#include "api/Impl.h"
#include "compiler/StoredPlan.h"
#include "ir/text/Text.h"
#include "profiling/PlannedMemory.h"
#include "runtime/device/Calibration.h"
#include "support/MachineFile.h"

#include <cmath>

namespace memopt {
namespace {

std::vector<SweepPoint> sweepOf(const compiler::Compiled &plan, int points) {
  const auto smallest = static_cast<double>(plan.footprint.minimum.count);
  const auto ratio = static_cast<double>(plan.footprint.resident.count) / std::max(smallest, 1.0);
  std::vector<Bytes> budgets;
  for (int point = 0; point + 1 < points; ++point)
    budgets.push_back(aligned({std::llround(smallest * std::pow(ratio, point / (points - 1.0)))}));
  budgets.push_back(plan.footprint.resident);
  budgets.erase(std::unique(budgets.begin(), budgets.end()), budgets.end());
  std::vector<SweepPoint> curve;
  for (const passes::SweepPoint &point : compiler::sweep(plan, budgets))
    curve.push_back({point.budget.count, point.time.count(), point.bound.time.count(), point.bound.resource});
  return curve;
}

} // namespace

Model::Model(std::unique_ptr<Impl> impl) : impl(std::move(impl)) {}
Model::Model(Model &&) noexcept = default;

Model &Model::operator=(Model &&other) noexcept {
  const Model replaced(std::exchange(impl, std::move(other.impl)));
  return *this;
}

Model::~Model() {
  if (impl && engine::isInherited(impl->owner))
    std::ignore = impl.release();
}

StepResult Model::step(const Inputs &inputs) {
  return guarded([&] { return alive(impl).loop().step(inputs, nullptr); });
}

StepResult Model::step(const Inputs &inputs, const Inputs &next) {
  return guarded([&] { return alive(impl).loop().step(inputs, &next); });
}

c10::IValue Model::forward(const Inputs &inputs) {
  return guarded([&] { return alive(impl).evaluate(inputs); });
}

c10::IValue Model::operator()(const Inputs &inputs) {
  return guarded([&] { return alive(impl).loop().forward(inputs); });
}

void Model::train(bool on) {
  guarded([&] { alive(impl).compiler.source().setTraining(on); });
}

c10::Device Model::device() const { return alive(impl).pool.device().where(); }

Report Model::report() const {
  return guarded([&] { return alive(impl).report(); });
}

ModulePeaks Model::plannedPeaks() const {
  return guarded(
      [&] { return profiling::peaksOf(alive(impl).plans().examplePlan().planned, device().str()); });
}

std::string Model::ir() const {
  return guarded([&] { return ir::print(alive(impl).plans().examplePlan().planned); });
}

std::string Model::logicalIr() const {
  return guarded([&] { return ir::print(alive(impl).plans().examplePlan().captured.graph); });
}

std::string Model::storedPlan() const {
  if (alive(impl).isPaged())
    return compiler::storePlan({}, {}, impl->options);
  const compiler::Compiled &plan = impl->plans().examplePlan();
  return compiler::storePlan(plan.captured.graph, plan.planned, impl->options, plan.tiles);
}

std::vector<SweepPoint> Model::sweep(int points) const {
  return guarded([&] { return sweepOf(alive(impl).plans().examplePlan(), points); });
}

void Model::traceNextStep() {
  guarded([&] { alive(impl).plans().traceNextStep(); });
}

std::string Model::timeline() const {
  return guarded([&] { return alive(impl).plans().timeline(); });
}

Model optimize(const torch::jit::Module &module, const Inputs &example, const Options &options) {
  return makeModel([&] { return frontend::makeScriptSource(module); }, example, options);
}

Model optimize(const torch::jit::Module &module, std::nullopt_t, const Options &options) {
  return makeModel([&] { return frontend::makeScriptSource(module); }, std::nullopt, options);
}

Model optimize(Function function, const NamedTensors &tensors, const Inputs &example,
               const Options &options) {
  return makeModel([&] { return frontend::makeCallableSource(std::move(function), tensors); }, example,
                   options);
}

Model optimize(Function function, const NamedTensors &tensors, std::nullopt_t, const Options &options) {
  return makeModel([&] { return frontend::makeCallableSource(std::move(function), tensors); }, std::nullopt,
                   options);
}

Model optimize(Function function, const std::vector<at::Tensor> &tensors, const Inputs &example,
               const Options &options) {
  NamedTensors named;
  for (const at::Tensor &tensor : tensors)
    named.emplace_back(std::to_string(named.size()), tensor);
  return optimize(std::move(function), named, example, options);
}

int64_t totalMemory(Backend device) {
  return guarded([&] { return compiler::openDevice(device)->totalMemory().count; });
}

std::string describeMachine(Backend backend) {
  return guarded([&] {
    const std::unique_ptr<runtime::Device> device = compiler::openDevice(backend);
    const Bytes size = std::min(runtime::kCalibrationBytes, runtime::largestArena(*device));
    return toJsonText({runtime::calibrate(*device, device->allocateArena(size).get(), size)});
  });
}

Options storedOptions(const std::string &plan) {
  return guarded([&] { return compiler::optionsOfPlan(plan); });
}

} // namespace memopt
