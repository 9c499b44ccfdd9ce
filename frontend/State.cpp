#include "frontend/State.h"

#include "frontend/files/MappedFile.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

namespace memopt::frontend {
namespace {

using ir::DType;

WeightFormat formatOf(const runtime::StateTensor &tensor) {
  const bool hasMaster = tensor.originalType == c10::kFloat;
  switch (tensor.view.dtype) {
  case DType::F32:
    return WeightFormat::F32;
  case DType::F64:
    return WeightFormat::F64;
  case DType::BF16:
    return hasMaster ? WeightFormat::SplitBF16 : WeightFormat::BF16;
  case DType::F16:
    return hasMaster ? WeightFormat::MasterF16 : WeightFormat::F16;
  default:
    throw Failure("the parameter " + tensor.name + " is complex, which the optimizer does not support",
                  "store it as two real parameters, or freeze it");
  }
}

Bytes startOf(const ir::Operand &view) { return {view.offset * ir::elementSize(view.dtype)}; }

/// Calls `visit` with the byte range of each element of a view, from dimension `dim` on.
void forEachElement(const ir::Operand &view, size_t dim, int64_t offset,
                    llvm::function_ref<void(int64_t, int64_t)> visit) {
  if (dim == view.sizes.size())
    return visit(offset * ir::elementSize(view.dtype), (offset + 1) * ir::elementSize(view.dtype));
  for (int64_t index = 0; index < view.sizes[dim]; ++index)
    forEachElement(view, dim + 1, offset + index * view.strides[dim], visit);
}

/// Views that interleave in one storage can each be given their own memory; views that overlap cannot.
bool overlap(const at::Tensor &first, const at::Tensor &second) {
  if (!first.is_alias_of(second))
    return false;
  const ir::Operand a = runtime::viewOf(first), b = runtime::viewOf(second);
  const Bytes start = std::max(startOf(a), startOf(b)),
              end = std::min(runtime::extent(a), runtime::extent(b));
  if (start >= end)
    return false;
  if (first.is_non_overlapping_and_dense() && second.is_non_overlapping_and_dense())
    return true;
  std::vector<bool> used(std::max(runtime::extent(a), runtime::extent(b)).count);
  forEachElement(a, 0, a.offset,
                 [&](int64_t from, int64_t to) { std::fill(used.begin() + from, used.begin() + to, true); });
  bool found = false;
  forEachElement(b, 0, b.offset, [&](int64_t from, int64_t to) {
    found = found || std::find(used.begin() + from, used.begin() + to, true) != used.begin() + to;
  });
  return found;
}

} // namespace

std::vector<ModelTensor> describeState(std::vector<SourceTensor> tensors, std::optional<DType> amp,
                                       bool train) {
  std::vector<ModelTensor> described;
  for (SourceTensor &tensor : tensors) {
    const at::Tensor &value = tensor.value;
    runtime::StateTensor state{.name = tensor.names.front(),
                               .role = tensor.isParameter ? ir::Role::Parameter : ir::Role::ModuleBuffer,
                               .view = runtime::denseViewOf(value),
                               .originalType = value.scalar_type(),
                               .source = value,
                               .releaseSource = releasePages};
    if (amp && tensor.isParameter && state.view.dtype == DType::F32 && value.dim() >= 2)
      state.view.dtype = *amp;
    if (train && tensor.isParameter && value.requires_grad())
      state.format = formatOf(state);
    described.push_back({std::move(state), std::move(tensor.names), value.requires_grad()});
    for (size_t other = 0; other + 1 < described.size(); ++other) {
      if (overlap(described[other].state.source, value)) {
        described[other].overlaps = described.back().state.name;
        described.back().overlaps = described[other].state.name;
      }
    }
  }
  return described;
}

} // namespace memopt::frontend
