#include "runtime/fusion/HostLibrary.h"

#include "runtime/Tensors.h"

#include <ATen/ops/cos_cpu_dispatch.h>
#include <ATen/ops/erf_cpu_dispatch.h>
#include <ATen/ops/exp_cpu_dispatch.h>
#include <ATen/ops/log1p_cpu_dispatch.h>
#include <ATen/ops/log_cpu_dispatch.h>
#include <ATen/ops/rsqrt_cpu_dispatch.h>
#include <ATen/ops/sin_cpu_dispatch.h>
#include <ATen/ops/sqrt_cpu_dispatch.h>
#include <ATen/ops/tanh_cpu_dispatch.h>

namespace memopt::fusion {

void applyLibraryFunction(Op op, const float *values, float *results, int64_t count) {
  using namespace at::cpu;
  constexpr std::array kFunctions{sqrt_out, rsqrt_out, exp_out, log_out, log1p_out,
                                  tanh_out, erf_out,   sin_out, cos_out};
  static_assert(kFunctions.size() == static_cast<size_t>(Op::Cos) - static_cast<size_t>(Op::Sqrt) + 1);
  const ir::Operand view = ir::flatView(0, ir::Access::Write, ir::DType::F32, count);
  at::Tensor out = runtime::tensorAt(results, view, c10::kCPU);
  kFunctions.at(static_cast<size_t>(op) - static_cast<size_t>(Op::Sqrt))(
      out, runtime::tensorAt(const_cast<float *>(values), view, c10::kCPU));
}

} // namespace memopt::fusion
