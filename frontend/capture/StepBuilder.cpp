#include "frontend/capture/StepBuilder.h"

#include "frontend/Overlap.h"
#include "runtime/Tensors.h"
#include "runtime/state/StateValues.h"

#include <c10/core/InferenceMode.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::frontend {

using runtime::Stack;

StepBuilder::StepBuilder(const std::vector<ModelTensor> &state, const StepOptions &options, AsGiven asGiven,
                         Profiler &profiler)
    : recorder(profiler, options.exact), state(state), asGiven(std::move(asGiven)) {
  recorder.workingCopies.provisional = options.provisional;
  recorder.watchesGenerator = options.watchesGenerator;
  captured.flags = recorder.flags;
}

std::vector<at::Tensor> StepBuilder::addState() {
  std::vector<at::Tensor> standIns;
  for (const ModelTensor &tensor : state)
    standIns.push_back(
        recorder.addBuffer(tensor.state.role, tensor.state.name, tensor.state.view, tensor.state.format));
  for (size_t index = 0; index < state.size(); ++index) {
    if (WorkingCopies::widens(state[index].state))
      standIns[index] = recorder.workingCopies.add(index, state[index].state, standIns[index]);
    if (asGiven.tensors.contains(index))
      standIns[index] = copyWithStrides(standIns[index], state[index].lostStrides);
    recorder.layouts.addState(standIns[index], state[index].state.name, {.shifted = state[index].hadOffset});
    standIns[index].set_requires_grad(state[index].state.format.has_value());
  }
  return standIns;
}

Captured StepBuilder::finish() {
  for (size_t index = 0; index < state.size(); ++index)
    if (runtime::isRounded(state[index].state) && recorder.lastWriter(viewOfState(index).buffer))
      recorder.workingCopies.noteWrite(index);
  Captured step = captured;
  step.graph = recorder.graph;
  step.constants = recorder.constants;
  step.weightUses = recorder.workingCopies.uses;
  step.readsInputStorages = recorder.layouts.needsInputStorages;
  if (asGiven.inputStorages)
    cropInputStorages(step);
  return step;
}

AsGiven StepBuilder::noticedCopies(const Stack &inputs) const {
  AsGiven noticed = asGiven;
  for (size_t index = 0; index < state.size(); ++index)
    if (!state[index].lostStrides.empty() && recorder.dependsOnLayout(viewOfState(index).buffer))
      noticed.tensors.insert(index);
  const std::vector<at::Tensor> tensors = runtime::tensorsIn(inputs);
  const auto hasGaps = [](const at::Tensor &tensor) {
    return tensor.defined() && !tensor.is_non_overlapping_and_dense();
  };
  noticed.inputStorages |= recorder.layouts.needsInputStorages && llvm::any_of(tensors, isPartOfStorage);
  noticed.inputs |=
      llvm::any_of(inputBuffers,
                   [this](const auto &input) { return recorder.dependsOnLayout(input.second); }) &&
      (llvm::any_of(tensors, hasGaps) ||
       llvm::any_of(findOverlaps(tensors), std::mem_fn(&std::optional<Overlap>::has_value)));
  return noticed;
}

at::Tensor StepBuilder::copyWithStrides(const at::Tensor &tensor, const ir::Shape &strides) {
  at::Tensor copy;
  recorder.intercept([&] {
    copy = tensor.new_empty_strided(tensor.sizes(), {strides.data(), strides.size()}).copy_(tensor);
  });
  return copy;
}

Stack StepBuilder::addInputs(const Stack &inputs) {
  const std::vector<at::Tensor> tensors = runtime::tensorsIn(inputs);
  const std::vector<std::optional<Overlap>> overlaps = findOverlaps(tensors);
  const std::vector<size_t> firsts = firstOnSameStorage(tensors);
  const bool keepsGaps = asGiven.inputs || asGiven.inputStorages;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (!tensors[index].defined())
      continue;
    ir::Operand view = keepsGaps ? runtime::viewOf(tensors[index]) : runtime::denseViewOf(tensors[index]);
    const Overlap place = asGiven.inputStorages
                              ? Overlap{firsts[index], {view.offset * ir::elementSize(view.dtype)}}
                              : (asGiven.inputs ? overlaps[index] : std::nullopt).value_or(Overlap{index});
    const std::string name = "input" + std::to_string(place.first);
    if (place.first == index)
      inputBuffers[index] = recorder.graph.addBuffer({{}, ir::Role::Input, name});
    view.buffer = inputBuffers.at(place.first);
    view.offset = place.offset.count / ir::elementSize(view.dtype);
    Bytes &size = recorder.graph.buffers[view.buffer].size;
    size = asGiven.inputStorages ? Bytes{bytesOfStorage(tensors[index]).numel()}
                                 : std::max(size, runtime::extent(view));
    captured.inputs.push_back({name, view});
  }
  Stack arguments;
  auto port = captured.inputs.begin();
  for (const c10::IValue &input : inputs)
    arguments.push_back(runtime::mapTensors(input, [&](const at::Tensor &tensor) {
      if (!tensor.defined())
        return tensor;
      at::Tensor copy = recorder.standIn(port++->view);
      recorder.layouts.addInput(copy, {.shifted = !asGiven.inputStorages && isPartOfStorage(tensor)});
      return copy;
    }));
  return arguments;
}

/// An input may be a slice of a whole data set, so its buffer keeps only the range that calls use.
void StepBuilder::cropInputStorages(Captured &step) const {
  for (const auto &[first, id] : inputBuffers) {
    std::vector<ir::Operand *> views;
    Bytes start = step.graph.buffers[id].size, end;
    for (ir::Node &node : step.graph.nodes) {
      for (ir::Operand &view : node.operands) {
        if (view.buffer != id)
          continue;
        views.push_back(&view);
        start = std::min(start,
                         {view.offset * ir::elementSize(view.dtype) / kAlignment.count * kAlignment.count});
        end = std::max(end, runtime::extent(view));
      }
    }
    for (ir::Operand *view : views)
      view->offset -= start.count / ir::elementSize(view->dtype);
    const Bytes size = step.graph.buffers[id].size = std::max(end - start, Bytes{});
    for (Port &port : step.inputs)
      if (port.view.buffer == id)
        port = {port.buffer, ir::flatView(id, ir::Access::Read, ir::DType::U8, size.count), start};
  }
}

void StepBuilder::addResult(const c10::IValue &result) {
  const auto isDeferred = [this](const at::Tensor &tensor) {
    return recorder.deferred.contains(tensor.unsafeGetTensorImpl()) && recorder.isStandIn(tensor) &&
           !tensor.is_conj() && !tensor.is_neg() &&
           recorder.graph.buffers[recorder.operandOf(tensor).buffer].role == ir::Role::Activation;
  };
  captured.result = runtime::mapTensors(result, [&](const at::Tensor &tensor) {
    captured.differentiable.push_back(tensor.defined() && tensor.requires_grad());
    if (!isDeferred(tensor))
      return addOutput(tensor);
    return recorder.standIn(captured.outputs.emplace_back(Port{"", recorder.operandOf(tensor)}).view);
  });
}

at::Tensor StepBuilder::addOutput(const at::Tensor &result) {
  if (!result.defined())
    return result;
  const at::Tensor tensor = recorder.workingCopies.materialize(result);
  at::Tensor output =
      recorder.isStandIn(tensor) ? tensor.resolve_conj().resolve_neg() : recorder.addConstant(tensor);
  const ir::Role role = recorder.graph.buffers[recorder.operandOf(output).buffer].role;
  if (role != ir::Role::Activation && role != ir::Role::Output)
    output = output.clone();
  const ir::Operand view = recorder.operandOf(output);
  ir::Buffer &buffer = recorder.graph.buffers[view.buffer];
  if (std::exchange(buffer.role, ir::Role::Output) != ir::Role::Output)
    buffer.name = "output" + std::to_string(captured.outputs.size());
  captured.outputs.push_back(
      {buffer.name, view, std::nullopt, recorder.cached.contains(result.unsafeGetTensorImpl())});
  return recorder.standIn(view);
}

void outlinePorts(Outliner &out, llvm::ArrayRef<Port> ports) {
  out.addStructure(std::ssize(ports));
  for (const Port &port : ports) {
    out.addText(port.buffer);
    out.addStructure(port.isCache);
    out.add(port.view);
  }
}

bool StepBuilder::outlineForward(const std::optional<BackwardPass> &backward) {
  Outliner out;
  out.add(recorder.graph, state.size());
  outlinePorts(out, captured.inputs);
  outlinePorts(out, captured.outputs);
  out.addText(captured.flagsAfterForward.key());
  out.addText(
      c10::str(runtime::mapTensors(captured.result, [](const at::Tensor &) { return at::Tensor(); })));
  const BackwardPass::Structure autograd =
      backward ? backward->structure(recorder) : BackwardPass::Structure{};
  out.addStructure(autograd.numbers);
  out.addStructure(autograd.hasUserCode);
  captured.forwardOutline = std::make_shared<Outline>(out.finish());
  captured.backwardIsRegular = autograd.isRegular;
  captured.forwardCalls = recorder.graph.nodes.size();
  captured.forwardConstants = recorder.constants.size();
  return autograd.hasUserCode;
}

void StepBuilder::backwardFromLoss(const BackwardPass &pass, const at::Tensor &loss,
                                   const std::vector<at::Tensor> &leaves, const Indices &leftOut) {
  const at::Tensor seed = recorder.addBuffer(ir::Role::Input, kSeedName.str(), {.dtype = ir::DType::F64});
  recorder.phase = ir::Phase::Backward;
  pass.run(recorder, {seed.to(loss.scalar_type()).expand(loss.sizes())}, leftOut,
           [&](size_t index, const at::Tensor &gradient) { collect(index, leaves[index], gradient); });
}

void StepBuilder::backwardFromOutside(const BackwardPass &pass, const std::vector<at::Tensor> &results,
                                      const std::vector<at::Tensor> &leaves, const StepOptions &options,
                                      bool keepsGraph, llvm::ArrayRef<at::Tensor> known) {
  captured.backwardFlags = options.backwardFlags.value_or(captured.flagsAfterForward);
  const runtime::FlagScope flags(captured.backwardFlags);
  captured.seeded = chooseSeeded(results, *options.seeded);
  std::vector<at::Tensor> seeds(results.size());
  for (size_t index : captured.seeded) {
    const Port &port = captured.seeds.emplace_back(
        Port{kSeedName.str() + std::to_string(captured.seeds.size()), runtime::denseViewOf(results[index])});
    seeds[index] = recorder.addBuffer(ir::Role::Input, port.buffer, port.view);
    if (index < known.size() && known[index].defined())
      recorder.inputs->addArgument(recorder.operandOf(seeds[index]), known[index]);
  }
  const std::vector<at::Tensor> gradients = pass.run(
      recorder, std::move(seeds), options.leftOut,
      [&](size_t index, const at::Tensor &gradient) { collect(index, leaves[index], gradient); }, keepsGraph);
  for (const at::Tensor &gradient : gradients)
    captured.inputGradients.push_back(addOutput(gradient).defined() ? std::optional(captured.outputs.back())
                                                                    : std::nullopt);
}

void StepBuilder::collect(size_t index, const at::Tensor &leaf, const at::Tensor &gradient) {
  const at::Tensor home = recorder.standIn(viewOfState(index));
  const bool ready = recorder.isStandIn(gradient) && !gradient.is_neg() && leaf.strides() == home.strides();
  const at::Tensor dense =
      ready ? gradient : home.new_empty_strided(home.sizes(), home.strides()).copy_(gradient);
  recorder.append({.op = ir::builtin::kGradient.str(),
                   .operands = {recorder.operandOf(home), recorder.operandOf(dense)}});
}

/// The first buffers of the graph are the model's tensors, in order.
ir::Operand StepBuilder::viewOfState(size_t index) const {
  ir::Operand view = state[index].state.view;
  view.buffer = static_cast<ir::BufferId>(index);
  return view;
}

void StepBuilder::keepReplacedData(size_t index, const at::Tensor &leaf, bool keepsOld) {
  const ir::Operand home = viewOfState(index);
  if (const std::optional<runtime::Quantized> &quantized = state[index].state.quantized) {
    if (WorkingCopies::weightOf(leaf) != index || runtime::viewOf(leaf) != quantized->view)
      recorder.workingCopies.noteWrite(index);
    return;
  }
  if (runtime::isRounded(state[index].state)) {
    if (WorkingCopies::weightOf(leaf) != index ||
        runtime::viewOf(WorkingCopies::narrow(leaf), home.buffer) != home)
      recorder.workingCopies.noteWrite(index);
    return;
  }
  const at::Tensor given = recorder.workingCopies.materialize(leaf);
  const at::Tensor value = recorder.isStandIn(given) ? given : recorder.addConstant(given);
  const ir::Operand now = runtime::viewOf(value, recorder.operandOf(value).buffer);
  if (now == home)
    return;
  const ir::Role role = recorder.graph.buffers[now.buffer].role;
  if (now.sizes != home.sizes || now.dtype != home.dtype || state[index].state.sharesMemory() ||
      role == ir::Role::Parameter || role == ir::Role::ModuleBuffer)
    throw Failure("forward changes the shape, the type or the place of " + state[index].state.name,
                  "keep its layout fixed, and change its values with copy_()");
  if (keepsOld)
    recorder.moveToCopy(home.buffer);
  recorder.standIn(home).copy_(recorder.standIn(now));
}

std::unique_ptr<StepBuilder> buildStep(const std::vector<ModelTensor> &state, const Stack &inputs,
                                       const StepOptions &options, AsGiven &asGiven, Profiler &profiler,
                                       llvm::function_ref<void(StepBuilder &)> record) {
  const c10::InferenceMode tracked(false);
  while (true) {
    auto step = std::make_unique<StepBuilder>(state, options, asGiven, profiler);
    try {
      step->recorder.watch([&] { record(*step); });
      if (step->noticedCopies(inputs) == asGiven)
        return step;
    } catch (const Failure &) {
      if (step->noticedCopies(inputs) == asGiven)
        throw;
    }
    asGiven = step->noticedCopies(inputs);
  }
}

} // namespace memopt::frontend
