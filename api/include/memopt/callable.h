/// \file
/// For a model that lives in another language or framework, as the Python package's do: a fuller way to
/// describe a callable, and what it may ask while it runs.
#pragma once

#include "memopt/memory.h"

namespace memopt {

struct Callable {
  Function function;
  NamedTensors parameters, buffers;

  /// Whatever else a checkpoint must hold. If `loadState` throws, the checkpoint is refused.
  std::function<std::string()> saveState;
  std::function<void(const std::string &)> loadState;

  /// These enclose each call of `function`, with any backward pass that is captured with it, and each
  /// backward pass that runs apart from it. `leave` follows a failure too.
  std::function<void()> leave;
  std::function<void(bool backward)> enter;

  /// `function` runs in every call of the model, on stand-ins, and the operators that it calls select the
  /// plan. So it may depend on anything, and read values that follow from its inputs. It runs more than once
  /// for the example, and in the call that turns the model to paged mode. The model has no `step`.
  bool runsInEveryCall = false;
};

MEMOPT_API Model optimize(Callable callable, const Inputs &example, const Options &options = {});
MEMOPT_API Model optimize(Callable callable, std::nullopt_t, const Options &options = {});
MEMOPT_API MemoryTrace traceMemory(Callable callable, const Inputs &example, const Options &options = {});

/// Must call `pass` once, on the same thread. What it throws reaches the caller of `backward`.
using BackwardWrapper = std::function<void(const std::function<void()> &pass)>;

/// Autograd enters the model without going through the caller's code. This has `wrapper` run the model's
/// backward pass for `result`, which `Model::operator()` returned, so that it can set up and clean up.
MEMOPT_API void wrapBackward(const c10::IValue &result, const BackwardWrapper &wrapper);

/// For the last call of `model`, if it has deferred results, which have no values yet. The function runs that
/// forward pass again, and returns its result with values for just those. It fails once the weights have
/// changed.
MEMOPT_API std::function<c10::IValue()> takeDeferredResults(Model &model);

/// The parameters and buffers that the model's own code may have written to since the last time that this was
/// asked. For a caller that keeps copies of them.
MEMOPT_API std::vector<std::string> takeWrittenNames(Model &model);

/// Runs a callable's code on its real tensors, with no recording and no plan, where the budget has room
/// for its activations. That is as fast as eager code, which suits decoding.
class MEMOPT_API DirectCaller {
public:
  /// For calls like the last one of `model`, which had no gradients, and these inputs beside its caches.
  DirectCaller(Model &model, const std::vector<at::Tensor> &inputs);

  /// Runs `work` between the callable's `enter` and `leave`, without gradients. Its last act must be
  /// `running::endDirectCall`. Returns false, with nothing done, if this call should be an ordinary one.
  /// It lets go of `caches` before `work`, so that each can be freed when the model replaces it.
  bool call(Model &model, const std::vector<at::Tensor> &inputs, std::vector<at::Tensor> caches,
            const std::function<void()> &work);

private:
  std::shared_ptr<struct DirectPrecedent> precedent;
};

/// Gives one of `running::takeKeptTensors` the memory and the history of `value`.
/// With no value, any use of a stand-in fails with a message that says why.
MEMOPT_API void giveValue(const at::Tensor &kept, const std::optional<at::Tensor> &value);

/// Another tensor with the same memory and the same place in autograd's graph.
MEMOPT_API at::Tensor twinOf(const at::Tensor &tensor);

/// Frees a parameter or a buffer of a `Callable` that has been optimized. Outside a call, any use of it
/// fails.
MEMOPT_API void releaseValue(const at::Tensor &tensor);

/// Call it before you give a tensor's address to code that keeps it, as DLPack does. A key-value cache moves
/// within the budget, so such a one goes to host memory that the device can address, and stays there.
/// Returns the tensor to give, which is a copy for a parameter or buffer in a direct call.
[[nodiscard]] MEMOPT_API at::Tensor fixAddress(const at::Tensor &tensor);

/// The bytes that copies may take at this moment, within the host budget or else the free memory.
MEMOPT_API int64_t freeHostMemory(const Options &options);

/// Makes tensors like those of `mapWeights` out of the ones that another library loads.
class MEMOPT_API WeightLoader {
public:
  /// `spill` keeps a file in `folder`, or else in mem-opt's cache, that is gone with the last of its tensors.
  explicit WeightLoader(const std::string &folder = {});

  /// Takes over each tensor that is an unchanged mapping of a file. Returns whether all are now in files.
  bool adopt(const std::vector<at::Tensor> &tensors);

  /// Moves a tensor that was converted from `sources` alone out of memory, if those are in files.
  void spill(const at::Tensor &tensor, const std::vector<at::Tensor> &sources);

private:
  struct Impl;
  std::shared_ptr<Impl> impl;
};

/// These are for a callable, on the thread that called it.
namespace running {

/// Whether this call is being captured for a plan. Otherwise it is a real one, in paged mode.
MEMOPT_API bool isCaptured();

/// In a capture: whether the values of `tensor` may be read, because they follow from constants or, with
/// `runsInEveryCall`, from inputs.
MEMOPT_API bool isKnown(const at::Tensor &tensor);

/// The same values on the host, if they can be had. In paged mode they always can.
MEMOPT_API std::optional<at::Tensor> knownValue(const at::Tensor &tensor);

/// A host tensor with the values of `tensor`, whose own memory only operators may touch. It is `tensor`
/// itself if that is an ordinary one. In a capture, values that are not known end it as `refusePlan` does.
MEMOPT_API at::Tensor valueOf(const at::Tensor &tensor);

/// The dispatch keys that mem-opt has added to this thread's.
MEMOPT_API c10::DispatchKeySet dispatchKeys();

/// Grows whenever an operator writes to the memory of `tensor`, through whichever alias.
MEMOPT_API int64_t writesTo(const at::Tensor &tensor);

/// With `runsInEveryCall`: the tensors that operators have made in this pass, that still exist, and that have
/// no memory of their own.
MEMOPT_API std::vector<at::Tensor> keptTensors();

/// The same at the end of `function`, each with a twin that takes its place in autograd's graph. Return the
/// twins, and pass their values to `giveValue`.
MEMOPT_API std::vector<std::pair<at::Tensor, at::Tensor>> takeKeptTensors();

/// With `runsInEveryCall`: a plan need not compute this result, which may never be read. Only for
/// `Model::operator()`.
MEMOPT_API void defer(const at::Tensor &result);

/// With `runsInEveryCall`: this result counts towards the budget, as a key-value cache should. It lies in
/// host memory that the device can address if the budget has no room for it. Only for `Model::operator()`,
/// and only with a plan.
MEMOPT_API void keepWithinBudget(const at::Tensor &result);

/// In a direct call: `caches` stay within the budget, and `others` move to memory of their own. Returns
/// whether those were all the new tensors that still exist. If not, call it again with the rest.
MEMOPT_API bool endDirectCall(const std::vector<at::Tensor> &caches, const std::vector<at::Tensor> &others);

/// Counts `tensor` among those, though no operator has made it. Does nothing if no model is running.
MEMOPT_API void track(const at::Tensor &tensor);

/// Whether `tensor` is a stand-in, or paged.
MEMOPT_API bool lacksMemory(const at::Tensor &tensor);

/// Whether it is known that no operator has made `tensor` in this pass.
MEMOPT_API bool isFromOutside(const at::Tensor &tensor);

/// A tensor like `tensor` that does not count, for code that only keeps it for the backward pass.
MEMOPT_API at::Tensor untracked(const at::Tensor &tensor, bool withHistory);

/// Names the module that makes the calls from here on, for the IR, reports and messages.
MEMOPT_API void enterModule(const std::string &path);

/// Ends a capture, because replaying it would be wrong. With `Mode::Auto` the model goes on paged.
[[noreturn]] MEMOPT_API void refusePlan(const std::string &cause, const std::string &hint);

} // namespace running
} // namespace memopt
