#include "frontend/capture/Attention.h"

#include "runtime/SerialKernels.h"
#include "runtime/Tensors.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/where.h>
#include <llvm/ADT/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace memopt::frontend {
namespace {

/// Below this, an additive mask leaves nothing of a score after softmax, in any floating type.
constexpr double kHidden = -6e4;

MaskKind classify(const at::Tensor &mask) {
  const runtime::PlainDispatch plain;
  at::Tensor distinct = mask;
  for (int64_t dim = 0; dim + 2 < mask.dim(); ++dim)
    if (mask.stride(dim) == 0)
      distinct = distinct.narrow(dim, 0, 1);
  const runtime::SerialKernels serial({static_cast<int64_t>(distinct.nbytes())});
  const bool additive = mask.is_floating_point();
  const at::Tensor visible = additive ? distinct.eq(0) : distinct;
  if (additive && !visible.logical_or(distinct.le(kHidden)).all().item<bool>())
    return MaskKind::Other;
  // This runs for each new shape, and LibTorch's kernels for truth values would take milliseconds.
  const at::Tensor dense = visible.contiguous();
  const llvm::StringRef bytes(static_cast<const char *>(dense.const_data_ptr()), dense.nbytes());
  if (!bytes.contains('\0'))
    return MaskKind::HidesNothing;
  if (mask.dim() < 2 || mask.size(-1) != mask.size(-2))
    return MaskKind::Other;
  const size_t length = mask.size(-1);
  const std::string diagonals = std::string(length, 1) + std::string(length, 0);
  for (size_t row = 0; row * length < bytes.size(); ++row)
    if (bytes.substr(row * length, length) !=
        llvm::StringRef(diagonals).substr(length - 1 - row % length, length))
      return MaskKind::Other;
  return MaskKind::Causal;
}

MaskKind kindOf(Recorder &recorder, const at::Tensor &mask) {
  if (!recorder.isStandIn(mask) || mask.requires_grad() || mask.numel() == 0 ||
      !(mask.is_floating_point() || mask.scalar_type() == c10::kBool))
    return MaskKind::Other;
  const ir::Operand view = recorder.operandOf(mask);
  for (const auto &[known, kind] : recorder.masks)
    if (known == view)
      return kind;
  const std::optional<at::Tensor> value = recorder.constantValue(mask);
  return recorder.masks.emplace_back(view, value ? classify(*value) : MaskKind::Other).second;
}

struct IgnoredWarnings final : c10::WarningHandler {
  void process(const c10::Warning &) override {}
};

c10::ScalarType typeAfterAutocast(const at::Tensor &tensor) {
  const c10::DeviceType device = tensor.device().type();
  const bool isCast = at::autocast::is_autocast_enabled(device) &&
                      at::autocast::is_autocast_eligible(tensor, device) &&
                      tensor.scalar_type() != c10::kDouble;
  return isCast ? at::autocast::get_autocast_dtype(device) : tensor.scalar_type();
}

/// The kernel that LibTorch would choose, after autocast; none if the user has turned off all that would do.
std::optional<int64_t> kernelFor(const Attention &attention) {
  const auto asCast = [](const at::Tensor &tensor) {
    ir::Operand view = runtime::viewOf(tensor);
    view.dtype = runtime::dtypeOf(typeAfterAutocast(tensor));
    at::Tensor cast = runtime::tensorAt(nullptr, view, tensor.device());
    return cast.set_requires_grad(tensor.requires_grad());
  };
  const at::Tensor query = asCast(attention.query), key = asCast(attention.key),
                   value = asCast(attention.value);
  const std::optional<at::Tensor> mask =
      attention.mask ? std::optional(asCast(*attention.mask)) : std::nullopt;
  const runtime::PlainDispatch plain;
  IgnoredWarnings ignored;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignored);
  try {
    return at::_fused_sdp_choice(query, key, value, mask, attention.dropout, attention.causal,
                                 attention.scale, attention.grouped);
  } catch (const c10::Error &) {
    return std::nullopt;
  }
}

/// Autograd's edge to the [batch, heads, 1, length, width] tensor that `repeated` was expanded from.
std::optional<torch::autograd::Edge> edgeBeforeRepeat(const at::Tensor &repeated) {
  torch::autograd::Edge edge = torch::autograd::impl::gradient_edge(repeated);
  // `reshape` ends in an unsafe view, and `repeat_interleave` in a plain one.
  for (const std::string name : {"ViewBackward0", "CloneBackward0", "ExpandBackward0"}) {
    if (!edge.function || (edge.function->name() != name && edge.function->name() != "Unsafe" + name))
      return std::nullopt;
    edge = torch::autograd::Edge(edge.function->next_edge(0));
  }
  return edge;
}

/// If `heads` is a copy of fewer heads, each repeated in a row: those heads.
std::optional<at::Tensor> beforeRepeat(Recorder &recorder, const at::Tensor &heads) {
  if (!recorder.isStandIn(heads) || heads.dim() != 4 || !heads.is_contiguous() || heads.storage_offset() != 0)
    return std::nullopt;
  const ir::Node *copy = recorder.lastWriter(recorder.operandOf(heads).buffer);
  if (!copy || copy->op != "aten.clone")
    return std::nullopt;
  ir::Operand source = copy->operands[0];
  if (source.sizes.size() != 5 || source.strides[2] != 0 ||
      !runtime::tensorAt(nullptr, copy->operands[1], c10::kCPU).is_contiguous() ||
      heads.sizes() != c10::IntArrayRef{source.sizes[0], source.sizes[1] * source.sizes[2], source.sizes[3],
                                        source.sizes[4]})
    return std::nullopt;
  source.sizes[2] = 1;
  at::Tensor original = recorder.standIn(source);
  if (recorder.operandOf(original).version != source.version)
    return std::nullopt;
  if (heads.requires_grad()) {
    const std::optional<torch::autograd::Edge> edge = edgeBeforeRepeat(heads);
    if (!edge || edge->function->input_metadata(edge->input_nr).shape_as_dim_vector() != original.sym_sizes())
      return std::nullopt;
    torch::autograd::impl::set_gradient_edge(original, *edge);
  }
  return original.squeeze(2);
}

/// The mask as a fused kernel takes it: additive, and in the type that the queries have after autocast.
at::Tensor additiveMask(const at::Tensor &mask, const at::Tensor &query) {
  const at::TensorOptions type = mask.options().dtype(typeAfterAutocast(query));
  return mask.scalar_type() == c10::kBool
             ? at::where(mask, at::scalar_tensor(0, type), at::scalar_tensor(-INFINITY, type))
             : mask.to(typeAfterAutocast(mask));
}

/// LibTorch pads the rows of the efficient kernel's mask only if their length is no multiple of 8. Padding
/// them always gives every length the same calls, and so one plan.
Attention withAlignedMask(const Attention &attention) {
  constexpr auto kEfficient = static_cast<int64_t>(at::SDPBackend::efficient_attention);
  if (!attention.mask || !attention.query.is_cuda() || attention.mask->requires_grad() ||
      attention.mask->dim() < 2 || attention.mask->size(-1) != attention.key.size(-2) ||
      kernelFor(attention) != kEfficient)
    return attention;
  at::Tensor mask = *attention.mask;
  for (int64_t dim = 0; dim + 1 < mask.dim(); ++dim)
    if (mask.stride(dim) == 0 && mask.size(dim) > 1)
      mask = mask.narrow(dim, 0, 1);
  mask = additiveMask(mask, attention.query);
  const int64_t length = mask.size(-1);
  Attention aligned = attention;
  aligned.mask = at::constant_pad_nd(mask, {0, 8 - length % 8}).narrow(-1, 0, length);
  return kernelFor(aligned) == kEfficient ? aligned : attention;
}

/// Whether a GPU has a fused kernel for it. Unlike the CPU's, those take dropout and values of another width.
bool isFusedOnAbsentGpu(const Recorder &recorder, const Attention &attention) {
  const at::Context &context = at::globalContext();
  const at::Tensor &query = attention.query, &key = attention.key, &value = attention.value;
  return recorder.imitatesGpu() &&
         (context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP() ||
          context.userEnabledCuDNNSDP()) &&
         query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && query.numel() > 0 && key.numel() > 0 &&
         query.size(0) == key.size(0) && query.size(3) == key.size(3) && key.size(2) == value.size(2) &&
         (attention.grouped ? query.size(1) % key.size(1) == 0 : query.size(1) == key.size(1)) &&
         query.scalar_type() != c10::kDouble && !(attention.mask && attention.mask->requires_grad());
}

/// The CPU's fused operator stands for the GPU's. Its kernel would refuse some of these calls, but never
/// runs.
at::Tensor recordAsFused(const Attention &attention) {
  const auto cast = [](const at::Tensor &heads) { return heads.to(typeAfterAutocast(heads)); };
  std::optional<at::Tensor> mask;
  if (attention.mask)
    mask = additiveMask(*attention.mask, attention.query);
  while (mask && mask->dim() < 4)
    mask = mask->unsqueeze(0);
  const at::Tensor query = cast(attention.query), key = cast(attention.key), value = cast(attention.value);
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
      query, key, value, attention.dropout, attention.causal, mask, attention.scale));
}

Attention withLessWork(Recorder &recorder, Attention attention) {
  if (recorder.exact || attention.query.dim() != 4 || attention.key.dim() != 4 || attention.value.dim() != 4)
    return attention;

  if (attention.mask && !attention.causal) {
    const MaskKind kind = kindOf(recorder, *attention.mask);
    const int64_t length = attention.mask->dim() > 0 ? attention.mask->size(-1) : 0;
    Attention unmasked = attention;
    unmasked.mask.reset();
    unmasked.causal = kind == MaskKind::Causal;
    const bool means =
        kind == MaskKind::HidesNothing ||
        (unmasked.causal && attention.query.size(2) == length && attention.key.size(2) == length);
    // Each kernel turns the generator's numbers into a dropout pattern in its own way.
    if (means &&
        (attention.dropout == 0 || !kernelFor(attention) || kernelFor(unmasked) == kernelFor(attention)))
      attention = std::move(unmasked);
  }

  const std::optional<at::Tensor> key = beforeRepeat(recorder, attention.key);
  const std::optional<at::Tensor> value = beforeRepeat(recorder, attention.value);
  if (!key || !value || key->size(1) != value->size(1) || attention.key.size(1) != attention.query.size(1))
    return attention;
  Attention grouped = attention;
  grouped.key = *key;
  grouped.value = *value;
  grouped.grouped = true;
  // A fused kernel that cannot group heads would give way to one that builds the whole score matrix.
  return kernelFor(grouped) == kernelFor(attention) ? grouped : attention;
}

/// Turns cuDNN's attention off where it would take longer to build than it saves, and another fused kernel is
/// there. Each kernel has a dropout pattern of its own, and otherwise they differ only in rounding.
void avoidBuildingKernels(Recorder &recorder, const Attention &attention) {
  const auto takes = [&](at::SDPBackend kernel) {
    return kernelFor(attention) == static_cast<int64_t>(kernel);
  };
  const at::Tensor &query = attention.query;
  if (recorder.exact || attention.dropout != 0 || query.dim() != 4 || attention.key.dim() != 4 ||
      !query.is_cuda() || !at::globalContext().userEnabledCuDNNSDP() ||
      !takes(at::SDPBackend::cudnn_attention) ||
      recorder.attentionShapes().areWorthBuilding(
          {query.size(0) * query.size(1), query.size(2), attention.key.size(2), query.size(3)}))
    return;
  at::globalContext().setSDPUseCuDNN(false);
  if (!takes(at::SDPBackend::flash_attention) && !takes(at::SDPBackend::efficient_attention))
    at::globalContext().setSDPUseCuDNN(true);
}

} // namespace

at::Tensor Attention::run() const {
  return at::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale, grouped);
}

at::Tensor recordAttention(Recorder &recorder, Attention attention) {
  if (attention.mask && !attention.mask->defined())
    attention.mask.reset();
  const auto restore = llvm::make_scope_exit(
      [was = at::globalContext().userEnabledCuDNNSDP()] { at::globalContext().setSDPUseCuDNN(was); });
  avoidBuildingKernels(recorder, attention);
  attention = withLessWork(recorder, std::move(attention));
  return isFusedOnAbsentGpu(recorder, attention) ? recordAsFused(attention)
                                                 : withAlignedMask(attention).run();
}

} // namespace memopt::frontend
