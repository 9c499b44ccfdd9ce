#include "engine/paged/PagedRun.h"

#include "frontend/Overlap.h"
#include "frontend/Schemas.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/Hashing.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {
namespace {

using namespace frontend;
using runtime::PagePtr;
using runtime::Pager;
using runtime::Stack;

} // namespace

void PagedRun::beginStep(runtime::AccessOrder &order) {
  occurrences.clear();
  phase = ir::Phase::Forward;
  module.clear();
  pager.beginStep(order);
}

runtime::AccessOrder::Key PagedRun::nextKey(llvm::StringRef what) {
  const runtime::AccessOrder::Key kind = llvm::hash_combine(phase, module, what);
  return llvm::hash_combine(kind, occurrences[kind]++);
}

at::Tensor PagedRun::addHostTensor(const at::Tensor &value, ir::Role role) {
  if (!value.defined())
    return value;
  const runtime::PlainDispatch plain;
  const ir::Operand view = runtime::denseViewOf(value);
  const PagePtr page = pager.addHostData(runtime::extent(view), role, nextKey("host data"));
  runtime::copyInto(runtime::tensorAt(page->host, view, c10::kCPU), value);
  return runtime::tensorOn(pager.makeStorage(page), view);
}

Stack PagedRun::addInputStorages(const Stack &inputs) {
  std::unordered_map<const c10::StorageImpl *, c10::Storage> copies;
  Stack added;
  for (const c10::IValue &input : inputs)
    added.push_back(runtime::mapTensors(input, [&](const at::Tensor &value) {
      if (!value.defined())
        return value;
      c10::Storage &copy = copies[value.storage().unsafeGetStorageImpl()];
      if (!copy)
        copy = addHostTensor(bytesOfStorage(value), ir::Role::Input).storage();
      at::Tensor view = runtime::tensorOn(copy, runtime::viewOf(value));
      view._set_conj(value.is_conj());
      view._set_neg(value.is_neg());
      return view;
    }));
  return added;
}

Stack PagedRun::addInputs(const Stack &inputs) {
  if (layouts.needsInputStorages)
    return addInputStorages(inputs);
  const std::vector<at::Tensor> tensors = runtime::tensorsIn(inputs);
  std::vector<std::optional<Overlap>> overlaps = findOverlaps(tensors);
  // A write can tell a dense copy from the original, so gaps are kept unless they are costly.
  constexpr int64_t kLargestSpread = 4;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (!tensors[index].defined() || overlaps[index] || tensors[index].is_non_overlapping_and_dense())
      continue;
    ir::Operand view = runtime::viewOf(tensors[index]);
    view.offset = 0;
    if (runtime::extent(view) <= runtime::extent(runtime::denseViewOf(tensors[index])) * kLargestSpread)
      overlaps[index] = Overlap{index};
  }
  const auto sharedView = [&](size_t index) {
    ir::Operand view = runtime::viewOf(tensors[index]);
    view.offset = overlaps[index]->offset.count / ir::elementSize(view.dtype);
    return view;
  };
  std::map<size_t, Bytes> sizes;
  for (size_t index = 0; index < tensors.size(); ++index)
    if (overlaps[index])
      sizes[overlaps[index]->first] =
          std::max(sizes[overlaps[index]->first], runtime::extent(sharedView(index)));
  std::map<size_t, c10::Storage> shared;
  for (const auto &[first, size] : sizes)
    shared[first] = pager.makeStorage(pager.addHostData(size, ir::Role::Input, nextKey("host data")));

  const runtime::PlainDispatch plain;
  size_t next = 0;
  const auto add = [&](const at::Tensor &value) {
    const size_t index = next++;
    if (!overlaps[index])
      return addHostTensor(value, ir::Role::Input);
    at::Tensor input = runtime::tensorOn(shared[overlaps[index]->first], sharedView(index));
    runtime::copyInto(runtime::tensorAt(Pager::pageOf(input)->host, sharedView(index), c10::kCPU), value);
    return input;
  };
  Stack added;
  for (const c10::IValue &input : inputs)
    added.push_back(runtime::mapTensors(input, add));
  const std::vector<at::Tensor> copies = runtime::tensorsIn(added);
  for (size_t index = 0; index < tensors.size(); ++index)
    if (tensors[index].defined())
      layouts.addInput(copies[index], {isPartOfStorage(tensors[index]),
                                       !overlaps[index] && !tensors[index].is_non_overlapping_and_dense()});
  return added;
}

at::Tensor PagedRun::read(const at::Tensor &tensor) {
  const runtime::PlainDispatch plain;
  const PagePtr page = Pager::pageOf(tensor);
  if (!page)
    return tensor.defined() ? tensor.detach().to(c10::kCPU, tensor.scalar_type(), false, /*copy=*/true)
                            : tensor;
  if (!page->hasData())
    Pager::Call(pager, nextKey("read")).use(page, ir::Access::Read);
  pager.writeBack(*page);
  pager.synchronize();
  const at::Tensor onHost = runtime::tensorAt(page->host + Pager::startOf(tensor.storage()).count,
                                              runtime::viewOf(tensor), c10::kCPU);
  onHost._set_conj(tensor.is_conj());
  onHost._set_neg(tensor.is_neg());
  return onHost.clone();
}

at::Tensor PagedRun::valueOf(const at::Tensor &tensor) {
  const at::Tensor stored = workingCopies.materialize(tensor);
  return stored.is_cpu() && !Pager::pageOf(stored) ? stored : read(stored);
}

void PagedRun::refuseRawPointer(const std::string &cause) const {
  throw Failure(cause, "mem-opt moves tensors between operators, so make that code an operator with "
                       "torch.library.custom_op, or use the model's plain PyTorch path");
}

void PagedRun::dispatch(const c10::OperatorHandle &op, Stack &stack) {
  if (device().is_cpu() && mayHoldLiteral(op, torch::jit::last(stack, op.schema().arguments().size())))
    return callKernel(op, stack);
  const ir::OpInfo &info = ir::opInfo(op.schema().name());
  const bool mayAllocate = isComposite(op, device()) || info.has(ir::kResizes);
  if ((onlyMovesMetadata(op) && !mayAllocate) || info.has(ir::kKeepsResult))
    return callKernel(op, stack);
  runPaged(op, stack);
  noteSize(runtime::nameOf(op));
}

void PagedRun::noteSize(const std::string &op) {
  if (pager.statistics().largestCall <= largestCall)
    return;
  largestCall = pager.statistics().largestCall;
  largestOp = op;
  largestModule = module;
}

void PagedRun::runPaged(const c10::OperatorHandle &op, Stack &stack) {
  const c10::FunctionSchema &schema = op.schema();
  const Stack arguments = torch::jit::last(stack, schema.arguments().size()).vec();
  Pager::Call call(pager, nextKey(schema.name()));
  for (size_t index = 0; index < arguments.size(); ++index) {
    for (const at::Tensor &tensor : runtime::tensorsIn(arguments[index])) {
      const PagePtr page = Pager::pageOf(tensor);
      const bool writes = accessOf(schema, arguments, index) != ir::Access::Read;
      if (!page && writes && tensor.defined() && beforeOutsideWrite)
        beforeOutsideWrite(tensor);
      if (!page)
        continue;
      if (writes && page->home)
        beforeStateWrite(*page, tensor);
      call.open(tensor.storage(), writes ? ir::Access::Write : ir::Access::Read);
    }
    if (arguments[index].isStorage() && Pager::pageOf(arguments[index].toStorage()))
      call.open(arguments[index].toStorage(), ir::Access::Read);
  }
  std::optional<runtime::Recipe> recipe;
  if (phase == ir::Phase::Forward && c10::GradMode::is_enabled())
    recipe = recipes.recipeFor(op, arguments, call);
  call.run([&] { callKernel(op, stack); });

  // An argument has new memory too if the kernel resized it.
  std::vector<at::Tensor> tensors = runtime::tensorsIn(torch::jit::last(stack, schema.returns().size()));
  llvm::append_range(tensors, runtime::tensorsIn(arguments));
  for (const at::Tensor &tensor : tensors) {
    if (tensor.defined() && tensor.layout() != c10::kStrided)
      throw Failure(runtime::nameOf(op) + " works on a sparse tensor, which is not supported",
                    "use dense tensors");
    const ir::Role role = phase == ir::Phase::Forward ? ir::Role::Activation : ir::Role::Temporary;
    const PagePtr page = tensor.defined() ? call.adopt(tensor.storage(), role) : nullptr;
    if (page && &tensor == &tensors.front())
      page->recipe = std::exchange(recipe, std::nullopt);
  }
  if (afterCall)
    afterCall({runtime::nameOf(op), module, phase, tensors, pager.statistics()});
}

} // namespace memopt::engine
