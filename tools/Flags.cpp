#include "tools/Flags.h"

#include "memopt/ranks.h"
#include "runtime/optimizer/UpdateRule.h"
#include "support/AtomicFile.h"
#include "support/MachineFile.h"
#include "tools/Commands.h"
#include "tools/Console.h"
#include "tools/Launcher.h"
#include "tools/Tensors.h"

#include <ATen/Context.h>
#include <c10/util/Logging.h>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace memopt::tool {
namespace {

template <typename Value>
void choose(Value &setting, const std::string &word, const std::map<std::string, Value> &meanings) {
  if (!word.empty())
    setting = meanings.at(word);
}

void setBudget(std::optional<int64_t> &budget, const std::optional<Size> &size,
               llvm::function_ref<Bytes()> whole) {
  if (!size)
    return;
  std::optional<Bytes> bytes = resolve(*size, whole);
  budget = bytes ? std::optional(bytes->count) : std::nullopt;
}

ParameterGroup groupOf(const std::string &pattern) {
  if (pattern == "1d")
    return {.predicate = [](const std::string &, at::IntArrayRef shape) { return shape.size() < 2; }};
  return {.pattern = pattern};
}

void applyOptimizerFlags(Options &options, const Arguments &arguments) {
  if (!arguments.optimizer.empty())
    options.optimizer = optimizerNamed(arguments.optimizer);
  const bool takesMomentum = updateRule(options.optimizer).takesMomentum;
  if (arguments.momentum.value_or(0) > 0 && !takesMomentum)
    throw UsageError("--momentum is only for SGD", "add --optimizer sgd");
  if ((arguments.betas || arguments.epsilon) && takesMomentum)
    throw UsageError("--betas and --eps are not for SGD", "leave them out, or use --optimizer adamw");
  options.learningRate = arguments.learningRate.value_or(options.learningRate);
  options.momentum = arguments.momentum.value_or(options.momentum);
  options.epsilon = arguments.epsilon.value_or(options.epsilon);
  options.clip = arguments.clip.value_or(options.clip);
  options.accumulate = arguments.accumulate.value_or(options.accumulate);
  options.lossScale = arguments.lossScale.value_or(options.lossScale);
  if (arguments.betas)
    std::tie(options.beta1, options.beta2) = *arguments.betas;
  if (arguments.weightDecay)
    options.weightDecay = arguments.weightDecay;
  for (const std::string &pattern : arguments.noDecay)
    options.groups.emplace_back(groupOf(pattern)).weightDecay = 0;
  for (const auto &[pattern, factor] : arguments.learningRateFactors)
    options.groups.emplace_back(groupOf(pattern)).learningRateFactor = factor;
}

void applyShardingFlags(Options &options, const Arguments &arguments) {
  const bool isRank = arguments.command == Command::Train && ownRank();
  // LibTorch warns of every broken connection with a stack trace, before it throws.
  if (isRank && std::getenv("TORCH_CPP_LOG_LEVEL") == nullptr)
    FLAGS_caffe2_log_level = c10::GLOG_FATAL;
  if (isRank)
    options.ranks = joinRanks(options.device, std::chrono::seconds(arguments.timeout.value_or(600)));
  else if (arguments.worldSize)
    options.ranks = simulatedRanks(static_cast<int>(*arguments.worldSize));
  if (isRank && arguments.worldSize && *arguments.worldSize != worldSizeOf(*options.ranks))
    throw UsageError("--world-size differs from the WORLD_SIZE that this process was started with",
                     "leave it out under torchrun");
  choose(options.reduceInFp32, arguments.reduce, {{"fp32", true}, {"amp", false}});
  options.placement = {arguments.shardParameters, arguments.offloadParameters, arguments.offloadOptimizer};
}

/// Sets PyTorch's own backend flags, which hold for the whole process.
void setBackendFlags(const Arguments &arguments) {
  at::Context &context = at::globalContext();
  if (const std::string &kernel = arguments.attention; !kernel.empty() && kernel != "auto") {
    context.setSDPUseFlash(kernel == "flash");
    context.setSDPUseMemEfficient(kernel == "efficient");
    context.setSDPUseCuDNN(kernel == "cudnn");
    context.setSDPUseMath(kernel == "math");
  }
  context.setDeterministicAlgorithms(arguments.deterministic, /*warn_only=*/false);
  context.setBenchmarkCuDNN(arguments.cudnnBenchmark);
}

/// The shortest spelling that reads back as the same number.
template <class Number> std::string spelled(Number number) { return Json(number).dump(); }

/// Whether a saved flag must be dropped, because it would add to a given flag or clash with one. Any other
/// saved flag is overridden by the given one, which comes later on the command line.
bool isDisplaced(llvm::StringRef flag, const Arguments &given) {
  const bool takesMomentum = updateRule(optimizerNamed(given.optimizer)).takesMomentum;
  return (flag == "--no-decay" && !given.noDecay.empty()) ||
         (flag == "--unquantized" && !given.unquantized.empty()) ||
         (flag == "--lr-factor" && !given.learningRateFactors.empty()) ||
         (flag == "--checkpoint-every" && given.checkpoint.empty()) ||
         (flag == "--loss-over" && !given.loss.empty()) ||
         (flag == "--momentum" && !given.optimizer.empty() && !takesMomentum) ||
         ((flag == "--betas" || flag == "--eps") && takesMomentum);
}

std::vector<std::string> savedFlags(const std::string &folder) {
  const CheckpointSettings settings = checkpointSettings(folder);
  try {
    return Json::parse(settings.extra).at("flags").get<std::vector<std::string>>();
  } catch (const Json::exception &) {
    printLine("note: the checkpoint in " + folder +
              " holds no flags, so those that are not given have their defaults");
    return {std::string("--optimizer=") + updateRule(settings.optimizer).name};
  }
}

} // namespace

void chooseDevice(Backend &device, const Arguments &arguments) {
  choose(device, arguments.device, {{"auto", Backend::Auto}, {"cuda", Backend::Cuda}, {"cpu", Backend::Cpu}});
}

std::optional<GpuSpec> absentGpuOf(const Arguments &arguments) {
  // A pipe can be read only once, and that is for the plan.
  if (arguments.command != Command::Optimize || arguments.machine.empty() || arguments.machine == "-" ||
      isStream(arguments.machine))
    return std::nullopt;
  return findMachine(arguments.machine).gpu;
}

Options withFlags(Options options, const Arguments &arguments) {
  setBackendFlags(arguments);
  chooseDevice(options.device, arguments);
  applyShardingFlags(options, arguments); // Picks the GPU that a percentage refers to.
  const std::optional<GpuSpec> gpu = absentGpuOf(arguments);
  setBudget(options.budget, arguments.budget,
            [&] { return gpu ? gpu->memory : Bytes{totalMemory(options.device)}; });
  setBudget(options.hostBudget, arguments.hostBudget, [] { return Bytes{totalMemory(Backend::Cpu)}; });
  choose(options.amp, arguments.amp,
         {{"auto", Amp::Auto}, {"off", Amp::Off}, {"bf16", Amp::Bf16}, {"fp16", Amp::Fp16}});
  choose(options.solver, arguments.solver, {{"async", Solver::Async}, {"sync", Solver::Sync}});
  choose(options.recompute, arguments.recompute,
         {{"auto", Recompute::Auto}, {"always", Recompute::Always}, {"never", Recompute::Never}});
  choose(options.mode, arguments.mode,
         {{"auto", Mode::Auto}, {"planned", Mode::Planned}, {"paged", Mode::Paged}});
  choose(options.quantize, arguments.quantize,
         {{"none", Quantization::None},
          {"nf4", Quantization::Nf4},
          {"int8", Quantization::Int8},
          {"fp8", Quantization::Fp8}});
  choose(options.optimizerState, arguments.optimizerState,
         {{"full", OptimizerState::Full}, {"8bit", OptimizerState::EightBit}});
  if (!arguments.unquantized.empty())
    options.unquantized = arguments.unquantized;
  options.offloadDir = arguments.offloadDir;
  options.exact |= arguments.exact;
  options.cudaGraphs &= !arguments.noCudaGraphs;
  options.machineFile = arguments.machine;
  options.notice = [](const std::string &text) {
    printLine(text.starts_with("note:") ? text : "note: " + text);
  };
  applyOptimizerFlags(options, arguments);
  if (!arguments.loss.empty())
    options.loss = namedLoss(arguments.loss);
  return options;
}

std::string flagsToSave(const Arguments &arguments, const Options &options) {
  std::vector<std::string> flags;
  const auto addWord = [&](const char *flag, const std::string &word) {
    if (!word.empty())
      flags.push_back(flag + ("=" + word));
  };
  const auto add = [&](const char *flag, auto value) { addWord(flag, spelled(value)); };
  const auto addIfSet = [&](const char *flag, const auto &value) {
    if (value)
      add(flag, *value);
  };
  addWord("--optimizer", updateRule(options.optimizer).name);
  add("--lr", options.learningRate);
  addIfSet("--weight-decay", options.weightDecay);
  if (updateRule(options.optimizer).takesMomentum) {
    add("--momentum", options.momentum);
  } else {
    addWord("--betas", spelled(options.beta1) + "," + spelled(options.beta2));
    add("--eps", options.epsilon);
  }
  add("--clip", options.clip);
  add("--accumulate", options.accumulate);
  for (const std::string &pattern : arguments.noDecay)
    addWord("--no-decay", pattern);
  for (const auto &[pattern, factor] : arguments.learningRateFactors)
    addWord("--lr-factor", pattern + "=" + spelled(factor));
  addIfSet("--steps", arguments.steps);
  addIfSet("--warmup", arguments.warmup);
  addWord("--schedule", arguments.schedule);
  addWord("--loss", arguments.loss);
  addWord("--loss-over", arguments.lossOver);
  addIfSet("--seed", arguments.seed);
  addIfSet("--checkpoint-every", arguments.checkpointEvery);

  if (options.amp != Amp::Auto)
    addWord("--amp", options.amp == Amp::Off ? "off" : options.amp == Amp::Bf16 ? "bf16" : "fp16");
  add("--loss-scale", options.lossScale);
  if (options.exact)
    flags.emplace_back("--exact");
  if (arguments.deterministic)
    flags.emplace_back("--deterministic");
  if (arguments.cudnnBenchmark)
    flags.emplace_back("--cudnn-benchmark");
  if (options.optimizerState == OptimizerState::EightBit)
    addWord("--optimizer-state", "8bit");
  addWord("--quantize", arguments.quantize);
  for (const std::string &pattern : arguments.unquantized)
    addWord("--unquantized", pattern);
  addWord("--weights",
          arguments.weights.empty() ? "" : std::filesystem::absolute(arguments.weights).string());
  addWord("--offload-dir",
          arguments.offloadDir.empty() ? "" : std::filesystem::absolute(arguments.offloadDir).string());
  addWord("--attention", arguments.attention);
  addWord("--reduce", arguments.reduce);
  addWord("--device", arguments.device);
  addWord("--budget", options.budget ? spelled(*options.budget) : "auto");
  addIfSet("--host-budget", options.hostBudget);
  addWord("--solver", arguments.solver);
  addWord("--recompute", arguments.recompute);
  addWord("--mode", arguments.mode);
  return Json{{"flags", flags}}.dump();
}

Arguments withSavedFlags(const Arguments &given) {
  Arguments arguments = given;
  if (hasCheckpoint(given.resume)) {
    std::vector<std::string> words = given.words, saved = savedFlags(given.resume);
    std::erase_if(saved, [&](llvm::StringRef word) { return isDisplaced(word.split('=').first, given); });
    // Weights from an older checkpoint are in this one now. Loading it tells if any others are missing.
    std::erase_if(saved, [](llvm::StringRef word) {
      return word.consume_front("--weights=") && !std::filesystem::exists(word.str());
    });
    words.insert(std::next(llvm::find(words, "train")), saved.begin(), saved.end());
    try {
      arguments = parseArguments(std::move(words)).value();
    } catch (const std::exception &error) {
      throw Failure("the checkpoint in " + given.resume + " has a flag that cannot be used: " +
                        llvm::StringRef(error.what()).split('\n').first.str(),
                    "upgrade mem-opt, or use a copy of the checkpoint");
    }
  }
  if (!arguments.steps)
    throw UsageError("--steps is required, since no checkpoint in " + given.resume + " gives it",
                     "add --steps N");
  return arguments;
}

} // namespace memopt::tool
