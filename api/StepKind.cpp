#include "api/StepKind.h"

namespace memopt::api {

StepKind kindOf(Purpose purpose, const Options &options) {
  const Placement &placement = options.placement;
  StepKind kind{
      .how = {purpose == Purpose::Train, ampType(options.amp), options.exact},
      .update = {.needsVerdict = options.clip > 0 || options.amp == Amp::Fp16,
                 .accumulate = options.accumulate > 1,
                 .wideReduction = options.ranks && options.reduceInFp32},
      .runs = purpose == Purpose::Train ? options.accumulate : 1,
      .constraints = {placement.shardParameters, placement.offloadParameters, placement.offloadOptimizer}};
  if (purpose != Purpose::Forward) {
    kind.how.loss = options.loss;
    kind.how.targets = options.targets;
  }
  return kind;
}

std::optional<ir::DType> ampType(Amp amp) {
  if (amp == Amp::Off)
    return std::nullopt;
  return amp == Amp::Bf16 ? ir::DType::BF16 : ir::DType::F16;
}

} // namespace memopt::api
