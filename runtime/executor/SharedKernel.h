/// \file
/// Neighbouring calls of the optimizer that run as one kernel. Adapters have hundreds of parameters, and for
/// each a launch would take longer than the work.
#pragma once

#include "ir/Graph.h"
#include "runtime/device/Device.h"

namespace memopt::runtime {

class SharedKernel {
public:
  /// Takes the call on, unless it is large, needs another kernel, or depends on one that is there. The first
  /// is always taken. `addresses` are those of its operands' buffers.
  bool tryAdd(const OptimizerWork &work, const ir::Node &call, llvm::ArrayRef<std::byte *> addresses);

  llvm::ArrayRef<OptimizerWork> works() const { return all; }

private:
  struct Range {
    const std::byte *begin, *end;
    bool isWritten;
  };

  std::vector<OptimizerWork> all;
  std::vector<Range> ranges;
};

} // namespace memopt::runtime
