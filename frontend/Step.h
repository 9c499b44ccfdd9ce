/// \file
/// Drives a model's forward and backward passes under an `Interceptor`.
#pragma once

#include "frontend/Source.h"
#include "runtime/BackendFlags.h"

namespace memopt::frontend {

/// Rising indices into a list of tensors.
using Indices = std::vector<size_t>;

struct StepOptions {
  bool train = true;            ///< Run backward too. Otherwise gradient mode is off.
  std::optional<ir::DType> amp; ///< The type that autocast computes in.
  bool exact = false;
  /// Turns the model's result and the last `targets` inputs into the loss. By default that is the first
  /// result.
  std::function<at::Tensor(const c10::IValue &, const runtime::Stack &)> loss;
  size_t targets = 0;
  /// If set, the caller computes the loss between the two passes, and these results get its gradients.
  std::optional<Indices> seeded;
  Indices leftOut; ///< Those of the model's tensors that get no gradient, although they require one.
  /// With `seeded`: the flags that the caller starts backward under, unless it keeps those that forward
  /// leaves.
  std::optional<runtime::BackendFlags> backwardFlags;
  bool watchesGenerator = true; ///< Not while another thread is drawing from it.
  bool provisional = false;     ///< See `WorkingCopies`.
};

/// The model's result or, if the options have a loss, that.
c10::IValue runForward(Interceptor &interceptor, Binding::Forward model, const runtime::Stack &inputs,
                       const StepOptions &options);

/// Throws `Failure` unless the first tensor of `result` can be trained on.
at::Tensor lossIn(const c10::IValue &result);

/// Those of `wanted` that can get a gradient or, if none can, the first result that can.
Indices chooseSeeded(const std::vector<at::Tensor> &results, const Indices &wanted);

/// Gives each tensor in `copies` the gradient flag of its original.
void requireGradientsLike(const runtime::Stack &copies, const runtime::Stack &originals);

/// The backward pass of a forward pass that has just run. It keeps autograd's graph, and may be run in a
/// later `Binding::run`.
class BackwardPass {
public:
  using Collect = llvm::function_ref<void(size_t, const at::Tensor &)>;

  BackwardPass(const std::vector<at::Tensor> &results, std::vector<at::Tensor> leaves,
               const std::vector<at::Tensor> &inputs = {});

  /// Starts from the defined ones of `gradients`, which has one for each result. Calls `collect` with the
  /// index and the gradient of each leaf as soon as that is whole, laid out as the leaf is and in the type of
  /// its working copy; autograd keeps none of them. Returns the gradient of each input, undefined where it
  /// has none. With `keepsGraph` it can run again.
  std::vector<at::Tensor> run(Interceptor &interceptor, std::vector<at::Tensor> gradients,
                              const Indices &leftOut, Collect collect, bool keepsGraph = false) const;

  struct Structure {
    std::vector<int64_t> numbers; ///< Equal for graphs with the same nodes and edges, within one process.
    bool hasUserCode = false;     ///< There is a hook, or a node that is not one of LibTorch's formulas.
    /// No formula is known to branch on sizes, other than where they are 1 or equal. `as_strided`'s does.
    bool isRegular = true;
  };
  Structure structure(const Interceptor &interceptor) const;

private:
  struct Edges;

  std::vector<at::Tensor> leaves;
  std::shared_ptr<const Edges> edges;
};

} // namespace memopt::frontend
