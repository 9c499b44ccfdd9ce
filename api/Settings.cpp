#include "api/Settings.h"

#include "support/Failure.h"

#include <cmath>
#include <iostream>

namespace memopt::api {
namespace {

void require(bool holds, const char *name, const char *range) {
  if (!holds)
    throw Failure(std::string(name) + " must be " + range);
}

bool isNonNegative(double value) { return std::isfinite(value) && value >= 0; }
bool isFraction(double value) { return value >= 0 && value < 1; }

} // namespace

std::unique_ptr<runtime::Device> openDevice(Backend backend) {
  const bool cuda = backend == Backend::Cuda || (backend == Backend::Auto && runtime::cudaAvailable());
  return cuda ? runtime::makeCudaDevice() : runtime::makeCpuDevice();
}

Bytes largestArena(const runtime::Device &device) {
  const Bytes free = device.freeMemory();
  return free - std::min(Bytes{gib(0.75)}, Bytes{free.count / 4});
}

Options resolve(Options options, const runtime::Device &device) {
  require(options.budget.value_or(0) >= 0, "the budget", "0 or more");
  require(options.hostBudget.value_or(0) >= 0, "the host budget", "0 or more");
  require(isNonNegative(options.learningRate), "the learning rate", "0 or more");
  require(isNonNegative(options.weightDecay.value_or(0)), "the weight decay", "0 or more");
  require(isNonNegative(options.epsilon), "epsilon", "0 or more");
  require(isNonNegative(options.momentum), "the momentum", "0 or more");
  require(isNonNegative(options.clip), "the clipping norm", "0 or more");
  require(isFraction(options.beta1) && isFraction(options.beta2), "each beta", "at least 0 and below 1");
  require(options.accumulate >= 1, "the number of batches to accumulate", "1 or more");
  require(isNonNegative(options.lossScale) && options.lossScale > 0, "the loss scale", "above 0");
  require(options.lossScaleGrowthInterval >= 1, "the loss scale's growth interval", "1 or more");
  require(options.targets >= 0, "the number of targets", "0 or more");

  const bool cuda = device.where().is_cuda();
  options.device = cuda ? Backend::Cuda : Backend::Cpu;
  if (options.amp == Amp::Auto)
    options.amp = cuda ? Amp::Bf16 : Amp::Off;
  if (!options.weightDecay)
    options.weightDecay = options.optimizer == Optimizer::AdamW ? 0.01 : 0;
  if (!options.loss)
    options.targets = 0;
  if (!options.notice)
    options.notice = [](const std::string &text) { std::cerr << "mem-opt: " << text << '\n'; };
  if (!options.budget)
    options.budget = largestArena(device).count;
  return options;
}

runtime::UpdateControl makeUpdateControl(const Options &options, int32_t ruleCount) {
  const RuleKind kind = options.optimizer == Optimizer::AdamW  ? RuleKind::AdamW
                        : options.optimizer == Optimizer::Adam ? RuleKind::Adam
                                                               : RuleKind::Sgd;
  const Rule rule{.learningRate = options.learningRate,
                  .beta1 = kind == RuleKind::Sgd ? options.momentum : options.beta1,
                  .beta2 = options.beta2,
                  .epsilon = options.epsilon,
                  .weightDecay = *options.weightDecay,
                  .kind = kind};
  std::optional<runtime::LossScaling> scaling;
  if (options.amp == Amp::Fp16)
    scaling = {options.lossScale, options.lossScaleGrowthInterval};
  return {rule, options.clip, options.accumulate, scaling, ruleCount};
}

} // namespace memopt::api
