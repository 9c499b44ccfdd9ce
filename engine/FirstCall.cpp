/// \file
/// What a session does while it has no plan: with no example, and after parameters have been unfrozen.

#include "engine/Session.h"
#include "engine/UnplannedEngine.h"
#include "engine/state/CheckpointTensors.h"
#include "engine/state/CopySpill.h"
#include "engine/state/NamedState.h"
#include "runtime/Tensors.h"
#include "runtime/state/Quantized.h"
#include "runtime/state/StateValues.h"

#include <ATen/ops/empty_strided.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {
namespace {

/// For tensors of which others are trained now. Each keeps its first value.
std::vector<frontend::ModelTensor> describeAgain(const std::vector<frontend::ModelTensor> &old,
                                                 Options options) {
  const runtime::PlainDispatch plain;
  std::vector<frontend::SourceTensor> sources;
  sources.reserve(old.size());
  for (const frontend::ModelTensor &tensor : old) {
    const runtime::StateTensor &state = tensor.state;
    const at::Tensor value =
        state.source.defined() && !state.quantized
            ? state.source.detach()
            : at::empty_strided(shapeOf(state), {state.view.strides.data(), state.view.strides.size()},
                                c10::TensorOptions(c10::kMeta).dtype(state.originalType));
    sources.push_back({tensor.names, value.set_requires_grad(tensor.requiresGrad && !state.quantized),
                       state.role == ir::Role::Parameter});
  }
  options.quantize = Quantization::None;
  std::vector<frontend::ModelTensor> tensors = compiler::describeState(std::move(sources), options);
  for (auto [tensor, before] : llvm::zip(tensors, old)) {
    tensor.lostStrides = tensor.lostStrides.empty() ? before.lostStrides : tensor.lostStrides;
    tensor.hadOffset = before.hadOffset;
    tensor.state.source = before.state.source;
    tensor.state.origin = before.state.origin;
    tensor.state.isEmpty = before.state.isEmpty;
    if (before.state.quantized)
      tensor = before;
  }
  return tensors;
}

} // namespace

/// What must outlast a new layout of the store.
class Session::Carried {
public:
  /// Gives `tensors` the present weights for their first values, unless those are still right.
  Carried(Session &model, std::vector<frontend::ModelTensor> &tensors)
      : model(model), control(*model.control), names(model.names()),
        slotCount(model.store.layout().slotCount) {
    if (model.unplanned && control.generation() == 0)
      return;
    runtime::Store &store = model.settledStore();
    // Copies that stayed in memory would take the room of the new layout, which the old one has not all used.
    const Bytes reserve = store.bytesToTouch(namesOf(tensors)) + store.layout().gradientBytes(/*wide=*/true) +
                          store.layout().weightBytes() + store.diskBytes();
    CopySpill spill(model);
    moments = optimizerState(model, reserve);
    for (const frontend::ModelTensor &tensor : model.compiler.tensors())
      if (const runtime::StateTensor &state = tensor.state; runtime::hasMaster(state.format) &&
                                                            !runtime::isRounded(state) &&
                                                            !(model.unplanned && store.isUntouched(state)))
        spill.keep(masters.emplace_back(state.name, store.read(state.role, state.name, c10::kFloat)).second,
                   reserve);
    std::set<std::string> changed;
    FileWeights::Checksums checksums;
    for (frontend::ModelTensor &tensor : tensors) {
      if (model.unplanned && store.isUntouched(tensor.state))
        continue;
      if (!store.ranks() && model.fileWeights.isAsLoaded(tensor.state, checksums))
        tensor.state.source.reset();
      else
        changed.insert(tensor.state.name);
    }
    const std::map<std::string, at::Tensor> values =
        store.read(/*consume=*/false, /*onlyRank0=*/false, std::nullopt,
                   [&](const runtime::StateTensor &tensor) { return changed.contains(tensor.name); },
                   [&](const at::Tensor &copy) { spill.keep(copy, reserve); });
    for (frontend::ModelTensor &tensor : tensors)
      if (changed.contains(tensor.state.name))
        tensor.state.source = values.at(tensor.state.name);
  }

  /// The store has its new layout.
  void restore() const {
    std::vector<int32_t> numbers;
    numbers.reserve(model.store.layout().trainedCount);
    for (int32_t index = 0; index < model.store.layout().trainedCount; ++index)
      numbers.push_back(names.find(model.names().ofTrained(index)).trainedIndex);
    model.control->continueFrom(control, numbers);
    if (slotCount > model.store.layout().slotCount)
      model.reserveMomentum();
    if (!masters.empty())
      loadState(model, masters);
    if (!moments.empty())
      loadOptimizerState(model, moments);
  }

private:
  Session &model;
  runtime::UpdateControl control;
  TensorNames names;
  int slotCount;
  NamedTensors masters, moments;
};

void Session::awaitFirstCall() {
  current.reset();
  control.reset();
  pagedBecause.clear();
  compiler.restart(*unplanned);
  store.resizeArena({});
  compiler.layOutAsDeclared();
  if (!options.offloadDir.empty())
    compiler.moveExcessToDisk({});
  makeControl();
  current = std::make_unique<UnplannedEngine>(*this);
  tensorNames.emplace(compiler.tensors(), store.layout());
}

void Session::requireHostRoomFor(const std::set<std::string> &names) const {
  if (!unplanned)
    return;
  const Bytes needed = store.bytesToTouch(names), free = pool.freeHostMemory();
  if (needed > std::max(free, Bytes{}))
    pool.refuseHost(needed - free);
}

void Session::beginCall(const Inputs &inputs, Purpose purpose) {
  requireValues("run the model");
  if (!exampleSize && purpose == Purpose::Train)
    exampleSize = inputs.size();
  if (!unplanned)
    return;
  const Carried carried(*this, *unplanned);
  current.reset(); // The control stays for now, so that the first plan knows of clipping and of what is left
                   // out.
  compiler.restart(*unplanned);
  try {
    store.resizeArena(pool.arenaLimit());
    options.ownLoop |= purpose == Purpose::Loop;
    plan(inputs, purpose);
  } catch (...) {
    awaitFirstCall();
    carried.restore();
    throw;
  }
  unplanned.reset();
  control.reset();
  makeControl();
  carried.restore();
}

void Session::unfreeze(const std::vector<std::string> &given) {
  std::vector<NamedTensor> frozen = names().findAll(given);
  std::erase_if(frozen, [](const NamedTensor &tensor) { return tensor.trainedIndex >= 0; });
  if (frozen.empty())
    return;
  for (const NamedTensor &tensor : frozen)
    if (const runtime::StateTensor &state = compiler.tensors()[tensor.index].state;
        options.infer || state.role != ir::Role::Parameter || !ir::isFloating(state.modelView().dtype))
      throw Failure(state.name + " cannot be trained",
                    "unfreeze only floating-point parameters, and leave out `infer`");
  loop().gradients.refuseUnfinishedStep();
  loop().gradients.moveToHost();

  std::vector<frontend::ModelTensor> old = unplanned.value_or(compiler.tensors());
  const Carried carried(*this, old);
  for (const NamedTensor &tensor : frozen) {
    old[tensor.index].requiresGrad = true;
    if (runtime::StateTensor &state = old[tensor.index].state; state.quantized) {
      state.source = runtime::denseSource(state); // It trains on from the values that the model has had.
      state = runtime::unquantized(state);
    }
  }
  unplanned = describeAgain(old, options);
  fileWeights.forget();
  awaitFirstCall();
  carried.restore();
  control->noteNewWeights();
}

} // namespace memopt::engine
