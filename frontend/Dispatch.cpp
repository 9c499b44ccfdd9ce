#include "frontend/Dispatch.h"

#include "frontend/SharedKey.h"
#include "frontend/capture/Attention.h"
#include "frontend/capture/Recorder.h"
#include "runtime/Tensors.h"
#include "runtime/TorchVersion.h"
#include "support/Failure.h"

#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_slow_conv2d_backward.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/ctc_loss.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/masked_scatter_backward.h>
#include <ATen/ops/max_pool1d_with_indices.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/one_hot.h>
#include <torch/library.h>

#include <c10/core/impl/PyInterpreterHooks.h>
#include <deque>

namespace memopt::frontend {
namespace {

/// A thread that the model forks inherits the dispatch keys, but no interceptor.
Interceptor &interceptor() {
  if (!Interceptor::current())
    throw Failure("the model runs operators on a second thread", "remove torch.jit.fork from it");
  return *Interceptor::current();
}

/// Whether an argument's Python class has a `__torch_dispatch__`, as a quantized weight's does.
bool hasSubclass(c10::ArrayRef<c10::IValue> arguments) {
  return std::ranges::any_of(arguments, [](const c10::IValue &argument) {
    if (!argument.isTensor())
      return argument.isList() && hasSubclass(argument.toListRef());
    return argument.toTensor().unsafeGetTensorImpl()->is_python_dispatch() &&
           !argument.toTensor().is_nested();
  });
}

/// A subclass turns its call into calls on plain tensors, and the interceptor sees those. LibTorch's own way
/// into Python would turn the interception off along with autograd.
void record(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  if (!hasSubclass(torch::jit::last(*stack, op.schema().arguments().size())))
    return interceptor().handle(op, *stack);
  const c10::DispatchKeySet abovePython =
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python)
          .add(c10::DispatchKey::Python);
  const c10::impl::ExcludeDispatchKeyGuard below(abovePython - interceptionKeys().add(kRecordKey));
  (*c10::impl::getGlobalPyInterpreter())->dispatch(op, stack);
}

at::Tensor attention(const at::Tensor &query, const at::Tensor &key, const at::Tensor &value,
                     const std::optional<at::Tensor> &mask, double dropout, bool causal,
                     std::optional<double> scale, bool grouped) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  Attention call{query, key, value, mask, dropout, causal, scale, grouped};
  auto *recorder = dynamic_cast<Recorder *>(&interceptor());
  return recorder ? recordAttention(*recorder, std::move(call)) : call.run();
}

bool imitatesGpu() {
  const auto *recorder = dynamic_cast<Recorder *>(Interceptor::current());
  return recorder && recorder->imitatesGpu();
}

/// A GPU has one kernel for it, and keeps a byte for each element. The CPU has three, and keeps a number.
at::Tensor dropoutAsOnDevice(const at::Tensor &input, double share, bool train) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  if (train && share > 0 && share < 1 && input.numel() > 0 && imitatesGpu())
    return std::get<0>(at::native_dropout(input, share, train));
  return at::dropout(input, share, train);
}

/// Only the CPU's autocast knows these operators, and it refuses bf16 tensors under fp16.
void joinAsOnDevice(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const c10::DispatchKeySet rewrites(kRewriteKey);
  const c10::impl::ExcludeDispatchKeyGuard below(imitatesGpu() ? rewrites.add(c10::DispatchKey::AutocastCPU)
                                                               : rewrites);
  op.callBoxed(stack);
}

/// The arguments of a boxed call, by name.
c10::IValue &argument(const c10::OperatorHandle &op, torch::jit::Stack &stack, const char *name) {
  return torch::jit::peek(stack, op.schema().argumentIndexWithName(name).value(),
                          op.schema().arguments().size());
}

/// A sparse gradient has the same values as a dense one, and a size that depends on the batch.
void useDenseGradient(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  argument(op, *stack, op.schema().name() == "aten::gather" ? "sparse_grad" : "sparse") = false;
  op.callBoxed(stack);
}

/// On the CPU, ATen reads the labels' range back to check it. The scatter checks it too.
at::Tensor oneHot(const at::Tensor &labels, int64_t classes) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  if (classes <= 0 || labels.scalar_type() != c10::kLong)
    return at::one_hot(labels, classes);
  std::vector<int64_t> sizes = labels.sizes().vec();
  sizes.push_back(classes);
  return labels.new_zeros(sizes).scatter_(-1, labels.unsqueeze(-1), 1);
}

/// On the CPU, the backward of `max` and `min` reads the result back. That of `amax` and `amin` does not.
template <bool largest> at::Tensor extreme(const at::Tensor &values) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  if (values.is_cpu() && values.requires_grad() && values.numel() > 0)
    return largest ? values.amax() : values.amin();
  return largest ? values.max() : values.min();
}

/// These operators are made of others, but read their lengths or indices through a pointer on the host.
void readLengthsOnHost(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
  for (const char *name : {"lengths", "batch_sizes", "tensor_indices_or_sections"}) {
    if (!op.schema().argumentIndexWithName(name))
      continue;
    c10::IValue &value = argument(op, stack, name);
    interceptor().keepingFailures([&] {
      const at::Tensor onHost = interceptor().valueOf(value.toTensor());
      // They would make this copy themselves, and so bring the values back to the device.
      const runtime::PlainDispatch plain;
      value = onHost.contiguous();
    });
  }
}

void callWithLengthsOnHost(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  readLengthsOnHost(op, *stack);
  op.callBoxed(stack);
}

/// On a GPU, ATen would look at the lengths' tensors again, to ask whether cuDNN can take them.
at::Tensor ctcLoss(const at::Tensor &scores, const at::Tensor &targets, const at::Tensor &inputLengths,
                   const at::Tensor &targetLengths, int64_t blank, int64_t reduction, bool zeroInfinity) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  const auto read = [](const at::Tensor &lengths) {
    TORCH_CHECK(c10::isIntegralType(lengths.scalar_type(), false), "ctc_loss's lengths must be integral");
    at::Tensor values;
    interceptor().keepingFailures([&] { values = interceptor().valueOf(lengths); });
    const runtime::PlainDispatch plain;
    values = values.to(c10::kLong).contiguous();
    return std::vector(values.const_data_ptr<int64_t>(), values.const_data_ptr<int64_t>() + values.numel());
  };
  return at::ctc_loss(scores, targets, read(inputLengths), read(targetLengths), blank, reduction,
                      zeroInfinity);
}

/// On the CPU and without gradients, ATen pools through raw pointers instead.
at::Tensor maxPool1d(const at::Tensor &input, at::IntArrayRef size, at::IntArrayRef stride,
                     at::IntArrayRef padding, at::IntArrayRef dilation, bool ceilMode) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  return std::get<0>(at::max_pool1d_with_indices(input, size, stride, padding, dilation, ceilMode));
}

/// ATen selects the masked elements, which takes memory that depends on the mask and waits for the device.
at::Tensor maskedScatterBackward(const at::Tensor &gradient, const at::Tensor &mask, at::IntArrayRef sizes) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  if (!dynamic_cast<Recorder *>(&interceptor()))
    return at::masked_scatter_backward(gradient, mask, sizes);
  const auto shape = at::infer_size(gradient.sizes(), mask.sizes());
  const at::Tensor selected = mask.expand(shape).reshape(-1);
  // The selected elements go to the places from 1 on, and all others to place 0, which is dropped.
  const at::Tensor places = selected.to(c10::kLong).cumsum_(0).masked_fill_(selected.logical_not(), 0);
  const int64_t count = c10::multiply_integers(sizes);
  const at::Tensor packed =
      gradient.new_zeros({count + 1}).scatter_(0, places, gradient.expand(shape).reshape(-1));
  return packed.narrow(0, 1, count).clone().view(sizes);
}

/// cuDNN keeps its dropout state in a tensor of the process, which a replay would not advance. Autocast would
/// flatten the weights through their addresses, so they are cast here, to the type that it gives cuDNN.
void prepareRecurrence(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  readLengthsOnHost(op, *stack);
  const auto first = stack->end() - static_cast<std::ptrdiff_t>(op.schema().arguments().size());
  if (!first->toTensor().is_cuda() || !at::globalContext().userEnabledCuDNN()) {
    const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
    return op.callBoxed(stack);
  }
  if (argument(op, *stack, "train").toBool() && argument(op, *stack, "dropout").toDouble() > 0 &&
      dynamic_cast<Recorder *>(&interceptor()))
    interceptor().keepingFailures([&] {
      throw NotPlannable(runtime::nameOf(op) + " uses cuDNN's dropout, which has a generator of its own",
                         "stack one-layer RNNs with nn.Dropout between them");
    });
  if (at::autocast::is_autocast_enabled(c10::kCUDA))
    for (auto value = first; value != stack->end(); ++value)
      *value = runtime::mapTensors(*value, [](const at::Tensor &tensor) {
        return at::autocast::cached_cast(c10::kHalf, tensor, c10::kCUDA);
      });
  const c10::impl::ExcludeDispatchKeyGuard uncast(c10::DispatchKey::AutocastCUDA);
  // The rewrites stay on, for the two calls below.
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

/// ATen passes the dropout state whenever the process has one.
void dropUnusedDropoutState(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  if (!argument(op, *stack, "train").toBool() || argument(op, *stack, "dropout").toDouble() == 0)
    argument(op, *stack, "dropout_state") = c10::IValue();
  op.callBoxed(stack);
}

/// The process keeps the result, so it must be an ordinary tensor.
void callPlainly(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const runtime::PlainDispatch plain;
  op.callBoxed(stack);
}

/// Autograd makes another tensor of a view that it cannot differentiate, after the interceptor has seen it.
void trackView(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  op.callBoxed(stack);
  if (std::optional<KeptTensors> &kept = interceptor().kept)
    kept->track(stack->back().toTensor());
}

/// The CPU's autocast knows `conv2d` but not the operator that a trace turns it into, which CUDA's does know.
void castTracedConvolution(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  if (at::autocast::is_autocast_enabled(c10::kCPU))
    for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value)
      if (value->isTensor())
        *value = at::autocast::cached_cast(at::autocast::get_autocast_dtype(c10::kCPU), value->toTensor(),
                                           c10::kCPU);
  op.callBoxed(stack);
}

/// oneDNN's backward keeps several copies of the weights for each thread. Where the weights outweigh the
/// activations, ATen's own kernel does the same work in a small fraction of that memory.
std::tuple<at::Tensor, at::Tensor, at::Tensor>
leanConvolutionBackward(const at::Tensor &gradient, const at::Tensor &input, const at::Tensor &weight,
                        at::OptionalIntArrayRef biasSizes, at::IntArrayRef stride, at::IntArrayRef padding,
                        at::IntArrayRef dilation, bool transposed, at::IntArrayRef outputPadding,
                        int64_t groups, std::array<bool, 3> wanted) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  const bool plain = weight.dim() == 4 && !transposed && groups == 1 && stride.size() == 2 &&
                     padding.size() == 2 && c10::multiply_integers(dilation) == 1;
  if (plain && weight.is_cpu() && !imitatesGpu() && !interceptor().exact &&
      weight.numel() > input.numel() + gradient.numel()) {
    // It needs both in one memory format, and the input is the smaller to copy.
    const at::Tensor alike = input.to(input.options(), false, /*copy=*/false, weight.suggest_memory_format());
    return at::_slow_conv2d_backward(gradient, alike, weight, weight.sizes().slice(2), stride, padding,
                                     wanted);
  }
  return at::convolution_backward(gradient, input, weight, biasSizes, stride, padding, dilation, transposed,
                                  outputPadding, groups, wanted);
}

/// Never destroyed, so that the dispatcher is not touched while the process ends.
torch::Library &library(const char *space, c10::DispatchKey key) {
  static auto *const libraries = new std::deque<torch::Library>;
  return libraries->emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void registerRewrites() {
  library("_", kRewriteKey).fallback(torch::CppFunction::makeFallthrough());
  torch::Library &aten = library("aten", kRewriteKey);
  for (const char *name : {"embedding", "embedding_bag", "embedding_bag.padding_idx", "gather"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&useDenseGradient>());
  for (const std::string cell : {"lstm", "gru", "rnn_tanh", "rnn_relu"})
    for (const char *overload : {".input", ".data"})
      aten.impl((cell + overload).c_str(), torch::CppFunction::makeFromBoxedFunction<&prepareRecurrence>());
  for (const char *name : {"tensor_split.tensor_indices_or_sections", "_pack_padded_sequence",
                           "_pack_padded_sequence_backward", "_pad_packed_sequence"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&callWithLengthsOnHost>());
  for (const char *name : {"cat", "stack", "index_copy"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&joinAsOnDevice>());
  for (const char *name : {"detach", "view.dtype"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&trackView>());
  aten.impl("scaled_dot_product_attention", TORCH_FN(attention))
      .impl("dropout", TORCH_FN(dropoutAsOnDevice))
      .impl("ctc_loss.Tensor", TORCH_FN(ctcLoss))
      .impl("max_pool1d", TORCH_FN(maxPool1d))
      .impl("masked_scatter_backward", TORCH_FN(maskedScatterBackward))
      .impl("one_hot", TORCH_FN(oneHot))
      .impl("max", TORCH_FN(extreme<true>))
      .impl("min", TORCH_FN(extreme<false>))
      .impl("_cudnn_rnn", torch::CppFunction::makeFromBoxedFunction<&dropUnusedDropoutState>())
      .impl("_cudnn_init_dropout_state", torch::CppFunction::makeFromBoxedFunction<&callPlainly>())
      .impl("_convolution", torch::CppFunction::makeFromBoxedFunction<&castTracedConvolution>())
      .impl("convolution_backward", TORCH_FN(leanConvolutionBackward));
}

/// Returns the key that leads a thread's calls to the recorder.
c10::DispatchKey registerRecorder() {
  if (MEMOPT_TORCH_SINCE(2, 13))
    return shareRecordKey(record);
  library("_", kRecordKey).fallback(torch::CppFunction::makeFromBoxedFunction<&record>());
  return kRecordKey;
}

} // namespace

c10::DispatchKeySet interceptionKeys() {
  static const c10::DispatchKeySet keys = [] {
    registerRewrites();
    return c10::DispatchKeySet({registerRecorder(), kRewriteKey});
  }();
  return keys;
}

} // namespace memopt::frontend
