/// \file
/// The public functions for a model's state: its tensors, the optimizer's settings, and checkpoints.

#include "api/Impl.h"
#include "engine/state/Checkpoint.h"
#include "engine/state/CheckpointSettings.h"
#include "engine/state/NamedState.h"
#include "runtime/state/Quantized.h"

#include <cmath>

namespace memopt {
namespace {

double nonNegative(double value, const std::string &name) {
  if (!std::isfinite(value) || value < 0)
    throw Error(name + " must be 0 or more");
  return value;
}

} // namespace

void Model::setLearningRate(double learningRate) {
  alive(impl).control->setLearningRate(nonNegative(learningRate, "the learning rate"));
}

void Model::setClip(double clip) { alive(impl).control->setClip(nonNegative(clip, "the clipping norm")); }

void Model::setHyperparameters(const std::vector<std::string> &names, const Hyperparameters &values) {
  guarded([&] {
    compiler::check(values);
    engine::setHyperparameters(alive(impl), names, values);
  });
}

void Model::updateOnly(const std::vector<std::string> &names) {
  guarded([&] { engine::updateOnly(alive(impl), names); });
}

void Model::unfreeze(const std::vector<std::string> &names) {
  guarded([&] { alive(impl).unfreeze(names); });
}

at::Tensor Model::tensor(const std::string &name, std::optional<c10::ScalarType> dtype) {
  return guarded([&] {
    Impl &model = alive(impl);
    const runtime::StateTensor &state = model.compiler.tensors()[model.names().find(name).index].state;
    if (model.empty.contains(state.name))
      throw Failure(state.name + " has no data",
                    "give all of it a value first, as by loading the model's state");
    return runtime::modelValue(state, model.settledStore().read(state.role, state.name, dtype), dtype);
  });
}

std::vector<std::string> Model::quantizedNames() const {
  std::vector<std::string> names;
  for (const frontend::ModelTensor &tensor : alive(impl).compiler.tensors())
    if (tensor.state.quantized)
      names.push_back(tensor.state.name);
  return names;
}

NamedTensors Model::state(const Gather &gather) {
  return guarded([&] {
    const std::vector<at::Tensor> values = alive(impl).readState(false, gather);
    NamedTensors named;
    for (size_t index = 0; index < values.size(); ++index)
      for (const std::string &name : impl->compiler.tensors()[index].names)
        named.emplace_back(name, values[index]);
    return named;
  });
}

torch::jit::Module Model::staticModule(const Gather &gather) & {
  Impl &model = alive(impl);
  return guarded([&] { return model.compiler.source().rebuild(model.readState(false, gather)); });
}

torch::jit::Module Model::staticModule(const Gather &gather) && {
  const Model ended = std::move(*this);
  Impl &model = alive(ended.impl);
  return guarded([&] { return model.compiler.source().rebuild(model.readState(true, gather)); });
}

void Model::loadState(const NamedTensors &values) {
  guarded([&] {
    Impl &model = alive(impl);
    std::set<std::string> names;
    for (const auto &[name, value] : values)
      names.insert(model.compiler.tensors()[model.names().find(name).index].state.name);
    model.requireHostRoomFor(names);
    engine::loadState(model, values);
  });
}

std::vector<std::string> Model::updatedNames() const {
  return guarded([&] { return engine::updatedNames(alive(impl)); });
}

NamedTensors Model::optimizerState() {
  return guarded([&] { return engine::optimizerState(alive(impl)); });
}

void Model::loadOptimizerState(const NamedTensors &values) {
  guarded([&] { engine::loadOptimizerState(alive(impl), values); });
}

std::vector<std::string> Model::nonFiniteTensors() {
  return guarded([&] { return engine::nonFiniteTensors(alive(impl)); });
}

Position Model::position() const {
  const runtime::UpdateHistory history = alive(impl).control->history();
  return {history.updates, history.batches};
}

void Model::setSteps(int64_t steps) {
  if (steps < 0)
    throw Error("the count of updates must be 0 or more");
  alive(impl).control->setUpdateCount(steps);
}

void Model::saveCheckpoint(const std::string &folder, const std::string &extra, std::string_view attachment) {
  guarded([&] { engine::saveCheckpoint(alive(impl), folder, extra, attachment); });
}

void Model::loadCheckpoint(const std::string &folder, Restore restore) {
  guarded([&] { engine::loadCheckpoint(alive(impl), folder, restore); });
}

bool hasCheckpoint(const std::string &folder) { return checkpoint::holdsCheckpoint(folder); }

CheckpointSettings checkpointSettings(const std::string &folder) {
  return guarded([&] { return engine::settingsIn(checkpoint::peekAtCheckpoint(folder), folder); });
}

std::string checkpointAttachment(const std::string &folder) {
  return guarded([&] { return engine::attachmentIn(folder); });
}

std::shared_ptr<void> reserveCheckpointFolder(const std::string &folder) {
  return guarded([&] { return checkpoint::Folder::reserve(folder); });
}

} // namespace memopt
