/// \file
/// Guesses the gradient that backward will start from, so that a guessed run can go on into that pass while
/// its model is still being recorded. Most loops start each backward pass from the same number.
///
/// The pass overwrites gradients, so the engine must hold none. If the guess is wrong, the forward pass is
/// repeated from the inputs' homes. So it may neither draw numbers nor write to an input.
#pragma once

#include "compiler/PlanCache.h"

namespace memopt::engine {

class EarlyBackward {
public:
  /// Where `plan` finds the guessed gradient, if it may start early under these controls.
  std::optional<runtime::Executor::Outside> guess(const compiler::Plan &plan, const Controls &controls) const;

  /// Backward starts from `gradient`. Returns whether that is the guess, and learns from it. It waits for the
  /// device, and so only looks while it is learning or if `isInUse`.
  bool confirm(const at::Tensor &gradient, const Controls &controls, bool isInUse);

  /// A backward pass that had started early was not asked for.
  void noteWaste();

private:
  at::Tensor onDevice, onHost;
  at::Tensor retired; ///< A run that has started from the last guess may still be reading it.
  Controls lastControls;
  bool hasRepeated = false;
  int debt = 0; ///< The backward passes until all misses are forgiven.
};

} // namespace memopt::engine
