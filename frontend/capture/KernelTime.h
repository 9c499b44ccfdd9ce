/// \file
/// How often to run a GPU kernel so that its time is the one that it has in a real step.
#pragma once

#include "support/Units.h"

#include <cmath>

namespace memopt::frontend {

/// `single` is the time of one run, and `timeOf(n)` that of `n` runs back to back.
///
/// A GPU lets its matrix units exceed the power limit for a moment, about 50 ms on an H100, and then lowers
/// its clock. Wherever compute sets a step's pace the GPU has been busy for longer than that, so a large
/// product is timed only after the drop.
template <class TimeOf> Seconds timeInStep(Seconds single, bool isProduct, TimeOf &&timeOf) {
  constexpr Seconds kLargeProduct{150e-6}, kUntilDrop{80e-3}, kProductWindow{30e-3}, kWindow{2e-3};
  constexpr double kMostShortRuns = 12; // Enough to hide the timer's own cost.
  const auto meanOf = [&](double runs) { return timeOf(static_cast<int>(runs)) / static_cast<int>(runs); };
  if (isProduct && single > kLargeProduct && single < kUntilDrop) {
    timeOf(static_cast<int>(std::ceil(kUntilDrop / single)));
    return meanOf(std::ceil(kProductWindow / single));
  }
  const double runs = std::fmin(kWindow / single, kMostShortRuns);
  return runs >= 2 ? meanOf(runs) : single;
}

} // namespace memopt::frontend
