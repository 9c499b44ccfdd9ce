/// \file
/// Between the IR's views and LibTorch's tensors.
#pragma once

#include "ir/Graph.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <llvm/ADT/STLFunctionalExtras.h>

namespace memopt::runtime {

c10::ScalarType scalarType(ir::DType dtype);

/// The IR has no quantized types, and none that are only bits.
bool hasDType(c10::ScalarType type);

/// Throws `NotPlannable` for a type that the IR does not have.
ir::DType dtypeOf(c10::ScalarType type);

/// The type and geometry of `tensor`, as a read of `buffer`.
ir::Operand viewOf(const at::TensorBase &tensor, ir::BufferId buffer = 0);

/// The same for a copy of `tensor` with no gaps or overlaps, in the same order of dimensions.
ir::Operand denseViewOf(const at::TensorBase &tensor, ir::BufferId buffer = 0);

/// As `target.copy_(source)`, but `target` may be expanded where `source` is.
void copyInto(at::Tensor target, at::Tensor source);

/// The bytes from the start of a view's buffer to the end of its last element.
Bytes extent(const ir::Operand &view);

/// A storage that owns nothing and cannot grow.
c10::Storage borrowStorage(void *address, Bytes size, c10::Device device);

/// These two make a tensor without passing the dispatcher.
at::Tensor tensorOn(c10::Storage storage, const ir::Operand &view);
at::Tensor tensorAt(void *buffer, const ir::Operand &view, c10::Device device);

/// A copy of `value` with each tensor in its tuples, lists and dicts replaced, undefined ones included.
c10::IValue mapTensors(const c10::IValue &value, llvm::function_ref<at::Tensor(const at::Tensor &)> replace);

/// The tensors that `mapTensors` would meet, in the same order.
std::vector<at::Tensor> tensorsIn(c10::ArrayRef<c10::IValue> values);

/// For dense tensors on the host. Unlike `at::equal`, it tells 0 from -0, and finds a NaN equal to itself.
bool haveSameBytes(const at::Tensor &a, const at::Tensor &b);

/// The size of the first dimension of the first tensor that has one, or else 1.
int64_t rowsIn(c10::ArrayRef<c10::IValue> batch);

/// What a user should read of an exception: its cause, without LibTorch's stack or TorchScript's traceback.
std::string causeOf(const std::exception &error);

} // namespace memopt::runtime
