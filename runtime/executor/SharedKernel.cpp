#include "runtime/executor/SharedKernel.h"

#include "runtime/Tensors.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::runtime {
namespace {

template <class Work> bool areSmallAndAlike(const OptimizerWork &first, const OptimizerWork &second) {
  const auto *a = std::get_if<Work>(&first), *b = std::get_if<Work>(&second);
  return a && b && std::max(a->count, b->count) <= kMostElementsToShareKernel && canShareKernel(*a, *b);
}

} // namespace

bool SharedKernel::tryAdd(const OptimizerWork &work, const ir::Node &call,
                          llvm::ArrayRef<std::byte *> addresses) {
  if (!all.empty() &&
      (all.size() == kMostInKernel || !(areSmallAndAlike<optimizer::Collect>(all.front(), work) ||
                                        areSmallAndAlike<optimizer::Update>(all.front(), work))))
    return false;
  llvm::SmallVector<Range, 8> added;
  for (const auto &[view, address] : llvm::zip(call.operands, addresses)) {
    const Range range{address + view.offset * ir::elementSize(view.dtype), address + extent(view).count,
                      view.changes()};
    const auto conflicts = [&](const Range &other) {
      return (range.isWritten || other.isWritten) && range.begin < other.end && other.begin < range.end;
    };
    if (llvm::any_of(ranges, conflicts))
      return false;
    added.push_back(range);
  }
  llvm::append_range(ranges, added);
  all.push_back(work);
  return true;
}

} // namespace memopt::runtime
