/// \file
/// Which results of a paged forward pass may be dropped and computed again, and how.
#pragma once

#include "memopt/basics.h"
#include "runtime/Operators.h"
#include "runtime/paged/Pager.h"
#include "support/Machine.h"

namespace memopt::engine {

/// Runs `op` below the interceptor.
void callKernel(const c10::OperatorHandle &op, runtime::Stack &stack);

class Recipes {
public:
  Recipes(runtime::Device &device, const Machine &machine, Recompute policy)
      : device(device), link(machine.toHost), policy(policy) {}

  /// A recipe for the first result of a call that has yet to run. Its operands must be open in `call`, since
  /// a product may be timed.
  std::optional<runtime::Recipe> recipeFor(const c10::OperatorHandle &op, const runtime::Stack &arguments,
                                           runtime::Pager::Call &call);

private:
  bool paysToRecompute(const c10::OperatorHandle &product, const runtime::Stack &arguments,
                       runtime::Pager::Call &call);

  runtime::Device &device;
  Bandwidth link;
  Recompute policy;
  /// By type and rank, and by the powers of two next to the inner dimension and the result's size.
  std::map<std::tuple<c10::ScalarType, int64_t, int, int>, bool> isFasterThanCopy;
};

} // namespace memopt::engine
