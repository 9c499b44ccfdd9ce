/// \file
/// The two places where capture enters PyTorch's dispatcher. Both keys are set for one thread only.
#pragma once

#include <c10/core/DispatchKey.h>

namespace memopt::frontend {

/// Below autograd and autocast, above every backend: sees each call that would run a kernel.
inline constexpr c10::DispatchKey kRecordKey = c10::DispatchKey::Fake;

/// Above autograd and autocast: sees a composite call whole, while its derivative is still open.
inline constexpr c10::DispatchKey kRewriteKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Registers the recorder and the rewrites under their keys. Later calls do nothing.
void registerWithDispatcher();

} // namespace memopt::frontend
