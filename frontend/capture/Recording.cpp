#include "frontend/capture/Recording.h"

#include "frontend/capture/StepBuilder.h"
#include "runtime/Tensors.h"

#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::frontend {
namespace {

using runtime::Stack;

/// `is_alias_of` would ask for their addresses.
bool haveOneStorage(const at::Tensor &a, const at::Tensor &b) {
  return a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

/// The outputs become deferred, and the deferred results outputs.
void exchangeOutputs(Captured &step) {
  for (ir::Buffer &buffer : step.graph.buffers)
    if (buffer.role == ir::Role::Output)
      buffer = {buffer.size, ir::Role::Activation};
  for (Port &port : step.outputs) {
    ir::Buffer &buffer = step.graph.buffers[port.view.buffer];
    if (port.buffer.empty())
      buffer = {buffer.size, ir::Role::Output, "output" + std::to_string(port.view.buffer)};
    port.buffer = port.buffer.empty() ? buffer.name : "";
  }
}

std::vector<Port> portsOf(llvm::ArrayRef<InputValues::Outside> reads, const ir::Graph &graph) {
  std::vector<Port> ports;
  for (const InputValues::Outside &read : reads)
    ports.push_back({graph.buffers[read.view.buffer].name, read.view});
  return ports;
}

std::vector<at::Tensor> valuesOf(llvm::ArrayRef<InputValues::Outside> reads) {
  std::vector<at::Tensor> values;
  for (const InputValues::Outside &read : reads)
    values.push_back(read.copy);
  return values;
}

} // namespace

Recording::Recording(Source &source, const std::vector<ModelTensor> &state, const Stack &inputs,
                     const Stack &values, const StepOptions &options, AsGiven &sticky, Profiler &profiler)
    : source(source), given(inputs) {
  step = buildStep(state, inputs, options, sticky, profiler,
                   [&](StepBuilder &builder) { recordForward(builder, values, options); });
  asGiven = sticky;
  const Recorder &recorder = step->recorder;
  llvm::append_range(step->captured.inputs, portsOf(recorder.inputs->outside, recorder.graph));
  hasUserCode = step->outlineForward(backward);
  forwardKey = step->captured.forwardKey = step->captured.forwardOutline->key();
  if (recorder.layouts.needsInputStorages || asGiven.inputStorages)
    step->captured.forwardOutline.reset();
  forward = step->captured;
  forward.graph.buffers = recorder.graph.buffers;
  forwardReads = recorder.inputs->outside.size();
}

Recording::~Recording() = default;

void Recording::recordForward(StepBuilder &builder, const Stack &values, const StepOptions &options) {
  Recorder &recorder = builder.recorder;
  InputValues &known = recorder.inputs.emplace();
  standIns = builder.addState();
  const Stack arguments = builder.addInputs(given);
  auto port = builder.captured.inputs.begin();
  for (const at::Tensor &value : runtime::tensorsIn(values))
    if (value.defined() && !builder.keepsInputStorages()) // The model could read what lies around it.
      known.addArgument(port++->view, value);
  if (options.train)
    requireGradientsLike(arguments, given);

  source.bind(recorder, standIns)->run([&](Binding::Forward model, const std::vector<at::Tensor> &leaves) {
    const c10::AutoGradMode gradients(options.train);
    const c10::IValue result = runForward(recorder, model, arguments, options);
    builder.captured.backwardFlags = builder.captured.flagsAfterForward = runtime::BackendFlags::current();
    builder.addResult(result);
    results = runtime::tensorsIn(result);
    if (options.train)
      backward.emplace(results, leaves, runtime::tensorsIn(arguments));
    for (size_t index = 0; index < leaves.size(); ++index) {
      builder.keepReplacedData(index, leaves[index], /*keepsOld=*/true);
      if (!haveOneStorage(leaves[index], standIns[index]))
        standIns[index] = leaves[index].variable_data().set_requires_grad(standIns[index].requires_grad());
    }
  });
}

void Recording::setGradients(const std::vector<at::Tensor> &gradients, double weight) {
  scalarGradients.assign(results.size(), {});
  for (const auto &[known, gradient] : llvm::zip(scalarGradients, gradients))
    if (gradient.defined() && gradient.numel() == 1)
      known = weight == 1 ? gradient : gradient.mul(weight);
}

void Recording::recordBackward(const StepOptions &options) {
  const c10::InferenceMode tracked(false);
  if (hasUserCode && scalarGradients.empty())
    for (const at::Tensor &result : results)
      scalarGradients.push_back(
          result.defined() && result.numel() == 1 ? at::ones(result.sizes(), c10::kFloat) : at::Tensor());
  Recorder &recorder = step->recorder;
  Captured &captured = step->captured;
  recorder.rewind(forward.forwardCalls, forward.graph.buffers);
  captured = forward;
  backwardKey.clear();
  recorder.phase = ir::Phase::Backward;
  const int64_t valueReads = recorder.valueReads;
  const auto record = [&](Binding::Forward, const std::vector<at::Tensor> &leaves) {
    step->backwardFromOutside(*backward, results, leaves, options, /*keepsGraph=*/!hasUserCode,
                              hasUserCode ? scalarGradients : std::vector<at::Tensor>());
    for (const KeptTensor &kept : hasUserCode ? recorder.kept->take() : std::vector<KeptTensor>{}) {
      keptInBackward.push_back(kept.tensor);
      // The forward pass has already run when this output gets its memory.
      const bool isOfForward = recorder.isStandIn(kept.twin) &&
                               recorder.operandOf(kept.twin).buffer < std::ssize(forward.graph.buffers);
      step->addOutput(isOfForward ? kept.twin.detach().clone() : kept.twin);
      captured.backwardOutputs.push_back(captured.outputs.back());
    }
    for (size_t index = 0; index < leaves.size(); ++index)
      if (!haveOneStorage(leaves[index], standIns[index]) || recorder.writesTo(leaves[index]) > 0)
        step->keepReplacedData(index, leaves[index], /*keepsOld=*/false);
  };
  recorder.watch([&] { source.bind(recorder, standIns)->run(record); });
  if (step->noticedCopies(given) != asGiven)
    throw NotPlannable("the backward pass depends on the gaps in an input or a parameter",
                       "make that tensor contiguous");
  captured.backwardInputs =
      portsOf(llvm::ArrayRef<InputValues::Outside>(recorder.inputs->outside).drop_front(forwardReads),
              recorder.graph);
  captured.backwardMayDiffer =
      hasUserCode || recorder.valueReads > valueReads || !captured.backwardInputs.empty();

  Outliner out;
  out.add(recorder.graph, forward.graph.buffers.size(), forward.forwardCalls);
  for (const std::vector<Port> *ports :
       {&captured.seeds, &captured.outputs, &captured.backwardInputs, &captured.backwardOutputs})
    outlinePorts(out, *ports);
  for (const std::optional<Port> &port : captured.inputGradients)
    out.addStructure(port ? port->view.buffer : -1);
  captured.backwardOutline = std::make_shared<Outline>(out.finish());
  backwardKey = captured.backwardOutline->key();
}

bool Recording::reads(llvm::ArrayRef<size_t> tensors) const {
  const std::set<size_t> wanted(tensors.begin(), tensors.end());
  return llvm::any_of(step->recorder.graph.nodes, [&](const ir::Node &call) {
    return llvm::any_of(call.operands, [&](const ir::Operand &view) { return wanted.contains(view.buffer); });
  });
}

void Recording::findLateHooks() {
  hasUserCode = hasUserCode || backward->structure(step->recorder).hasUserCode;
}

void Recording::selectDeferred(bool on) {
  if (std::exchange(selectsDeferred, on) != on)
    forwardKey = on ? forwardKey + '*' : forwardKey.substr(0, forwardKey.size() - 1);
}

std::optional<StepSoFar> Recording::soFar() const {
  return forward.forwardOutline && !selectsDeferred ? std::optional(step->soFar()) : std::nullopt;
}

Captured Recording::captured() const {
  Captured whole = step->finish();
  if (selectsDeferred) {
    whole.graph.nodes.resize(forward.forwardCalls);
    whole.forwardOutline.reset();
    whole.graph.buffers.resize(forward.graph.buffers.size());
    whole.outputs = forward.outputs;
    exchangeOutputs(whole);
  }
  whole.forwardKey = forwardKey;
  whole.backwardKey = backwardKey;
  return whole;
}

std::vector<at::Tensor> Recording::outsideInputs() const {
  return valuesOf(
      llvm::ArrayRef<InputValues::Outside>(step->recorder.inputs->outside).take_front(forwardReads));
}

std::vector<at::Tensor> Recording::backwardInputs() const {
  return valuesOf(
      llvm::ArrayRef<InputValues::Outside>(step->recorder.inputs->outside).drop_front(forwardReads));
}

Stack Recording::inputs() const {
  Stack all = given;
  llvm::append_range(all, outsideInputs());
  return all;
}

} // namespace memopt::frontend
