/// \file
/// Captures one step of a model as a logical graph, without allocating any of its tensors.
#pragma once

#include "frontend/State.h"
#include "frontend/Step.h"
#include "frontend/WorkingCopies.h"
#include "frontend/capture/Outline.h"
#include "frontend/capture/Profiler.h"
#include "support/Failure.h"

#include <set>

namespace memopt::frontend {

/// A view of one of the graph's input or output buffers.
struct Port {
  std::string buffer; ///< Empty for a result that is left out until it is asked for.
  ir::Operand view;
  std::optional<Bytes> storageStart; ///< If set, `view` is the bytes of the input's storage from here on.
  bool isCache = false;              ///< It is a result that counts towards the budget.
};

/// What must keep its gaps and overlaps. Dense copies take less memory, and mostly act the same.
struct AsGiven {
  bool inputs = false;
  bool inputStorages = false; ///< The inputs also keep their places in their storages.
  std::set<size_t> tensors;   ///< Of the model's.

  bool operator==(const AsGiven &) const = default;
};

/// The input that holds, as one double, the gradient that backward starts from.
inline constexpr llvm::StringLiteral kSeedName = "seed";

struct Captured {
  ir::Graph graph; ///< Not yet chunked: each gradient ends in a `memopt.gradient`.
  std::vector<runtime::StateTensor> constants;
  std::vector<Port> inputs;            ///< For each defined tensor in the inputs.
  std::vector<Port> outputs;           ///< The same for `result`. In training, the loss as a double.
  c10::IValue result;                  ///< What the step returns, with stand-ins for its tensors.
  std::vector<Assignment> assignments; ///< To make after the step. They hold no tensors.
  WeightUses weightUses;
  bool readsInputStorages = false; ///< It only serves inputs that lie in their storages as these do.
  /// The flags that the step starts with, that its forward pass leaves, and that its backward pass starts
  /// with.
  runtime::BackendFlags flags, flagsAfterForward, backwardFlags;

  /// All that steers the backward pass, unless that has user code. Null if no other shape may follow from
  /// this one.
  std::shared_ptr<const Outline> forwardOutline;
  size_t forwardCalls = 0, forwardConstants = 0;
  bool backwardIsRegular = true; ///< See `BackwardPass::Structure`.

  // The rest is for a caller who computes the loss.
  std::vector<bool> differentiable; ///< For each tensor in `result`.
  Indices seeded;
  std::vector<Port> seeds;                         ///< The gradient of each of `seeded`.
  std::vector<std::optional<Port>> inputGradients; ///< For each tensor in the inputs.

  // The rest is for a `Recording`. Its `inputs` end with the real tensors that forward reads.
  std::string forwardKey, backwardKey;
  std::shared_ptr<const Outline> backwardOutline;
  /// Another call with the same forward pass may have another backward pass, since this one has hooks or
  /// reads values, as `prod`'s formula looks for zeros.
  bool backwardMayDiffer = false;
  std::vector<Port> backwardInputs;  ///< The real tensors that only backward reads.
  std::vector<Port> backwardOutputs; ///< The tensors that code in backward keeps.
};

/// A step while it is being recorded, with at least its forward pass.
struct StepSoFar {
  const Captured &rest; ///< Has a `forwardOutline`.
  const ir::Graph &graph;
  const std::vector<runtime::StateTensor> &constants;
};

/// Only the layouts of `inputs` are used. Throws `Failure` where a plan could differ from eager.
Captured capture(Source &source, const std::vector<ModelTensor> &state, const runtime::Stack &inputs,
                 const StepOptions &options, Profiler &profiler);

/// The same, but empty if `suffices` accepts the forward pass alone.
std::optional<Captured> captureUnless(llvm::function_ref<bool(const StepSoFar &)> suffices, Source &source,
                                      const std::vector<ModelTensor> &state, const runtime::Stack &inputs,
                                      const StepOptions &options, Profiler &profiler);

} // namespace memopt::frontend
