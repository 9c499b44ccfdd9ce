#include "ir/ops/OpInfo.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>

namespace memopt::ir {
namespace {

/// Each operator is in one row, which also serves its in-place form and its overloads. A name with an
/// overload makes an exception, and "linalg_*" serves the operators of linear algebra that have no row.
std::vector<std::pair<llvm::StringRef, OpInfo>> rows() {
  using enum Family;
  using Trial = TrialValues;
  using Growth = WorkspaceGrowth;
  return {
      // Pointwise.
      {"abs addcmul bitwise_and bitwise_not bitwise_or clamp clamp_max clamp_min cos elu elu_backward eq erf "
       "expm1 ge gelu_backward gt hardtanh hardtanh_backward isnan le leaky_relu leaky_relu_backward lerp "
       "log log1p logical_and logical_not logical_or lt maximum minimum mish mish_backward nan_to_num ne "
       "reciprocal rsqrt rsub sgn sigmoid_backward sign silu_backward sin softplus softplus_backward sqrt "
       "tanh_backward threshold threshold_backward xlogy zero",
       {.family = Pointwise}},
      {"exp gelu neg relu sigmoid silu tanh", {.family = Pointwise, .inPlace = {""}}},
      {"add", {.family = Pointwise, .inPlace = {"Scalar", "Tensor"}}},
      {"sub", {.family = Pointwise, .inPlace = {"Tensor"}}},
      {"mul", {.family = Pointwise, .traits = kCopiesForOne, .inPlace = {"Scalar", "Tensor"}}},
      {"div",
       {.family = Pointwise, .traits = kCopiesForOne, .inPlace = {"Scalar", "Tensor"}, .trial = Trial::Ones}},
      {"pow", {.family = Pointwise, .traits = kCopiesForOne}},
      {"addcdiv", {.family = Pointwise, .trial = Trial::Ones}},
      {"floor_divide fmod remainder _foreach_div _assert_async _functional_assert_async",
       {.trial = Trial::Ones}},

      // Copies and factories.
      {"copy fill where", {.family = Pointwise, .traits = kMovesValues}},
      {"masked_fill", {.family = Pointwise, .traits = kMovesValues, .inPlace = {"Scalar"}}},
      {"clone", {.family = Pointwise, .traits = kMovesValues | kCopies}},
      {"_to_copy", {.family = Pointwise, .traits = kMovesValues | kCopies | kCheap}},
      {"cat", {.family = Along, .argument = 1, .traits = kMovesValues | kCheap}},
      {"slice_backward", {.family = SliceBackward, .traits = kCopies}},
      {"constant_pad_nd", {.family = Pad}},
      {"scalar_tensor tril triu", {.traits = kMovesValues | kAffineSizes}},
      {"arange flip roll select_backward reflection_pad1d reflection_pad2d replication_pad1d "
       "replication_pad2d native_dropout_backward bernoulli normal uniform rand randn "
       "bitwise_xor isinf "
       "log_sigmoid_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward",
       {.traits = kAffineSizes}},
      {"native_dropout", {.traits = kAffineSizes | kTakesAnyReals}},
      {"arange.start_step arange.start_out", {}},
      {"full ones zeros", {.family = Factory, .argument = 0, .traits = kMovesValues}},
      {"full_like ones_like zeros_like", {.family = Pointwise, .traits = kMovesValues | kReadsOnlyShape}},
      {"rand_like randint_like randn_like", {.traits = kReadsOnlyShape}},
      {"new_full new_ones new_zeros",
       {.family = Factory, .argument = 1, .traits = kReadsOnlyShape | kTakesSizes}},
      {"empty", {.family = Factory, .argument = 0, .traits = kUninitialized}},
      {"empty_permuted empty_strided", {.traits = kUninitialized | kAffineSizes}},
      {"empty_like", {.family = Pointwise, .traits = kUninitialized | kReadsOnlyShape}},
      {"new_empty",
       {.family = Factory, .argument = 1, .traits = kUninitialized | kReadsOnlyShape | kTakesSizes}},
      {"new_empty_strided", {.traits = kUninitialized | kReadsOnlyShape | kTakesSizes}},

      // Views and storages.
      {"_unsafe_view _has_compatible_shallow_copy_type", {.traits = kUnmarkedView}},
      {"alias expand permute _reshape_alias select slice split split_with_sizes squeeze stack t transpose "
       "unbind unsqueeze view",
       {.traits = kAffineSizes}},
      {"resize resize_as set", {.traits = kResizes}},
      {"as_strided", {.traits = kRestrides}},
      {"as_strided_copy as_strided_scatter", {.traits = kRestrides | kReadsStorage}},
      {"diagonal_scatter select_scatter slice_scatter", {.traits = kReadsStorage}},

      // Reductions, norms and losses.
      {"sum mean", {.family = Sum}},
      {"amax amin argmax argmin logsumexp max min", {.family = Reduction}},
      {"_softmax _log_softmax _safe_softmax cumsum", {.family = Along, .argument = 1}},
      {"_softmax_backward_data _log_softmax_backward_data", {.family = Along, .argument = 2}},
      {"native_layer_norm", {.family = Norm, .argument = 1, .traits = kCheap}},
      {"_fused_rms_norm", {.family = Norm, .argument = 1}},
      {"native_layer_norm_backward _fused_rms_norm_backward", {.family = Norm, .argument = 2}},
      {"nll_loss nll_loss2d all any var var_mean std prod native_group_norm "
       "native_group_norm_backward native_batch_norm_backward _adaptive_avg_pool2d "
       "_adaptive_avg_pool2d_backward "
       "avg_pool2d_backward max_pool2d_with_indices_backward upsample_nearest2d upsample_nearest2d_backward "
       "upsample_bilinear2d upsample_bilinear2d_backward sort argsort topk",
       {.traits = kAffineSizes}},
      {"native_batch_norm", {.traits = kUpdatesStatistics | kAffineSizes}},
      {"batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index "
       "_batch_norm_with_update _native_batch_norm_legit batch_norm_update_stats batch_norm_gather_stats "
       "batch_norm_gather_stats_with_counts",
       {.traits = kUpdatesStatistics}},
      {"mse_loss smooth_l1_loss huber_loss", {.family = Loss, .argument = 2}},
      {"mse_loss_backward smooth_l1_loss_backward huber_loss_backward",
       {.family = LossBackward, .argument = 3}},
      {"binary_cross_entropy", {.family = Loss, .argument = 3, .traits = kChecksRange}},
      {"binary_cross_entropy_backward", {.family = LossBackward, .argument = 4}},
      {"binary_cross_entropy_with_logits", {.family = Loss, .argument = 4}},
      {"nll_loss_forward nll_loss2d_forward", {.family = ClassLoss, .argument = 3, .traits = kAcceptsTrial}},
      {"nll_loss_backward nll_loss2d_backward",
       {.family = ClassLossBackward, .argument = 4, .traits = kAcceptsTrial}},
      {"multi_margin_loss multilabel_margin_loss_forward _ctc_loss.Tensor", {.traits = kAcceptsTrial}},
      {"_ctc_loss", {.traits = kAcceptsTrial, .dependence = ValueDependence::None}},

      // Products.
      {"mm addmm bmm", {.family = Product, .traits = kMatrixUnits | kAcceptsTrial}},
      {"addbmm baddbmm _addmm_activation _int_mm _scaled_mm _scaled_mm_v2 _weight_int4pack_mm "
       "_weight_int8pack_mm convolution_backward cudnn_convolution_transpose",
       {.traits = kMatrixUnits | kAcceptsTrial | kAffineSizes}},
      {"convolution _convolution cudnn_convolution",
       {.traits = kMatrixUnits | kAcceptsTrial | kSlidesWindow}},
      {"avg_pool2d avg_pool3d im2col max_pool2d_with_indices max_pool3d_with_indices",
       {.traits = kSlidesWindow}},
      {"_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 experts.multiply",
       {.traits = kMatrixUnits | kAcceptsTrial, .trial = Trial::GroupEnds}},
      {"bitsandbytes.gemm_4bit", {.traits = kMatrixUnits, .trial = Trial::Codes}},
      {"_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward "
       "_scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward "
       "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward "
       "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward "
       "_cudnn_attention_forward _cudnn_attention_backward _efficient_attention_forward "
       "_efficient_attention_backward _flash_attention_forward _flash_attention_backward "
       "_native_multi_head_attention",
       {.traits = kMatrixUnits}},
      {"linalg_* cholesky cholesky_inverse cholesky_solve _cholesky_solve_helper",
       {.traits = kMayRejectTrial}},
      {"linalg_ldl_solve linalg_lu_solve lu_unpack", {.traits = kMayRejectTrial, .trial = Trial::Ones}},
      {"linalg_matrix_exp", {.traits = kMayRejectTrial, .dependence = ValueDependence::Memory}},

      // Indexing.
      {"gather scatter scatter_add", {.family = Indexed, .argument = 1, .trial = Trial::AlongDimension}},
      {"take_along_dim", {.family = Indexed, .argument = 2}},
      {"index_add index_copy index_select scatter_reduce",
       {.traits = kAffineSizes, .trial = Trial::AlongDimension}},
      {"index", {.traits = kAffineSizes, .trial = Trial::IndexList, .dependence = ValueDependence::Shape}},
      {"index_put _index_put_impl _unsafe_index_put", {.traits = kAffineSizes, .trial = Trial::IndexList}},
      {"masked_scatter masked_scatter_backward", {.trial = Trial::EmptyMask}},
      {"repeat_interleave.Tensor", {.trial = Trial::Repeats}},
      {"embedding", {.traits = kAffineSizes, .trial = Trial::Rows}},
      {"embedding_dense_backward", {.traits = kAffineSizes, .trial = Trial::CountedRows}},
      {"embedding_renorm", {.traits = kAcceptsTrial | kWritesUsedRows, .workspace = Growth::Indices}},
      {"_embedding_bag _embedding_bag_forward_only", {.workspace = Growth::Indices}},
      {"_embedding_bag_backward _embedding_bag_dense_backward _embedding_bag_per_sample_weights_backward",
       {.workspace = Growth::IndicesAndGradient}},
      {"isin", {.workspace = Growth::AllOperands}},
      {"_unique _pack_padded_sequence", {.dependence = ValueDependence::Shape}},
      {"_nested_tensor_from_mask_left_aligned _use_cudnn_ctc_loss.Tensor",
       {.dependence = ValueDependence::Number}},

      // cuDNN's recurrent layers.
      {"_cudnn_init_dropout_state", {.traits = kKeepsResult}},
      {"_cudnn_rnn_backward", {.undeclaredWrite = "reserve"}},
  };
}

llvm::StringMap<OpInfo> makeTable() {
  llvm::StringMap<OpInfo> table;
  for (const auto &[names, info] : rows())
    for (llvm::StringRef name : llvm::split(names, ' ')) {
      assert(!table.count(name) && "an operator is in two rows");
      table[name] = info;
    }
  return table;
}

llvm::StringRef baseOf(llvm::StringRef name) { return name.split('.').first.rtrim('_'); }

} // namespace

const OpInfo &opInfo(llvm::StringRef op) {
  static const llvm::StringMap<OpInfo> table = makeTable();
  static const OpInfo unknown;
  if (!op.consume_front("aten.") && !op.consume_front("aten::")) {
    const auto found = op.contains('.') ? table.find(op) : table.end();
    return found == table.end() ? unknown : found->second;
  }
  const llvm::StringRef group = op.ltrim('_').startswith("linalg_") ? "linalg_*" : "";
  for (llvm::StringRef name : {op, baseOf(op), group})
    if (const auto found = table.find(name); found != table.end())
      return found->second;
  return unknown;
}

const OpInfo &opInfoOfSpelling(llvm::StringRef spelling) {
  for (const auto &row : rows())
    for (llvm::StringRef name : llvm::split(row.first, ' ')) {
      std::string letters = name.str();
      std::erase(letters, '_');
      if (spelling.equals_insensitive(letters))
        return opInfo("aten." + name.str());
    }
  return opInfo("");
}

llvm::StringRef atenName(const Node &call) {
  llvm::StringRef name = call.op;
  return name.consume_front("aten.") ? baseOf(name) : "";
}

} // namespace memopt::ir
