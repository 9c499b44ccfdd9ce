#include "solver/Bound.h"

namespace memopt::solver {

Bound lowerBound(const Problem &problem) {
  Seconds time{0};
  for (CallIndex call = 0; call < problem.updateBegin; ++call)
    time += problem.calls[call].time;
  return {time * problem.accumulate, "compute"};
}

} // namespace memopt::solver
