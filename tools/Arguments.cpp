#include "tools/Arguments.h"

#include "runtime/optimizer/UpdateRule.h"
#include "support/AtomicFile.h"
#include "support/Cards.h"
#include "tools/Commands.h"

#include <CLI/CLI.hpp>
#include <llvm/ADT/StringExtras.h>

#include <cmath>
#include <filesystem>

namespace memopt::tool {
namespace {

const char *const kFooter =
    "SIZE is 16GiB, 16gb, 0.5G, 1e9, 40% or auto.\n"
    "Exit status: 0 done, 1 bad input or failure, 2 usage, 3 the budget is too small.";

/// A flag with one value, which `store` checks and converts. `type` stands for the value in `--help`.
CLI::Option *addValue(CLI::App &app, const std::string &flag, const std::string &type, const char *help,
                      const std::function<void(const std::string &)> &store) {
  return app.add_option_function<std::string>(flag, store, help)->type_name(type);
}

Size sizeOf(const std::string &flag, const std::string &text) {
  llvm::Expected<Size> size = parseSize(text);
  if (!size)
    throw UsageError(flag + " " + llvm::toString(size.takeError()));
  return *size;
}

CLI::Option *addSize(CLI::App &app, const std::string &flag, std::optional<Size> &into, const char *help) {
  return addValue(app, flag, "SIZE", help,
                  [flag, &into](const std::string &text) { into = sizeOf(flag, text); });
}

/// A size with no device that `auto` or a percentage could refer to.
template <typename Target>
CLI::Option *addBytes(CLI::App &app, const std::string &flag, Target &into, const char *help) {
  return addValue(app, flag, "SIZE", help, [flag, &into](const std::string &text) {
    Size size = sizeOf(flag, text);
    if (!std::holds_alternative<Bytes>(size))
      throw UsageError(flag + " cannot be '" + text + "' here", "give a number of bytes, such as 64MiB");
    into = std::get<Bytes>(size);
  });
}

void addChoice(CLI::App &app, const std::string &flag, std::string *into,
               const std::vector<std::string> &words, const char *help,
               const std::map<std::string, std::string> &aliases = {}) {
  addValue(app, flag, CLI::detail::join(words, "|"), help, [=](const std::string &text) {
    std::string word = llvm::StringRef(text).trim().lower();
    if (auto alias = aliases.find(word); alias != aliases.end())
      word = alias->second;
    if (!llvm::is_contained(words, word))
      throw UsageError(flag + " cannot be '" + text + "'", "choose one of " + CLI::detail::join(words, ", "));
    *into = word;
  });
}

struct Range {
  double least, most;
  const char *inWords;
};
constexpr Range kNotNegative{0, 1e300, "a number that is 0 or more"};
constexpr Range kAtLeastOne{1, 1e30, "a number that is 1 or more"};
constexpr Range kCount{1, 1e9, "a whole number from 1 to 1e9"};
constexpr Range kCountOrZero{0, 1e9, "a whole number from 0 to 1e9"};
constexpr Range kBeta{0, 1 - 1e-16, "two numbers from 0 to below 1, as in 0.9,0.95"};

template <typename Number> Number numberOf(const std::string &flag, llvm::StringRef text, Range range) {
  double value = 0;
  bool isNumber = !text.trim().getAsDouble(value);
  if (!isNumber || !(value >= range.least && value <= range.most) ||
      (std::is_integral_v<Number> && value != std::floor(value)))
    throw UsageError(flag + " cannot be '" + text.str() + "'", std::string("give ") + range.inWords);
  return static_cast<Number>(value);
}

template <typename Number>
CLI::Option *addNumber(CLI::App &app, const std::string &flag, std::optional<Number> &into, Range range,
                       const char *help) {
  return addValue(
      app, flag, std::is_integral_v<Number> ? "N" : "X", help,
      [flag, range, &into](const std::string &text) { into = numberOf<Number>(flag, text, range); });
}

CLI::Option *addFile(CLI::App &app, const std::string &flag, std::string &into, const char *help) {
  // An unset shell variable must not turn `--save "$OUT"` into no saving at all.
  return addValue(app, flag, "FILE", help, [flag, &into](const std::string &path) {
    if (path.empty())
      throw UsageError(flag + " is empty", "give a path");
    into = path;
  });
}

void addSeed(CLI::App &app, Arguments &a) {
  addValue(app, "--seed", "N", "Acts as torch.manual_seed just before the first step",
           [&a](const std::string &text) {
             llvm::StringRef digits = llvm::StringRef(text).trim();
             uint64_t seed = 0;
             bool negative = digits.consume_front("-");
             if (digits.getAsInteger(10, seed))
               throw UsageError("--seed cannot be '" + text + "'", "give a whole number");
             a.seed = negative ? -seed : seed; // As torch.manual_seed wraps it.
           });
}

void addDevice(CLI::App &app, Arguments &a) {
  addChoice(app, "--device", &a.device, {"auto", "cuda", "cpu"}, "Default: cuda if there is a GPU",
            {{"gpu", "cuda"}, {"cuda:0", "cuda"}});
}

void addJson(CLI::App &app, Arguments &a) {
  app.add_flag("--json", a.json, "Print one JSON object on stdout");
}

void addSolverFlags(CLI::App &app, Arguments &a) {
  addChoice(app, "--solver", &a.solver, {"async", "sync"}, "Whether copies overlap compute (default: async)",
            {{"asyn", "async"}, {"syn", "sync"}});
  addChoice(app, "--recompute", &a.recompute, {"auto", "always", "never"},
            "Whether activations are recomputed (default: auto)");
}

void addUpdateFlags(CLI::App &app, Arguments &a) {
  addNumber(app, "--accumulate", a.accumulate, kCount, "Batches per update (default: 1)");
  addNumber(app, "--clip", a.clip, kNotNegative, "The largest global gradient norm (default: 0, for none)");
}

void addPlanFlags(CLI::App &app, Arguments &a) {
  addSize(app, "--budget", a.budget, "The device memory that may be used");
  addSize(app, "--host-budget", a.hostBudget, "The host memory that may be used (default: what is free)");
  addDevice(app, a);
  addChoice(app, "--amp", &a.amp, {"auto", "bf16", "fp16", "off"},
            "Default: bf16 on cuda (fp16 below Ampere), off on cpu",
            {{"bfloat16", "bf16"}, {"float16", "fp16"}, {"fp32", "off"}});
  addSolverFlags(app, a);
  addChoice(app, "--mode", &a.mode, {"auto", "planned", "paged"},
            "Default: planned, unless the steps depend on values");
  app.add_flag("--exact", a.exact, "Make no rewrite that changes rounding");
  addChoice(app, "--attention", &a.attention, {"auto", "flash", "efficient", "cudnn", "math"},
            "The only attention kernel to use (default: PyTorch's choice)");
  app.add_flag("--deterministic", a.deterministic, "Use only PyTorch's deterministic algorithms");
  app.add_flag("--cudnn-benchmark", a.cudnnBenchmark, "Let cuDNN time its convolution algorithms");
  app.add_flag("--no-cuda-graphs", a.noCudaGraphs, "Launch each kernel by itself");
  addFile(app, "--machine", a.machine, "Plan with the rates that `mem-opt machine` wrote, or a card's")
      ->type_name("FILE|CARD");
  addFile(app, "--timeline", a.timeline, "Write a step's timeline, for ui.perfetto.dev");
  addFile(app, "--report", a.report, "Write an HTML page that explains the plan");
  addJson(app, a);
}

void addTrainingFlags(CLI::App &app, Arguments &a) {
  addChoice(app, "--optimizer", &a.optimizer, optimizerNames(), "Default: adamw");
  addChoice(app, "--optimizer-state", &a.optimizerState, {"full", "8bit"},
            "The precision of the optimizer's state (default: full)", {{"8-bit", "8bit"}});
  addNumber(app, "--lr", a.learningRate, kNotNegative, "The learning rate (default: 1e-3)");
  addNumber(app, "--weight-decay", a.weightDecay, kNotNegative, "Default: 0.01 for adamw, otherwise 0");
  addNumber(app, "--momentum", a.momentum, kNotNegative, "For sgd (default: 0)");
  addValue(app, "--betas", "X,X", "For adamw and adam (default: 0.9,0.999)", [&a](const std::string &text) {
    auto [first, second] = llvm::StringRef(text).split(',');
    a.betas = {numberOf<double>("--betas", first, kBeta), numberOf<double>("--betas", second, kBeta)};
  });
  addNumber(app, "--eps", a.epsilon, kNotNegative, "For adamw and adam (default: 1e-8)");
  addUpdateFlags(app, a);
  addNumber(app, "--loss-scale", a.lossScale, kAtLeastOne, "The first loss scale for fp16 (default: 65536)");
}

void addRepeatable(CLI::App &app, const std::string &flag, const char *type, const char *help,
                   const std::function<void(const std::string &)> &store) {
  auto storeAll = [flag, store](const std::vector<std::string> &texts) {
    for (const std::string &text : texts) {
      if (text.empty() || text.starts_with('='))
        throw UsageError(flag + " has an empty pattern", "give part of a parameter's name, such as bias");
      store(text);
    }
  };
  app.add_option_function<std::vector<std::string>>(flag, storeAll, help)
      ->type_name(type)
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void addShardingFlags(CLI::App &app, Arguments &a, const char *worldSizeHelp) {
  constexpr Range kShare{0, 1, "a share from 0 to 1, or auto"};
  addNumber(app, "--world-size", a.worldSize, {1, 4096, "a whole number from 1 to 4096"}, worldSizeHelp);
  addChoice(app, "--reduce", &a.reduce, {"fp32", "amp"},
            "The type that ranks sum gradients in (default: fp32)");
  const auto addShare = [&](const std::string &flag, std::optional<double> &into, const char *help) {
    addValue(app, flag, "X|auto", help, [flag, kShare, &into](const std::string &text) {
      const bool isAuto = llvm::StringRef(text).trim().lower() == "auto";
      into = isAuto ? std::nullopt : std::optional(numberOf<double>(flag, text, kShare));
    });
  };
  addShare("--shard-param-frac", a.shardParameters, "The share of the weights gathered again for backward");
  addShare("--offload-param-frac", a.offloadParameters, "The share of the weights kept on the host");
  addShare("--offload-optim-frac", a.offloadOptimizer, "The share of the optimizer's state kept on the host");
}

void addModelFlags(CLI::App &app, Arguments &a) {
  addFile(app, "MODEL", a.file, "A TorchScript module, plain or planned, or a .pt2 archive")->required();
  addFile(app, "--inputs", a.inputs, "A batch or a list of them from torch.save, or a safetensors file")
      ->required();
  addFile(app, "--weights", a.weights, "Take the weights from a safetensors file, or a folder of them");
  addPlanFlags(app, a);
  addChoice(app, "--quantize", &a.quantize, {"none", "nf4", "int8", "fp8"},
            "Store frozen matrices in 4 or 8 bits (default: none)");
  addRepeatable(app, "--unquantized", "PATTERN", "Leave these parameters as they are",
                [&a](const std::string &pattern) { a.unquantized.push_back(pattern); });
  addFile(app, "--offload-dir", a.offloadDir, "Keep here the state that exceeds the host budget")
      ->type_name("DIR");
  addChoice(app, "--loss", &a.loss, {"cross_entropy", "causal_lm", "mse", "l1", "bce_with_logits", "nll"},
            "A criterion on the first result; a batch's last tensor is the target");
}

CLI::App &addCommand(CLI::App &app, Arguments &a, Command command, const char *name, const char *help) {
  return *app.add_subcommand(name, help)->callback([&a, command] { a.command = command; });
}

void addTrainCommand(CLI::App &app, Arguments &a) {
  CLI::App &train = addCommand(app, a, Command::Train, "train", "Train a model within a budget");
  addModelFlags(train, a);
  addNumber(train, "--steps", a.steps, kCount,
            "Updates to make, counting those of --resume (required without it)");
  addFile(train, "--save", a.output, "Save the trained model as a plain TorchScript module");
  addSeed(train, a);
  addTrainingFlags(train, a);
  addRepeatable(train, "--no-decay", "PATTERN",
                "No weight decay for these parameters; 1d is all of fewer than two dimensions",
                [&a](const std::string &pattern) { a.noDecay.push_back(pattern); });
  auto storeFactor = [&a](const std::string &text) {
    constexpr Range kFactor{0, 1e300, "a pattern and a factor, as in head=10"};
    auto [pattern, factor] = llvm::StringRef(text).rsplit('=');
    a.learningRateFactors.emplace_back(pattern.str(), numberOf<double>("--lr-factor", factor, kFactor));
  };
  addRepeatable(train, "--lr-factor", "PATTERN=X", "Multiply the learning rate of these parameters",
                storeFactor);
  addNumber(train, "--warmup", a.warmup, kCountOrZero, "Updates over which the learning rate rises from 0");
  addChoice(train, "--schedule", &a.schedule, {"constant", "linear", "cosine"},
            "How it then falls to 0 at --steps (default: constant)");
  addFile(train, "--checkpoint", a.checkpoint,
          "Save a checkpoint here at the end, and on SIGINT, SIGTERM or SIGHUP")
      ->type_name("DIR");
  addNumber(train, "--checkpoint-every", a.checkpointEvery, kCount, "Also save one after every N updates");
  addFile(train, "--resume", a.resume, "Go on from the checkpoint in this folder, with its flags as defaults")
      ->type_name("DIR");
  addShardingFlags(train, a, "Start this many ranks here, and shard the state over them");
  addChoice(train, "--loss-over", &a.lossOver, {"rows", "labels", "next_tokens"},
            "For ranks: what the model's own loss is the mean of");
  addNumber(train, "--timeout", a.timeout, kCount, "Seconds to wait for another rank (default: 600)");
}

void addMemoryCommands(CLI::App &app, Arguments &a) {
  CLI::App &trace = addCommand(app, a, Command::Trace, "trace", "Show where a training step's memory goes");
  addModelFlags(trace, a);
  for (const char *flag : {"--solver", "--mode", "--no-cuda-graphs", "--timeline", "--report"})
    trace.remove_option(trace.get_option(flag));
  trace.get_option("--recompute")->description("With always, trace the plan for --budget (default: never)");

  CLI::App &chunks =
      addCommand(app, a, Command::Chunks, "chunks", "Search for a chunk size as ColossalAI does");
  addFile(chunks, "MODEL", a.file, "A TorchScript module or a .pt2 archive");
  auto storeSizes = [&a](const std::string &text) {
    llvm::SmallVector<llvm::StringRef> words;
    llvm::StringRef(text).split(words, ',');
    a.sizes.clear();
    for (llvm::StringRef word : words)
      a.sizes.push_back(numberOf<int64_t>("--sizes", word, {0, 1e15, "element counts, as in 4096,64,64"}));
  };
  addValue(chunks, "--sizes", "N,N,...", "The parameters' element counts, for no model", storeSizes);
  constexpr Range kMillions{0, 1e9, "a number from 0 to 1e9"};
  addNumber(chunks, "--search-range-m", a.searchRangeM, kMillions, "In 2^20 elements (default: 32)");
  addNumber(chunks, "--search-interval", a.searchInterval, kCount, "In elements (default: 1024)");
  addNumber(chunks, "--min-chunk-size-m", a.minChunkSizeM, kMillions, "In 2^20 elements (default: 32)");
  chunks.add_flag("--filter-exlarge-params,!--no-filter-exlarge-params", a.filterExlargeParams,
                  "Leave outsized parameters out of the search (default: on)");
  addNumber(chunks, "--world-size", a.worldSize, kCount, "The size is a multiple of this (default: 1)");
  addJson(chunks, a);
}

void addCommands(CLI::App &app, Arguments &a) {
  CLI::App &demo = addCommand(app, a, Command::Demo, "demo", "Train a small GPT-2 in a third of its memory");
  addPlanFlags(demo, a);
  addNumber(demo, "--steps", a.steps, kCount, "Updates to make");
  addSeed(demo, a);

  CLI::App &optimize = addCommand(app, a, Command::Optimize, "optimize", "Plan a model without running it");
  addModelFlags(optimize, a);
  addFile(optimize, "-o,--output", a.output, "Save the module with its plan");
  addFile(optimize, "--emit-ir", a.emitIr, "Write the plan as .mir text");
  addFile(optimize, "--emit-logical-ir", a.emitLogicalIr, "Write the graph that the solver starts from");
  optimize.add_flag("--infer", a.infer, "Plan the forward pass alone, for `run`");
  optimize.add_flag("--sweep", a.sweep, "Predict the step time across budgets, here or on --machine CARD");
  addTrainingFlags(optimize, a);
  addShardingFlags(optimize, a, "Plan for one of this many ranks, without starting them");

  addTrainCommand(app, a);

  CLI::App &run = addCommand(app, a, Command::Run, "run", "Run a model's forward pass within a budget");
  addModelFlags(run, a);
  addNumber(run, "--steps", a.steps, kCount, "Runs to make (default: one for each batch)");
  addFile(run, "-o,--output", a.output, "Save the result, or the list of them, for torch.load");
  addSeed(run, a);

  addMemoryCommands(app, a);

  CLI::App &pack =
      addCommand(app, a, Command::Pack, "pack", "Place buffers with known lifetimes in an arena");
  addFile(pack, "BUFFERS", a.file, "CSV with the columns id, lower, upper and size")->required();
  addBytes(pack, "--capacity", a.capacity, "The size of the arena")->required();
  addFile(pack, "-o,--output", a.output, "Write the rows with an offset column here (default: stdout)");
  addJson(pack, a);

  CLI::App &machine = addCommand(app, a, Command::Machine, "machine", "Print this machine's measured rates");
  addFile(machine, "CARD", a.machine, "Print a card's estimated rates instead")->type_name("");
  machine.footer("The cards are " + llvm::join(cardNames(), ", ") + ".");
  addDevice(machine, a);
  addFile(machine, "-o,--output", a.output, "Write them here, for --machine");
}

void addPassFlags(CLI::App &app, Arguments &a) {
  a.command = Command::Passes;
  app.footer(listPasses());
  addFile(app, "GRAPH", a.file, "A graph as .mir text, or - for stdin")->required();
  app.add_option("--passes", a.passes, "The passes to run, in order")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("A,B,C");
  addBytes(app, "--budget", a.budget, "The device memory that a plan may use");
  addSolverFlags(app, a);
  addUpdateFlags(app, a);
  addBytes(app, "--chunk-size", a.chunkSize, "The size of a chunk of parameters");
}

/// `mem-opt FILE.mir` has no command word, so it is told apart by what it names.
bool namesGraph(llvm::ArrayRef<std::string> words, CLI::App &commands) {
  auto isFirstWord = [&](const CLI::App *command) { return command->check_name(words.front()); };
  return !words.empty() && commands.get_subcommands(isFirstWord).empty() &&
         llvm::any_of(words, [](const std::string &word) {
           return word.ends_with(".mir") || word.starts_with("--passes") || word == "-";
         });
}

/// The shell splits an unquoted `--budget 16 GiB` in two.
void rejoinUnits(std::vector<std::string> &words) {
  for (size_t i = 0; i + 2 < words.size(); ++i) {
    bool takesSize = words[i].ends_with("-budget") || words[i] == "--capacity" || words[i] == "--chunk-size";
    if (takesSize && !llvm::errorToBool(parseSize(words[i + 1] + words[i + 2]).takeError()) &&
        llvm::none_of(words[i + 2], llvm::isDigit)) {
      words[i + 1] += words[i + 2];
      words.erase(words.begin() + static_cast<std::ptrdiff_t>(i) + 2);
    }
  }
}

/// Names the likeliest mistake. CLI11 reports a missing flag first, even when a misspelt one caused that.
UsageError explain(const CLI::ParseError &error, CLI::App &app) {
  std::vector<CLI::App *> chosen = app.get_subcommands();
  std::string help = "see mem-opt " + (chosen.empty() ? "" : chosen.front()->get_name() + " ") + "--help";
  std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
  if (unknown.empty())
    return {error.what(), help};
  const std::string &word = unknown.front();
  if (word.starts_with('-'))
    return {"unknown option " + word, help};
  bool wantsCommand = chosen.empty() && app.get_require_subcommand_min() > 0;
  return {(wantsCommand ? "unknown command '" : "unexpected argument '") + word + "'", help};
}

/// The canonical path of a file, whether or not the file exists yet.
std::filesystem::path placeOf(const std::string &path) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::path place = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error)
    return path; // Opening it will say what is wrong.
  return place.has_filename() ? place : place.parent_path();
}

/// Throws `UsageError` if a file to write is also read or written under another flag.
void refuseSharedDestinations(const Arguments &arguments) {
  std::map<std::filesystem::path, std::string> flagOf;
  const auto reads = [&](const char *flag, const std::string &path) {
    if (!path.empty())
      flagOf.emplace(placeOf(path), flag);
  };
  const auto writes = [&](const char *flag, const std::string &path) {
    if (path.empty() || isStream(path))
      return;
    if (const auto [other, isNew] = flagOf.emplace(placeOf(path), flag); !isNew)
      throw UsageError(other->second + " and " + flag + " both name " + path,
                       std::string("give ") + flag + " another path");
  };

  reads("--inputs", arguments.inputs);
  if (arguments.command != Command::Machine)
    reads("--machine", arguments.machine);
  reads("--weights", arguments.weights);
  std::error_code noFolder;
  for (const auto &entry : std::filesystem::directory_iterator(arguments.weights, noFolder))
    if (llvm::StringRef(entry.path().filename().string()).contains(".safetensors"))
      reads("--weights", entry.path());
  // Only `run` writes something that cannot take the place of the file that it started from.
  if (arguments.command == Command::Run)
    reads("MODEL", arguments.file);
  writes(arguments.command == Command::Train ? "--save" : "-o", arguments.output);
  reads("MODEL", arguments.file);
  writes("--checkpoint", arguments.checkpoint);
  writes("--emit-ir", arguments.emitIr);
  writes("--emit-logical-ir", arguments.emitLogicalIr);
  writes("--timeline", arguments.timeline);
  writes("--report", arguments.report);
}

} // namespace

std::optional<Arguments> parseArguments(std::vector<std::string> words) {
  Arguments arguments{.words = words};
  CLI::App commands("Trains or runs a PyTorch model inside a budget of device memory.", "mem-opt");
  CLI::App graph("Runs compiler passes on a graph and prints the result.", "mem-opt");
  for (CLI::App *app : {&commands, &graph}) {
    app->option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
    app->get_formatter()->column_width(34);
    app->footer(kFooter);
  }
  commands.set_version_flag("--version", "mem-opt " MEMOPT_VERSION);
  commands.require_subcommand(1);
  addCommands(commands, arguments);
  commands.footer(std::string("mem-opt FILE.mir --passes=a,b,c runs compiler passes on a graph.\n") +
                  kFooter);

  if (words.empty())
    throw UsageError("no command was given", "try mem-opt demo, or see mem-opt --help");
  CLI::App &app = namesGraph(words, commands) ? graph : commands;
  if (&app == &graph)
    addPassFlags(graph, arguments);
  rejoinUnits(words);
  try {
    app.parse(std::vector(words.rbegin(), words.rend())); // CLI11 takes words from the back.
  } catch (const CLI::Success &request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError &error) {
    throw explain(error, app);
  }
  if (arguments.command == Command::Train && !arguments.steps && arguments.resume.empty())
    throw UsageError("--steps is required", "see mem-opt train --help");
  refuseSharedDestinations(arguments);
  return arguments;
}

} // namespace memopt::tool
