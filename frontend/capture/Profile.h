/// \file
/// What a call returns, allocates and costs.
#pragma once

#include "ir/Graph.h"
#include "runtime/Operators.h"

namespace memopt::frontend {

/// One tensor that a kernel returned.
struct ProfiledResult {
  enum class Kind : uint8_t {
    Undefined,
    Argument, ///< The very tensor that was passed as `operand`.
    View,     ///< Another view of `operand`'s buffer. `view.offset` is relative to the operand's.
    Fresh,    ///< In `size` bytes of its own, from the allocation `view.request`.
    OnHost,   ///< On the host, though the kernel ran on the device.
  };
  Kind kind = Kind::Undefined;
  ir::Operand view;
  size_t operand = 0;
  Bytes size;
};

struct Profile {
  std::vector<ProfiledResult> results; ///< In the order of `runtime::tensorsIn(returned)`.
  runtime::Stack returned;             ///< What the kernel returned, with its tensors undefined.
  Bytes workspace;
  Seconds time{0};
  bool syncs = false;
  bool hasRun = true;                   ///< Otherwise its workspace is unknown.
  bool draws = false;                   ///< It was seen to advance the random generator.
  std::vector<size_t> undeclaredWrites; ///< The first operand of each buffer that changed though only read.
};

} // namespace memopt::frontend
