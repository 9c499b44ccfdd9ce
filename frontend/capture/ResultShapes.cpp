/// \file
/// LibTorch has meta kernels for most operators, but those of some common ones are written in Python, which
/// the command lacks. The rules here stand in for those.

#include "frontend/capture/ResultShapes.h"

#include "frontend/capture/MetaCall.h"
#include "ir/ops/Experts.h"
#include "ir/ops/OpInfo.h"
#include "runtime/Tensors.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringMap.h>

namespace memopt::frontend {
namespace {

using runtime::Stack;

/// From a call's arguments, as meta tensors, to its results.
using ShapeRule = Stack (*)(const Stack &);

at::Tensor blankLike(const c10::IValue &value) {
  return value.isTensor() && value.toTensor().defined() ? at::empty_like(value.toTensor()) : at::Tensor();
}

at::Tensor blankOf(const c10::IValue &typed, at::IntArrayRef sizes) {
  return at::empty(sizes, typed.toTensor().options());
}

/// Norms and attention keep their statistics in fp32 or wider.
at::Tensor blankStatistics(const c10::IValue &input, at::IntArrayRef sizes) {
  const at::Tensor &tensor = input.toTensor();
  return at::empty(sizes, tensor.options().dtype(c10::promoteTypes(tensor.scalar_type(), c10::kFloat)));
}

/// Fused attention lays out its results by tokens, and then by heads.
at::Tensor blankHeads(const c10::IValue &like, int64_t width) {
  const at::IntArrayRef sizes = like.toTensor().sizes();
  return blankOf(like, {sizes[0], sizes[2], sizes[1], width}).transpose(1, 2);
}

Stack attentionResults(const Stack &in) {
  const at::Tensor &query = in[0].toTensor();
  const int64_t width = in[2].toTensor().size(3);
  return {width == query.size(3) ? blankLike(query) : blankHeads(query, width),
          blankStatistics(query, {query.size(0), query.size(2), query.size(1)}).transpose(1, 2)};
}

Stack attentionGradients(const Stack &in) {
  const auto gradientOf = [](const c10::IValue &heads) {
    return blankHeads(heads, heads.toTensor().size(3));
  };
  return {gradientOf(in[1]), gradientOf(in[2]), gradientOf(in[3])};
}

Stack normResults(const c10::IValue &input, at::IntArrayRef statistics) {
  return {blankLike(input), blankStatistics(input, statistics), blankStatistics(input, statistics)};
}

Stack layerNormResults(const Stack &in) {
  std::vector<int64_t> rows = in[0].toTensor().sizes().vec();
  std::fill_n(rows.rbegin(), std::min(rows.size(), in[1].toListRef().size()), 1);
  return normResults(blankOf(in[0], in[0].toTensor().sizes()), rows);
}

/// The input is argument 1, and the last argument says which gradients are wanted.
template <size_t weight> Stack normGradients(const Stack &in) {
  const c10::List<bool> wanted = in.back().toBoolList();
  const auto gradient = [&](size_t index, size_t of) {
    return wanted[index] ? blankLike(in[of]) : at::Tensor();
  };
  return {gradient(0, 1), gradient(1, weight), gradient(2, weight)};
}

Stack embeddingResults(const Stack &in) {
  std::vector<int64_t> sizes = in[1].toTensor().sizes().vec();
  sizes.push_back(in[0].toTensor().size(1));
  return {blankOf(in[0], sizes)};
}

Stack selectedResults(const Stack &in) {
  std::vector<int64_t> sizes = in[0].toTensor().sizes().vec();
  sizes.at(c10::maybe_wrap_dim(in[1].toInt(), std::ssize(sizes))) = in[2].toTensor().numel();
  return {blankOf(in[0], sizes)};
}

/// The groups lie along a dimension of each operand that is a matrix.
Stack groupedProductResults(const Stack &in) {
  const at::Tensor &left = in[0].toTensor(), &right = in[1].toTensor();
  std::vector<int64_t> sizes{left.size(-2), right.size(-1)};
  if (left.dim() == right.dim())
    sizes.insert(sizes.begin(), left.dim() == 2 ? in[2].toTensor().size(0) : left.size(0));
  return {blankOf(left, sizes)};
}

/// The result is channels-last if the input or the weight is.
Stack convolutionResults(const Stack &in) {
  const at::Tensor &input = in[0].toTensor(), &weight = in[1].toTensor();
  const bool transposed = in[6].toBool();
  const int64_t groups = in[8].toInt();
  TORCH_CHECK(input.dim() == weight.dim() &&
              input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups));
  std::vector<int64_t> sizes{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    const auto setting = [&](size_t argument) { // One number may serve all dimensions.
      const std::vector<int64_t> values = in[argument].toIntVector();
      return values.at(values.size() == 1 ? 0 : dim - 2);
    };
    const int64_t stride = setting(3), margin = setting(5) * (weight.size(dim) - 1) + 1 - 2 * setting(4);
    TORCH_CHECK(stride > 0 && (transposed || input.size(dim) >= margin));
    sizes.push_back(transposed ? (input.size(dim) - 1) * stride + margin + setting(7)
                               : (input.size(dim) - margin) / stride + 1);
  }
  const c10::MemoryFormat format = input.suggest_memory_format();
  return {at::empty(sizes, input.options(),
                    format == c10::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format)};
}

Stack convolutionGradients(const Stack &in) {
  const c10::List<bool> wanted = in.back().toBoolList();
  return {wanted[0] ? blankLike(in[1]) : at::Tensor(), wanted[1] ? blankLike(in[2]) : at::Tensor(),
          wanted[2] ? blankOf(in[0], in[0].toTensor().size(1)) : at::Tensor()};
}

Stack pixelLossResults(const Stack &in) {
  const bool reduces = in[3].toInt() != 0;
  return {blankOf(in[0], reduces ? at::IntArrayRef() : in[1].toTensor().sizes()), blankOf(in[0], {})};
}

template <size_t argument> Stack resultLike(const Stack &in) { return {blankLike(in[argument])}; }

ShapeRule shapeRuleFor(llvm::StringRef op) {
  static const llvm::StringMap<ShapeRule> rules{
      {"aten._scaled_dot_product_flash_attention_for_cpu", attentionResults},
      {"aten._scaled_dot_product_flash_attention_for_cpu_backward", attentionGradients},
      {"aten.native_layer_norm", layerNormResults},
      {"aten.native_layer_norm_backward", normGradients<5>},
      {"aten.native_batch_norm",
       [](const Stack &in) { return normResults(in[0], in[0].toTensor().size(1)); }},
      {"aten.native_batch_norm_backward", normGradients<2>},
      {"aten.native_group_norm",
       [](const Stack &in) {
         return normResults(in[0], {in[3].toInt(), in[6].toInt()});
       }},
      {"aten.native_group_norm_backward", normGradients<4>},
      {"aten.native_dropout",
       [](const Stack &in) {
         return Stack{blankLike(in[0]), at::empty_like(in[0].toTensor(), c10::kBool)};
       }},
      {"aten.convolution", convolutionResults},
      {"aten._convolution", convolutionResults},
      {"aten.convolution_backward", convolutionGradients},
      {"aten.embedding", embeddingResults},
      {"aten.embedding_dense_backward",
       [](const Stack &in) {
         return Stack{blankOf(in[0], {in[2].toInt(), in[0].toTensor().size(-1)})};
       }},
      {"aten.index_select", selectedResults},
      {"aten.mm.dtype",
       [](const Stack &in) {
         const at::Tensor &left = in[0].toTensor();
         return Stack{
             at::empty({left.size(0), in[1].toTensor().size(1)}, left.options().dtype(in[2].toScalarType()))};
       }},
      {"aten._grouped_mm", groupedProductResults},
      {"aten.nll_loss2d_forward", pixelLossResults},
      {"aten.nll_loss2d_backward", resultLike<1>},
      {"aten.mse_loss_backward", resultLike<1>},
      {"aten._adaptive_avg_pool2d_backward", resultLike<1>},
      {"aten._safe_softmax", resultLike<0>},
      {"aten.index_put", resultLike<0>},
      {"aten.flip", resultLike<0>},
      {"aten.roll", resultLike<0>},
      {ir::kMultiplyGroups, [](const Stack &) { return Stack{}; }},
      {ir::kDecodeWeights,
       [](const Stack &in) {
         return Stack{at::empty({in[3].toInt()}, in[0].toTensor().options().dtype(in[4].toScalarType()))};
       }},
  };
  return rules.lookup(op);
}

/// The real kernel, on one element, gives the type. The result is laid out like the first whole operand.
at::Tensor pointwiseResult(const ir::Node &call, const Stack &arguments) {
  const runtime::Operator op(call.op);
  Stack trial = op.bind(call, c10::kCPU, [&](size_t index) {
    const ir::Operand &view = call.operands[index];
    return at::ones(std::vector<int64_t>(view.sizes.size(), 1), runtime::scalarType(view.dtype));
  });
  op.call(trial, call);
  TORCH_CHECK(trial.size() == 1);
  const at::TensorOptions type = trial[0].toTensor().options().device(c10::kMeta);
  const std::vector<at::Tensor> operands = runtime::tensorsIn(arguments);
  std::vector<int64_t> sizes;
  for (const at::Tensor &operand : operands)
    sizes = at::infer_size(sizes, operand.sizes());
  const auto whole = llvm::find_if(operands, [&](const at::Tensor &operand) {
    return operand.sizes() == sizes && !llvm::is_contained(operand.strides(), 0);
  });
  return whole == operands.end() ? at::empty(sizes, type) : at::empty_like(*whole, type);
}

} // namespace

std::optional<Profile> predictResults(const ir::Node &call) {
  const runtime::PlainDispatch plain;
  if (const ShapeRule rule = shapeRuleFor(call.op))
    return profileOnMeta(call, [rule](Stack &stack) { stack = rule(stack); });
  if (std::optional<Profile> profile = profileOnMeta(call))
    return profile;
  llvm::StringRef name = call.op;
  if (!name.consume_front("aten."))
    return std::nullopt;
  const auto [base, overload] = name.split('.');
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + base.str()).c_str(), overload.str().c_str());
  if (base.endswith("_") && op.schema().returns().size() == 1)
    return profileOnMeta(call, [](Stack &stack) { stack.resize(1); });
  if (op.schema().returns().size() == 1 && !call.arguments.empty() &&
      op.schema().arguments().back().is_out() && call.arguments.back().kind == ir::Argument::Kind::Operand)
    return profileOnMeta(call, [](Stack &stack) { stack.erase(stack.begin(), stack.end() - 1); });
  if (!op.schema().is_mutable() &&
      (op.hasTag(at::Tag::pointwise) || ir::opInfo(call.op).family == ir::Family::Pointwise))
    return profileOnMeta(call, [&](Stack &stack) { stack = Stack{pointwiseResult(call, stack)}; });
  return std::nullopt;
}

} // namespace memopt::frontend
