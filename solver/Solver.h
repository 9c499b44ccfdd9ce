/// \file
/// The fastest plan that the search finds within a problem's budgets.
#pragma once

#include "solver/Plan.h"

#include <llvm/ADT/STLFunctionalExtras.h>
#include <llvm/Support/Error.h>

namespace memopt::solver {

/// From this budget up, only inputs and outputs are copied. Ignores the problem's budgets and machine.
Bytes residentBudget(const Problem &problem);

/// The state that must be resident leaves `shortfall` too little of the budget for the step.
struct ShortOfRoom final : llvm::ErrorInfo<ShortOfRoom> {
  ShortOfRoom(Bytes budget, Bytes shortfall) : budget(budget), shortfall(shortfall) {}
  void log(llvm::raw_ostream &out) const override {
    out << "the resident state leaves " << toString(shortfall) << " too little of the budget for this step\n"
        << "hint: raise the budget to at least " << toString(budget + shortfall);
  }
  std::error_code convertToErrorCode() const override { return llvm::inconvertibleErrorCode(); }

  static inline char ID = 0;
  Bytes budget, shortfall;
};

/// The most frugal plan that the search has found takes `needed` of the host, which exceeds its budget.
struct OverHostBudget final : llvm::ErrorInfo<OverHostBudget> {
  OverHostBudget(Bytes budget, Bytes needed, Bytes resident)
      : budget(budget), needed(needed), resident(resident) {}
  void log(llvm::raw_ostream &out) const override {
    out << "found no plan within a host budget of " << toString(budget)
        << "\nnote: the most frugal plan found needs " << toString(needed)
        << " of host memory\nhint: raise the host budget or the device budget";
  }
  std::error_code convertToErrorCode() const override { return llvm::inconvertibleErrorCode(); }

  static inline char ID = 0;
  Bytes budget, needed;
  Bytes resident; ///< Its residents that are not from the disk. Any that are take their places first.
};

/// How long a finished plan takes on a machine, with the waits that its offsets cause.
using PlanTimer = llvm::function_ref<Seconds(const Plan &, const Machine &)>;

/// Deterministic. The budget must hold the problem's largest call. `timeOfPlan` decides between finalists.
llvm::Expected<Plan> solve(const Problem &problem, PlanTimer timeOfPlan);

} // namespace memopt::solver
