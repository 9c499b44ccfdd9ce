#include "frontend/Capture.h"

#include "frontend/Recorder.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <c10/core/InferenceMode.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::frontend {
namespace {

using runtime::Stack;

class StepCapture {
public:
  StepCapture(const std::vector<ModelTensor> &state, const StepOptions &options, Profiler &profiler)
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

    const std::unique_ptr<Binding> binding = source.bind(recorder, standIns);
    binding->run([&](Binding::Forward model, const std::vector<at::Tensor> &leaves) {
      const c10::AutoGradMode gradients(options.train);
      const c10::IValue result = runForward(recorder, model, arguments, options);
      if (options.train)
        backward(lossIn(result), leaves);
      else
        captured.result =
            runtime::mapTensors(result, [this](const at::Tensor &tensor) { return addOutput(tensor); });
      captured.assignments = binding->finishAssignments();
      for (const Assignment &assignment : captured.assignments)
        if (!runtime::tensorsIn(assignment.value).empty())
          throw NotReplayable("forward assigns a tensor of another shape or type to the attribute " +
                                  assignment.name,
                              "keep that state in a buffer of a fixed shape");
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

  void backward(const at::Tensor &loss, const std::vector<at::Tensor> &leaves) {
    captured.result = addOutput(loss.detach().to(c10::kDouble, false, /*copy=*/true));
    const at::Tensor seed = recorder.addBuffer(ir::Role::Input, kSeedName.str(), {.dtype = ir::DType::F64});
    runBackward(recorder, loss, seed, leaves, [&](size_t index, const at::Tensor &gradient) {
      const at::Tensor onDevice = recorder.isStandIn(gradient) ? gradient : recorder.addConstant(gradient);
      recorder.append({.op = ir::builtin::kGradient.str(),
                       .operands = {recorder.operandOf(leaves[index]), recorder.operandOf(onDevice)}});
    });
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
  const StepOptions &options;
  Recorder recorder;
  Captured captured;
};

} // namespace

Captured capture(Source &source, const std::vector<ModelTensor> &state, const Stack &inputs,
                 const StepOptions &options, Profiler &profiler) {
  return StepCapture(state, options, profiler).run(source, inputs);
}

} // namespace memopt::frontend
