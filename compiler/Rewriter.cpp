#include "compiler/Rewriter.h"

#include "compiler/Measure.h"
#include "ir/Editing.h"
#include "passes/Pipeline.h"
#include "passes/planning/Fit.h"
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
                                    .onGpu = context.profiler.where().is_cuda(),
                                    .layout = &context.store.layout(),
                                    .measure = [this](ir::Graph &graph) { return measure(graph); }},
      cleaned(std::move(captured.graph)) {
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

const Rewriter::Round &Rewriter::firstRound() {
  if (!first) {
    first.emplace();
    if (passContext.forbidden == 0) // Either caveat rules tiling out.
      first->chains = passes::findRowChains(cleaned);
    first->counts = passes::tileCounts(cleaned, first->chains);
  }
  return *first;
}

const Rewriter::Round &Rewriter::laterRounds() {
  if (!later) {
    later.emplace();
    if (passContext.forbidden == 0)
      later->chains = passes::findLaterChains(cleaned, firstRound().chains);
    later->counts = passes::tileCounts(cleaned, later->chains, firstRound().chains);
  }
  return *later;
}

/// It spares most steps the search for later chains.
Bytes Rewriter::largestCallBesideFirstRound() {
  std::vector<bool> isTaken(cleaned.nodes.size());
  for (const passes::RowChain &chain : firstRound().chains)
    for (const auto &[position, form] : chain.calls)
      isTaken[position] = true;
  Bytes largest;
  for (size_t position = 0; position < cleaned.nodes.size(); ++position)
    if (!isTaken[position])
      largest = std::max(largest, ir::roomOf(cleaned, cleaned.nodes[position]));
  return largest;
}

bool Rewriter::measure(ir::Graph &graph) const {
  return measureCalls(graph, context.profiler, context.options.notice);
}

std::optional<ir::Graph> Rewriter::lower(passes::TileCounts tiles) {
  ir::Graph graph = cleaned;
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
  if (tiles.first != 1 && !llvm::is_contained(firstRound().counts, tiles.first))
    tiles.first = 1;
  if (tiles.later != 1 && !llvm::is_contained(laterRounds().counts, tiles.later))
    tiles.later = 1;
  const auto [known, isNew] = variants.try_emplace(tiles);
  if (std::optional<ir::Graph> graph = isNew ? lower(tiles) : std::nullopt) {
    passes::addHeadroom(*graph, context.headroom);
    passes::Footprint footprint = passes::footprint(*graph);
    known->second = Variant{tiles, std::move(*graph), std::move(footprint)};
  }
  if (known->second)
    return *known->second;
  return tiles.later > 1 ? variant({tiles.first, tiles.later / 2}) : variant({tiles.first / 2});
}

const Variant &Rewriter::smallest() {
  const auto smaller = [](const Variant &coarse, const Variant &fine) -> const Variant & {
    return fine.footprint.minimum < coarse.footprint.minimum ? fine : coarse;
  };
  const Variant &best = smaller(variant({}), variant({firstRound().finest()}));
  // Fusion can make a call somewhat larger than it was.
  if (largestCallBesideFirstRound() * 5 < best.footprint.minimum * 4)
    return best;
  return smaller(best, variant({firstRound().finest(), laterRounds().finest()}));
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
const Variant *Rewriter::fewestThatFit(passes::TileCounts least, Bytes budget) {
  const int finest = firstRound().finest();
  for (int count = least.later; count == 1 || count <= laterRounds().finest(); count *= 2) {
    if (count > 1 && variant({finest, count}).footprint.minimum > budget)
      continue;
    for (passes::TileCounts tiles{least.first, count}; tiles.first <= finest; tiles.first *= 2)
      if (const Variant &tried = variant(tiles); tried.footprint.minimum <= budget)
        return &tried;
  }
  return nullptr;
}

std::vector<const Variant *> Rewriter::candidates(Bytes budget) {
  if (smallest().footprint.minimum > budget)
    return {};
  const Variant &whole = variant({});
  std::map<passes::TileCounts, const Variant *> found;
  const auto add = [&](passes::TileCounts least) {
    if (const Variant *fitting = fewestThatFit(least, budget))
      found[fitting->tiles] = fitting;
  };
  const auto isWorthPricing = [&](const Round &round) {
    return !round.counts.empty() && round.widest() >= kWorthPricing && whole.footprint.resident > budget;
  };
  const auto countFor = [&](const Round &round, Bytes size, int parts) {
    int count = 1;
    while (size * parts > budget * count && count < round.finest())
      count *= 2;
    return count;
  };
  const bool prices = isWorthPricing(firstRound());
  if (!prices || whole.footprint.minimum <= budget)
    add({});
  passes::TileCounts finer;
  for (int parts : prices ? llvm::ArrayRef<int>(kTilesPerBudget) : llvm::ArrayRef<int>())
    add(finer = {countFor(firstRound(), firstRound().widest(), parts)});
  if (largestCallBesideFirstRound() * kLaterCallsPerBudget > budget && isWorthPricing(laterRounds()))
    add({finer.first,
         countFor(laterRounds(), passes::largestCallIn(laterRounds().chains), kLaterCallsPerBudget)});
  if (found.empty())
    return {&smallest()};
  std::vector<const Variant *> rising;
  llvm::append_range(rising, llvm::make_second_range(found));
  return rising;
}

} // namespace memopt::compiler
