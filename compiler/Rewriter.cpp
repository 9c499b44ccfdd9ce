#include "compiler/Rewriter.h"

#include "compiler/Measure.h"
#include "ir/Editing.h"
#include "ir/ops/Attention.h"
#include "passes/Pipeline.h"
#include "passes/planning/Fit.h"
#include "passes/tiling/SplitAttention.h"
#include "support/Failure.h"
#include "support/Ranges.h"
#include "support/Resources.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/SaveAndRestore.h>

namespace memopt::compiler {
namespace {

/// Tiling changes rounding, so a smaller intermediate is tiled only where it must be. Results then do not
/// depend on measured times.
constexpr Bytes kWorthPricing{mib(64)};

/// The candidates' widest tiles take at most these parts of the budget.
constexpr int kTilesPerBudget[] = {12, 48};

/// One more candidate cuts the later chains' calls to this part of it, which leaves room to overlap their
/// copies.
constexpr int kLaterCallsPerBudget = 4;

/// Frozen stacks of experts are compressed only if they move whole. Cutting them is worth pricing if one
/// takes more than this part of the budget.
constexpr int kStacksPerBudget = 8;

/// Up to this many calls, all variants take little time to make.
constexpr size_t kShortGraph = 1024;

const Variant &smaller(const Variant &coarse, const Variant &fine) {
  return fine.footprint.minimum < coarse.footprint.minimum ? fine : coarse;
}

/// Until they are chunked, tensors that overlap are separate buffers. A rewrite that moves or merges reads
/// would not see that a write to one changes the other.
bool writesSharedMemory(const ir::Graph &graph, const runtime::Store &store) {
  return llvm::any_of(graph.nodes, [&](const ir::Node &call) {
    return llvm::any_of(call.operands, [&](const ir::Operand &view) {
      const ir::Buffer &buffer = graph.buffers[view.buffer];
      return view.changes() && buffer.role == ir::Role::Parameter &&
             store.tensor(buffer.role, buffer.name).sharesMemory();
    });
  });
}

void requireSound(llvm::Error error) {
  if (error)
    throw Failure("the captured step is inconsistent: " + llvm::toString(std::move(error)),
                  "this is a fault in mem-opt; please report it");
}

} // namespace

Rewriter::Rewriter(frontend::Captured captured, const Context &context)
    : context(context), passContext{.budget = context.store.pool.budget(),
                                    .request = {.machine = context.machine,
                                                .checkInterrupt = context.options.checkInterrupt},
                                    .update = context.kind.update,
                                    .verifiesEachPass = runtime::isUnderStress(),
                                    .onGpu = context.profiler.where().is_cuda() || context.profiler.absentGpu,
                                    .layout = &context.store.layout(),
                                    .measure = [this](ir::Graph &graph) { return measure(graph); }},
      whole{std::move(captured.graph)} {
  ir::Graph &cleaned = whole.graph;
  if (context.options.exact)
    passContext.forbidden |= passes::Pass::kChangesRounding;
  if (writesSharedMemory(cleaned, context.store))
    passContext.forbidden |= passes::Pass::kMovesReads;
  // A model that counts its steps would get new constants in every step. A recording would have to compute
  // them on the host for each new shape, while the device waits.
  const bool folds = captured.assignments.empty() && captured.forwardKey.empty();
  for (const auto &constant : llvm::enumerate(captured.constants))
    origins[constant.value().name].push_back({false, static_cast<int64_t>(constant.index())});
  passes::PassContext simplifying = passContext;
  simplifying.evaluate = [&](const ir::Graph &graph, llvm::ArrayRef<ir::BufferId> ids) {
    std::map<ir::BufferId, std::string> names;
    if (!folds || ids.empty())
      return names;
    names = foldInto(captured.constants, graph, ids);
    const std::vector<ir::Users> users = ir::findUsers(graph);
    for (const auto &[id, name] : names)
      origins[name].push_back({true, graph.nodes[users[id].writers.front()].id});
    return names;
  };
  requireSound(passes::runGroup(passes::Pass::Group::Simplify, cleaned, simplifying));
  matchConstants(cleaned, captured.constants);
  constants = addConstants(context.store, captured.constants);
}

Bytes Rewriter::Round::widest() const { return largestOf(chains, &passes::RowChain::widest); }

Rewriter::Stage *Rewriter::splitStage() {
  if (!split) {
    split = {whole.graph};
    split->cutsAttention =
        passContext.forbidden == 0 && passes::splitAttention(split->graph) && measure(split->graph);
  }
  return split->cutsAttention ? &*split : nullptr;
}

const Rewriter::Round &Rewriter::firstRound(Stage &stage) const {
  if (!stage.first) {
    Round &first = stage.first.emplace();
    if (passContext.forbidden == 0) // Either caveat rules tiling out.
      first.chains = passes::findRowChains(stage.graph);
    first.counts = passes::tileCounts(stage.graph, first.chains, {}, stage.cutsAttention);
  }
  return *stage.first;
}

const Rewriter::Round &Rewriter::laterRounds(Stage &stage) const {
  if (!stage.later) {
    const std::vector<passes::RowChain> &first = firstRound(stage).chains;
    Round &later = stage.later.emplace();
    if (passContext.forbidden == 0)
      later.chains = passes::findLaterChains(stage.graph, first);
    later.counts = passes::tileCounts(stage.graph, later.chains, first, stage.cutsAttention);
  }
  return *stage.later;
}

/// It spares most steps the search for later chains.
Bytes Rewriter::largestCallBesideFirstRound(Stage &stage) const {
  const ir::Graph &graph = stage.graph;
  std::vector<bool> isTaken(graph.nodes.size());
  for (const passes::RowChain &chain : firstRound(stage).chains)
    for (const auto &[position, form] : chain.calls)
      isTaken[position] = true;
  Bytes largest;
  for (size_t position = 0; position < graph.nodes.size(); ++position)
    if (!isTaken[position])
      largest = std::max(largest, ir::roomOf(graph, graph.nodes[position]));
  return largest;
}

Bytes Rewriter::largestStack(bool ifTrained) const {
  const ir::ChunkLayout &layout = context.store.layout();
  if (passContext.forbidden != 0 || layout.isSharded())
    return {};
  return largestOf(layout.chunks, [&](const ir::Chunk &chunk) {
    const bool isStack = chunk.members.size() == 1 && chunk.members.front().partElements > 0;
    return isStack && (chunk.format || !ifTrained) ? chunk.size : Bytes{};
  });
}

bool Rewriter::measure(ir::Graph &graph) const {
  return measureCalls(graph, context.profiler, context.options.notice);
}

std::optional<ir::Graph> Rewriter::lower(passes::TileCounts tiles) {
  ir::Graph graph = whole.graph;
  passContext.tiles = tiles;
  requireSound(passes::runGroup(passes::Pass::Group::Lower, graph, passContext));
  if (passContext.tiles != tiles)
    return std::nullopt;
  // Calls that were removed must leave no trace, or a stored plan would not fit a model that never made them.
  graph.nextId = 0;
  for (ir::Node &node : graph.nodes)
    node.id = graph.nextId++;
  requireSound(ir::verify(graph, ir::Stage::Logical, passContext.fileName));
  return graph;
}

const Variant &Rewriter::variant(passes::TileCounts tiles) {
  tiles.attention = tiles.attention && splitStage();
  tiles.experts = tiles.experts && largestStack() > Bytes{};
  Stage &stage = tiles.attention ? *split : whole;
  if (tiles.first != 1 && !llvm::is_contained(firstRound(stage).counts, tiles.first))
    tiles.first = 1;
  if (tiles.later != 1 && !llvm::is_contained(laterRounds(stage).counts, tiles.later))
    tiles.later = 1;
  const auto [known, isNew] = variants.try_emplace(tiles);
  if (std::optional<ir::Graph> graph = isNew ? lower(tiles) : std::nullopt) {
    passes::addHeadroom(*graph, context.headroom);
    passes::Footprint footprint = passes::footprint(*graph);
    known->second = Variant{tiles, std::move(*graph), std::move(footprint)};
  }
  if (known->second)
    return *known->second;
  if (tiles.experts)
    return variant({tiles.first, tiles.later, tiles.attention});
  if (tiles.later > 1)
    return variant({tiles.first, tiles.later / 2, tiles.attention});
  return tiles.first > 1 ? variant({tiles.first / 2, 1, tiles.attention}) : variant({});
}

const Variant &Rewriter::smallestOf(Stage &stage, bool cutsExperts) {
  const int finest = firstRound(stage).finest();
  const Variant &best =
      smaller(variant({.experts = cutsExperts}), variant({finest, 1, stage.cutsAttention, cutsExperts}));
  // Fusion can make a call somewhat larger than it was.
  if (largestCallBesideFirstRound(stage) * 5 < best.footprint.minimum * 4)
    return best;
  return smaller(best, variant({finest, laterRounds(stage).finest(), stage.cutsAttention, cutsExperts}));
}

bool Rewriter::isWorthImproving(const Variant &best) const {
  return whole.graph.nodes.size() <= kShortGraph || best.footprint.minimum > context.store.pool.arenaLimit();
}

const Variant &Rewriter::smallest() {
  const Variant &uncut = smallestWith(/*cutsExperts=*/false);
  return largestStack() > Bytes{} && isWorthImproving(uncut)
             ? smaller(uncut, smallestWith(/*cutsExperts=*/true))
             : uncut;
}

const Variant &Rewriter::smallestWith(bool cutsExperts) {
  const Variant &uncut = smallestOf(whole, cutsExperts);
  Bytes largest;
  for (const ir::Node &call : whole.graph.nodes)
    if (ir::attentionOf(call))
      largest = std::max(largest, ir::roomOf(whole.graph, call));
  // Tiles of the other calls are only made about as small as attention is.
  const bool limits = largest * 2 >= uncut.footprint.minimum || passes::hasLargeMask(whole.graph);
  return isWorthImproving(uncut) && limits && splitStage() ? smaller(uncut, smallestOf(*split, cutsExperts))
                                                           : uncut;
}

passes::Footprint Rewriter::exactFootprint() {
  Variant exact = smallest();
  bool hasSkipped = false;
  for (ir::Node &call : exact.graph.nodes) {
    if (!ir::atenName(call).empty() && llvm::any_of(call.operands, [&](const ir::Operand &view) {
          return context.profiler.isOversized(exact.graph.buffers[view.buffer].size);
        })) {
      ir::markUnmeasured(call);
      hasSkipped = true;
    }
  }
  if (!hasSkipped || context.headroom != 1 || exact.footprint.minimum * 2 > availableHostMemory())
    return exact.footprint;
  const llvm::SaveAndRestore<Bytes> raised(context.profiler.largestUsable, exact.footprint.minimum);
  return measure(exact.graph) ? passes::footprint(exact.graph) : exact.footprint;
}

/// From `least` up. The later chains, which are many, are cut further only if the first cannot make do.
const Variant *Rewriter::fewestThatFit(Stage &stage, passes::TileCounts least, Bytes budget) {
  const int finest = firstRound(stage).finest();
  for (int count = least.later; count == 1 || count <= laterRounds(stage).finest(); count *= 2) {
    if (count > 1 && variant({finest, count, stage.cutsAttention, least.experts}).footprint.minimum > budget)
      continue;
    for (passes::TileCounts tiles{least.first, count, stage.cutsAttention, least.experts};
         tiles.first <= finest; tiles.first *= 2)
      if (const Variant &tried = variant(tiles); tried.footprint.minimum <= budget)
        return &tried;
  }
  return nullptr;
}

std::vector<const Variant *> Rewriter::candidates(Bytes budget) {
  if (smallest().footprint.minimum > budget)
    return {};
  const bool cutsExperts = smallestWith(/*cutsExperts=*/false).footprint.minimum > budget;
  Stage &stage = smallestOf(whole, cutsExperts).footprint.minimum <= budget ? whole : *split;
  const Variant &untiled = variant({});
  std::map<passes::TileCounts, const Variant *> found;
  const auto add = [&](passes::TileCounts least) {
    least.experts = cutsExperts;
    if (const Variant *fitting = fewestThatFit(stage, least, budget))
      found[fitting->tiles] = fitting;
  };
  const auto isWorthPricing = [&](const Round &round) {
    return !round.counts.empty() && round.widest() >= kWorthPricing && untiled.footprint.resident > budget;
  };
  const auto countFor = [&](const Round &round, Bytes size, int parts) {
    int count = 1;
    while (size * parts > budget * count && count < round.finest())
      count *= 2;
    return count;
  };
  const bool prices = isWorthPricing(firstRound(stage));
  if (!prices || untiled.footprint.minimum <= budget)
    add({});
  passes::TileCounts finer;
  for (int parts : prices ? llvm::ArrayRef<int>(kTilesPerBudget) : llvm::ArrayRef<int>())
    add(finer = {countFor(firstRound(stage), firstRound(stage).widest(), parts)});
  if (largestCallBesideFirstRound(stage) * kLaterCallsPerBudget > budget &&
      isWorthPricing(laterRounds(stage)))
    add({finer.first, countFor(laterRounds(stage), passes::largestCallIn(laterRounds(stage).chains),
                               kLaterCallsPerBudget)});
  if (found.empty())
    return {&smallest()};
  if (const Bytes stack = largestStack();
      stack >= kWorthPricing && untiled.footprint.resident > budget &&
      (stack * kStacksPerBudget > budget ||
       (context.kind.how.train && largestStack(/*ifTrained=*/true) >= kWorthPricing))) {
    passes::TileCounts finest = found.rbegin()->first;
    finest.experts = true;
    if (const Variant &cut = variant(finest); cut.footprint.minimum <= budget)
      found[cut.tiles] = &cut;
  }
  std::vector<const Variant *> rising;
  llvm::append_range(rising, llvm::make_second_range(found));
  return rising;
}

} // namespace memopt::compiler
