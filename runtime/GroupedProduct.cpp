#include "runtime/GroupedProduct.h"

#include "runtime/Tensors.h"

#include <ATen/native/GroupedMMUtils.h>
#include <ATen/ops/bitwise_or.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace memopt::runtime {
namespace {

at::Tensor onHost(const at::Tensor &ends) {
  at::Tensor pinned = at::empty(ends.sizes(), ends.options().device(c10::kCPU).pinned_memory(true));
  at::Tensor fromDevice = tensorAt(pinned.mutable_data_ptr(), viewOf(pinned), ends.device());
  at::bitwise_or_out(fromDevice, ends, ends);
  c10::impl::VirtualGuardImpl(ends.device().type()).getStream(ends.device()).synchronize();
  return pinned;
}

} // namespace

bool readsGroupsOnHost(const ir::Node &call) {
  return call.syncs && call.op == "aten._grouped_mm" &&
         call.arguments.at(2).kind == ir::Argument::Kind::Operand;
}

void multiplyGroups(Stack &stack) {
  const at::Tensor &left = stack.at(0).toTensor(), &right = stack.at(1).toTensor();
  const at::Tensor ends = onHost(stack.at(2).toTensor());
  at::Tensor result = at::native::create_grouped_gemm_output_tensor(left, right, ends, left.scalar_type());
  at::native::_grouped_mm_fallback(left, right, ends, std::nullopt, std::nullopt, result);
  stack.clear();
  stack.emplace_back(std::move(result));
}

} // namespace memopt::runtime
