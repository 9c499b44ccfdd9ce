#include "runtime/TorchVersion.h"
#include "runtime/ranks/Join.h"
#include "support/Failure.h"

#define USE_C10D_NCCL
#if MEMOPT_TORCH_SINCE(2, 16)
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#endif

namespace memopt::runtime {

c10::intrusive_ptr<c10d::Backend> joinNccl(const c10::intrusive_ptr<c10d::Store> &store, int rank, int size,
                                           int localRank, std::chrono::milliseconds timeout) {
  const int gpus = c10::cuda::device_count();
  if (localRank >= gpus)
    throw Failure(c10::str("rank ", rank, " needs GPU ", localRank, ", and this machine has ", gpus),
                  "start one rank for each GPU, or use --device cpu");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const auto index = static_cast<c10::DeviceIndex>(localRank);
  c10::cuda::set_device(index);
  // At a timeout, end the collectives but not the process, which can then say which rank is lost.
  ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", /*replace=*/0);
  ::setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*replace=*/0);
  const auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = timeout;
  const auto backend = c10::make_intrusive<Nccl>(store, rank, size, options);
  backend->eagerConnectSingleDevice({c10::kCUDA, index});
  return backend;
}

} // namespace memopt::runtime
