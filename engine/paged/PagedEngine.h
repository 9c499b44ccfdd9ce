/// \file
/// Runs a model eagerly, with its tensors paged through the arena. For models that cannot be planned.
#pragma once

#include "engine/Engine.h"
#include "engine/paged/PagedRun.h"
#include "runtime/paged/PagedState.h"

namespace memopt::engine {

class PagedEngine final : public Engine {
public:
  /// Readies a model for paging, and returns the host memory that is left for activations. If no capture has
  /// settled which weights have a working copy, a rehearsal on `inputs` does.
  static std::optional<Bytes> prepare(ModelContext &model, const Inputs &inputs, Purpose purpose);

  /// The parameters in `accumulated` have gradients in the store, from the batches that `control` has
  /// counted.
  PagedEngine(ModelContext &model, std::optional<Bytes> spillLimit,
              const std::vector<int32_t> &accumulated = {});
  ~PagedEngine() override;

  /// Runs a batch and undoes it, to learn the order of its calls and what they need. Throws `BudgetError`.
  void rehearse(const Inputs &inputs, Purpose purpose);

  /// Follows a change to the settled store's optimizer state, or to the width of its gradients.
  void reloadState(std::optional<Bytes> spillLimit);

  /// `watcher` hears of each later call.
  void watch(std::function<void(const PagedRun::Finished &)> watcher) { run.afterCall = std::move(watcher); }
  /// One paged tensor for each of the compiler's.
  llvm::ArrayRef<at::Tensor> modelTensors() const { return tensors; }

  ForwardResult evaluate(const Inputs &inputs, Purpose purpose, bool onDevice) override;
  ForwardResult forward(const Inputs &inputs, Purpose purpose, const Inputs *next) override;
  bool canResume(const ForwardPass &pass, const BackwardStart &start) const override;
  std::vector<at::Tensor> backward(ForwardPass &pass, const std::vector<at::Tensor> &gradients) override;
  UpdateResult update() override;
  double gradientNorm() override;
  void settle() override { state.settle(); }
  std::vector<int32_t> parametersWithGradients() const override { return state.parametersWithGradients(); }
  bool hasWideGradients() const override { return wide; }
  Report report() const override;

private:
  struct Outcome {
    c10::IValue result; ///< On the host. For `Purpose::Train`, the loss.
    std::vector<frontend::Assignment> assignments;
    std::vector<bool> isCache;        ///< For each tensor in the result.
    std::vector<bool> differentiable; ///< Only in training, like the next.
    std::optional<frontend::BackwardPass> backward;
  };

  Outcome runBatch(const Inputs &inputs, Purpose purpose);
  void beginStep(Purpose purpose);
  void collect(size_t index, const at::Tensor &gradient);
  void checkWrite(const at::Tensor &written);
  void runAndUndo(const Inputs &inputs, Purpose purpose);
  void refuseReplacedData(const std::vector<at::Tensor> &leaves) const;
  void finishStep(Purpose purpose);
  void noteStatistics();
  c10::IValue resultOnDevice(const Outcome &outcome) const;
  std::vector<at::Tensor> runBackward(const frontend::BackwardPass &pass,
                                      const std::vector<at::Tensor> &gradients);
  std::vector<at::Tensor> seedsFor(const Outcome &outcome) const;

  std::set<std::string> &writtenByModel;
  bool wide = options.accumulate > 1 || options.ownLoop;
  runtime::Pager pager;
  runtime::PagedState state;
  PagedRun run;
  std::vector<at::Tensor> tensors;                                     ///< As the model sees them.
  std::vector<std::pair<c10::Storage, ir::Operand>> homes;             ///< Where each of `tensors` belongs.
  std::unordered_map<const c10::StorageImpl *, size_t> indexOfStorage; ///< Into `tensors`.
  std::unique_ptr<frontend::Binding> binding;
  std::map<Purpose, runtime::AccessOrder> orders;
  runtime::Pager::Statistics lastStep;
  Seconds rehearsalTime{0};
  bool warnedOfHostUse = false;
  int64_t steps = 0; ///< Numbers them as they begin.
  /// Set if nothing came between the last forward and backward pass, so that the next step can go by their
  /// order.
  std::optional<Purpose> wholeStep;
};

} // namespace memopt::engine
