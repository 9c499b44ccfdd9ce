/// \file
/// The optimizer's host-side state: hyperparameters, step counts, accumulation and the loss scale.
#pragma once

#include "support/OptimizerData.h"

#include <optional>
#include <vector>

namespace memopt::runtime {

/// The policy of `torch.amp.GradScaler`.
struct LossScaling {
  double scale = 65536;
  int growthInterval = 2000;
};

/// Where one parameter's rule departs from the common one.
struct Tuning {
  double learningRateFactor = 1;
  double weightDecay = 0;
};

/// What training has changed in an `UpdateControl`, between two updates.
struct UpdateHistory {
  int64_t updates = 0, batches = 0; ///< Finished, whether or not the update was skipped.
  std::vector<int64_t> steps;       ///< By parameter.
  std::optional<double> lossScale;
  int goodSteps = 0; ///< Since the loss scale last changed.
};

class UpdateControl {
public:
  /// The bias corrections of `rule` are ignored.
  UpdateControl(Rule rule, double clip, int accumulate, std::optional<LossScaling> scaling,
                int32_t ruleCount);

  void setLearningRate(double learningRate) { rule.learningRate = learningRate; }

  void tune(int32_t parameter, Tuning tuning) { tunings.at(parameter) = tuning; }

  UpdateHistory history() const;

  /// No deferred update may be waiting. The loss scale is taken only if both sides have one.
  void restore(const UpdateHistory &history);

  bool isFirstBatch() const { return batch == 0; }
  bool isLastBatch() const { return batch + 1 == accumulate; }
  double lossScale() const { return scaling ? scaling->scale : 1; }

  /// The gradient of the loss that backward starts from.
  double seed() const { return lossScale() / accumulate; }
  Controls controls() const;

  /// Writes, for each parameter, the rule of the coming update and then that of the last one.
  void writeRules(Rule *table) const;

  /// Ends a batch that is not the last of its update.
  void finishBatch() { ++batch; }

  /// Ends the last batch. `updated` lists the parameters that had a gradient.
  void finishUpdate(const Verdict &verdict, const std::vector<int32_t> &updated);

  /// Forgets the batches of an update that cannot be finished.
  void abandonUpdate() { batch = 0; }

private:
  Rule rule, lastRule;
  double clip;
  int accumulate;
  std::optional<LossScaling> scaling;
  std::vector<int64_t> steps; ///< By parameter, since one without a gradient does not count the step.
  std::vector<Tuning> tunings;
  int64_t updates = 0, batches = 0;
  int batch = 0;
  int goodSteps = 0;
};

} // namespace memopt::runtime
