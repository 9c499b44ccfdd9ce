#include "frontend/capture/GpuCosts.h"

#include "ir/Editing.h"
#include "ir/ops/Attention.h"
#include "ir/ops/Experts.h"
#include "ir/ops/OpInfo.h"

#include <ATen/Context.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::frontend {
namespace {

/// The shares of the peak rates that kernels reach in a long step.
constexpr double kProductShare = 0.68, kAttentionShare = 0.52, kMemoryShare = 0.75;

/// Attention makes two products for each pair of tokens. Its backward pass makes five.
constexpr double kProductsInAttention = 2, kProductsInAttentionBackward = 5;

double elementsIn(const ir::Operand &view) { return static_cast<double>(ir::elementCount(view)); }

/// What is broadcast comes from the cache.
Bytes distinctBytes(const ir::Operand &view) {
  int64_t count = 1;
  for (const auto &[size, stride] : llvm::zip(view.sizes, view.strides))
    count *= stride == 0 ? std::min<int64_t>(size, 1) : size;
  return {count * ir::elementSize(view.dtype)};
}

Bytes trafficOnGpu(const ir::Node &call) {
  const ir::OpInfo &info = ir::opInfo(call.op);
  if (info.has(ir::kUninitialized) || call.operands.empty())
    return {};
  Bytes total;
  for (const ir::Operand &view : call.operands)
    total += distinctBytes(view) * (int{view.needsData()} + int{view.changes()});
  const Bytes first = distinctBytes(call.operands.front());
  if (info.has(ir::kReadsOnlyShape))
    return total - first;
  // These read only the elements that they return.
  constexpr llvm::StringLiteral kLookups[] = {"embedding", "gather", "index", "index_select",
                                              "nll_loss_forward"};
  if (llvm::is_contained(kLookups, ir::atenName(call)))
    return total - first + distinctBytes(call.operands.back());
  return total;
}

/// Unlike `ir::attentionOf`, it also finds attention with dropout.
std::optional<ir::AttentionCall> anyAttentionOf(const ir::Node &call) {
  constexpr size_t kDropout = 3, kDropoutInBackward = 6;
  if (!call.op.starts_with("aten._scaled_dot_product_flash_attention_for_cpu"))
    return std::nullopt;
  ir::Node plain = call;
  plain.draw = -1;
  plain.arguments[call.op.ends_with("_backward") ? kDropoutInBackward : kDropout] = ir::integer(0);
  return ir::attentionOf(plain);
}

double attentionFlops(const ir::Node &call, const ir::AttentionCall &attention) {
  const ir::Operand &query = call.operands[attention.query];
  const auto queries = static_cast<double>(query.sizes[ir::kTokenDim]);
  auto keys = static_cast<double>(call.operands[attention.query + 1].sizes[ir::kTokenDim]);
  if (attention.isCausal) // The mean number that a query sees.
    keys = queries <= keys ? queries / 2 : keys - keys * keys / (2 * queries);
  return 2 * elementsIn(query) * keys *
         (attention.isBackward ? kProductsInAttentionBackward : kProductsInAttention);
}

/// Each element on the side of the weight's first dimension takes one filter.
double convolutionFlops(const ir::Node &call) {
  const auto flops = [](const ir::Operand &side, const ir::Operand &weight) {
    return 2 * elementsIn(side) * elementsIn(weight) /
           static_cast<double>(std::max<int64_t>(weight.sizes[0], 1));
  };
  constexpr size_t kTransposed = 6, kTransposedInBackward = 7;
  if (!call.op.ends_with("_backward"))
    return flops(ir::integerArgument(call, kTransposed) != 0 ? call.operands.front() : call.operands.back(),
                 call.operands[1]);
  const std::vector<ir::Argument> &wanted = call.arguments.back().items;
  return flops(call.operands[ir::integerArgument(call, kTransposedInBackward) != 0 ? 1 : 0],
               call.operands[2]) *
         static_cast<double>(wanted[0].integer + wanted[1].integer);
}

/// `left` and `right` may be stacks. In a grouped product, each row or column meets one matrix of the stack.
double productFlops(const ir::Operand &left, const ir::Operand &right) {
  if (left.sizes.size() < 2 || right.sizes.size() < 2 || ir::elementCount(left) == 0)
    return 0;
  const double flops = 2 * elementsIn(left) * static_cast<double>(right.sizes.back());
  return left.sizes.size() > right.sizes.size() ? flops / static_cast<double>(left.sizes[0]) : flops;
}

/// `kind` says whose switch for TF32 counts.
double peakFlops(const GpuSpec &gpu, ir::DType type, at::Float32Op kind) {
  const auto orFp32 = [&](FlopRate rate) { return rate.perSecond > 0 ? rate.perSecond : gpu.fp32.perSecond; };
  if (type == ir::DType::F64 || type == ir::DType::C128)
    return gpu.fp64.perSecond;
  if (type == ir::DType::BF16)
    return orFp32(gpu.bf16);
  if (ir::elementSize(type) <= 2)
    return gpu.fp16.perSecond;
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, kind) == at::Float32Precision::TF32
             ? orFp32(gpu.tf32)
             : gpu.fp32.perSecond;
}

Seconds arithmeticTime(const ir::Node &call, const GpuSpec &gpu) {
  if (!ir::opInfo(call.op).has(ir::kMatrixUnits) || call.operands.size() < 3)
    return {};
  const auto timeOf = [&](double flops, double share, at::Float32Op kind = at::Float32Op::MATMUL) {
    return Seconds(flops / (peakFlops(gpu, call.operands[1].dtype, kind) * share));
  };
  if (const std::optional<ir::AttentionCall> attention = anyAttentionOf(call))
    return timeOf(attentionFlops(call, *attention), kAttentionShare);
  const llvm::StringRef name = ir::atenName(call);
  if (name.contains("convolution"))
    return timeOf(convolutionFlops(call), kProductShare, at::Float32Op::CONV);
  if (ir::opInfo(call.op).trial == ir::TrialValues::Codes && !call.operands.back().sizes.empty())
    return timeOf(2 * elementsIn(call.operands[0]) * static_cast<double>(call.operands.back().sizes.back()),
                  kProductShare);
  const size_t left = name.contains("add") ? 1 : 0;
  return timeOf(productFlops(call.operands[left], call.operands[left + 1]), kProductShare);
}

} // namespace

Seconds timeOnGpu(const ir::Node &call, const GpuSpec &gpu) {
  if (call.op == ir::kMultiplyGroups) { // It takes its share of the time of the whole product.
    ir::Node whole = ir::callLike(call, "aten._grouped_mm", {});
    whole.operands = call.operands;
    int64_t &experts = whole.operands[call.operands[1].sizes.size() == 3 ? 1 : 3].sizes[0];
    const int64_t own = std::exchange(experts, call.arguments[3].integer);
    return timeOnGpu(whole, gpu) * own / experts;
  }
  const Bytes traffic = trafficOnGpu(call) + workspaceOnGpu(call) * 2;
  return std::max(arithmeticTime(call, gpu), traffic / gpu.bandwidth / kMemoryShare);
}

/// Backward sums the queries' gradient in fp32, and gives each head of a group its own keys' and values'.
Bytes workspaceOnGpu(const ir::Node &call) {
  const std::optional<ir::AttentionCall> attention = anyAttentionOf(call);
  if (!attention || !attention->isBackward)
    return {};
  const ir::Operand &query = call.operands[attention->query], &key = call.operands[attention->query + 1];
  const int64_t group = query.sizes[ir::kHeadDim] / key.sizes[ir::kHeadDim];
  const int64_t ungrouped = group > 1 ? 2 * group * ir::elementCount(key) * ir::elementSize(key.dtype) : 0;
  return aligned({ir::elementCount(query) * ir::elementSize(ir::DType::F32) + ungrouped});
}

} // namespace memopt::frontend
