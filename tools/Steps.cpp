#include "tools/Steps.h"

#include "memopt/ranks.h"
#include "tools/Console.h"
#include "tools/Flags.h"
#include "tools/Interruption.h"
#include "tools/Launcher.h"

#include <ATen/Context.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <filesystem>
#include <numbers>

namespace memopt::tool {
namespace {

using Clock = std::chrono::steady_clock;

/// The share of the learning rate for the update that follows `done` others, as in transformers'
/// `get_constant_schedule_with_warmup` and its linear and cosine siblings.
double scheduleFactor(const Arguments &arguments, int64_t done, int64_t steps) {
  const auto share = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  const int64_t warmup = arguments.warmup.value_or(0);
  if (done < warmup)
    return share(done, warmup);
  if (arguments.schedule == "linear")
    return share(steps - done, steps - warmup);
  if (arguments.schedule == "cosine")
    return 0.5 * (1 + std::cos(std::numbers::pi * share(done - warmup, steps - warmup)));
  return 1;
}

bool resumesInPlace(const Arguments &arguments) {
  std::error_code missing;
  return std::filesystem::equivalent(arguments.resume, arguments.checkpoint, missing);
}

std::string forShell(std::string word) {
  if (word.find_first_of(" \t\n'\"\\$`*?[]{}()<>|&;#~!") == std::string::npos)
    return word;
  c10::ReplaceAll(word, "'", "'\\''");
  return "'" + word + "'";
}

} // namespace

void applySeed(const Arguments &arguments, int rank) {
  if (arguments.seed)
    at::manual_seed(*arguments.seed + rank);
}

Json timeSteps(Model &model, int64_t first, int64_t end, const Arguments &arguments,
               llvm::function_ref<std::optional<double>(int64_t)> step, llvm::function_ref<bool()> between) {
  const bool traces = !arguments.timeline.empty() && model.report().mode != "paged";
  std::vector<double> losses, seconds;
  Progress progress(first, end);
  for (int64_t index = first; index < end; ++index) {
    if (index > first && between && !between())
      break;
    if (traces && index == end - 1)
      model.traceNextStep();
    const Clock::time_point start = Clock::now();
    const std::optional<double> loss = step(index);
    const Seconds time = Clock::now() - start;
    seconds.push_back(time.count());
    if (loss)
      losses.push_back(*loss);
    progress.advance(time, loss);
  }
  Json record{{"step_seconds", seconds}};
  if (!losses.empty() || seconds.empty())
    record["losses"] = losses;
  return record;
}

Json trainSteps(Model &model, const std::vector<Inputs> &batches, int64_t steps, const Options &options,
                const Arguments &arguments, Checkpoints &checkpoints) {
  constexpr double kSmallestLossScale = 0x1p-14; // Below this, fp16 has no normal number for a gradient of 1.
  const Position start = model.position();
  std::vector<double> norms, rates;
  int64_t skipped = 0, done = start.steps, nextBatch = start.batches;
  bool lossIsFinite = true;
  const auto update = [&](int64_t) {
    model.setLearningRate(
        rates.emplace_back(options.learningRate * scheduleFactor(arguments, done++, steps)));
    StepResult result{.finished = false};
    double total = 0, count = 0;
    for (; !result.finished; ++count) {
      const Inputs &batch = batches[nextBatch++ % batches.size()];
      result = model.step(batch, batches[nextBatch % batches.size()]);
      total += result.loss;
    }
    norms.push_back(result.gradientNorm);
    if (!result.skipped && !std::isfinite(result.gradientNorm))
      checkpoints.stopDiverged(model, "its gradients are NaN or infinite");
    if (result.skipped && result.lossScale < kSmallestLossScale)
      checkpoints.stopDiverged(model, "its gradients are NaN or infinite at every loss scale");
    lossIsFinite = std::isfinite(total);
    skipped += result.skipped ? 1 : 0;
    return total / count;
  };
  Json record = timeSteps(model, start.steps, steps, arguments, update, [&] {
    if (options.ranks ? onAnyRank(*options.ranks, wasInterrupted()) : wasInterrupted())
      return false;
    // A skipped fp16 update protects the weights from such a batch, but not buffers such as batch norm's.
    if (!lossIsFinite)
      checkpoints.requireFinite(model);
    checkpoints.saveIfDue(model);
    return true;
  });
  record["grad_norms"] = norms;
  record["learning_rates"] = rates;
  record["skipped_steps"] = skipped;
  record["resumed_steps"] = start.steps;
  record["finished_steps"] = done;
  record["interrupted"] = done < steps;
  return record;
}

Checkpoints::Checkpoints(const Arguments &arguments, const Options &options)
    : arguments(arguments), flags(flagsToSave(arguments, options)) {
  if (arguments.checkpointEvery && arguments.checkpoint.empty())
    throw UsageError("--checkpoint-every needs a folder to save to", "add --checkpoint DIR");
  if (ownRank().value_or(0) != 0)
    return;
  if (!arguments.checkpoint.empty())
    reservation = reserveCheckpointFolder(arguments.checkpoint);
  if (resumesInPlace(arguments))
    return;
  if (!arguments.resume.empty() && !hasCheckpoint(arguments.resume))
    throw Failure("there is no checkpoint in " + arguments.resume,
                  "give --resume the folder that --checkpoint wrote to");
  if (hasCheckpoint(arguments.checkpoint))
    throw Failure(arguments.checkpoint + " already holds a checkpoint, which this run would replace",
                  "go on from it with --resume " + forShell(arguments.checkpoint) +
                      ", or choose another folder");
}

void Checkpoints::start(Model &model) {
  if (resumesInPlace(arguments) && !hasCheckpoint(arguments.resume)) {
    printLine("note: there is no checkpoint in " + arguments.resume + " yet, so training starts afresh");
  } else if (!arguments.resume.empty()) {
    model.loadCheckpoint(arguments.resume);
    const int64_t done = model.position().steps;
    if (resumesInPlace(arguments))
      savedSteps = done;
    if (done < arguments.steps)
      printLine("Resuming after step " + std::to_string(done));
    else
      printLine("note: the checkpoint has made " + std::to_string(done) +
                " steps already, and --steps counts from the start of training");
  }
  if (savesAnything())
    nonFinite = model.nonFiniteTensors();
}

void Checkpoints::requireFinite(Model &model) {
  if (!savesAnything())
    return;
  std::vector<std::string> found = model.nonFiniteTensors();
  for (const std::string &name : found)
    if (!llvm::is_contained(nonFinite, name))
      stopDiverged(model, name + " has become NaN or infinite");
  nonFinite = std::move(found);
}

void Checkpoints::stopDiverged(const Model &model, const std::string &cause) const {
  std::string message =
      "training stopped at step " + std::to_string(model.position().steps) + ", because " + cause;
  if (savedSteps)
    message +=
        "\nnote: " + arguments.checkpoint + " keeps the checkpoint of step " + std::to_string(*savedSteps);
  if (!arguments.output.empty())
    message += "\nnote: " + arguments.output + " was not written";
  throw Failure(message, "look for NaN in that step's batches, or lower --lr");
}

void Checkpoints::saveIfDue(Model &model) {
  if (!arguments.checkpointEvery || model.position().steps % *arguments.checkpointEvery != 0)
    return;
  requireFinite(model);
  model.saveCheckpoint(arguments.checkpoint, flags);
  savedSteps = model.position().steps;
}

void Checkpoints::saveAtEnd(Model &model, Ranks *ranks, llvm::function_ref<void()> describe) {
  requireFinite(model);
  std::optional<std::string> failure;
  try {
    if (!arguments.checkpoint.empty())
      model.saveCheckpoint(arguments.checkpoint, flags);
  } catch (const Error &error) {
    failure = error.what();
  }
  try {
    if (describe)
      describe();
  } catch (const std::exception &error) {
    const std::string saved = "\nnote: the checkpoint was written";
    failure = failure.value_or(error.what() + (arguments.checkpoint.empty() ? "" : saved));
  }
  if (!arguments.output.empty()) {
    const torch::jit::Module trained = std::move(model).staticModule({.onlyRank0 = true});
    if (!ranks || rankOf(*ranks) == 0)
      saveModel(trained, arguments.output);
    // A launcher ends all ranks as soon as one reports a failure.
    if (ranks)
      onAnyRank(*ranks, false);
  }
  if (failure)
    throw Failure(*failure +
                  (arguments.output.empty() ? "" : "\nnote: " + arguments.output + " was written"));
}

void Checkpoints::saveAfterFailure(Model &model, Ranks *ranks) {
  if (!savesAnything())
    return;
  const std::string step = std::to_string(model.position().steps);
  try {
    saveAtEnd(model, ranks);
    printLine("note: the model is saved as it was after step " + step);
  } catch (const std::exception &error) {
    printLine("note: saving after step " + step + " failed too: " + error.what());
  }
}

void Checkpoints::explainInterruption(Json &result) const {
  const std::string stopped = "interrupted after step " + result.at("finished_steps").dump();
  if (!arguments.checkpoint.empty())
    printLine("note: " + stopped + "; to go on, run the same command with --resume " +
              forShell(arguments.checkpoint));
  else if (!arguments.output.empty())
    printLine("note: " + stopped +
              "; --save keeps only the weights, so use --checkpoint DIR to be able to --resume");
  else
    result["error"] = stopped + ", and nothing was saved\nhint: use --checkpoint DIR to be able to --resume";
}

} // namespace memopt::tool
