#include "frontend/Dispatch.h"

#include "frontend/Attention.h"
#include "frontend/Recorder.h"
#include "support/Failure.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_slow_conv2d_backward.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

namespace memopt::frontend {
namespace {

/// A thread that the model forks inherits the dispatch keys, but no interceptor.
Interceptor &interceptor() {
  if (!Interceptor::current())
    throw Failure("the model runs operators on a second thread", "remove torch.jit.fork from it");
  return *Interceptor::current();
}

void record(const c10::OperatorHandle &op, torch::jit::Stack *stack) { interceptor().handle(op, *stack); }

at::Tensor attention(const at::Tensor &query, const at::Tensor &key, const at::Tensor &value,
                     const std::optional<at::Tensor> &mask, double dropout, bool causal,
                     std::optional<double> scale, bool grouped) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  Attention call{query, key, value, mask, dropout, causal, scale, grouped};
  if (auto *recorder = dynamic_cast<Recorder *>(&interceptor()))
    call = simplify(*recorder, std::move(call));
  return at::scaled_dot_product_attention(call.query, call.key, call.value, call.mask, call.dropout,
                                          call.causal, call.scale, call.grouped);
}

/// A sparse gradient has the same values as a dense one, and a size that depends on the batch.
at::Tensor denseEmbedding(const at::Tensor &weight, const at::Tensor &indices, c10::SymInt padding,
                          bool scaleByFrequency, bool /*sparse*/) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRewriteKey);
  return at::embedding_symint(weight, indices, std::move(padding), scaleByFrequency, false);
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
  if (plain && weight.is_cpu() && !interceptor().exact && weight.numel() > input.numel() + gradient.numel())
    return at::_slow_conv2d_backward(gradient, input, weight, weight.sizes().slice(2), stride, padding,
                                     wanted);
  return at::convolution_backward(gradient, input, weight, biasSizes, stride, padding, dilation, transposed,
                                  outputPadding, groups, wanted);
}

/// Never destroyed, so that the dispatcher is not touched while the process ends.
torch::Library &library(const char *space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

} // namespace

void registerWithDispatcher() {
  static std::once_flag once;
  std::call_once(once, [] {
    library("_", kRecordKey).fallback(torch::CppFunction::makeFromBoxedFunction<&record>());
    library("_", kRewriteKey).fallback(torch::CppFunction::makeFallthrough());
    library("aten", kRewriteKey)
        .impl("scaled_dot_product_attention", TORCH_FN(attention))
        .impl("embedding", TORCH_FN(denseEmbedding))
        .impl("_convolution", torch::CppFunction::makeFromBoxedFunction<&castTracedConvolution>())
        .impl("convolution_backward", TORCH_FN(leanConvolutionBackward));
  });
}

} // namespace memopt::frontend
