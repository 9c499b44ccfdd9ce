#include "compiler/Settings.h"

#include "compiler/StepKind.h"
#include "runtime/optimizer/UpdateRule.h"
#include "runtime/ranks/Ranks.h"
#include "runtime/state/Quantized.h"
#include "support/Failure.h"
#include "support/Resources.h"

#include <fnmatch.h>

#include <cmath>
#include <iostream>
#include <llvm/ADT/StringExtras.h>
#include <set>
#include <unistd.h>

namespace memopt::compiler {
namespace {

/// Below this many elements, as norms and biases have, fewer bits would save nothing that matters.
constexpr int64_t kFewestToEncode = 4096;

void require(bool holds, const char *name, const char *range) {
  if (!holds)
    throw Failure(std::string(name) + " must be " + range);
}

bool isNonNegative(double value) { return std::isfinite(value) && value >= 0; }
bool isFraction(double value) { return value >= 0 && value < 1; }

bool belongsTo(const ParameterGroup &group, const frontend::ModelTensor &tensor) {
  const auto &shape = tensor.state.modelView().sizes;
  // The added dots make a pattern match whole parts of a name, wherever they are in it.
  const std::string pattern = "*." + group.pattern + ".*";
  return tensor.state.role == ir::Role::Parameter && llvm::any_of(tensor.names, [&](const std::string &name) {
           return (group.pattern.empty() || ::fnmatch(pattern.c_str(), ("." + name + ".").c_str(), 0) == 0) &&
                  (!group.predicate || group.predicate(name, {shape.data(), shape.size()}));
         });
}

Failure matchesNothing(const ParameterGroup &group, const std::vector<frontend::ModelTensor> &tensors) {
  const std::string cause = group.pattern.empty() ? "a parameter group matches no parameter"
                                                  : "no parameter matches '" + group.pattern + "'";
  const auto example = llvm::find_if(
      tensors, [](const frontend::ModelTensor &tensor) { return tensor.state.role == ir::Role::Parameter; });
  if (example == tensors.end())
    return {cause, "the model has no parameters, so leave it out"};
  return {cause, "a pattern matches whole parts of a name such as " + example->state.name};
}

/// A matrix or a stack of them. The short last dimension of a convolution's weight rules that out.
bool suitsQuantization(const frontend::ModelTensor &tensor) {
  constexpr int64_t kNarrowestInStack = 16;
  const runtime::StateTensor &state = tensor.state;
  const auto &shape = state.view.sizes;
  return state.role == ir::Role::Parameter && !state.format && !state.sharesMemory() && !tensor.isEmbedding &&
         tensor.lostStrides.empty() &&
         (shape.size() == 2 || (shape.size() == 3 && shape.back() >= kNarrowestInStack)) &&
         ir::elementCount(state.view) > 0 &&
         llvm::is_contained(std::array{c10::kFloat, c10::kBFloat16, c10::kHalf}, state.originalType);
}

void quantizeFrozen(std::vector<frontend::ModelTensor> &tensors, const Options &options) {
  std::map<std::string, const frontend::ModelTensor *> byName;
  for (const frontend::ModelTensor &tensor : tensors)
    for (const std::string &name : tensor.names)
      byName[name] = &tensor;
  std::set<const frontend::ModelTensor *> kept;
  for (const std::string &pattern : options.unquantized) {
    const auto named = byName.find(pattern);
    if (named != byName.end()) {
      kept.insert(named->second);
      continue;
    }
    const auto matches =
        llvm::make_filter_range(tensors, [&](const auto &tensor) { return belongsTo({pattern}, tensor); });
    if (matches.empty())
      throw matchesNothing({pattern}, tensors);
    for (const frontend::ModelTensor &tensor : matches)
      kept.insert(&tensor);
  }
  for (frontend::ModelTensor &tensor : tensors)
    if (suitsQuantization(tensor) && !kept.contains(&tensor))
      runtime::storeQuantized(tensor.state, options.quantize);
}

runtime::UpdateControl commonControl(const Options &options, int32_t trainedCount) {
  const UpdateSettings settings{.learningRate = options.learningRate,
                                .beta1 = updateRule(options.optimizer).takesMomentum ? options.momentum
                                                                                     : options.beta1,
                                .beta2 = options.beta2,
                                .epsilon = options.epsilon,
                                .weightDecay = *options.weightDecay,
                                .kind = options.optimizer};
  std::optional<runtime::LossScaling> scaling;
  if (options.amp == Amp::Fp16)
    scaling = {options.lossScale, options.lossScaleGrowthInterval};
  return {settings, options.clip, options.accumulate, scaling, trainedCount};
}

} // namespace

std::unique_ptr<runtime::Device> openDevice(Backend backend, Ranks *ranks) {
  const bool cuda = backend == Backend::Cuda || (backend == Backend::Auto && runtime::cudaAvailable());
  std::unique_ptr<runtime::Device> device = cuda ? runtime::makeCudaDevice() : runtime::makeCpuDevice();
  if (ranks)
    ranks->connect(device->where());
  return device;
}

runtime::MemoryPool openPool(const Options &options) {
  std::unique_ptr<runtime::Device> device = openDevice(options.device, options.ranks.get());
  std::optional<int64_t> hostBudget = options.hostBudget;
  if (const int local = localRanks().value_or(1); options.ranks && !hostBudget && local > 1)
    hostBudget = processMemory().count + availableHostMemory().count / local / 100 * 97;
  std::vector<std::string> ways;
  if (options.offloadDir.empty() && !options.ranks)
    ways.emplace_back("--offload-dir lets frozen weights and optimizer state go to the disk");
  if (options.quantize == Quantization::None)
    ways.emplace_back("--quantize makes frozen weights smaller");
  if (options.optimizerState == OptimizerState::Full && !options.infer)
    ways.emplace_back("--optimizer-state can be 8bit");
  return {std::move(device), options.budget, hostBudget, llvm::join(ways, "; ")};
}

void check(const Hyperparameters &values) {
  require(isNonNegative(values.learningRate), "the learning rate", "0 or more");
  require(isNonNegative(values.weightDecay), "the weight decay", "0 or more");
  require(isNonNegative(values.epsilon), "epsilon", "0 or more");
  require(isFraction(values.beta1) && isFraction(values.beta2), "each beta", "at least 0 and below 1");
}

Options resolve(Options options, const runtime::MemoryPool &pool) {
  runtime::Device &device = pool.device();
  require(options.budget.value_or(0) >= 0, "the budget", "0 or more");
  require(options.hostBudget.value_or(0) >= 0, "the host budget", "0 or more");
  check(
      {options.learningRate, options.beta1, options.beta2, options.epsilon, options.weightDecay.value_or(0)});
  require(isNonNegative(options.momentum), "the momentum", "0 or more");
  require(isNonNegative(options.clip), "the clipping norm", "0 or more");
  require(options.accumulate >= 1, "the number of batches to accumulate", "1 or more");
  require(isNonNegative(options.lossScale) && options.lossScale > 0, "the loss scale", "above 0");
  require(options.lossScaleGrowthInterval >= 1, "the loss scale's growth interval", "1 or more");
  require(options.targets >= 0, "the number of targets", "0 or more");
  for (const ParameterGroup &group : options.groups) {
    require(isNonNegative(group.weightDecay.value_or(0)), "a group's weight decay", "0 or more");
    require(isNonNegative(group.learningRateFactor.value_or(1)), "a group's learning-rate factor",
            "0 or more");
  }

  if (!options.offloadDir.empty())
    checkpoint::DataFile::createIn(options.offloadDir); // A folder that cannot be used must show at once.

  const Placement &placement = options.placement;
  for (std::optional<double> share :
       {placement.shardParameters, placement.offloadParameters, placement.offloadOptimizer})
    require(isNonNegative(share.value_or(0)) && share.value_or(0) <= 1, "a share of the placement",
            "from 0 to 1");
  if (options.ranks && !options.ranks->serves(device.where()))
    throw Failure("the ranks' process group has no backend for this device",
                  "use nccl for CUDA and gloo for the CPU");

  const bool cuda = device.where().is_cuda();
  options.device = cuda ? Backend::Cuda : Backend::Cpu;
  if (options.amp == Amp::Auto)
    options.amp = !cuda ? Amp::Off : device.hasBf16Kernels() ? Amp::Bf16 : Amp::Fp16;
  if (!options.weightDecay)
    options.weightDecay = updateRule(options.optimizer).defaultWeightDecay;
  if (!options.loss)
    options.targets = 0;
  if (!options.notice)
    options.notice = [](const std::string &text) { std::cerr << "mem-opt: " << text << '\n'; };
  if (!options.progress)
    options.progress = [](const std::string &text) {
      if (::isatty(STDERR_FILENO) == 1)
        std::cerr << "mem-opt: " << text << '\n';
    };
  device.notice = options.notice;
  options.budget = pool.budget().count;
  return options;
}

std::vector<frontend::ModelTensor> describeState(std::vector<frontend::SourceTensor> given,
                                                 const Options &options) {
  std::vector<frontend::ModelTensor> tensors =
      frontend::describeState(std::move(given), ampType(options.amp), !options.infer);
  for (frontend::ModelTensor &tensor : tensors)
    tensor.state.encodesSlots = options.optimizerState == OptimizerState::EightBit && tensor.state.format &&
                                tensor.state.format != WeightFormat::F64 &&
                                ir::elementCount(tensor.state.view) >= kFewestToEncode;
  if (options.quantize != Quantization::None)
    quantizeFrozen(tensors, options);
  return tensors;
}

int slotCountFor(const Options &options) {
  return updateRule(options.optimizer).slotCount(options.ownLoop || options.momentum != 0);
}

runtime::UpdateControl makeUpdateControl(const Options &options, const ir::ChunkLayout &layout,
                                         const std::vector<frontend::ModelTensor> &tensors) {
  std::map<std::string, double> factors, decays;
  for (const ParameterGroup &group : options.groups) {
    bool matched = false;
    for (const frontend::ModelTensor &tensor : tensors) {
      if (!belongsTo(group, tensor))
        continue;
      matched = true;
      if (group.learningRateFactor)
        factors.try_emplace(tensor.state.name, *group.learningRateFactor);
      if (group.weightDecay)
        decays.try_emplace(tensor.state.name, *group.weightDecay);
    }
    if (!matched)
      throw matchesNothing(group, tensors);
  }
  runtime::UpdateControl control = commonControl(options, layout.trainedCount);
  for (const ir::Chunk &chunk : layout.wholeChunks())
    for (const ir::ChunkMember &member : chunk.members)
      if (member.trainedIndex >= 0)
        control.tune(member.trainedIndex,
                     {factors.try_emplace(member.name, 1).first->second,
                      decays.try_emplace(member.name, *options.weightDecay).first->second});
  return control;
}

} // namespace memopt::compiler
