#include "frontend/Capture.h"

#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

namespace memopt::frontend {
namespace {

using runtime::Stack;

/// Sets autocast for one device on this thread, and puts it back.
class AutocastScope {
public:
  AutocastScope(c10::DeviceType device, std::optional<ir::DType> type)
      : device(device), wasEnabled(at::autocast::is_autocast_enabled(device)),
        oldType(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, type.has_value());
    if (type)
      at::autocast::set_autocast_dtype(device, runtime::scalarType(*type));
  }
  AutocastScope(const AutocastScope &) = delete;
  AutocastScope &operator=(const AutocastScope &) = delete;
  ~AutocastScope() {
    at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(device, wasEnabled);
    at::autocast::set_autocast_dtype(device, oldType);
  }

private:
  c10::DeviceType device;
  bool wasEnabled;
  c10::ScalarType oldType;
};

at::Tensor lossIn(const c10::IValue &result) {
  const std::vector<at::Tensor> tensors = runtime::tensorsIn(result);
  const char *hint = "return the loss first, or name a criterion with --loss";
  if (tensors.empty() || !tensors.front().defined())
    throw Failure("the model returns no tensor to use as the loss", hint);
  const at::Tensor &loss = tensors.front();
  if (loss.numel() != 1 || !loss.is_floating_point())
    throw Failure(c10::str("the loss must be one floating-point number, but it is ", loss.scalar_type(),
                           " of shape ", loss.sizes()),
                  hint);
  if (!loss.requires_grad())
    throw Failure("the loss depends on no trainable parameter",
                  "check that parameters require gradients and that the model was not frozen");
  return loss;
}

bool sameOrder(const at::Tensor &a, const at::Tensor &b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim)
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim))
      return false;
  return true;
}

class StepCapture {
public:
  StepCapture(const std::vector<ModelTensor> &state, const CaptureOptions &options, Profiler &profiler)
      : state(state), options(options), recorder(profiler, options.exact) {}

  Captured run(Source &source, const Stack &inputs) {
    const c10::InferenceMode tracked(false);
    std::vector<at::Tensor> standIns;
    for (const ModelTensor &tensor : state) {
      const runtime::StateTensor &stored = tensor.state;
      standIns.push_back(recorder.addBuffer(stored.role, stored.name, stored.view, stored.format));
      standIns.back().set_requires_grad(stored.format.has_value());
    }
    Stack arguments;
    for (const c10::IValue &input : inputs)
      arguments.push_back(
          runtime::mapTensors(input, [this](const at::Tensor &tensor) { return addInput(tensor); }));

    source.with(recorder, standIns, [&](Source::Forward model, const std::vector<at::Tensor> &leaves) {
      const c10::AutoGradMode gradients(options.train);
      const c10::IValue result = forward(model, arguments);
      if (options.train)
        backward(lossIn(result), leaves);
      else
        captured.result =
            runtime::mapTensors(result, [this](const at::Tensor &tensor) { return addOutput(tensor); });
    });
    refuseUnfaithfulWrites();
    captured.graph = std::move(recorder.graph);
    captured.constants = std::move(recorder.constants);
    return std::move(captured);
  }

private:
  at::Tensor addInput(const at::Tensor &tensor) {
    if (!tensor.defined())
      return tensor;
    const Port &port = captured.inputs.emplace_back(
        Port{"input" + std::to_string(captured.inputs.size()), runtime::denseViewOf(tensor)});
    return recorder.addBuffer(ir::Role::Input, port.buffer, port.view);
  }

  at::Tensor addOutput(const at::Tensor &tensor) {
    if (!tensor.defined())
      return tensor;
    at::Tensor output = recorder.isStandIn(tensor) ? tensor : recorder.addConstant(tensor);
    const ir::Role role = recorder.graph.buffers[recorder.operandOf(output).buffer].role;
    if (role != ir::Role::Activation && role != ir::Role::Output)
      output = output.clone();
    const ir::Operand view = recorder.operandOf(output);
    ir::Buffer &buffer = recorder.graph.buffers[view.buffer];
    if (std::exchange(buffer.role, ir::Role::Output) != ir::Role::Output)
      buffer.name = "output" + std::to_string(captured.outputs.size());
    captured.outputs.push_back({buffer.name, view});
    return output;
  }

  c10::IValue forward(Source::Forward model, const Stack &arguments) {
    if (arguments.size() < options.targets)
      throw Failure("the batch has fewer inputs than the loss has targets",
                    "put the targets last in each batch");
    const AutocastScope autocast(recorder.device().type(), options.amp);
    const auto targets = arguments.end() - static_cast<std::ptrdiff_t>(options.targets);
    const c10::IValue result = model({arguments.begin(), targets});
    recorder.module.clear();
    return options.loss ? options.loss(result, {targets, arguments.end()}) : result;
  }

  void backward(const at::Tensor &loss, const std::vector<at::Tensor> &leaves) {
    const AutocastScope noAutocast(recorder.device().type(), std::nullopt);
    captured.result = addOutput(loss.detach().to(c10::kDouble, false, /*copy=*/true));
    recorder.phase = ir::Phase::Backward;

    // A hook sees each gradient as soon as it is whole, so that the plan can move it out at once.
    std::vector<at::Tensor> trained;
    std::vector<unsigned> hooks;
    const auto unhook = llvm::make_scope_exit([&] {
      for (size_t index = 0; index < hooks.size(); ++index)
        trained[index].remove_hook(hooks[index]);
    });
    for (size_t index = 0; index < leaves.size(); ++index) {
      if (!state[index].state.format)
        continue;
      const at::Tensor &leaf = trained.emplace_back(leaves[index]);
      hooks.push_back(leaf.register_hook(
          [this, &leaves, index](const at::Tensor &gradient) { addGradient(leaves[index], gradient); }));
    }
    const ir::Operand number{.dtype = ir::DType::F64};
    const at::Tensor seed = recorder.addBuffer(ir::Role::Input, kSeedName.str(), number);
    torch::autograd::grad({loss}, trained, {seed.to(loss.scalar_type()).expand(loss.sizes())}, false, false,
                          /*allow_unused=*/true);
  }

  void addGradient(const at::Tensor &parameter, at::Tensor gradient) {
    if (!gradient.defined() || parameter.numel() == 0)
      return;
    if (!recorder.isStandIn(gradient) || !sameOrder(parameter, gradient))
      gradient = parameter.new_empty_strided(parameter.sizes(), parameter.strides()).copy_(gradient);
    recorder.append({.op = ir::builtin::kGradient.str(),
                     .operands = {recorder.operandOf(parameter), recorder.operandOf(gradient)}});
  }

  /// The first buffers of the graph are the model's tensors, in order.
  void refuseUnfaithfulWrites() const {
    for (size_t index = 0; index < state.size(); ++index) {
      const runtime::StateTensor &tensor = state[index].state;
      const bool written = recorder.lastWriter(static_cast<ir::BufferId>(index)) != nullptr;
      if (!state[index].overlaps.empty() && (written || tensor.format))
        throw Failure(
            tensor.name + " changes, and shares part of its memory with " + state[index].overlaps,
            "give each its own memory with clone(), or make one a slice of the other inside forward");
      if (written && runtime::scalarType(tensor.view.dtype) != tensor.originalType)
        throw Failure("forward writes to " + tensor.name +
                          ", which under mixed precision is only a rounded copy",
                      "use --amp off");
    }
  }

  const std::vector<ModelTensor> &state;
  const CaptureOptions &options;
  Recorder recorder;
  Captured captured;
};

} // namespace

Captured capture(Source &source, const std::vector<ModelTensor> &state, const Stack &inputs,
                 const CaptureOptions &options, Profiler &profiler) {
  return StepCapture(state, options, profiler).run(source, inputs);
}

} // namespace memopt::frontend
