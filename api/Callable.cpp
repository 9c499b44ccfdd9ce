#include "memopt/callable.h"

#include "api/Impl.h"
#include "engine/AutogradNode.h"
#include "engine/state/NamedState.h"
#include "frontend/Dispatch.h"
#include "frontend/capture/Recorder.h"
#include "profiling/Trace.h"
#include "support/Failure.h"

namespace memopt {
namespace {

Model modelOf(Callable callable, const std::optional<Inputs> &example, Options options) {
  options.ownLoop |= callable.runsInEveryCall;
  return makeModel([&] { return sourceOf(std::move(callable)); }, example, options);
}

frontend::Interceptor &callersInterceptor() {
  if (!frontend::Interceptor::current())
    throw Error("no model is running on this thread");
  return *frontend::Interceptor::current();
}

} // namespace

std::unique_ptr<frontend::Source> sourceOf(Callable callable) {
  std::vector<frontend::SourceTensor> tensors;
  for (const auto &[name, tensor] : callable.parameters)
    tensors.push_back({{name}, tensor, /*isParameter=*/true});
  for (const auto &[name, tensor] : callable.buffers)
    tensors.push_back({{name}, tensor, /*isParameter=*/tensor.defined() && tensor.requires_grad()});
  return frontend::makeCallableSource(std::move(callable.function), tensors,
                                      {std::move(callable.saveState), std::move(callable.loadState),
                                       std::move(callable.leave), std::move(callable.enter),
                                       callable.runsInEveryCall});
}

Model optimize(Callable callable, const Inputs &example, const Options &options) {
  return modelOf(std::move(callable), example, options);
}

Model optimize(Callable callable, std::nullopt_t, const Options &options) {
  return modelOf(std::move(callable), std::nullopt, options);
}

MemoryTrace traceMemory(Callable callable, const Inputs &example, const Options &options) {
  callable.runsInEveryCall = false; // There is only the example.
  return guarded([&] { return profiling::trace(sourceOf(std::move(callable)), example, options); });
}

void wrapBackward(const c10::IValue &result, const BackwardWrapper &wrapper) {
  engine::wrapBackward(result, wrapper);
}

std::function<c10::IValue()> takeDeferredResults(Model &model) {
  return alive(model.impl).loop().takeDeferred();
}

std::vector<std::string> takeWrittenNames(Model &model) {
  const std::set<std::string> names = alive(model.impl).takeWrittenNames();
  return {names.begin(), names.end()};
}

struct DirectPrecedent : engine::Precedent {};

DirectCaller::DirectCaller(Model &model, const std::vector<at::Tensor> &inputs) {
  if (const engine::Session &session = alive(model.impl); session.hasPlans())
    if (const std::optional<engine::Precedent> found =
            guarded([&] { return session.plans().precedent(inputs); }))
      precedent = std::make_shared<DirectPrecedent>(DirectPrecedent{*found});
}

bool DirectCaller::call(Model &model, const std::vector<at::Tensor> &inputs, std::vector<at::Tensor> caches,
                        const std::function<void()> &work) {
  engine::Session &session = alive(model.impl);
  if (!precedent || !session.hasPlans() || session.loop().hasOpenCalls())
    return false;
  return guarded([&] {
    const c10::NoGradGuard noGradients;
    NamedTensors written;
    const bool hasRun = session.plans().callDirectly(*precedent, inputs, std::move(caches), work, written);
    if (!written.empty()) { // A master, or a home on the disk, must follow.
      precedent.reset();
      engine::loadState(session, written);
      for (const auto &[name, value] : written)
        session.writtenByModel.insert(name);
    }
    return hasRun;
  });
}

void giveValue(const at::Tensor &kept, const std::optional<at::Tensor> &value) {
  if (value)
    frontend::giveValue(kept, *value);
  else if (frontend::lacksMemory(kept))
    frontend::dropValue(
        kept, "this tensor has no values, because the model kept it from a trial run, as on the example\n"
              "hint: keep it in an attribute of the module, or call the module once before you optimize it");
}

at::Tensor twinOf(const at::Tensor &tensor) { return frontend::twinOf(tensor); }

void releaseValue(const at::Tensor &tensor) {
  frontend::dropValue(
      tensor,
      "the values of this parameter or buffer are inside mem-opt\nhint: in forward, keep a clone() of it");
}

int64_t freeHostMemory(const Options &options) { return runtime::freeHostMemory(options.hostBudget).count; }

bool running::isCaptured() { return dynamic_cast<frontend::Recorder *>(frontend::Interceptor::current()); }

bool running::isKnown(const at::Tensor &tensor) {
  const auto *recorder = dynamic_cast<frontend::Recorder *>(&callersInterceptor());
  return recorder && recorder->isKnown(tensor);
}

std::optional<at::Tensor> running::knownValue(const at::Tensor &tensor) {
  const auto *recorder = dynamic_cast<frontend::Recorder *>(&callersInterceptor());
  return recorder ? recorder->knownValue(tensor) : valueOf(tensor);
}

bool running::lacksMemory(const at::Tensor &tensor) { return frontend::lacksMemory(tensor); }

bool running::isFromOutside(const at::Tensor &tensor) {
  const std::optional<frontend::KeptTensors> &kept = callersInterceptor().kept;
  return kept && !kept->isTracked(tensor);
}

std::vector<at::Tensor> running::keptTensors() {
  const std::optional<frontend::KeptTensors> &kept = callersInterceptor().kept;
  return kept ? kept->alive() : std::vector<at::Tensor>{};
}

std::vector<std::pair<at::Tensor, at::Tensor>> running::takeKeptTensors() {
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  if (std::optional<frontend::KeptTensors> &kept = callersInterceptor().kept)
    for (frontend::KeptTensor &each : kept->take())
      pairs.emplace_back(std::move(each.tensor), std::move(each.twin));
  return pairs;
}

void running::defer(const at::Tensor &result) {
  if (auto *recorder = dynamic_cast<frontend::Recorder *>(&callersInterceptor());
      recorder && recorder->inputs)
    recorder->deferred.insert(result.unsafeGetTensorImpl());
}

at::Tensor fixAddress(const at::Tensor &tensor) {
  if (!tensor.has_storage())
    return tensor;
  return guarded([&] {
    auto *call = dynamic_cast<engine::DirectRun *>(frontend::Interceptor::current());
    at::Tensor fixed = call ? call->exportable(tensor) : tensor;
    runtime::MemoryPool::fixAddress(fixed.storage());
    return fixed;
  });
}

void running::keepWithinBudget(const at::Tensor &result) {
  callersInterceptor().cached.insert(result.unsafeGetTensorImpl());
}

bool running::endDirectCall(const std::vector<at::Tensor> &caches, const std::vector<at::Tensor> &others) {
  auto *call = dynamic_cast<engine::DirectRun *>(&callersInterceptor());
  if (!call)
    throw Error("the model is not in a direct call");
  return call->endCall(caches, others);
}

void running::track(const at::Tensor &tensor) {
  if (frontend::Interceptor *interceptor = frontend::Interceptor::current())
    interceptor->track(tensor);
}

at::Tensor running::untracked(const at::Tensor &tensor, bool withHistory) {
  const std::optional<frontend::KeptTensors> &kept = callersInterceptor().kept;
  const bool isTracked = kept && kept->isTracked(tensor);
  if (!withHistory) // A node that saves its own result must not own itself.
    return isTracked || tensor.grad_fn() ? tensor.tensor_data() : tensor;
  const bool collectsGradient = tensor.requires_grad() && !tensor.grad_fn();
  return isTracked && !collectsGradient && frontend::lacksMemory(tensor) ? frontend::twinOf(tensor) : tensor;
}

at::Tensor running::valueOf(const at::Tensor &tensor) {
  at::Tensor value = tensor;
  if (frontend::Interceptor *interceptor = frontend::Interceptor::current())
    interceptor->keepingFailures([&] { value = interceptor->valueOf(tensor); });
  return value;
}

c10::DispatchKeySet running::dispatchKeys() { return frontend::interceptionKeys(); }

int64_t running::writesTo(const at::Tensor &tensor) { return callersInterceptor().writesTo(tensor); }

void running::enterModule(const std::string &path) { callersInterceptor().module = path; }

void running::refusePlan(const std::string &cause, const std::string &hint) {
  callersInterceptor().keepingFailures([&] { throw NotPlannable(cause, hint); });
  __builtin_unreachable();
}

} // namespace memopt
