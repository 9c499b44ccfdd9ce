#include "frontend/Overlap.h"

#include "runtime/Tensors.h"

#include <llvm/ADT/IntEqClasses.h>

#include <sstream>

namespace memopt::frontend {
namespace {

/// A shared range starts on a multiple of the widest element, so that every view of it stays aligned.
constexpr int64_t kWidestElement = 16;

/// By address, because two storages can wrap one block of memory.
int64_t startOf(const at::Tensor &tensor) { return reinterpret_cast<int64_t>(tensor.const_data_ptr()); }

int64_t endOf(const at::Tensor &tensor) {
  ir::Operand view = runtime::viewOf(tensor);
  view.offset = 0;
  return startOf(tensor) + runtime::extent(view).count;
}

/// Marks the bytes of the elements from dimension `dim` on. `start` counts from the first byte of `used`.
void mark(const at::Tensor &tensor, int64_t dim, int64_t start, std::vector<bool> &used) {
  const int64_t size = tensor.element_size();
  if (dim == tensor.dim()) {
    for (int64_t at = std::max<int64_t>(start, 0); at < std::min(start + size, std::ssize(used)); ++at)
      used[at] = true;
    return;
  }
  const int64_t count = tensor.stride(dim) == 0 ? 1 : tensor.size(dim);
  for (int64_t index = 0; index < count; ++index)
    mark(tensor, dim + 1, start + index * tensor.stride(dim) * size, used);
}

bool overlap(const at::Tensor &a, const at::Tensor &b) {
  const int64_t start = std::max(startOf(a), startOf(b)), end = std::min(endOf(a), endOf(b));
  if (start >= end || a.device() != b.device())
    return false;
  if (a.is_non_overlapping_and_dense() && b.is_non_overlapping_and_dense())
    return true;
  std::vector<bool> inA(end - start), inB(end - start);
  mark(a, 0, startOf(a) - start, inA);
  mark(b, 0, startOf(b) - start, inB);
  for (size_t at = 0; at < inA.size(); ++at)
    if (inA[at] && inB[at])
      return true;
  return false;
}

} // namespace

std::vector<std::optional<Overlap>> findOverlaps(llvm::ArrayRef<at::Tensor> tensors) {
  std::multimap<int64_t, unsigned> byStart;
  for (unsigned index = 0; index < tensors.size(); ++index) {
    const at::Tensor &tensor = tensors[index];
    if (tensor.defined() && runtime::extent(runtime::viewOf(tensor)) > Bytes{} && !tensor.is_meta())
      byStart.emplace(startOf(tensor), index);
  }
  llvm::IntEqClasses ranges(tensors.size());
  std::vector<bool> shares(tensors.size());
  for (auto one = byStart.begin(); one != byStart.end(); ++one) {
    const at::Tensor &tensor = tensors[one->second];
    const int64_t end = endOf(tensor);
    for (auto other = std::next(one); other != byStart.end() && other->first < end; ++other) {
      if (!overlap(tensor, tensors[other->second]))
        continue;
      ranges.join(one->second, other->second);
      shares[one->second] = shares[other->second] = true;
    }
  }
  std::vector<std::optional<Overlap>> found(tensors.size());
  std::map<unsigned, int64_t> rangeStarts;
  for (const auto &[start, index] : byStart) {
    if (!shares[index])
      continue;
    const unsigned first = ranges.findLeader(index);
    const int64_t base = rangeStarts.try_emplace(first, start - start % kWidestElement).first->second;
    found[index] = Overlap{first, {start - base}};
  }
  return found;
}

std::string describeLayout(llvm::ArrayRef<at::Tensor> tensors) {
  const std::vector<std::optional<Overlap>> overlaps = findOverlaps(tensors);
  std::ostringstream text;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (const at::Tensor &tensor = tensors[index]; tensor.defined())
      text << tensor.dtype() << tensor.sizes() << tensor.strides();
    if (const std::optional<Overlap> &place = overlaps[index])
      text << '@' << place->first << '+' << startOf(tensors[index]) - startOf(tensors[place->first]);
    text << ';';
  }
  return text.str();
}

} // namespace memopt::frontend
