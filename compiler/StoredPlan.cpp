#include "compiler/StoredPlan.h"

#include "ir/text/Text.h"
#include "ir/verify/Verifier.h"
#include "runtime/optimizer/UpdateRule.h"
#include "support/Failure.h"
#include "support/PageTables.h"

#include "support/DiskCache.h"
#include "support/MachineFile.h"
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>
#include <nlohmann/json.hpp>
#include <torch/version.h>

namespace memopt {

NLOHMANN_JSON_SERIALIZE_ENUM(Backend,
                             {{Backend::Auto, "auto"}, {Backend::Cuda, "cuda"}, {Backend::Cpu, "cpu"}})
NLOHMANN_JSON_SERIALIZE_ENUM(
    Amp, {{Amp::Auto, "auto"}, {Amp::Off, "off"}, {Amp::Bf16, "bf16"}, {Amp::Fp16, "fp16"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Solver, {{Solver::Async, "async"}, {Solver::Sync, "sync"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Recompute, {{Recompute::Auto, "auto"},
                                         {Recompute::Always, "always"},
                                         {Recompute::Never, "never"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Mode, {{Mode::Auto, "auto"}, {Mode::Planned, "planned"}, {Mode::Paged, "paged"}})
NLOHMANN_JSON_SERIALIZE_ENUM(OptimizerState,
                             {{OptimizerState::Full, "full"}, {OptimizerState::EightBit, "8bit"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Quantization, {{Quantization::None, "none"},
                                            {Quantization::Nf4, "nf4"},
                                            {Quantization::Int8, "int8"},
                                            {Quantization::Fp8, "fp8"}})

namespace compiler {
namespace {

using Json = nlohmann::json;

constexpr int kFormatVersion = 1, kVersionWithEncodings = 2;

/// Raise it when the solver finds better plans, so that those on disk are searched for again.
constexpr int kSolverVersion = 3;

std::string checksum(llvm::StringRef text) { return llvm::utohexstr(llvm::xxHash64(text)); }

/// The options that decide how a given graph is planned. The others change the graph itself.
Json solverOptions(const Options &options) {
  return {{"budget", options.budget.value_or(0)},
          {"device", options.device},
          {"solver", options.solver},
          {"recompute", options.recompute},
          {"accumulate", options.accumulate}};
}

/// Kernels read these from memory, so they can change without a new plan.
Json optimizerOptions(const Options &options) {
  Json stored{{"kind", updateRule(options.optimizer).name},
              {"learning_rate", options.learningRate},
              {"beta1", options.beta1},
              {"beta2", options.beta2},
              {"epsilon", options.epsilon},
              {"momentum", options.momentum},
              {"loss_scale", options.lossScale},
              {"loss_scale_growth_interval", options.lossScaleGrowthInterval}};
  // One optimizer's default must not pass to another that replaces it later.
  if (options.weightDecay && *options.weightDecay != updateRule(options.optimizer).defaultWeightDecay)
    stored["weight_decay"] = *options.weightDecay;
  return stored;
}

void readOptimizerOptions(const Json &stored, Options &options) {
  options.optimizer = optimizerNamed(stored.at("kind"));
  stored.at("learning_rate").get_to(options.learningRate);
  stored.at("beta1").get_to(options.beta1);
  stored.at("beta2").get_to(options.beta2);
  stored.at("epsilon").get_to(options.epsilon);
  stored.at("momentum").get_to(options.momentum);
  stored.at("loss_scale").get_to(options.lossScale);
  stored.at("loss_scale_growth_interval").get_to(options.lossScaleGrowthInterval);
  if (stored.contains("weight_decay"))
    options.weightDecay = stored.at("weight_decay").get<double>();
}

/// Undoes planning and compares. The verifier has tied each replay to its original, but cannot know whether
/// the originals are the model's.
bool isPlanOf(ir::Graph planned, ir::Graph logical, bool hasOtherResidents = false) {
  const auto count = static_cast<ir::BufferId>(logical.buffers.size());
  if (std::ssize(planned.buffers) < count)
    return false;
  for (const ir::Buffer &added : llvm::drop_begin(planned.buffers, count))
    if (added.resident ? !hasOtherResidents : !added.name.empty())
      return false;
  std::erase_if(planned.nodes,
                [](const ir::Node &node) { return node.kind != ir::NodeKind::Call || node.replays; });
  for (ir::Node &node : planned.nodes) {
    node.lane = Lane::Compute;
    node.deferred = false;
    for (ir::Operand &operand : node.operands) {
      operand.buffer = planned.buffers[operand.buffer].copyOf.value_or(operand.buffer);
      if (operand.buffer >= count)
        return false;
    }
  }
  planned.buffers.resize(count);
  for (ir::Buffer &buffer : planned.buffers)
    buffer.resident.reset();
  planned.budget = logical.budget;
  for (ir::Graph *graph : {&planned, &logical})
    std::ranges::sort(graph->nodes, {}, &ir::Node::id);
  return fingerprint(std::move(planned)) == fingerprint(std::move(logical));
}

/// All that the solver's answer depends on, but for the calls' times and the host budget.
std::string keyOfSearch(const ir::Graph &logical, const passes::PlanRequest &request) {
  const passes::Constraints &fixed = request.constraints;
  Json key{kSolverVersion,
           fingerprint(logical),
           request.budget.count,
           pageTablesFor(request.pinnedBefore).count,
           toJsonText({request.machine}),
           request.overlap,
           request.recomputation,
           request.accumulate,
           fixed.reshardedShare.value_or(-1),
           fixed.offloadedWeightsShare.value_or(-1),
           fixed.offloadedStateShare.value_or(-1),
           fixed.collectiveOrder.value_or(std::vector<int32_t>{}),
           fixed.deferredUpdates.value_or(std::vector<ir::NodeId>{-1}),
           request.residents.has_value()};
  for (const ir::Buffer &resident : request.residents.value_or(std::vector<ir::Buffer>{}))
    key.push_back({resident.role, resident.name, resident.resident->count, resident.size.count});
  for (const auto &[name, saving] : request.savings)
    key.push_back({name, saving.count});
  for (const auto &[name, offset] : request.residents ? request.carryOffsets : ir::CarryOffsets{})
    key.push_back({offset.count, name});
  return key.dump();
}

template <class Read> auto readHeader(const std::string &text, Read &&read) {
  const char *hint = "run `mem-opt optimize` on the module again";
  try {
    const Json header = Json::parse(llvm::StringRef(text).split('\n').first.take_front(1 << 20).str());
    if (header.at("version") != kFormatVersion && header.at("version") != kVersionWithEncodings)
      throw Failure("the stored plan is from a newer version of mem-opt", hint);
    return read(header);
  } catch (const Json::exception &) {
    throw Failure("the stored plan is damaged", hint);
  }
}

Bytes hostNeedOf(const ir::Graph &planned, const passes::PlanRequest &request) {
  const passes::Summary summary = passes::summarize(planned, request);
  return summary.host + summary.staging;
}

} // namespace

std::string fingerprint(ir::Graph logical) {
  for (ir::Node &node : logical.nodes)
    node.time = {};
  return checksum(ir::print(logical));
}

std::string storePlan(const ir::Graph &logical, const ir::Graph &planned, const Options &options,
                      passes::TileCounts tiles) {
  const std::string body = ir::print(planned);
  Json header{{"version", kFormatVersion},
              {"torch", TORCH_VERSION},
              {"graph", fingerprint(logical)},
              {"tiles", tiles.first},
              {"later_tiles", tiles.later},
              {"split_attention", tiles.attention},
              {"split_experts", tiles.experts},
              {"checksum", checksum(body)},
              {"planning", solverOptions(options)},
              {"amp", options.amp},
              {"infer", options.infer},
              {"exact", options.exact},
              {"clip", options.clip},
              {"mode", options.mode},
              {"optimizer", optimizerOptions(options)}};
  // An older release would run the model without these, and so with other results.
  if (options.optimizerState != OptimizerState::Full || options.quantize != Quantization::None)
    header.update({{"version", kVersionWithEncodings},
                   {"optimizer_state", options.optimizerState},
                   {"quantize", options.quantize},
                   {"unquantized", options.unquantized}});
  return header.dump() + "\n" + body;
}

passes::TileCounts tilesOfPlan(const std::string &text) {
  try {
    return readHeader(text, [](const Json &header) {
      return passes::TileCounts{header.value("tiles", 1), header.value("later_tiles", 1),
                                header.value("split_attention", false), header.value("split_experts", false)};
    });
  } catch (const Failure &) {
    return {}; // `restorePlan` says what is wrong.
  }
}

Options optionsOfPlan(const std::string &text) {
  return readHeader(text, [](const Json &header) {
    const Json &planning = header.at("planning");
    Options options{.budget = planning.at("budget").get<int64_t>(),
                    .device = planning.at("device"),
                    .amp = header.at("amp"),
                    .solver = planning.at("solver"),
                    .recompute = planning.at("recompute"),
                    .mode = header.at("mode"),
                    .infer = header.at("infer"),
                    .exact = header.at("exact"),
                    .clip = header.at("clip"),
                    .accumulate = planning.at("accumulate")};
    readOptimizerOptions(header.at("optimizer"), options);
    options.optimizerState = header.value("optimizer_state", options.optimizerState);
    options.quantize = header.value("quantize", options.quantize);
    options.unquantized = header.value("unquantized", options.unquantized);
    return options;
  });
}

ir::Graph restorePlan(const std::string &text, const ir::Graph &logical, const Options &options) {
  const llvm::StringRef body = llvm::StringRef(text).split('\n').second;
  readHeader(text, [&](const Json &header) {
    if (header.at("checksum") != checksum(body))
      throw Failure("the stored plan is damaged");
    if (header.at("torch") != TORCH_VERSION)
      throw Failure("the stored plan is for another version of PyTorch");
    if (header.at("infer") != options.infer)
      throw Failure(options.infer ? "the module was planned for training, not inference"
                                  : "the module was planned for inference, not training");
    if (header.at("planning") != solverOptions(options))
      throw Failure("the stored plan is for another budget, device or solver setting");
    if (header.at("graph") != fingerprint(logical))
      throw Failure("the stored plan is for other inputs, another GPU or other training options");
  });
  llvm::Expected<ir::Graph> planned = ir::parse(body, "plan");
  llvm::Error error = planned ? ir::verify(*planned, ir::Stage::Planned) : planned.takeError();
  if (error)
    throw Failure("the stored plan is not valid: " + llvm::toString(std::move(error)));
  if (!isPlanOf(*planned, logical))
    throw Failure("the stored plan makes other calls than the model does");
  if (planned->budget > Bytes{*options.budget})
    throw Failure("the stored plan exceeds the budget");
  return std::move(*planned);
}

std::optional<ir::Graph> findKeptPlan(const ir::Graph &logical, const passes::PlanRequest &request) {
  const std::optional<std::string> text = readCached("plans", keyOfSearch(logical, request));
  if (!text)
    return std::nullopt;
  llvm::Expected<ir::Graph> planned = ir::parse(*text, "plan");
  if (llvm::errorToBool(planned ? ir::verify(*planned, ir::Stage::Planned) : planned.takeError()) ||
      planned->budget > request.budget || !isPlanOf(*planned, logical, request.residents.has_value()) ||
      (request.hostBudget && hostNeedOf(*planned, request) > *request.hostBudget))
    return std::nullopt;
  return std::move(*planned);
}

void keepPlan(const ir::Graph &logical, const passes::PlanRequest &request, const ir::Graph &planned) {
  // One that the host budget may have shaped would slow down a run with more host memory.
  if (!request.hostBudget || hostNeedOf(planned, request) * 5 < *request.hostBudget * 4)
    writeCached("plans", keyOfSearch(logical, request), ir::print(planned));
}

} // namespace compiler
} // namespace memopt
