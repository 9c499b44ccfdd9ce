#include "frontend/Step.h"

#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/autocast_mode.h>
#include <llvm/ADT/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/variable.h>

namespace memopt::frontend {
namespace {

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

bool sameOrder(const at::Tensor &a, const at::Tensor &b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim)
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim))
      return false;
  return true;
}

/// LibTorch only empties the hook's slot, and every later backward pass would walk over it.
void removeHook(const at::Tensor &leaf, unsigned position) {
  leaf.remove_hook(position);
  auto &hooks = *torch::autograd::impl::get_autograd_meta(leaf)->cpp_hooks_list_;
  while (!hooks.empty() && !hooks.back())
    hooks.pop_back();
}

} // namespace

c10::IValue runForward(Interceptor &interceptor, Binding::Forward model, const runtime::Stack &inputs,
                       const StepOptions &options) {
  if (inputs.size() < options.targets)
    throw Failure("the batch has fewer inputs than the loss has targets",
                  "put the targets last in each batch");
  const AutocastScope autocast(interceptor.device().type(), options.amp);
  const auto targets = inputs.end() - static_cast<std::ptrdiff_t>(options.targets);
  const c10::IValue result = model({inputs.begin(), targets});
  interceptor.module.clear();
  return options.loss ? options.loss(result, {targets, inputs.end()}) : result;
}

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

void runBackward(Interceptor &interceptor, const at::Tensor &loss, const at::Tensor &seed,
                 const std::vector<at::Tensor> &leaves,
                 llvm::function_ref<void(size_t, const at::Tensor &)> collect) {
  const AutocastScope noAutocast(interceptor.device().type(), std::nullopt);
  interceptor.phase = ir::Phase::Backward;
  std::vector<at::Tensor> trained;
  std::vector<unsigned> hooks;
  const auto unhook = llvm::make_scope_exit([&] {
    for (size_t index = 0; index < hooks.size(); ++index)
      removeHook(trained[index], hooks[index]);
  });
  for (size_t index = 0; index < leaves.size(); ++index) {
    const at::Tensor &leaf = leaves[index];
    if (!leaf.requires_grad() || leaf.numel() == 0)
      continue;
    trained.push_back(leaf);
    hooks.push_back(leaf.register_hook([&leaf, index, collect](const at::Tensor &gradient) {
      if (!gradient.defined())
        return gradient;
      collect(index, gradient.layout() == c10::kStrided && sameOrder(leaf, gradient)
                         ? gradient
                         : leaf.new_empty_strided(leaf.sizes(), leaf.strides()).copy_(gradient));
      // Autograd holds what a hook returns until backward ends, so it gets a tensor that costs no memory.
      return leaf.detach();
    }));
  }
  torch::autograd::grad({loss}, trained, {seed.to(loss.scalar_type()).expand(loss.sizes())}, false, false,
                        /*allow_unused=*/true);
}

} // namespace memopt::frontend
