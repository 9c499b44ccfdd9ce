/// \file
/// How often to run a GPU kernel so that its time is the one that it has in a real step.
#pragma once

#include "support/Units.h"

#include <algorithm>
#include <cmath>

namespace memopt::frontend {

/// A GPU lets its matrix units exceed the power limit for a moment, about 50 ms on an H100, and then lowers
/// its clock. Wherever compute sets a step's pace the GPU has been busy for longer than that, so a large
/// product is timed only after the drop.
inline constexpr Seconds kUntilDrop{80e-3};

inline bool lowersClock(Seconds single, bool isProduct) {
  return isProduct && single > Seconds(150e-6) && single < kUntilDrop;
}

/// `single` is the time of one run, and `timeOf(n)` that of `n` runs back to back. `rest` has passed since
/// the last large product was timed, and the clock takes no longer to drop than it has had to rise.
template <class TimeOf> Seconds timeInStep(Seconds single, bool isProduct, Seconds rest, TimeOf &&timeOf) {
  constexpr Seconds kProductWindow{20e-3}, kWindow{2e-3};
  constexpr double kMostShortRuns = 12; // Enough to hide the timer's own cost.
  const auto meanOf = [&](double runs) { return timeOf(static_cast<int>(runs)) / static_cast<int>(runs); };
  if (lowersClock(single, isProduct)) {
    timeOf(static_cast<int>(std::ceil(std::min(kUntilDrop, rest) / single)));
    return meanOf(std::ceil(kProductWindow / single));
  }
  const double runs = std::fmin(kWindow / single, kMostShortRuns);
  return runs >= 2 ? meanOf(runs) : single;
}

} // namespace memopt::frontend
