#include "engine/state/NamedState.h"

#include "engine/state/CheckpointTensors.h"
#include "engine/state/CopySpill.h"
#include "frontend/files/TensorFile.h"
#include "runtime/Tensors.h"
#include "runtime/checkpoint/Finite.h"
#include "runtime/optimizer/UpdateRule.h"
#include "runtime/state/Quantized.h"
#include "runtime/state/StateValues.h"
#include "support/Failure.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {
namespace {

/// The parameter's name, and the suffix.
std::pair<std::string, std::string> splitKey(const std::string &key) {
  const size_t dot = std::min(key.rfind('.'), key.size());
  return {key.substr(0, dot), key.substr(dot)};
}

void checkValue(const std::string &name, const at::Tensor &value, c10::IntArrayRef shape) {
  if (!value.defined() || value.is_meta() || value.layout() != c10::kStrided)
    throw Failure("the value for " + name + " is not a dense tensor with data");
  if (value.sizes() != shape)
    throw Failure(c10::str(name, " has the shape ", shape, ", but its value has ", value.sizes()),
                  "load the state of the same model");
}

const runtime::StateTensor &tensorNamed(const Session &model, const std::string &name) {
  return model.compiler.tensors()[model.names().find(name).index].state;
}

/// An fp32 weight is finite if its master is, although its fp16 working copy may have overflowed.
void clearFiniteMasters(runtime::Store &store, const ir::Chunk &chunk, std::byte *weights,
                        std::vector<std::string> &names) {
  std::map<std::string, bool> isFinite;
  std::vector<float> values(runtime::StateRun::kLongest);
  runtime::forEachTrainedRun(store, chunk, weights, /*writes=*/false, [&](const runtime::StateRun &run) {
    optimizer::widen(*chunk.format, run.count, run.weight, run.master, values.data());
    isFinite.try_emplace(run.tensor.name, runtime::isRounded(run.tensor)).first->second &=
        checkpoint::allFinite("F32", values.data(), run.count * static_cast<int64_t>(sizeof(float)));
  });
  std::erase_if(names, [&](const std::string &name) { return isFinite[name]; });
}

} // namespace

void loadState(Session &model, const NamedTensors &values) {
  std::map<const runtime::StateTensor *, at::Tensor> last;
  for (const auto &[name, value] : values) {
    const runtime::StateTensor &tensor = tensorNamed(model, name);
    checkValue(name, value, {tensor.modelView().sizes.data(), tensor.modelView().sizes.size()});
    last[&tensor] = value;
  }
  const c10::NoGradGuard untracked;
  runtime::Store &store = model.settledStore();
  model.control->noteNewWeights();
  for (const auto &[tensor, value] : last) {
    store.write(tensor->role, tensor->name,
                tensor->quantized ? runtime::quantize(*tensor->quantized, value.detach()) : value.detach());
    frontend::releaseWeightPages(value);
    model.empty.erase(tensor->name);
  }
}

std::vector<std::string> updatedNames(const Session &model) {
  const std::vector<int64_t> steps = model.control->history().steps;
  std::vector<std::string> names;
  for (int32_t index = 0; index < std::ssize(steps); ++index)
    if (steps[index] > 0)
      names.push_back(model.names().ofTrained(index));
  return names;
}

NamedTensors optimizerState(Session &model, Bytes reserve) {
  if (model.options.infer)
    return NamedTensors{};
  const std::vector<frontend::ModelTensor> &tensors = model.compiler.tensors();
  const std::vector<int64_t> steps = model.control->history().steps;
  const auto stepsOf = [&](const std::string &name) {
    const int32_t index = model.names().find(name).trainedIndex;
    return index < 0 ? 0 : steps[index];
  };
  CopySpill spill(model);
  std::vector<frontend::ModelTensor> updated = tensors;
  std::erase_if(updated,
                [&](const frontend::ModelTensor &tensor) { return stepsOf(tensor.state.name) == 0; });
  NamedTensors state = readSlots(model.settledStore(), updated,
                                 slotSuffixes(model.options.optimizer, model.control->usesMomentum()),
                                 [&](const at::Tensor &copy) { spill.keep(copy, reserve); });
  for (const frontend::ModelTensor &tensor : tensors)
    if (const int64_t count = stepsOf(tensor.state.name); count > 0)
      state.emplace_back(tensor.state.name + kStepSuffix, at::scalar_tensor(count, c10::kLong));
  return state;
}

void loadOptimizerState(Session &model, const NamedTensors &values) {
  runtime::UpdateHistory history = model.control->history();
  std::ranges::fill(history.steps, 0);
  // The momentum may be set only later.
  const SlotSuffixes suffixes = slotSuffixes(model.options.optimizer, /*momentum=*/true);
  NamedTensors slots;
  for (const auto &[key, value] : values) {
    const auto [name, suffix] = splitKey(key);
    if (suffix != kStepSuffix && !llvm::is_contained(suffixes, suffix))
      throw Failure("this model's optimizer has no state like " + key,
                    "load the state of the same kind of optimizer");
    const int32_t index = model.names().find(name).trainedIndex;
    if (index < 0)
      throw Failure(name + " is not trained, so it has no optimizer state", "leave out " + key);
    const runtime::StateTensor &tensor = tensorNamed(model, name);
    checkValue(key, value, suffix == kStepSuffix ? c10::IntArrayRef() : shapeOf(tensor));
    if (suffix != kStepSuffix)
      slots.emplace_back(tensor.name + suffix, value.detach());
    else if (history.steps[index] = value.item<int64_t>(); history.steps[index] < 0)
      throw Failure(key + " must be 0 or more");
  }
  if (!slots.empty())
    model.reserveMomentum();
  writeSlots(model.settledStore(), model.compiler.tensors(), suffixes, slots);
  model.control->restore(history);
}

std::vector<std::string> nonFiniteTensors(Session &model) {
  runtime::Store &store = model.settledStore();
  const runtime::PlainDispatch plain;
  std::vector<std::string> names;
  const auto examine = [&](const runtime::StateTensor &tensor, std::byte *data) {
    const c10::ScalarType type = runtime::scalarType(tensor.view.dtype);
    // Nothing changes a frozen weight's rounded copy, and the rounding itself may have overflowed.
    if (!tensor.format && type != tensor.originalType)
      return;
    at::Tensor values = runtime::tensorAt(data, tensor.view, c10::kCPU);
    if (!values.is_non_overlapping_and_dense())
      values = values.contiguous();
    if (!checkpoint::allFinite(frontend::storedType(type, {}).dtype, values.const_data_ptr(),
                               static_cast<int64_t>(values.nbytes())))
      names.push_back(tensor.name);
  };
  for (const ir::Chunk &chunk : store.layout().wholeChunks())
    store.access(ir::Role::Parameter, chunk.name, /*writes=*/false, [&](std::byte *weights) {
      const size_t known = names.size();
      for (const ir::ChunkMember &member : chunk.members)
        examine(store.tensor(ir::Role::Parameter, member.name), weights + member.offset.count);
      if (names.size() > known && runtime::hasMaster(chunk.format))
        clearFiniteMasters(store, chunk, weights, names);
    });
  for (const frontend::ModelTensor &tensor : model.compiler.tensors())
    if (tensor.state.role == ir::Role::ModuleBuffer)
      store.access(ir::Role::ModuleBuffer, tensor.state.name, /*writes=*/false,
                   [&](std::byte *data) { examine(tensor.state, data); });
  return names;
}

void setHyperparameters(Session &model, const std::vector<std::string> &names,
                        const Hyperparameters &values) {
  const std::vector<NamedTensor> tensors = model.names().findAll(names);
  const Optimizer kind = values.optimizer.value_or(model.options.optimizer);
  if (updateRule(kind).slotCount() > updateRule(model.options.optimizer).slotCount())
    throw Failure(c10::str("this model's optimizer has too little state for ", updateRule(kind).name),
                  "optimize the model for that optimizer");
  if (values.beta1 != 0 || kind != model.options.optimizer)
    model.reserveMomentum();
  for (const NamedTensor &tensor : tensors)
    if (tensor.trainedIndex >= 0)
      model.control->settingsOf(tensor.trainedIndex) = {.learningRate = values.learningRate,
                                                        .beta1 = values.beta1,
                                                        .beta2 = values.beta2,
                                                        .epsilon = values.epsilon,
                                                        .weightDecay = values.weightDecay,
                                                        .kind = kind};
}

void updateOnly(Session &model, const std::vector<std::string> &names) {
  const std::vector<frontend::ModelTensor> &tensors = model.compiler.tensors();
  std::vector<bool> named(tensors.size());
  for (const NamedTensor &tensor : model.names().findAll(names))
    named[tensor.index] = true;
  frontend::Indices leftOut;
  for (size_t index = 0; index < tensors.size(); ++index)
    if (tensors[index].state.format && !named[index])
      leftOut.push_back(index);
  runtime::UpdateControl &control = *model.control;
  if (leftOut != control.leftOut)
    model.loop().gradients.moveToHost();
  if (leftOut != control.leftOut && !control.isFirstBatch())
    throw Failure("the set of parameters to update cannot change in the middle of an accumulated step",
                  "call step until its result is `finished`");
  control.leftOut = std::move(leftOut);
}

} // namespace memopt::engine
