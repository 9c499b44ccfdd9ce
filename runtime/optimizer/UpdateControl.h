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

/// Where one parameter's settings depart from the common ones.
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
  /// The bias corrections of `settings` are ignored.
  UpdateControl(UpdateSettings settings, double clip, int accumulate, std::optional<LossScaling> scaling,
                int32_t trainedCount);

  /// For every parameter, times its factor.
  void setLearningRate(double value);
  void setClip(double value) { clip = value; }
  bool usesMomentum() const;
  bool clips() const { return clip > 0; }
  double clipNorm() const { return clip; }

  double commonLearningRate() const { return learningRate; }
  double factorOf(int32_t parameter) const { return factors.at(parameter); }

  /// Applies from the coming update.
  void tune(int32_t parameter, Tuning tuning);

  /// The settings of a parameter's coming update.
  UpdateSettings &settingsOf(int32_t parameter) { return perParameter.at(parameter); }
  const UpdateSettings &settingsOf(int32_t parameter) const { return perParameter.at(parameter); }

  /// The places, among the model's tensors, of parameters that could be trained but get no gradient.
  std::vector<size_t> leftOut;

  /// Changes whenever the weights do, other than by a forward pass.
  int64_t generation() const { return weightChanges; }
  void noteNewWeights() { ++weightChanges; }

  UpdateHistory history() const;
  void setUpdateCount(int64_t count) { updates = count; }

  /// The last update applied gradients that were not finite. One that was skipped did not.
  bool hasDiverged() const { return diverged; }

  /// No deferred update may be waiting. The loss scale is taken only if both sides have one.
  void restore(const UpdateHistory &history);

  /// Goes on from `other`, whose parameter `numbers[i]` is parameter i here. One with -1 is new.
  void continueFrom(const UpdateControl &other, const std::vector<int32_t> &numbers);

  /// The gradients that have been summed count this many times, until they are applied or abandoned.
  void scaleGradients(double factor) { gradientFactor *= factor; }
  bool hasScaledGradients() const { return gradientFactor != 1; }

  /// Leaves the loss as it is from here on. An update whose gradients are not finite is still skipped.
  void stopLossScaling();

  bool isFirstBatch() const { return batch == 0; }
  bool isLastBatch() const { return batch + 1 == accumulate; }
  double lossScale() const { return scaling ? scaling->scale : 1; }

  /// The gradient of the loss that backward starts from.
  double seed() const { return lossScale() / accumulate; }
  Controls controls() const;

  /// For each parameter, the settings of the coming update and then those of the last one.
  std::vector<UpdateSettings> settingsTable() const;

  /// Ends a batch, which has added to the gradients.
  void finishBatch() { ++batch; }

  /// Follows the last batch. `updated` lists the parameters that had a gradient.
  void finishUpdate(const GradientStats &stats, const std::vector<int32_t> &updated);

  /// Forgets the batches of an update that cannot be finished.
  void abandonUpdate() {
    batch = 0;
    gradientFactor = 1;
  }

private:
  double learningRate, clip, gradientFactor = 1;
  int accumulate;
  std::optional<LossScaling> scaling;
  std::vector<int64_t> steps; ///< By parameter, since one without a gradient does not count the step.
  std::vector<UpdateSettings> perParameter, lastSettings;
  std::vector<double> factors;
  int64_t updates = 0, batches = 0, weightChanges = 0;
  int batch = 0;
  int goodSteps = 0;
  bool diverged = false;
};

} // namespace memopt::runtime
