#include "frontend/SharedKey.h"

#include "frontend/Dispatch.h"
#include "frontend/Interceptor.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <deque>
#include <unordered_set>

namespace memopt::frontend {
namespace {

/// Just below `kRewriteKey`.
constexpr c10::DispatchKey kSpareKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

struct Sharing {
  c10::KernelFunction::BoxedKernelFunction *record = nullptr;
  std::mutex mutex;
  std::unordered_set<c10::OperatorHandle> served;
  std::deque<torch::Library> libraries;
};

/// Never destroyed, so that the dispatcher is not touched while the process ends.
Sharing &sharing() {
  static auto *const state = new Sharing;
  return *state;
}

class SharedKernel final : public c10::OperatorKernel {
public:
  explicit SharedKernel(const c10::OperatorHandle &op) {
    if (op.hasComputedKernelForDispatchKey(kRecordKey))
      displaced = op.getComputedKernelForDispatchKey(kRecordKey);
  }

  void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack) const {
    if (Interceptor::current() || c10::impl::tls_is_dispatch_key_included(kSpareKey))
      sharing().record(op, stack);
    else if (displaced)
      displaced->callBoxed(op, keys, stack);
    else
      op.redispatchBoxed(keys.remove(kRecordKey), stack);
  }

private:
  std::optional<c10::SafeKernelFunction> displaced;
};

void serve(const c10::OperatorHandle &op) {
  Sharing &state = sharing();
  const std::scoped_lock lock(state.mutex);
  if (!state.served.insert(op).second)
    return;
  const c10::OperatorName &name = op.operator_name();
  state.libraries
      .emplace_back(torch::Library::IMPL, std::string(name.getNamespace().value_or("")), kRecordKey, __FILE__,
                    __LINE__)
      .impl(c10::toString(name).c_str(),
            torch::CppFunction::makeFromBoxedFunctor(std::make_unique<SharedKernel>(op)));
}

void addRecordKey(const c10::OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kSpareKey);
  if (!c10::impl::tls_is_dispatch_key_excluded(kRecordKey)) {
    serve(op);
    // Some releases rank Python's key higher. Its fallback would hide the calls that it leads to.
    keys = keys.add(kRecordKey).remove(c10::DispatchKey::Python);
  }
  op.redispatchBoxed(keys, stack);
}

} // namespace

c10::DispatchKey shareRecordKey(c10::KernelFunction::BoxedKernelFunction *record) {
  sharing().record = record;
  sharing()
      .libraries.emplace_back(torch::Library::IMPL, "_", kSpareKey, __FILE__, __LINE__)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&addRecordKey>());
  return kSpareKey;
}

} // namespace memopt::frontend
