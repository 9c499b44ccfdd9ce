#include "runtime/UpdateControl.h"

#include <algorithm>
#include <cassert>
#include <cmath>

namespace memopt::runtime {
namespace {

Rule atStep(Rule rule, int64_t step) {
  rule.biasCorrection1 = 1 - std::pow(rule.beta1, step);
  rule.biasCorrection2 = 1 - std::pow(rule.beta2, step);
  return rule;
}

} // namespace

UpdateControl::UpdateControl(Rule rule, double clip, int accumulate, std::optional<LossScaling> scaling,
                             int32_t ruleCount)
    : rule(rule), lastRule(rule), clip(clip), accumulate(accumulate), scaling(scaling), steps(ruleCount),
      tunings(ruleCount, Tuning{.weightDecay = rule.weightDecay}) {}

UpdateHistory UpdateControl::history() const {
  return {updates, batches, steps, scaling ? std::optional(scaling->scale) : std::nullopt, goodSteps};
}

void UpdateControl::restore(const UpdateHistory &history) {
  assert(history.steps.size() == steps.size());
  updates = history.updates;
  batches = history.batches;
  steps = history.steps;
  if (scaling && history.lossScale) {
    scaling->scale = *history.lossScale;
    goodSteps = std::min(history.goodSteps, scaling->growthInterval - 1);
  }
}

Controls UpdateControl::controls() const {
  return {.lossScale = lossScale(),
          .clip = clip,
          .firstBatch = isFirstBatch(),
          .skipNonFinite = scaling.has_value()};
}

void UpdateControl::writeRules(Rule *table) const {
  for (size_t index = 0; index < steps.size(); ++index) {
    Rule *pair = table + 2 * index;
    const bool sameAsPrevious = index > 0 && steps[index] == steps[index - 1];
    pair[0] = sameAsPrevious ? pair[-2] : atStep(rule, steps[index] + 1);
    pair[1] = sameAsPrevious ? pair[-1] : atStep(lastRule, steps[index]);
    pair[0].learningRate = rule.learningRate * tunings[index].learningRateFactor;
    pair[1].learningRate = lastRule.learningRate * tunings[index].learningRateFactor;
    pair[0].weightDecay = pair[1].weightDecay = tunings[index].weightDecay;
  }
}

void UpdateControl::finishUpdate(const Verdict &verdict, const std::vector<int32_t> &updated) {
  batch = 0;
  ++updates;
  batches += accumulate;
  lastRule = rule;
  if (verdict.skip) {
    scaling->scale /= 2;
    goodSteps = 0;
    return;
  }
  for (int32_t parameter : updated)
    ++steps[parameter];
  if (scaling && ++goodSteps == scaling->growthInterval) {
    goodSteps = 0;
    if (std::isfinite(static_cast<float>(scaling->scale * 2)))
      scaling->scale *= 2;
  }
}

} // namespace memopt::runtime
