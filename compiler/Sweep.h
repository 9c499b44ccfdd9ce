/// \file
/// What a step needs and costs in several budgets, on this machine or on one that is only described. No
/// weight is read, and no plan runs.
#pragma once

#include "frontend/Source.h"
#include "memopt/options.h"
#include "passes/planning/Planner.h"

namespace memopt::compiler {

/// The host memory of a process that has loaded PyTorch and CUDA's libraries, and holds no model.
inline constexpr Bytes kProcessWithCuda{gib(1.5)};

struct BudgetSweep {
  struct Point {
    Bytes budget;
    Bytes device;   ///< With the CUDA context.
    Bytes host;     ///< Of the whole process, as the host budget counts it.
    Bytes fromDisk; ///< In each step.
    Seconds time;
    passes::LowerBound bound;
  };

  std::vector<Point> points; ///< By rising budget. Empty if the step does not fit.
  std::string shortage;      ///< Why there is no point, or none with a smaller budget: a cause and a hint.
  passes::Footprint footprint;
  int64_t parameterCount = 0;
  std::string machine;
  Amp amp = Amp::Off;
  bool isEstimate = false;
};

/// `options` are as the user gave them. Throws `Failure`, but not because memory is short.
BudgetSweep sweepBudgets(std::unique_ptr<frontend::Source> source, const Inputs &example, Options options,
                         int points);

} // namespace memopt::compiler
