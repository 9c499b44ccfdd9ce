#include "api/ReportFields.h"
#include "memopt/ranks.h"
#include "support/AtomicFile.h"
#include "support/Resources.h"
#include "tools/BakedMode.h"
#include "tools/Commands.h"
#include "tools/Console.h"
#include "tools/DemoModel.h"
#include "tools/Flags.h"
#include "tools/Interruption.h"
#include "tools/Launcher.h"
#include "tools/Steps.h"
#include "tools/Summary.h"
#include "tools/Tensors.h"

#include <ATen/Context.h>
#include <nlohmann/json.hpp>

#include <sys/resource.h>

#include <filesystem>
#include <iostream>
#include <list>

namespace memopt::tool {
namespace {

std::vector<Inputs> batchesFor(const torch::jit::Module &module, const Arguments &arguments) {
  const auto noteAmbiguity = [&](const std::string &text) {
    // Under the other criteria a lone tensor is no batch, since it has no target.
    if (arguments.loss.empty() || arguments.loss == "causal_lm")
      printLine("note: " + text);
  };
  std::vector<Inputs> batches =
      loadBatches(arguments.inputs, module, arguments.loss.empty() ? 0 : 1, noteAmbiguity);
  if (arguments.loss.empty())
    return batches;
  size_t modelInputs = module.get_method("forward").num_inputs() - 1;
  for (Inputs &batch : batches) {
    if (batch.size() > modelInputs)
      continue;
    if (arguments.loss != "causal_lm" || batch.empty() || !batch.front().isTensor())
      throw Failure("a batch in " + arguments.inputs + " has no target for --loss " + arguments.loss,
                    "end each batch with its target, as in (input, target)");
    batch.push_back(batch.front()); // A language model's tokens are their own target.
  }
  return batches;
}

/// The batch to plan for, so that a budget that is too small shows before the first step. Ties go to the
/// first.
const Inputs &largestOf(const std::vector<Inputs> &batches) {
  return *std::ranges::max_element(batches, {}, [](const Inputs &batch) {
    int64_t total = 0;
    for (const c10::IValue &input : batch) {
      c10::IValue::HashAliasedIValues parts;
      input.getSubValues(parts);
      for (const c10::IValue &part : parts)
        total += part.isTensor() && part.toTensor().defined() ? part.toTensor().numel() : 0;
    }
    return total;
  });
}

/// How ranks weight their losses, so that the mean is the whole batch's.
std::function<int64_t(const Inputs &)> lossTermsFor(const std::vector<Inputs> &batches,
                                                    const Arguments &arguments) {
  const std::string &loss = arguments.loss;
  if (!loss.empty() && !arguments.lossOver.empty())
    throw UsageError("--loss-over is for a model that computes its own loss",
                     "leave it out, or leave out --loss");
  if (loss == "cross_entropy" || loss == "nll" || loss == "causal_lm")
    return labelCounter(std::nullopt, /*shifted=*/loss == "causal_lm");
  if (loss.empty() && arguments.lossOver.empty())
    return {};
  if (const auto place =
          loss.empty() && arguments.lossOver != "rows" ? placeOfIgnoredLabels(batches) : std::nullopt)
    return labelCounter(place, /*shifted=*/arguments.lossOver == "next_tokens");
  return rowsOfBatch;
}

/// A model file with its inputs and options.
struct Job {
  torch::jit::Module module;
  std::vector<Inputs> batches;
  Options options;
  Inputs example;
};

Job loadJob(const Arguments &arguments) {
  const bool predicts = arguments.sweep || absentGpuOf(arguments);
  const bool needsData = !predicts || !arguments.output.empty() || !arguments.weights.empty();
  ModelFile file = needsData ? loadModel(arguments.file) : loadModelToSweep(arguments.file);
  if (!arguments.weights.empty())
    if (const std::vector<std::string> left = assignWeights(file.module, mapWeights(arguments.weights));
        !left.empty())
      printLine(c10::str("note: ", arguments.weights, " has no value for ", left.size(),
                         " of the model's parameters, such as ", left.front()));
  bool planned = !file.plan.empty();
  if (!planned && !arguments.budget && !predicts && arguments.command != Command::Trace)
    throw UsageError("--budget is required, since " + arguments.file + " has no plan",
                     "give a size such as --budget 8GiB, or --budget auto for nearly all free memory");
  Options options = withFlags(planned ? storedOptions(file.plan) : Options{}, arguments);
  options.plan = std::move(file.plan);
  options.planOnly = arguments.command == Command::Optimize;
  options.infer = arguments.command == Command::Run || arguments.infer;
  if (options.infer)
    options.accumulate = 1;
  Job job{file.module, batchesFor(file.module, arguments), std::move(options)};
  // Chosen before the rows are split, so that every rank plans for the same batch.
  job.example = largestOf(job.batches);
  if (const std::shared_ptr<Ranks> &ranks = job.options.ranks) {
    job.options.lossTerms = lossTermsFor(job.batches, arguments);
    job.example = rowsOfRank(job.example, *ranks);
    for (Inputs &batch : job.batches)
      batch = rowsOfRank(batch, *ranks);
  }
  return job;
}

/// Returns the submodules that it switched. `Module::eval` would fail on a frozen module, which has no mode.
std::vector<torch::jit::Module> switchToEval(const torch::jit::Module &root) {
  noteBakedTrainingMode(root);
  std::vector<torch::jit::Module> switched;
  for (torch::jit::Module module : root.modules()) {
    if (module.hasattr("training") && module.is_training()) {
      module.setattr("training", false);
      switched.push_back(module);
    }
  }
  return switched;
}

/// Unpinning a large model's state is slow, and the process is about to end, so it is never destroyed.
Model &keepUntilExit(Model model) {
  static auto &models = *new std::list<Model>;
  return models.emplace_back(std::move(model));
}

Model &plan(const Job &job, const Arguments &arguments) {
  printLine("Planning " + std::filesystem::path(arguments.file).filename().string() + " for " +
            (job.options.infer ? "inference" : "training"));
  return keepUntilExit(optimize(job.module, job.example, job.options));
}

/// Lets go of the model's file, so that rewriting it cannot harm the run. Frozen weights are read from it
/// again at saving, and only then are they worth copying whatever their size.
void leaveModelFile(Job &job, const Arguments &arguments, bool saves) {
  job.module = {};
  if (!detachFromModelFiles(saves ? INT64_MAX : mib(64)) && saves)
    printLine("note: no disk has room for a copy of the frozen weights, so do not rewrite " + arguments.file +
              " during the run");
}

Json toJson(const Report &report) {
  Json result;
  addReportFields(result, report);
  result["state_resident_bytes"] = report.stateResidentBytes;
  result["state_streamed_bytes"] = report.stateStreamedBytes;
  result["state_on_host_bytes"] = report.stateOnHostBytes;
  result["used_stored_plan"] = report.usedStoredPlan;
  result["recompute_seconds"] = report.recomputeSeconds;
  if (report.peakBytes == 0)
    result["peak_bytes"] = report.arenaBytes;
  if (report.mode == "paged")
    for (const char *key : {"predicted_step_seconds", "recompute_seconds", "lower_bound_seconds", "bound_by"})
      result[key] = nullptr;
  else
    result["paged_because"] = nullptr;
  return result;
}

/// The model's report with what the command adds to it. Also writes the timeline and the page.
Json describe(const Model &model, const Json &additions, const Arguments &arguments) {
  Json result = toJson(model.report());
  result.update(additions);
  if (arguments.command == Command::Train && ownRank().value_or(0) != 0)
    return result;
  if (!arguments.report.empty()) {
    const std::string title = std::filesystem::path(arguments.file).filename().string();
    writeFile(arguments.report, model.htmlReport(title.empty() ? "demo" : title));
  }
  if (!arguments.timeline.empty() && result["mode"] == "paged")
    printLine("note: paged mode has no timeline, so " + arguments.timeline + " is not written");
  else if (!arguments.timeline.empty())
    writeFile(arguments.timeline, model.timeline());
  return result;
}

Json train(const Arguments &arguments) {
  Job job = loadJob(arguments);
  Ranks *const ranks = job.options.ranks.get();
  Checkpoints checkpoints(arguments, job.options);
  Model &model = plan(job, arguments);
  leaveModelFile(job, arguments, checkpoints.savesAnything());
  applySeed(arguments, ranks ? rankOf(*ranks) : 0); // First, so that a checkpoint's generators replace it.
  checkpoints.start(model);
  deferInterruptions(/*announce=*/ownRank().value_or(0) == 0);
  const int64_t firstStep = model.position().steps;
  Json record;
  try {
    record = trainSteps(model, job.batches, *arguments.steps, job.options, arguments, checkpoints);
  } catch (const Error &) {
    if (model.position().steps > firstStep)
      checkpoints.saveAfterFailure(model, ranks);
    throw;
  }
  Json result;
  checkpoints.saveAtEnd(model, ranks, [&] { result = describe(model, record, arguments); });
  if (result["interrupted"])
    checkpoints.explainInterruption(result);
  return result;
}

Json run(const Arguments &arguments) {
  Job job = loadJob(arguments);
  switchToEval(job.module);
  Model &model = plan(job, arguments);
  leaveModelFile(job, arguments, /*saves=*/false);
  int64_t steps = arguments.steps.value_or(std::ssize(job.batches));
  c10::impl::GenericList outputs(c10::AnyType::get());
  applySeed(arguments);
  Json record = timeSteps(model, 0, steps, arguments, [&](int64_t index) {
    c10::IValue output = model.forward(job.batches[index % job.batches.size()]);
    if (!arguments.output.empty())
      outputs.push_back(output);
    at::Tensor first = firstResult(output);
    bool isScalar = first.defined() && first.dim() == 0 && !first.is_complex();
    return isScalar ? std::optional(first.item<double>()) : std::nullopt;
  });
  if (!arguments.output.empty())
    saveValue(steps == 1 ? outputs.get(0) : outputs, arguments.output);
  return describe(model, record, arguments);
}

Json sweep(const Model &model) {
  Json points = Json::array();
  for (const SweepPoint &point : model.sweep())
    addPointFields(points.emplace_back(), point);
  return {{"sweep", points}};
}

Json optimizeOnly(const Arguments &arguments) {
  Job job = loadJob(arguments);
  std::vector<torch::jit::Module> switched;
  if (job.options.infer)
    switched = switchToEval(job.module);
  Model &model = plan(job, arguments);
  Json result = describe(model, arguments.sweep ? sweep(model) : Json::object(), arguments);
  if (!arguments.emitIr.empty())
    writeFile(arguments.emitIr, model.ir());
  if (!arguments.emitLogicalIr.empty())
    writeFile(arguments.emitLogicalIr, model.logicalIr());
  if (!arguments.output.empty()) {
    std::string stored = model.storedPlan();
    // The saved module can still be trained, so it keeps the modes that it came with.
    for (torch::jit::Module &module : switched)
      module.setattr("training", true);
    saveModel(job.module, arguments.output, stored);
  }
  return result;
}

/// `optimize` for a GPU that is only described.
Json estimate(const Arguments &arguments) {
  const Job job = loadJob(arguments);
  if (job.options.infer)
    switchToEval(job.module);
  const Sweep found = memopt::sweep(job.module, job.example, job.options, arguments.sweep ? kSweepPoints : 1);
  if (!found.fits())
    throw DoesNotFit("by an estimate for " + found.machine + ", " + found.shortage,
                     Bytes{found.minBudgetBytes});
  printLine(found.table());
  Json result;
  addSweepFields(result, found);
  for (const SweepRow &row : found.rows)
    addRowFields(result["sweep"].emplace_back(), row);
  return result;
}

Json runChunks(const Arguments &arguments) {
  if (arguments.file.empty() == arguments.sizes.empty())
    throw UsageError("chunks takes either a model or --sizes", "see mem-opt chunks --help");
  ChunkSearchOptions options;
  options.searchRangeM = arguments.searchRangeM.value_or(options.searchRangeM);
  options.searchInterval = arguments.searchInterval.value_or(options.searchInterval);
  options.minChunkSizeM = arguments.minChunkSizeM.value_or(options.minChunkSizeM);
  options.filterExlargeParams = arguments.filterExlargeParams;
  options.worldSize = arguments.worldSize.value_or(options.worldSize);
  return describeChunks(arguments.file.empty() ? searchChunks(arguments.sizes, options)
                                               : searchChunks(loadModel(arguments.file).module, options));
}

Json demo(const Arguments &arguments) {
  constexpr int64_t kSteps = 40;
  Options options = withFlags({.clip = 1}, arguments);
  DemoModel gpt = makeDemoModel(/*large=*/options.device != Backend::Cpu && at::hasCUDA());
  printLine("Training " + gpt.description);
  if (!arguments.budget) {
    Options unbounded = options;
    unbounded.planOnly = true;
    Report report = optimize(gpt.loss, gpt.parameters, gpt.batches.front(), unbounded).report();
    options.budget = std::max(report.residentBytes / 3, report.minBudgetBytes);
  }
  Model &model = keepUntilExit(optimize(gpt.loss, gpt.parameters, gpt.batches.front(), options));
  applySeed(arguments);
  Checkpoints none(arguments, options);
  Json record = trainSteps(model, gpt.batches, arguments.steps.value_or(kSteps), options, arguments, none);
  return describe(model, record, arguments);
}

Json writeMachine(const Arguments &arguments) {
  Backend device = Backend::Auto;
  chooseDevice(device, arguments);
  std::string text = arguments.machine.empty() ? describeMachine(device) : describeMachine(arguments.machine);
  if (!text.ends_with('\n'))
    text += '\n';
  if (arguments.output.empty())
    std::cout << text;
  else
    writeFile(arguments.output, text);
  return {};
}

int64_t peakHostBytes() {
  // getrusage is the second choice, because its peak starts from the size of the parent process.
  if (const Bytes peak = processPeakMemory(); peak > Bytes{})
    return peak.count;
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return int64_t{usage.ru_maxrss} * 1024;
}

} // namespace

Json runModelCommand(const Arguments &arguments) try {
  std::vector<std::string> written{arguments.output, arguments.emitIr, arguments.emitLogicalIr,
                                   arguments.timeline, arguments.report};
  std::erase(written, "");
  if (arguments.command == Command::Train && ownRank().value_or(0) != 0)
    written.clear();
  if (arguments.command == Command::Optimize && arguments.worldSize && !arguments.output.empty())
    throw UsageError("a plan for several ranks is not stored, because they make theirs together",
                     "leave out -o or --world-size");
  if (absentGpuOf(arguments)) {
    if (!written.empty())
      throw UsageError("an estimate for " + arguments.machine + " has no plan to write to " + written.front(),
                       "leave that file out, or plan on the GPU itself, without --machine");
    return estimate(arguments);
  }
  for (const std::string &path : written)
    checkWritable(path);
  if (arguments.command == Command::Machine)
    return writeMachine(arguments);
  if (arguments.command == Command::Chunks)
    return runChunks(arguments);
  if (arguments.command == Command::Trace) {
    const Job job = loadJob(arguments);
    return describeTrace(traceMemory(job.module, job.batches.front(), job.options));
  }
  Json result = arguments.command == Command::Optimize ? optimizeOnly(arguments)
                : arguments.command == Command::Train  ? train(withSavedFlags(arguments))
                : arguments.command == Command::Run    ? run(arguments)
                                                       : demo(arguments);
  result["host_bytes"] = peakHostBytes();
  printSummary(result);
  if (result["mode"] == "paged")
    std::erase(written, arguments.timeline);
  if (!arguments.checkpoint.empty())
    written.push_back("a checkpoint to " + arguments.checkpoint);
  for (const std::string &path : written)
    printLine((&path == &written.front() ? "\nWrote " : "Wrote ") + path);
  return result;
} catch (const BudgetError &error) {
  throw DoesNotFit(error.what(), Bytes{error.minimumBytes});
} catch (const c10::Error &error) {
  throw Failure(error.what_without_backtrace());
}

} // namespace memopt::tool
