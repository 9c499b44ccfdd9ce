#include "frontend/capture/Capture.h"

#include "frontend/capture/LateWrites.h"
#include "frontend/capture/StepBuilder.h"
#include "runtime/Tensors.h"

#include <c10/core/GradMode.h>

namespace memopt::frontend {
namespace {

using runtime::Stack;

/// Returns whether it has left the backward pass out.
bool recordStep(StepBuilder &step, Source &source, const Stack &inputs, const StepOptions &options,
                llvm::function_ref<bool(const StepSoFar &)> suffices) {
  Recorder &recorder = step.recorder;
  Captured &captured = step.captured;
  const std::vector<at::Tensor> standIns = step.addState();
  const Stack arguments = step.addInputs(inputs);
  if (options.seeded)
    requireGradientsLike(arguments, inputs);

  const std::unique_ptr<Binding> binding = source.bind(recorder, standIns);
  bool hasSufficed = false;
  binding->run([&](Binding::Forward model, const std::vector<at::Tensor> &leaves) {
    const c10::AutoGradMode gradients(options.train);
    const c10::IValue result = runForward(recorder, model, arguments, options);
    captured.backwardFlags = captured.flagsAfterForward = runtime::BackendFlags::current();
    const bool hasLoss = options.train && !options.seeded;
    const std::vector<at::Tensor> results =
        hasLoss ? std::vector{lossIn(result)} : runtime::tensorsIn(result);
    if (hasLoss)
      captured.result = step.addOutput(results.front().detach().to(c10::kDouble, false, /*copy=*/true));
    else
      step.addResult(result);
    std::optional<BackwardPass> backward;
    if (options.train)
      backward.emplace(results, leaves, hasLoss ? std::vector<at::Tensor>{} : runtime::tensorsIn(arguments));
    if (step.outlineForward(backward) || !captured.backwardIsRegular || step.keepsInputStorages())
      captured.forwardOutline.reset();
    hasSufficed = captured.forwardOutline && suffices && suffices(step.soFar());
    if (hasLoss && !hasSufficed) {
      step.backwardFromLoss(*backward, results.front(), leaves, options.leftOut);
    } else if (options.seeded && !hasSufficed) {
      step.backwardFromOutside(*backward, results, leaves, options, /*keepsGraph=*/false);
      recorder.phase = ir::Phase::Forward; // What follows belongs there, and is moved.
    }
    const size_t lateWrites = recorder.graph.nodes.size();
    for (size_t index = 0; index < leaves.size(); ++index)
      step.keepReplacedData(index, leaves[index], /*keepsOld=*/false);
    captured.assignments = binding->finishAssignments();
    if (recorder.graph.nodes.size() > lateWrites || !captured.assignments.empty() ||
        recorder.layouts.needsInputStorages)
      captured.forwardOutline.reset();
    if (options.seeded)
      moveIntoForward(recorder, lateWrites);
    for (const Assignment &assignment : captured.assignments)
      if (!runtime::tensorsIn(assignment.value).empty())
        throw NotPlannable("forward assigns a tensor of another shape or type to the attribute " +
                               assignment.name,
                           "keep that state in a buffer of a fixed shape");
  });
  return hasSufficed;
}

} // namespace

Captured capture(Source &source, const std::vector<ModelTensor> &state, const Stack &inputs,
                 const StepOptions &options, Profiler &profiler) {
  return *captureUnless(nullptr, source, state, inputs, options, profiler);
}

std::optional<Captured> captureUnless(llvm::function_ref<bool(const StepSoFar &)> suffices, Source &source,
                                      const std::vector<ModelTensor> &state, const Stack &inputs,
                                      const StepOptions &options, Profiler &profiler) {
  AsGiven asGiven;
  bool hasSufficed = false;
  const auto step = buildStep(state, inputs, options, asGiven, profiler, [&](StepBuilder &builder) {
    hasSufficed = recordStep(builder, source, inputs, options, suffices);
  });
  if (!hasSufficed)
    return step->finish();
  // What follows the backward pass may have shown that this step is not like the others after all.
  return step->captured.forwardOutline ? std::nullopt
                                       : captureUnless(nullptr, source, state, inputs, options, profiler);
}

} // namespace memopt::frontend
