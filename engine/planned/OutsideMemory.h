/// \file
/// The caller's tensors on the device, which a plan reads and writes in place of its ports' homes on the
/// host. They are made on the caller's stream, outside the budget, unless they are a cache.
#pragma once

#include "frontend/capture/Capture.h"
#include "runtime/executor/Executor.h"

namespace memopt::engine {

class OutsideMemory {
public:
  OutsideMemory(const ir::Graph &plan, c10::Device device) : plan(plan), device(device) {}

  /// Comes before `addOutput`, and finds the memory for those of `ports` that count towards the budget.
  void addCaches(llvm::ArrayRef<frontend::Port> ports, runtime::CacheMemory &memory);

  /// A new tensor that the run will fill. Ports of one buffer share their memory.
  at::Tensor addOutput(const frontend::Port &port);

  /// Copies `value` only if it is not laid out as the port is.
  void addInput(const frontend::Port &port, const at::Tensor &value);

  /// Adds those of the inputs that the plan can read where they are.
  void borrowInputs(llvm::ArrayRef<frontend::Port> ports, std::vector<at::Tensor> values);

  const runtime::Executor::Outside &addresses() const { return starts; }

private:
  Bytes sizeOf(const frontend::Port &output) const;
  bool liesAs(const at::Tensor &value, const frontend::Port &port) const;

  const ir::Graph &plan;
  c10::Device device;
  std::map<std::string, at::Tensor> tensors;
  runtime::Executor::Outside starts;
};

} // namespace memopt::engine
