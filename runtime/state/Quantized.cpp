#include "runtime/state/Quantized.h"

#include "runtime/Operators.h"
#include "runtime/Tensors.h"
#include "runtime/quantization/Kernels.h"
#include "runtime/state/StateValues.h"
#include "support/Failure.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#ifdef MEMOPT_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#endif

namespace memopt::runtime {
namespace {

using quantization::blockBytes;
using quantization::blockCount;

int64_t codeBytes(Quantization kind, int64_t count) { return blockCount(kind, count) * blockBytes(kind); }

/// Padded, so that the next weight in its chunk is aligned too.
int64_t storedBytes(const Quantized &weight) {
  const int64_t count = ir::elementCount(weight.view);
  return aligned({codeBytes(weight.kind, count) + blockCount(weight.kind, count) * int64_t{sizeof(float)}})
      .count;
}

at::Tensor shapedAs(const ir::Operand &view, const at::Tensor &flat) {
  return flat.as_strided({view.sizes.data(), view.sizes.size()}, {view.strides.data(), view.strides.size()});
}

at::Tensor decodeWeights(const at::Tensor &codes, const at::Tensor &scales, int64_t number, int64_t count,
                         c10::ScalarType type) {
  const auto kind = static_cast<Quantization>(number);
  const bool isKnown = number > 0 && number <= static_cast<int64_t>(Quantization::Fp8) &&
                       (type == c10::kFloat || type == c10::kBFloat16 || type == c10::kHalf);
  if (!isKnown || codes.numel() != codeBytes(kind, count) || scales.numel() != blockCount(kind, count))
    throw Failure("the arguments of weights.decode do not suit each other", "plan the model again");
  at::Tensor values = at::empty({count}, codes.options().dtype(type));
  if (count == 0)
    return values;
  const quantization::Decode work{kind,
                                  type == c10::kFloat  ? WeightFormat::F32
                                  : type == c10::kHalf ? WeightFormat::F16
                                                       : WeightFormat::BF16,
                                  count,
                                  codes.const_data_ptr<uint8_t>(),
                                  scales.const_data_ptr<float>(),
                                  values.mutable_data_ptr()};
#ifdef MEMOPT_WITH_CUDA
  if (codes.is_cuda()) {
    const c10::cuda::CUDAGuard onDevice(codes.device());
    quantization::launch(work, c10::cuda::getCurrentCUDAStream().stream());
    return values;
  }
#endif
  quantization::runOnHost(work);
  return values;
}

TORCH_LIBRARY_FRAGMENT(weights, library) {
  library.def("decode(Tensor codes, Tensor scales, int kind, int count, ScalarType dtype) -> Tensor");
  library.impl("decode",
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(decodeWeights)));
}

} // namespace

void storeQuantized(StateTensor &tensor, Quantization kind) {
  tensor.view.dtype = dtypeOf(std::exchange(tensor.originalType, c10::kByte));
  tensor.quantized = {kind, tensor.view};
  tensor.view = ir::flatView(0, ir::Access::Read, ir::DType::U8, storedBytes(*tensor.quantized));
}

StateTensor unquantized(StateTensor tensor) {
  if (!tensor.quantized)
    return tensor;
  if (tensor.source.defined() && !tensor.source.is_floating_point())
    tensor.source = modelValue(tensor, tensor.source);
  tensor.view = tensor.quantized->view;
  tensor.originalType = scalarType(tensor.view.dtype);
  tensor.quantized.reset();
  return tensor;
}

at::Tensor quantize(const Quantized &weight, llvm::function_ref<at::Tensor(int64_t, int64_t)> read) {
  const PlainDispatch plain;
  const int64_t count = ir::elementCount(weight.view);
  at::Tensor bytes = zerosOnOwnPages(storedBytes(weight), c10::kByte);
  const at::Tensor widened = zerosOnOwnPages(std::min(kElementsPerRead, count), c10::kFloat);
  auto *codes = bytes.mutable_data_ptr<uint8_t>();
  auto *scales = reinterpret_cast<float *>(codes + codeBytes(weight.kind, count));
  for (int64_t done = 0; done < count; done += kElementsPerRead) {
    at::Tensor values = read(done, std::min(kElementsPerRead, count - done));
    if (values.scalar_type() != c10::kFloat)
      values = widened.narrow(0, 0, values.numel()).copy_(values);
    quantization::encode(weight.kind, values.numel(), values.const_data_ptr<float>(),
                         codes + codeBytes(weight.kind, done), scales + blockCount(weight.kind, done));
  }
  return bytes;
}

at::Tensor quantize(const Quantized &weight, const at::Tensor &value) {
  const PlainDispatch plain;
  const ir::Operand &view = weight.view;
  const bool isReady = value.is_cpu() && !value.is_neg() && viewOf(value).strides == view.strides;
  const at::Tensor dense =
      isReady ? value : shapedAs(view, at::empty({value.numel()}, value.scalar_type())).copy_(value);
  return quantize(weight, [&](int64_t first, int64_t count) {
    return dense.as_strided({count}, {1}, dense.storage_offset() + first);
  });
}

at::Tensor decodeRange(const Quantized &weight, const at::Tensor &bytes, int64_t first, int64_t count,
                       ir::DType type) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("weights::decode", "").typed<decltype(decodeWeights)>();
  const Quantization kind = weight.kind;
  const int64_t start = bytes.storage_offset();
  const int64_t firstScale =
      (start + codeBytes(kind, ir::elementCount(weight.view))) / int64_t{sizeof(float)};
  const auto part = [&](ir::DType dtype, int64_t length, int64_t offset) {
    return tensorOn(bytes.storage(), ir::flatView(0, ir::Access::Read, dtype, length, offset));
  };
  return op.call(part(ir::DType::U8, codeBytes(kind, count), start + codeBytes(kind, first)),
                 part(ir::DType::F32, blockCount(kind, count), firstScale + blockCount(kind, first)),
                 static_cast<int64_t>(kind), count, scalarType(type));
}

at::Tensor modelValue(const StateTensor &tensor, const at::Tensor &stored,
                      std::optional<c10::ScalarType> dtype) {
  if (!tensor.quantized)
    return stored;
  const PlainDispatch plain;
  const ir::Operand &view = tensor.quantized->view;
  const int64_t count = ir::elementCount(view);
  const at::Tensor flat = stored.is_meta()
                              ? at::empty({count}, stored.options().dtype(scalarType(view.dtype)))
                              : decodeRange(*tensor.quantized, stored, 0, count, view.dtype);
  return shapedAs(view, flat).to(dtype.value_or(flat.scalar_type()));
}

} // namespace memopt::runtime
