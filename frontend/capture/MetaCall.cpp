#include "frontend/capture/MetaCall.h"

#include "ir/ops/OpInfo.h"
#include "runtime/Tensors.h"

#include <ATen/ops/empty.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/MathExtras.h>

#include <numeric>

namespace memopt::frontend {

Bytes boundOnTensors(const ir::Node &call) {
  const ir::OpInfo &info = ir::opInfo(call.op);
  const ir::Family family = info.family;
  // The types of a norm's results vary by device.
  if ((family == ir::Family::None && !info.has(ir::kUninitialized)) || family == ir::Family::Norm)
    return {};
  uint64_t elements = 0, width = sizeof(float);
  for (const ir::Operand &view : call.operands) {
    elements = std::max<uint64_t>(elements, ir::elementCount(view));
    width = std::max<uint64_t>(width, ir::elementSize(view.dtype));
  }
  if (const size_t count = call.operands.size(); family == ir::Family::Product && count >= 2) {
    const ir::Operand &left = call.operands[count - 2], &right = call.operands[count - 1];
    if (ir::elementCount(left) > 0 && !left.sizes.empty() && !right.sizes.empty())
      elements = std::max(elements, llvm::SaturatingMultiply<uint64_t>(
                                        ir::elementCount(left) / left.sizes.back(), right.sizes.back()));
  }
  if (family == ir::Family::Pointwise) {
    ir::Shape broadcast; // From the last dimension on.
    for (const ir::Operand &view : call.operands) {
      broadcast.resize(std::max(broadcast.size(), view.sizes.size()), 1);
      for (auto [into, size] : llvm::zip(broadcast, llvm::reverse(view.sizes)))
        into = std::max(into, size);
    }
    elements = std::accumulate(broadcast.begin(), broadcast.end(), uint64_t{1},
                               [](uint64_t a, uint64_t b) { return llvm::SaturatingMultiply(a, b); });
  }
  for (const ir::Argument &sizes : call.arguments) {
    uint64_t product = 1;
    for (const ir::Argument &size : sizes.items)
      product = llvm::SaturatingMultiply<uint64_t>(product, std::max<int64_t>(size.integer, 1));
    elements = std::max(elements, product);
  }
  return {static_cast<int64_t>(std::min<uint64_t>(llvm::SaturatingMultiply(elements, width), INT64_MAX))};
}

std::optional<Profile> profileOnMeta(const ir::Node &call) {
  return profileOnMeta(call, [&](runtime::Stack &stack) { runtime::Operator(call.op).call(stack, call); });
}

std::optional<Profile> profileOnMeta(const ir::Node &call,
                                     llvm::function_ref<void(runtime::Stack &)> kernel) {
  std::vector<at::Tensor> operands;
  for (const ir::Operand &view : call.operands) {
    const int64_t count = runtime::extent(view).count / ir::elementSize(view.dtype);
    operands.push_back(
        at::empty({count}, c10::TensorOptions(c10::kMeta).dtype(runtime::scalarType(view.dtype)))
            .as_strided({view.sizes.data(), view.sizes.size()}, {view.strides.data(), view.strides.size()},
                        view.offset));
  }
  const runtime::Operator op(call.op);
  runtime::Stack stack = op.bind(call, c10::kMeta, [&](size_t index) { return operands[index]; });
  try {
    kernel(stack);
  } catch (const std::exception &) { // The real kernel then says what is wrong, if anything is.
    return std::nullopt;
  }
  Profile profile{.hasRun = false};
  for (const at::Tensor &tensor : runtime::tensorsIn(stack)) {
    if (!tensor.defined()) {
      profile.results.emplace_back();
      continue;
    }
    if (!tensor.is_meta())
      return std::nullopt;
    ProfiledResult result{ProfiledResult::Kind::Fresh, runtime::viewOf(tensor)};
    const auto source =
        llvm::find_if(operands, [&](const at::Tensor &operand) { return operand.is_same(tensor); });
    if (source != operands.end()) {
      result.kind = ProfiledResult::Kind::Argument;
      result.operand = source - operands.begin();
      result.view.offset -= call.operands[result.operand].offset;
    } else if (llvm::any_of(operands, [&](const at::Tensor &operand) {
                 return operand.storage().unsafeGetStorageImpl() == tensor.storage().unsafeGetStorageImpl();
               })) {
      return std::nullopt;
    } else {
      result.view.request = static_cast<int32_t>(profile.results.size());
      result.size = {static_cast<int64_t>(tensor.storage().nbytes())};
    }
    profile.results.push_back(result);
  }
  for (const c10::IValue &value : stack)
    profile.returned.push_back(runtime::mapTensors(value, [](const at::Tensor &) { return at::Tensor(); }));
  return profile;
}

} // namespace memopt::frontend
