/// \file
/// All groups of a grouped product in one call of cuBLAS.
#pragma once

#include <ATen/core/Tensor.h>

namespace memopt::runtime {

/// Takes the arguments of `ir::kMultiplyGroups`, and queues the work on the current stream. Returns false if
/// cuBLAS does not take such matrices, or would be slower than a product for each group. It allocates the
/// same either way.
bool multiplyGroupsAtOnce(const at::Tensor &left, const at::Tensor &right, c10::ArrayRef<int32_t> bounds,
                          const at::Tensor &out);

} // namespace memopt::runtime
