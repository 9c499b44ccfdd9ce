/// \file
/// The training loop over an engine's forward, backward and update, whether the caller makes those calls or
/// `step` does. It decides which call may follow which, and repeats a forward pass that the engine no longer
/// holds.
#pragma once

#include "engine/Engine.h"
#include "engine/Gradients.h"
#include "runtime/state/SavedBuffers.h"

namespace memopt::engine {

class Session;

class TrainingLoop : public std::enable_shared_from_this<TrainingLoop> {
public:
  /// One of the caller's own calls. It lives until its backward pass, or as long as results are deferred.
  struct Call;

  explicit TrainingLoop(Session &model) : gradients(model), model(model) {}

  /// One batch of a model that computes its own loss. `next` is the batch that is likely to follow, or null.
  StepResult step(const Inputs &inputs, const Inputs *next);

  /// The caller's own loop. Autograd starts the backward pass.
  c10::IValue forward(const Inputs &inputs);

  /// For the last `forward`, if its model deferred results: gives its result again, with values for just
  /// those.
  std::function<c10::IValue()> takeDeferred() { return std::exchange(deferred, nullptr); }

  /// Whether a call still has its backward pass to come, or results to compute.
  bool hasOpenCalls() const { return !std::ranges::all_of(open, std::mem_fn(&std::weak_ptr<Call>::expired)); }

  Gradients gradients;

  /// An update of those parameters has ended the weights' `generation`. Calls that read none of them stay
  /// valid.
  void afterUpdate(const std::vector<int32_t> &updated, int64_t generation);

  /// Keeps the present values of `buffers` for each call whose backward pass may still come.
  void beforeWrites(llvm::ArrayRef<ir::Buffer> buffers);

private:
  std::vector<at::Tensor> backward(std::shared_ptr<Call> &pending, std::vector<at::Tensor> seeds);
  void inStateOf(Call &call, llvm::function_ref<void()> work);
  c10::IValue computeDeferred(Call &call);
  void repeatForward(Call &call, const BackwardStart &start);
  c10::IValue forUser(const c10::IValue &result, const std::vector<bool> &differentiable) const;

  Session &model;
  std::vector<std::weak_ptr<Call>> open;
  std::function<c10::IValue()> deferred;
  int64_t calls = 0;
  Call *running = nullptr; ///< The call whose forward pass is under way.
};

} // namespace memopt::engine
