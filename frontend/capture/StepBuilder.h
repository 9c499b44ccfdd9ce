/// \file
/// What every capture does around the model's own calls: it gives the graph its state, inputs, results and
/// gradients.
#pragma once

#include "frontend/capture/Capture.h"
#include "frontend/capture/Recorder.h"

namespace memopt::frontend {

/// The methods that add calls must run under the recorder.
class StepBuilder {
public:
  /// `state` and `profiler` must outlive the builder.
  StepBuilder(const std::vector<ModelTensor> &state, const StepOptions &options, AsGiven asGiven,
              Profiler &profiler);

  /// A stand-in for each of the model's tensors.
  std::vector<at::Tensor> addState();

  /// Gives each input a dense buffer of its own, unless it is to be as given.
  runtime::Stack addInputs(const runtime::Stack &inputs);

  void addResult(const c10::IValue &result);
  at::Tensor addOutput(const at::Tensor &result);

  /// Ends the forward pass, and sets `captured.forwardOutline`. Returns whether backward has user code.
  bool outlineForward(const std::optional<BackwardPass> &backward);

  StepSoFar soFar() const { return {captured, recorder.graph, recorder.constants}; }

  void backwardFromLoss(const BackwardPass &pass, const at::Tensor &loss,
                        const std::vector<at::Tensor> &leaves, const Indices &leftOut);

  /// For a caller who computes the loss. `pass` is that of `results`. The model may read those of their
  /// gradients that are defined in `known`.
  void backwardFromOutside(const BackwardPass &pass, const std::vector<at::Tensor> &results,
                           const std::vector<at::Tensor> &leaves, const StepOptions &options, bool keepsGraph,
                           llvm::ArrayRef<at::Tensor> known = {});

  /// `set_data`, `set_` and `resize_` point a tensor at other memory, whose values the next step starts from.
  /// With `keepsOld`, stand-ins for its old memory keep their values.
  void keepReplacedData(size_t index, const at::Tensor &leaf, bool keepsOld);

  /// What should be as given, because the model could tell a dense copy from it, as far as it has run.
  AsGiven noticedCopies(const runtime::Stack &inputs) const;

  bool keepsInputStorages() const { return asGiven.inputStorages; }

  /// The step as far as it has been recorded.
  Captured finish();

  Recorder recorder;
  Captured captured; ///< Without the graph and its constants.

private:
  at::Tensor copyWithStrides(const at::Tensor &tensor, const ir::Shape &strides);
  void cropInputStorages(Captured &step) const;
  void collect(size_t index, const at::Tensor &leaf, const at::Tensor &gradient);
  ir::Operand viewOfState(size_t index) const;

  const std::vector<ModelTensor> &state;
  const AsGiven asGiven;
  std::map<size_t, ir::BufferId> inputBuffers; ///< By the first input in each.
};

void outlinePorts(Outliner &out, llvm::ArrayRef<Port> ports);

/// Has `record` run the model. If the model could tell a dense copy from its original, that goes into
/// `asGiven`, and all starts again.
std::unique_ptr<StepBuilder> buildStep(const std::vector<ModelTensor> &state, const runtime::Stack &inputs,
                                       const StepOptions &options, AsGiven &asGiven, Profiler &profiler,
                                       llvm::function_ref<void(StepBuilder &)> record);

} // namespace memopt::frontend
