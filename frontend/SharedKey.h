/// \file
/// How capture reaches `kRecordKey` in releases of PyTorch that use it for their own fake tensors.
///
/// There the key's fallback is taken, and ATen switches to other formulas on a thread that includes the key.
/// So the thread includes a spare key instead, whose fallback adds `kRecordKey` to that one call. Each
/// operator that comes by gets a kernel under `kRecordKey`, which passes PyTorch's own calls on to what it
/// displaced.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>

namespace memopt::frontend {

/// Returns the key to include. Excluding `kRecordKey` still hides a call from `record`. Call it once.
c10::DispatchKey shareRecordKey(c10::KernelFunction::BoxedKernelFunction *record);

} // namespace memopt::frontend
