/// \file
/// Will it fit? What a step needs and costs in several budgets, for a model that need not be loaded and a GPU
/// that need not be here.
///
/// ```
/// memopt::Options options;
/// options.machineFile = "rtx-4090";
/// const torch::jit::Module module = memopt::loadModelToSweep("model.pt2").module;
/// std::cout << memopt::sweep(module, {tokens}, options).table();
/// ```
#pragma once

#include "memopt/callable.h"

namespace memopt {

struct SweepRow : SweepPoint {
  int64_t deviceBytes = 0;   ///< What the plan takes of the budget, and the CUDA context.
  int64_t hostBytes = 0;     ///< Of the whole process, as `Options::hostBudget` counts it.
  int64_t fromDiskBytes = 0; ///< The state that each step reads, since the host has no room for it.
};

struct MEMOPT_API Sweep {
  std::string machine;
  bool isEstimate = false; ///< Kernel times follow from the GPU's specifications, and were not measured.
  std::string amp;         ///< "bf16", "fp16" or "off".
  int64_t parameterCount = 0;
  int64_t minBudgetBytes = 0;
  int64_t residentBytes = 0;  ///< The peak with no budget.
  std::vector<SweepRow> rows; ///< By rising budget. Empty if the step does not fit.
  std::string shortage; ///< If memory is short for all budgets or for smaller ones: the cause and a hint.

  bool fits() const { return !rows.empty(); }

  /// A few lines for people.
  std::string table() const;
};

inline constexpr int kSweepPoints = 4;

/// Plans the step in up to `points` budgets, from `options.budget` or else the whole GPU down. It reads no
/// weights, which may be on the meta device. If `options.machineFile` names a card, or a file that describes
/// a GPU, kernel times are estimated for that GPU, and the host is as large as `options.hostBudget` says.
/// Otherwise kernels are timed on this machine.
MEMOPT_API Sweep sweep(const torch::jit::Module &module, const Inputs &example, const Options &options = {},
                       int points = kSweepPoints);
MEMOPT_API Sweep sweep(Function function, const NamedTensors &tensors, const Inputs &example,
                       const Options &options = {}, int points = kSweepPoints);
MEMOPT_API Sweep sweep(Callable callable, const Inputs &example, const Options &options = {},
                       int points = kSweepPoints);

/// Like `loadModel`, but it also opens a program that was exported on the meta device. Such a file does not
/// say which weights are tied, so one that is never read counts as another name of a later one of its shape.
MEMOPT_API ModelFile loadModelToSweep(const std::string &path);

/// The cards that `Options::machineFile` can name.
MEMOPT_API std::vector<std::string> knownCards();

/// The machine file of a card, to edit for another card or host.
MEMOPT_API std::string describeMachine(const std::string &card);

} // namespace memopt
