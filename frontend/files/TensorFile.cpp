#include "frontend/files/TensorFile.h"

#include <ATen/ops/empty.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::frontend {
namespace {

const std::map<std::string, c10::ScalarType> kTypes{{"BOOL", c10::kBool},
                                                    {"U8", c10::kByte},
                                                    {"I8", c10::kChar},
                                                    {"F8_E4M3", c10::kFloat8_e4m3fn},
                                                    {"F8_E5M2", c10::kFloat8_e5m2},
                                                    {"U16", c10::kUInt16},
                                                    {"I16", c10::kShort},
                                                    {"F16", c10::kHalf},
                                                    {"BF16", c10::kBFloat16},
                                                    {"U32", c10::kUInt32},
                                                    {"I32", c10::kInt},
                                                    {"F32", c10::kFloat},
                                                    {"U64", c10::kUInt64},
                                                    {"I64", c10::kLong},
                                                    {"F64", c10::kDouble},
                                                    {"C64", c10::kComplexFloat}};

} // namespace

checkpoint::TensorType storedType(c10::ScalarType type, c10::IntArrayRef shape) {
  checkpoint::TensorType stored{.shape = shape.vec()};
  if (type == c10::kComplexDouble) {
    type = c10::kDouble;
    stored.shape.push_back(2);
  }
  const auto found = llvm::find_if(kTypes, [type](const auto &entry) { return entry.second == type; });
  assert(found != kTypes.end());
  stored.dtype = found->first;
  return stored;
}

at::Tensor readTensor(const checkpoint::SafetensorsReader &file, const std::string &name) {
  const checkpoint::StoredTensor &stored = file.tensors().at(name);
  at::Tensor tensor = at::empty(stored.type.shape, kTypes.at(stored.type.dtype));
  file.read(name, 0, tensor.mutable_data_ptr(), stored.size);
  return tensor;
}

} // namespace memopt::frontend
