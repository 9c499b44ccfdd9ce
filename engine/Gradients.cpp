#include "engine/Gradients.h"

#include "engine/Session.h"
#include "engine/sharded/Consistency.h"
#include "runtime/optimizer/Kernels.h"
#include "runtime/state/Gradients.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {
namespace {

double squaredNorm(const at::Tensor &gradient) {
  return std::pow(gradient.norm(2, c10::kDouble).item<double>(), 2);
}

} // namespace

bool Gradients::areInEngine() const { return sums && !model.control->isFirstBatch(); }

const runtime::StateTensor &Gradients::tensorNamed(const std::string &name) const {
  return model.compiler.tensors()[model.names().find(name).index].state;
}

Gradients::NameSet Gradients::firstNames(const Names &names) const {
  NameSet found;
  for (const std::string &name : names)
    found.insert(tensorNamed(name).name);
  return found;
}

Gradients::Names Gradients::names() const {
  NameSet all = inEngine();
  all.insert(zeroed.begin(), zeroed.end());
  all.insert(stale.begin(), stale.end());
  for (const auto &[name, gradient] : onHost)
    all.insert(name);
  return {all.begin(), all.end()};
}

void Gradients::refuseStale(const NameSet &names, const std::string &use) const {
  if (llvm::any_of(names, [this](const std::string &name) { return stale.contains(name); }))
    throw Failure(use + ", but the last update's gradients have not been cleared",
                  "an update uses them up, so read them before it, and call the optimizer's zero_grad "
                  "(zeroGrad in C++) after it");
}

void Gradients::moveToHost() {
  if (!areInEngine())
    return;
  const runtime::PlainDispatch plain;
  const double unscale = 1 / model.control->controls().lossScale;
  for (auto &[name, gradient] : model.settledStore().readGradients(reached))
    if (const auto [known, isNew] = onHost.try_emplace(name, gradient.mul_(unscale)); !isNew)
      known->second.add_(gradient);
  model.control->abandonUpdate();
  model.engine().discardGradients();
}

void Gradients::mergeOnHost() {
  if (!onHost.empty())
    moveToHost();
}

at::Tensor Gradients::read(const std::string &name) {
  const runtime::PlainDispatch plain;
  const runtime::StateTensor &tensor = tensorNamed(name);
  refuseStale({tensor.name}, "the gradient of " + name + " was asked for");
  mergeOnHost();
  if (const auto found = onHost.find(tensor.name); found != onHost.end())
    return found->second.clone();
  if (areInEngine() && reached.contains(tensor.name))
    return model.settledStore()
        .readGradients({tensor.name})
        .at(tensor.name)
        .div_(model.control->controls().lossScale);
  return zeroed.contains(tensor.name) ? runtime::zeroGradient(tensor) : at::Tensor();
}

void Gradients::write(const std::string &name, const at::Tensor &value) {
  const runtime::PlainDispatch plain;
  const runtime::StateTensor &tensor = tensorNamed(name);
  if (!tensor.format)
    throw Failure(name + " is not trained, so it has no gradient", "unfreeze it first");
  if (!value.defined() || value.sizes() != shapeOf(tensor))
    throw Failure(c10::str("the gradient of ", name, " must have the shape ", shapeOf(tensor)));
  refuseUnfinishedStep();
  moveToHost();
  onHost[tensor.name] = runtime::zeroGradient(tensor).copy_(value);
  stale.erase(tensor.name);
}

double Gradients::norm() {
  refuseStale(stale, "the gradients' norm was asked for");
  mergeOnHost();
  if (areInEngine())
    return model.engine().gradientNorm();
  const runtime::PlainDispatch plain;
  double squares = 0;
  for (const auto &[name, gradient] : onHost)
    squares += squaredNorm(gradient);
  return std::sqrt(squares);
}

void Gradients::scale(double factor) {
  if (factor < 0)
    moveToHost();
  if (areInEngine())
    model.control->scaleGradients(factor);
  const runtime::PlainDispatch plain;
  for (auto &[name, gradient] : onHost)
    gradient.mul_(factor);
}

void Gradients::clear(bool setToNone) {
  const Names present = setToNone ? Names{} : names();
  zeroed = {present.begin(), present.end()};
  stale.clear();
  onHost.clear();
  model.control->abandonUpdate();
  model.engine().discardGradients();
}

void Gradients::clear(const Names &names) {
  const NameSet cleared = firstNames(names), waiting = inEngine();
  if (areInEngine() && std::ranges::includes(cleared, waiting)) {
    model.control->abandonUpdate();
    model.engine().discardGradients();
  } else if (llvm::any_of(cleared, [&](const std::string &name) { return waiting.contains(name); })) {
    moveToHost();
  }
  for (const std::string &name : cleared) {
    zeroed.erase(name);
    stale.erase(name);
    onHost.erase(name);
  }
}

void Gradients::beforeBackward() {
  refuseUnfinishedStep();
  if (model.control->hasScaledGradients())
    moveToHost();
}

void Gradients::afterBackward() {
  if (model.control->isFirstBatch())
    reached.clear();
  model.control->finishBatch();
  sums = true;
  for (int32_t parameter : model.engine().parametersWithGradients())
    reached.insert(model.names().ofTrained(parameter));
}

void Gradients::leaveToStep() {
  sums = false;
  stale.clear();
}

StepResult Gradients::countUpdate(const UpdateResult &update) {
  runtime::UpdateControl &control = *model.control;
  const StepResult result{
      .gradientNorm = update.stats.norm, .skipped = update.stats.skip != 0, .lossScale = control.lossScale()};
  const bool hadDiverged = control.hasDiverged();
  const int64_t generation = control.generation();
  control.finishUpdate(update.stats, update.updated);
  model.loop().afterUpdate(update.updated, generation);
  if (control.hasDiverged() && !hadDiverged)
    model.options.notice("the gradients of step " + std::to_string(control.history().updates) +
                         " are not finite, so neither are the weights from here on");
  return result;
}

void Gradients::refuseUnfinishedStep() const {
  if (!sums && !model.control->isFirstBatch())
    throw Failure("the model is in the middle of an accumulated step",
                  "call step until its result is `finished`");
}

std::map<int32_t, UpdateSettings> Gradients::comingSettings(const NameSet &names) const {
  const std::vector<UpdateSettings> table =
      names.empty() ? std::vector<UpdateSettings>{} : model.control->settingsTable();
  std::map<int32_t, UpdateSettings> settings;
  for (const std::string &name : names) {
    const int32_t index = model.names().find(name).trainedIndex;
    settings[index] = table[2 * static_cast<size_t>(index)];
  }
  return settings;
}

StepResult Gradients::update(const Names &frozen) {
  Names wanted = frozen;
  for (const std::string &name : names())
    if (!zeroed.contains(name) ||
        !std::ranges::binary_search(model.control->leftOut, model.names().find(name).index))
      wanted.push_back(name);
  return updateSome(wanted);
}

StepResult Gradients::updateSome(const Names &given) {
  refuseUnfinishedStep();
  const NameSet named = firstNames(given);
  NameSet waiting = inEngine(), wanted, withZeros;
  std::ranges::set_intersection(named, names(), std::inserter(wanted, wanted.end()));
  refuseStale(wanted, "another update was asked for");
  if (wanted.empty()) {
    if (waiting.empty() && areInEngine()) // Backward has only reached inputs.
      clear(Names{});
    return {.finished = false, .lossScale = model.control->lossScale()};
  }
  requireSameSettings(model, "updating the weights");
  if (waiting.empty() || !onHost.empty() || !std::ranges::includes(wanted, waiting))
    return updateOnHost(wanted);

  std::ranges::set_difference(wanted, waiting, std::inserter(withZeros, withZeros.end()));
  const std::map<int32_t, UpdateSettings> settings = comingSettings(withZeros);
  UpdateResult update = model.engine().update();
  llvm::append_range(update.updated, llvm::make_first_range(settings));
  stale.merge(waiting);
  const StepResult result = countUpdate(update);
  if (!settings.empty() && !result.skipped)
    runtime::updateOnHost(model.settledStore(), settings, {}, {});
  return result;
}

StepResult Gradients::updateOnHost(const NameSet &names) {
  moveToHost();
  runtime::Store &store = model.settledStore(); // A deferred update must run with its own settings.
  const runtime::PlainDispatch plain;
  double squares = 0;
  for (const std::string &name : names)
    if (const auto found = onHost.find(name); found != onHost.end())
      squares += squaredNorm(found->second);
  Controls controls = model.control->controls();
  controls.lossScale = 1;
  UpdateResult update;
  optimizer::runOnHost(optimizer::Finish{1, &squares, &controls, &update.stats});
  const std::map<int32_t, UpdateSettings> settings = comingSettings(names);
  llvm::append_range(update.updated, llvm::make_first_range(settings));
  if (!update.stats.skip)
    runtime::updateOnHost(store, settings, onHost, update.stats);
  if (!onHost.empty())
    model.control->finishBatch();
  return countUpdate(update);
}

} // namespace memopt::engine
