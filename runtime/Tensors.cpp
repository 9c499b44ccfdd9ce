#include "runtime/Tensors.h"

#include "support/Failure.h"

#include <ATen/ExpandUtils.h>
#include <llvm/ADT/STLExtras.h>

#include <array>
#include <cstring>

namespace memopt::runtime {
namespace {

/// In the order of `ir::DType`.
constexpr std::array kScalarTypes{c10::kBool,
                                  c10::kByte,
                                  c10::kChar,
                                  c10::kShort,
                                  c10::kInt,
                                  c10::kLong,
                                  c10::kHalf,
                                  c10::kBFloat16,
                                  c10::kFloat,
                                  c10::kDouble,
                                  c10::kComplexFloat,
                                  c10::kComplexDouble,
                                  c10::kUInt16,
                                  c10::kUInt32,
                                  c10::kUInt64,
                                  c10::kComplexHalf,
                                  c10::kFloat8_e4m3fn,
                                  c10::kFloat8_e5m2,
                                  c10::kFloat8_e4m3fnuz,
                                  c10::kFloat8_e5m2fnuz,
                                  c10::kFloat8_e8m0fnu,
                                  c10::kFloat4_e2m1fn_x2};

void collectTensors(const c10::IValue &value, std::vector<at::Tensor> &found) {
  if (value.isTensor())
    found.push_back(value.toTensor());
  else if (value.isList())
    for (const c10::IValue &item : value.toListRef())
      collectTensors(item, found);
  else if (value.isTuple())
    for (const c10::IValue &item : value.toTupleRef().elements())
      collectTensors(item, found);
  else if (value.isGenericDict())
    for (const auto &entry : value.toGenericDict())
      collectTensors(entry.value(), found);
}

} // namespace

c10::ScalarType scalarType(ir::DType dtype) { return kScalarTypes[static_cast<size_t>(dtype)]; }

bool hasDType(c10::ScalarType type) { return llvm::is_contained(kScalarTypes, type); }

ir::DType dtypeOf(c10::ScalarType type) {
  const auto *found = llvm::find(kScalarTypes, type);
  if (found == kScalarTypes.end())
    throw NotPlannable(std::string("tensors of type ") + c10::toString(type) + " are not supported",
                       "use a standard floating-point or integer type");
  return static_cast<ir::DType>(found - kScalarTypes.begin());
}

ir::Operand viewOf(const at::TensorBase &tensor, ir::BufferId buffer) {
  if (tensor.layout() != c10::kStrided || tensor.is_nested())
    throw Failure("sparse and nested tensors are not supported", "use dense tensors");
  return {.buffer = buffer,
          .dtype = dtypeOf(tensor.scalar_type()),
          .sizes = ir::Shape(tensor.sizes().begin(), tensor.sizes().end()),
          .strides = ir::Shape(tensor.strides().begin(), tensor.strides().end()),
          .offset = tensor.storage_offset()};
}

ir::Operand denseViewOf(const at::TensorBase &tensor, ir::BufferId buffer) {
  ir::Operand view = viewOf(tensor, buffer);
  view.offset = 0;
  if (tensor.is_non_overlapping_and_dense())
    return view;
  const std::vector<int64_t> strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
  view.strides.assign(strides.begin(), strides.end());
  return view;
}

void copyInto(at::Tensor target, at::Tensor source) {
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) == 0 && target.size(dim) > 1) {
      target = target.narrow(dim, 0, 1);
      source = source.narrow(dim, 0, 1);
    }
  }
  target.copy_(source);
}

Bytes extent(const ir::Operand &view) {
  if (ir::elementCount(view) == 0)
    return {};
  int64_t last = view.offset;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim)
    last += (view.sizes[dim] - 1) * view.strides[dim];
  return {(last + 1) * ir::elementSize(view.dtype)};
}

c10::Storage borrowStorage(void *address, Bytes size, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(size.count), c10::DataPtr(address, device),
          nullptr, false};
}

at::Tensor tensorOn(c10::Storage storage, const ir::Operand &view) {
  const c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), keys, caffe2::TypeMeta::fromScalarType(scalarType(view.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      c10::IntArrayRef(view.sizes.data(), view.sizes.size()),
      c10::IntArrayRef(view.strides.data(), view.strides.size()), view.offset);
  return tensor;
}

at::Tensor tensorAt(void *buffer, const ir::Operand &view, c10::Device device) {
  return tensorOn(borrowStorage(buffer, extent(view), device), view);
}

c10::IValue mapTensors(const c10::IValue &value, llvm::function_ref<at::Tensor(const at::Tensor &)> replace) {
  if (value.isTensor())
    return replace(value.toTensor());
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue &item : value.toListRef())
      list.push_back(mapTensors(item, replace));
    return list;
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const c10::IValue &item : value.toTupleRef().elements())
      items.push_back(mapTensors(item, replace));
    const c10::TupleTypePtr type = value.toTupleRef().type();
    return type->schema() ? c10::ivalue::Tuple::createNamed(std::move(items), type)
                          : c10::ivalue::Tuple::create(std::move(items));
  }
  if (value.isGenericDict()) {
    const c10::impl::GenericDict old = value.toGenericDict();
    c10::impl::GenericDict dict(old.keyType(), old.valueType());
    for (const auto &entry : old)
      dict.insert(entry.key(), mapTensors(entry.value(), replace));
    return dict;
  }
  return value;
}

std::vector<at::Tensor> tensorsIn(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (const c10::IValue &value : values)
    collectTensors(value, found);
  return found;
}

bool haveSameBytes(const at::Tensor &a, const at::Tensor &b) {
  return a.nbytes() == b.nbytes() &&
         (a.nbytes() == 0 || std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0);
}

int64_t rowsIn(c10::ArrayRef<c10::IValue> batch) {
  for (const at::Tensor &tensor : tensorsIn(batch))
    if (tensor.defined() && tensor.dim() > 0)
      return tensor.size(0);
  return 1;
}

std::string causeOf(const std::exception &error) {
  if (dynamic_cast<const Failure *>(&error))
    return error.what();
  const auto *torchError = dynamic_cast<const c10::Error *>(&error);
  llvm::StringRef text = torchError ? torchError->what_without_backtrace() : error.what();
  // The interpreter prints its traceback first, and then the cause on a line that names the exception.
  const char *traceback = text.contains("<--- HERE") ? "<--- HERE" : "in the TorchScript interpreter";
  if (const size_t marker = text.rfind(traceback); marker != llvm::StringRef::npos) {
    const size_t named = std::min(text.find("Error: ", marker), text.find("Exception: ", marker));
    if (named != llvm::StringRef::npos)
      text = text.substr(named).split(": ").second;
  }
  constexpr size_t kLongest = 300;
  return text.ltrim().split('\n').first.take_front(kLongest).str();
}

} // namespace memopt::runtime
