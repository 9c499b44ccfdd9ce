#include "engine/planned/DirectRun.h"

#include "frontend/Dispatch.h"
#include "runtime/DataAccess.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>

namespace memopt::engine {
namespace {

using frontend::WorkingCopies;

/// Has the dispatcher lead each call on `tensor`, or on a view of it, to the interceptor.
at::Tensor intercepted(const at::Tensor &tensor) {
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(tensor.storage()),
      tensor.key_set() | frontend::interceptionKeys().remove(frontend::kRewriteKey), tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return made;
}

void giveOwnMemory(const c10::Storage &storage) {
  const runtime::PlainDispatch plain;
  const auto size = static_cast<int64_t>(storage.nbytes());
  const at::Tensor copy =
      runtime::tensorOn(storage, ir::flatView(0, ir::Access::Read, ir::DType::U8, size)).clone();
  storage.set_data_ptr_noswap(copy.storage().set_data_ptr({}));
}

} // namespace

std::unique_ptr<DirectRun> DirectRun::start(ModelContext &model) {
  const std::map<std::string, std::byte *> byName = model.store.addressesOnDevice();
  std::vector<std::byte *> addresses;
  for (const frontend::ModelTensor &tensor : model.compiler.tensors()) {
    const auto address = byName.find(tensor.state.name);
    if (address == byName.end() || !tensor.lostStrides.empty())
      return nullptr;
    addresses.push_back(address->second);
  }
  return std::make_unique<DirectRun>(model, addresses);
}

DirectRun::DirectRun(ModelContext &model, llvm::ArrayRef<std::byte *> addresses)
    : Interceptor(model.pool.device().where(), model.options.exact), residentsEnd(model.store.residentsEnd()),
      model(model) {
  seesAllCalls = false;
  for (const ir::Buffer &buffer : model.store.residents())
    if (buffer.role == ir::Role::Parameter)
      residentChunks.insert(buffer.name);
  const c10::InferenceMode withVersions(false);
  for (const auto &[tensor, address] : llvm::zip(model.compiler.tensors(), addresses)) {
    const size_t index = stored.size();
    const at::Tensor &own = stored.emplace_back(runtime::tensorAt(address, tensor.state.view, device()));
    places[own.storage().unsafeGetStorageImpl()] = index;
    shown.push_back(
        WorkingCopies::widens(tensor.state) ? intercepted(workingCopies.add(index, tensor.state, own)) : own);
    shown.back().set_requires_grad(tensor.state.format.has_value());
  }
  binding = model.compiler.source().bind(*this, shown);
}

/// The weights are about to move, so a view that the model has hidden away must no longer reach them.
DirectRun::~DirectRun() {
  for (const at::Tensor &tensor : stored)
    runtime::closeStorage(*tensor.storage().unsafeGetStorageImpl(),
                          "the values of this parameter or buffer are inside mem-opt\n"
                          "hint: in forward, keep a clone() of it");
}

void DirectRun::call(llvm::function_ref<void()> work, frontend::NamedTensors &written) {
  at::Context &flags = at::globalContext();
  // cuDNN would build a kernel for each token. See `AttentionShapes`.
  const bool avoidsCuDnn = device().is_cuda() && !exact && flags.userEnabledCuDNNSDP() &&
                           (flags.userEnabledFlashSDP() || flags.userEnabledMemEfficientSDP());
  const auto restore = llvm::make_scope_exit([&, cachedCasts = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(cachedCasts);
    if (avoidsCuDnn)
      flags.setSDPUseCuDNN(true);
  });
  at::autocast::set_autocast_cache_enabled(false);
  if (avoidsCuDnn)
    flags.setSDPUseCuDNN(false);

  binding->run([&](frontend::Binding::Forward, const std::vector<at::Tensor> &bound) {
    if (leaves.empty()) {
      leaves = bound;
      versions = c10::fmap(leaves, [](const at::Tensor &leaf) { return leaf._version(); });
    }
    allocating = model.pool.heap().serve(residentsEnd);
    const auto stopAllocating = llvm::make_scope_exit([this] { allocating.reset(); });
    const auto forward = [&](const runtime::Stack &) { return work(), c10::IValue(); };
    frontend::runForward(*this, forward, {}, {.amp = compiler::ampType(model.options.amp)});
    allocating.reset();
    findWrites(written);
  });
}

void DirectRun::findWrites(frontend::NamedTensors &written) {
  std::set<size_t> aliased;
  for (const at::Tensor &alias : std::exchange(aliases, {}))
    if (alias.is_inference() || alias._version() > 0)
      aliased.insert(*stateBehind(alias));
  for (size_t index = 0; index < leaves.size(); ++index) {
    const at::Tensor &leaf = leaves[index];
    if (leaf._version() == versions[index] && !aliased.contains(index) &&
        leaf.storage().unsafeGetStorageImpl() == shown[index].storage().unsafeGetStorageImpl() &&
        leaf.strides() == shown[index].strides())
      continue;
    const runtime::StateTensor &tensor = model.compiler.tensors()[index].state;
    if (WorkingCopies::widens(tensor))
      workingCopies.noteWrite(index);
    written.emplace_back(tensor.name,
                         workingCopies.materialize(leaf).detach().to(c10::kCPU, false, /*copy=*/true));
  }
}

std::optional<size_t> DirectRun::stateBehind(const at::Tensor &tensor) const {
  if (const std::optional<size_t> weight = WorkingCopies::weightOf(tensor))
    return weight;
  const auto found = places.find(tensor.storage().unsafeGetStorageImpl());
  return found == places.end() ? std::nullopt : std::optional(found->second);
}

void DirectRun::track(const at::Tensor &tensor) {
  if (tensor.has_storage() && places.count(tensor.storage().unsafeGetStorageImpl()) > 0)
    aliases.push_back(tensor);
}

bool DirectRun::endCall(llvm::ArrayRef<at::Tensor> caches, llvm::ArrayRef<at::Tensor> others) {
  allocating.reset();
  runtime::Heap &heap = model.pool.heap();
  for (const at::Tensor &cache : caches)
    if (cache.has_storage())
      heap.keep(cache.storage());
  for (const at::Tensor &tensor : others) {
    if (!tensor.has_storage() || tensor.is_meta() || tensor.unsafeGetTensorImpl()->is_python_dispatch())
      continue;
    // NumPy has the address of one that cannot be resized.
    if (heap.holds(tensor.storage()) && tensor.storage().resizable())
      giveOwnMemory(tensor.storage());
    else if (stateBehind(tensor) &&
             llvm::none_of(leaves, [&](const at::Tensor &leaf) { return leaf.is_same(tensor); }))
      tensor.set_data(tensor.detach().clone());
  }
  return heap.holdsOnlyKept();
}

void DirectRun::refuseRawPointer(const std::string &cause) const {
  throw Failure(cause, "use tensor operators instead");
}

void DirectRun::dispatch(const c10::OperatorHandle &op, runtime::Stack &stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(frontend::kRecordKey);
  op.callBoxed(stack);
}

} // namespace memopt::engine
