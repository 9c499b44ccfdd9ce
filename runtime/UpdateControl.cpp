#include "runtime/UpdateControl.h"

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
    : rule(rule), lastRule(rule), clip(clip), accumulate(accumulate), scaling(scaling), steps(ruleCount) {}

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
  }
}

void UpdateControl::finishUpdate(const Verdict &verdict, const std::vector<int32_t> &updated) {
  batch = 0;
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
