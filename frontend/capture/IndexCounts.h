/// \file
/// Plans `bincount` of indices that cannot reach its `minlength`, as in the loss that balances experts.
/// The result then has that length whatever the values are, and a scatter counts them.
#pragma once

#include "frontend/capture/Recorder.h"

namespace memopt::frontend {

/// Returns whether the call was such a count, and has been replaced with its result.
bool countBoundedIndices(const Recorder &recorder, const c10::OperatorHandle &op, runtime::Stack &stack);

} // namespace memopt::frontend
