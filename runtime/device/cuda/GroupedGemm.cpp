#include "runtime/device/cuda/GroupedGemm.h"

#include "runtime/device/cuda/Check.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <dlfcn.h>
#include <list>

namespace memopt::runtime {
namespace {

/// The kernel works on whole tiles, so groups of fewer rows, as in decoding, are faster one at a time.
constexpr int64_t kFewestRowsForTiles = 32;

constexpr int64_t kVectorBytes = 16;

/// It is looked up in the cuBLAS that LibTorch has loaded, which has it from CUDA 12.5 on.
using GroupedGemm = cublasStatus_t(cublasHandle_t, const cublasOperation_t *, const cublasOperation_t *,
                                   const int *m, const int *n, const int *k, const void *alpha,
                                   const void *const *a, cudaDataType, const int *lda, const void *const *b,
                                   cudaDataType, const int *ldb, const void *beta, void *const *c,
                                   cudaDataType, const int *ldc, int groups, const int *groupSizes,
                                   cublasComputeType_t);

/// The last two dimensions of a tensor as cuBLAS sees them. It goes by columns, so it sees their transpose.
struct Layout {
  cublasOperation_t operation;
  int leading;
};

std::optional<Layout> layoutOf(const at::Tensor &matrix) {
  const bool byRows = matrix.stride(-1) == 1 && matrix.stride(-2) >= matrix.size(-1);
  const int64_t leading = matrix.stride(byRows ? -2 : -1);
  if ((!byRows && (matrix.stride(-2) != 1 || leading < matrix.size(-2))) ||
      leading * matrix.element_size() % kVectorBytes != 0 ||
      std::max({leading, matrix.size(-1), matrix.size(-2)}) > INT32_MAX)
    return std::nullopt;
  return Layout{byRows ? CUBLAS_OP_N : CUBLAS_OP_T, static_cast<int>(leading)};
}

uintptr_t addressAt(const at::Tensor &tensor, int64_t dim, int64_t index) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) +
         index * tensor.stride(dim) * tensor.element_size();
}

/// A small copy from pageable memory does not queue behind prefetches. The driver may read it later, though.
void upload(std::vector<uintptr_t> addresses, const at::Tensor &table) {
  struct Copy {
    std::vector<uintptr_t> source;
    c10::Event end{c10::kCUDA};
  };
  thread_local std::list<Copy> pending;
  pending.remove_if([](const Copy &copy) { return copy.end.query(); });
  Copy &copy = pending.emplace_back(Copy{std::move(addresses)});
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  check(cudaMemcpyAsync(table.mutable_data_ptr(), copy.source.data(), table.nbytes(), cudaMemcpyHostToDevice,
                        stream),
        "copying the addresses of experts");
  copy.end.record(stream.unwrap());
}

} // namespace

bool multiplyGroupsAtOnce(const at::Tensor &left, const at::Tensor &right, c10::ArrayRef<int32_t> bounds,
                          const at::Tensor &out) {
  static auto *const gemm =
      reinterpret_cast<GroupedGemm *>(dlsym(RTLD_DEFAULT, "cublasGemmGroupedBatchedEx"));
  const c10::cuda::CUDAGuard onDevice(out.device());
  const int64_t groups = std::ssize(bounds) - 1;
  const at::Tensor table = at::empty({3, groups}, out.options().dtype(c10::kLong));
  const bool byRows = right.dim() == 3;
  if (byRows && out.scalar_type() == c10::kFloat) // Its fp32 kernels gain only for the weights' gradient.
    return false;
  const std::optional<Layout> first = layoutOf(right), second = layoutOf(left), result = layoutOf(out);
  if (!gemm || !first || !second || !result || result->operation != CUBLAS_OP_N ||
      !std::ranges::is_sorted(bounds) || bounds.front() < 0 || bounds.back() > left.size(byRows ? 0 : 1))
    return false;

  std::vector<uintptr_t> addresses(3 * groups); // Those of `right`, then of `left`, then of `out`.
  std::vector<int> rows, depths;
  for (int64_t group = 0; group < groups; ++group) {
    const int32_t start = bounds[group], size = bounds[group + 1] - start;
    if (size == 0)
      continue;
    addresses[rows.size()] = addressAt(right, 0, byRows ? group : start);
    addresses[groups + rows.size()] = addressAt(left, byRows ? 0 : 1, start);
    addresses[2 * groups + rows.size()] = addressAt(out, 0, byRows ? start : group);
    rows.push_back(byRows ? size : static_cast<int>(left.size(0)));
    depths.push_back(byRows ? static_cast<int>(left.size(1)) : size);
  }
  const int count = static_cast<int>(rows.size());
  if (count == 0 || (byRows && bounds.back() - bounds.front() < kFewestRowsForTiles * count) ||
      std::ranges::any_of(addresses, [](uintptr_t address) { return address % kVectorBytes != 0; }))
    return false;
  if (!byRows && count < groups)
    out.zero_();

  auto **onGpu = static_cast<void **>(table.mutable_data_ptr());
  upload(std::move(addresses), table);
  const auto each = [count](auto value) { return std::vector<decltype(value)>(count, value); };
  const cudaDataType type = at::cuda::ScalarTypeToCudaDataType(out.scalar_type());
  const cublasStatus_t status = gemm(
      at::cuda::getCurrentCUDABlasHandle(), each(first->operation).data(), each(second->operation).data(),
      each(static_cast<int>(out.size(-1))).data(), rows.data(), depths.data(), each(1.0F).data(), onGpu, type,
      each(first->leading).data(), onGpu + groups, type, each(second->leading).data(), each(0.0F).data(),
      onGpu + 2 * groups, type, each(result->leading).data(), count, each(1).data(), CUBLAS_COMPUTE_32F);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH)
    return false;
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed with status ", static_cast<int>(status));
  return true;
}

} // namespace memopt::runtime
