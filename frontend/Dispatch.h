/// \file
/// The two places where capture enters PyTorch's dispatcher. Both keys are set for one thread only.
#pragma once

#include <c10/core/DispatchKeySet.h>

namespace memopt::frontend {

/// Below autograd and autocast, above every backend: sees each call that would run a kernel.
inline constexpr c10::DispatchKey kRecordKey = c10::DispatchKey::Fake;

/// Above autograd and autocast: sees a composite call whole, while its derivative is still open.
inline constexpr c10::DispatchKey kRewriteKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// The keys to include on a thread whose calls are to be intercepted. The first call registers their kernels.
c10::DispatchKeySet interceptionKeys();

} // namespace memopt::frontend
