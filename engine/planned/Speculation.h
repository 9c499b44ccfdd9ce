/// \file
/// Guesses the plan for a call whose model has yet to be recorded, so that the device can start on it at
/// once.
///
/// A wrong guess costs a forward pass, and must do no other harm. So a plan is only guessed if it writes to
/// no state, and if the inputs stay within the ranges that it has been right for: on a GPU, an index or a
/// probability that is out of range would end the process. Floating-point inputs that lead to neither are
/// free, and a plan whose kernels check more than ranges is never guessed.
#pragma once

#include "compiler/PlanCache.h"

namespace memopt::engine {

class Speculation {
public:
  /// What a guess goes by.
  struct Call {
    std::string key;                               ///< From `PlanCache::keyOf`.
    std::vector<std::pair<double, double>> ranges; ///< The least and the greatest value of each input.
    /// The inputs with their integers on the host, where the model can read them without waiting for the run.
    Inputs values;
  };

  struct Guess {
    compiler::PlanPtr plan;
    std::vector<at::Tensor> outsideInputs;

    bool isRight(llvm::ArrayRef<at::Tensor> recorded) const;
  };

  Call describe(std::string key, const Inputs &inputs) const;

  /// Set if the last two calls with this key had one plan and the same outside inputs.
  std::optional<Guess> guess(const Call &call) const;

  /// `plan` has turned out to be the one for `call`.
  void learn(const Call &call, const compiler::PlanPtr &plan, std::vector<at::Tensor> outsideInputs);

private:
  struct History {
    std::weak_ptr<compiler::Plan> plan;
    std::vector<at::Tensor> outsideInputs;
    std::vector<std::pair<double, double>> ranges;
    bool checksReals = false, hasRepeated = false;
  };

  std::map<std::string, History> histories;
};

} // namespace memopt::engine
