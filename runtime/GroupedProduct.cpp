#include "runtime/GroupedProduct.h"

#include "runtime/Tensors.h"

#include <ATen/native/GroupedMMUtils.h>
#include <ATen/ops/bitwise_or.h>
#include <ATen/ops/mm.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#ifdef MEMOPT_WITH_CUDA
#include "runtime/device/cuda/GroupedGemm.h"
#endif

namespace memopt::runtime {
namespace {

at::Tensor onHost(const at::Tensor &ends) {
  if (ends.is_cpu())
    return ends;
  at::Tensor pinned = at::empty(ends.sizes(), ends.options().device(c10::kCPU).pinned_memory(true));
  at::Tensor fromDevice = tensorAt(pinned.mutable_data_ptr(), viewOf(pinned), ends.device());
  at::bitwise_or_out(fromDevice, ends, ends);
  c10::impl::VirtualGuardImpl(ends.device().type()).getStream(ends.device()).synchronize();
  return pinned;
}

std::vector<at::Tensor> readBounds(const at::Tensor &ends, int64_t count) {
  TORCH_CHECK(count > 0 && !ends.is_meta(), "it needs ends with values, and a group in each part");
  const at::Tensor known = onHost(ends);
  const auto values = known.accessor<int32_t, 1>();
  std::vector<at::Tensor> parts;
  for (int64_t first = 0; first < values.size(0); first += count) {
    const int64_t size = std::min(count, values.size(0) - first) + 1;
    auto *bounds = parts.emplace_back(at::empty({size}, c10::kInt)).mutable_data_ptr<int32_t>();
    for (int64_t index = 0; index < size; ++index)
      bounds[index] = first + index == 0 ? 0 : values[first + index - 1];
  }
  return parts;
}

void multiplyPart(const at::Tensor &left, const at::Tensor &right, const at::Tensor &onHost,
                  int64_t /*groups*/, const at::Tensor &out) {
  const bool byRows = right.dim() == 3;
  const at::Tensor &stack = byRows ? right : out;
  TORCH_CHECK(left.dim() == 2 && stack.dim() == 3 && right.dim() + out.dim() == 5 && onHost.is_cpu() &&
                  onHost.is_contiguous() && onHost.numel() == stack.size(0) + 1 &&
                  left.size(1) == right.size(-2) && left.size(0) == out.size(-2) &&
                  right.size(-1) == out.size(-1) && left.dtype() == out.dtype() &&
                  right.dtype() == out.dtype(),
              "the arguments do not suit each other");
  const c10::ArrayRef<int32_t> bounds(onHost.const_data_ptr<int32_t>(), onHost.numel());
#ifdef MEMOPT_WITH_CUDA
  if (out.is_cuda() && multiplyGroupsAtOnce(left, right, bounds, out))
    return;
#endif
  for (int64_t group = 0; group < stack.size(0); ++group) {
    const int64_t start = bounds[group], end = bounds[group + 1];
    if (byRows && start == end)
      continue;
    at::Tensor share = byRows ? out.slice(0, start, end) : out[group];
    at::mm_out(share, left.slice(byRows ? 0 : 1, start, end),
               byRows ? right[group] : right.slice(0, start, end));
  }
}

TORCH_LIBRARY_FRAGMENT(experts, library) {
  constexpr c10::DispatchKey kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("read_bounds(Tensor ends, int count) -> Tensor[]");
  library.impl("read_bounds", torch::dispatch(kAnyDevice, TORCH_FN(readBounds)));
  library.def("multiply(Tensor left, Tensor right, Tensor bounds, int groups, Tensor(a!) out) -> ()");
  library.impl("multiply", torch::dispatch(kAnyDevice, TORCH_FN(multiplyPart)));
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
