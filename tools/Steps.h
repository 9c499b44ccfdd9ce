/// \file
/// The loops of `train`, `demo` and `run`: batches in turn, the schedule, checkpoints, and a record of it
/// all.
#pragma once

#include "memopt/memopt.h"
#include "tools/Commands.h"

#include <llvm/ADT/STLFunctionalExtras.h>

namespace memopt::tool {

/// Does what `--seed` asks for. Each rank adds its number, so that its rows get random numbers of their own.
void applySeed(const Arguments &arguments, int rank = 0);

/// Calls `step` from `first` up to `end`, and records the time from each loss that it returns to the next.
/// `between` runs between two steps, outside their times, and returns false to stop.
Json timeSteps(Model &model, int64_t first, int64_t end, const Arguments &arguments,
               llvm::function_ref<std::optional<double>(int64_t)> step,
               llvm::function_ref<bool()> between = {});

/// Trains from the model's position until it has made `steps` updates, or the process is interrupted. Saves
/// the checkpoints that `--checkpoint-every` asks for, but not the last one.
Json trainSteps(Model &model, const std::vector<Inputs> &batches, int64_t steps, const Options &options,
                const Arguments &arguments);

/// What `--checkpoint` and `--resume` ask of a training run.
class Checkpoints {
public:
  /// Refuses what cannot work before any time is spent, and keeps other processes out of the folder.
  explicit Checkpoints(const Arguments &arguments);

  void resume(Model &model) const;

  /// Writes the last checkpoint and `--save`, and calls `describe` between the two, each even if another
  /// fails. Ends the model.
  void saveAtEnd(Model &model, Ranks *ranks, llvm::function_ref<void()> describe = {}) const;

  /// The same for the steps that were finished, as far as it can be done. Does not throw.
  void saveAfterFailure(Model &model, Ranks *ranks) const;

  /// Tells the user what an interrupted run has left, and adds an `error` to `result` if that is nothing.
  void explainInterruption(Json &result) const;

private:
  const Arguments &arguments;
  std::shared_ptr<void> reservation;
};

} // namespace memopt::tool
