/// \file
/// The table of passes, which serves the compiler and `mem-opt --passes` alike.

#include "ir/Editing.h"
#include "ir/ExternalLaunch.h"
#include "ir/fusion/Program.h"
#include "passes/Pass.h"
#include "passes/chunking/ChunkPreconditions.h"
#include "passes/chunking/GroupProducts.h"
#include "passes/chunking/LookUpRows.h"
#include "passes/chunking/SplitExperts.h"
#include "passes/fusion/Fuse.h"
#include "passes/planning/Scheduling.h"
#include "passes/simplify/Simplify.h"
#include "passes/tiling/SplitAttention.h"
#include "passes/tiling/Tiling.h"
#include "support/Failure.h"
#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::passes {
namespace {

using namespace ir;
using llvm::Error;

/// Puts the file's name before the error of a pass that knows none.
Error located(const PassContext &context, Error cause) {
  return cause ? errorWith(context.fileName + ": error: " + llvm::toString(std::move(cause)))
               : Error::success();
}

/// A copy of `graph` after `rewrite`, with its new calls measured. Empty if a kernel refuses one.
std::optional<Graph> rewritten(Graph graph, const PassContext &context,
                               llvm::function_ref<void(Graph &)> rewrite) {
  rewrite(graph);
  if (context.measure && !context.measure(graph))
    return std::nullopt;
  return graph;
}

template <void (*pass)(Graph &)> Error runPlain(Graph &graph, PassContext &) {
  pass(graph);
  return Error::success();
}

/// For a pass that makes or changes calls. If a kernel refuses one, the graph stays as it was.
template <void (*pass)(Graph &)> Error runMeasured(Graph &graph, PassContext &context) {
  if (std::optional<Graph> changed = rewritten(graph, context, pass))
    graph = std::move(*changed);
  return Error::success();
}

/// The host computes the constants, and a GPU's sine or logarithm has other last digits.
Error runConstants(Graph &graph, PassContext &context) {
  if (context.evaluate)
    replaceByConstants(graph, context.evaluate(graph, findConstants(graph, /*exact=*/context.onGpu)));
  else
    noteConstants(graph);
  return Error::success();
}

/// Whether `split` has cut something, into calls that no kernel refuses. If not, `graph` stays as it was.
bool trySplit(Graph &graph, const PassContext &context, llvm::function_ref<bool(Graph &)> split) {
  bool hasCut = false;
  std::optional<Graph> cut = rewritten(graph, context, [&](Graph &changed) { hasCut = split(changed); });
  if (!cut || !hasCut)
    return false;
  graph = std::move(*cut);
  return true;
}

Error runSplitAttention(Graph &graph, PassContext &context) {
  if (context.tiles && !context.tiles->attention)
    return Error::success();
  if (!trySplit(graph, context, splitAttention) && context.tiles)
    context.tiles = TileCounts{};
  return Error::success();
}

Error runTile(Graph &graph, PassContext &context) {
  context.grids.clear();
  if (context.tiles == TileCounts{})
    return Error::success();
  Chains chains{findRowChains(graph)};
  if (!context.tiles || context.tiles->later > 1)
    chains.later = findLaterChains(graph, chains.first);
  const Graph whole = graph;
  const auto tryTiles = [&](TileCounts counts, bool wideProducts) {
    std::optional<Graph> tiled = rewritten(
        whole, context, [&](Graph &changed) { context.grids = tile(changed, chains, counts, wideProducts); });
    if (tiled)
      graph = std::move(*tiled);
    return tiled.has_value();
  };
  std::vector<TileCounts> rising{context.tiles.value_or(TileCounts{})};
  if (!context.tiles) {
    for (int count : tileCounts(whole, chains.first))
      rising.push_back({count});
    for (int count : tileCounts(whole, chains.later, chains.first))
      rising.push_back({rising.back().first, count});
  }
  for (TileCounts counts : rising) {
    if (!context.tiles && context.budget && footprint(graph).minimum <= *context.budget)
      break;
    if (counts.any() && !(context.onGpu && tryTiles(counts, true)) && !tryTiles(counts, false))
      context.tiles = TileCounts{};
  }
  return Error::success();
}

Bytes largestCall(const Graph &graph) {
  return largestOf(graph.nodes, [&](const Node &call) { return roomOf(graph, call); });
}

Error runFuse(Graph &graph, PassContext &context) {
  std::optional<Graph> fused = rewritten(graph, context, [&](Graph &changed) {
    fuse(changed);
    for (Node &call : changed.nodes)
      if (context.measure && call.op == fusion::kOperator)
        markUnmeasured(call);
  });
  // The CPU's fused kernels have a workspace, which must not be what breaks a budget.
  if (fused && (!context.budget || largestCall(*fused) <= std::max(*context.budget, largestCall(graph))))
    graph = std::move(*fused);
  return Error::success();
}

/// Most graphs have no call that a pass can start from, and are spared the copy that `runMeasured` works on.
template <void (*pass)(Graph &), bool (*isStart)(const Node &)>
Error runMeasuredIfAny(Graph &graph, PassContext &context) {
  return llvm::any_of(graph.nodes, isStart) ? runMeasured<pass>(graph, context) : Error::success();
}

bool isLaunch(const Node &call) { return call.op == kExternalLaunch; }
bool isTopK(const Node &call) { return call.op == "aten.topk"; }
bool isSort(const Node &call) { return atenName(call) == "sort"; }

Error runLookUpRows(Graph &graph, PassContext &context) {
  lookUpRows(graph, context.layout ? context.layout->tablesAtHome : findSparselyReadTables(graph),
             context.request.machine);
  return Error::success();
}

Error runChunk(Graph &graph, PassContext &context) {
  if (!context.layout)
    if (Error error = checkChunkable(graph, context.chunkSize, context.fileName))
      return error;
  applyChunks(graph, context.layout ? *context.layout : layOutChunks(graph, context.chunkSize),
              context.update, context.request.machine);
  return Error::success();
}

Error runSplitExperts(Graph &graph, PassContext &context) {
  if (context.tiles && !context.tiles->experts)
    return Error::success();
  const auto split = [&](Graph &changed) { return splitExperts(changed, context.request.machine); };
  if (!trySplit(graph, context, split) && context.tiles)
    context.tiles->experts = false;
  return Error::success();
}

Error runPriceSharedKernels(Graph &graph, PassContext &context) {
  priceSharedKernels(graph, context.request.machine);
  return Error::success();
}

Error runPlan(Graph &graph, PassContext &context) {
  if (!context.budget)
    return located(context, errorWith("pass 'plan' needs a budget\nhint: give --budget"));
  if (Error error = checkChunked(graph, context.fileName))
    return error;
  context.request.budget = *context.budget;
  return located(context, plan(graph, context.request).moveInto(graph));
}

Error runAssignArena(Graph &graph, PassContext &context) {
  if (context.budget)
    graph.budget = context.budget;
  return located(context, assignArena(graph));
}

Error runVerify(Graph &graph, PassContext &context) {
  const bool claimsPlan = graph.budget || context.stage >= Stage::Placed ||
                          llvm::any_of(graph.nodes, [](const Node &node) { return node.offset.has_value(); });
  return verify(graph, claimsPlan ? Stage::Planned : context.stage, context.fileName);
}

using enum Pass::Group;
using enum Pass::Caveat;

constexpr Pass kPasses[] = {
    {"sizes", "Note the bytes of parameters, activations and workspace that each call uses",
     runPlain<noteSizes>, None, 0, std::nullopt},
    {"liveness", "Note the bytes that are live during each call", runPlain<noteLiveness>},

    {"dce", "Remove calls whose results nothing reads, and unused buffers", runPlain<eliminateDeadCode>,
     Simplify},
    {"drop-empty-masks", "Remove fills under masks that are provably false",
     runMeasuredIfAny<dropEmptyMasks, isTopK>, Simplify},
    {"invert-permutations", "Gather rows by a permutation's inverse, in place of scattering them into zeros",
     runMeasuredIfAny<invertPermutations, isSort>, Simplify, kChangesRounding},
    {"constants", "Note the calls whose results the compiler folds into constants", runConstants, Simplify},
    {"elide-copies", "Remove needless copies and casts", runMeasured<elideCopies>, Simplify},
    {"cse", "Remove calls that repeat an earlier one", runPlain<eliminateCommonSubexpressions>, Simplify,
     kMovesReads},
    {"pick-classes", "Have a loss over many classes pick each row's own first, which can be fused",
     runMeasured<pickClasses>, Simplify, kChangesRounding | kMovesReads},

    {"split-attention", "Cut attention by heads and, under a large mask, by blocks of queries",
     runSplitAttention, Lower, kChangesRounding | kMovesReads},
    {"tile", "Cut the largest row-wise chains into the fewest tiles that fit --budget", runTile, Lower,
     kChangesRounding | kMovesReads},
    {"align-products", "Pad the rows of large 16-bit matrix products to 16 bytes", runMeasured<alignProducts>,
     Lower, kChangesRounding | kOnlyForGpus},
    {"fold-products", "Have matrix products do the scaling and the sums around them",
     runMeasured<foldIntoProducts>, Lower, kChangesRounding | kMovesReads},
    {"fuse", "Join pointwise calls and row reductions into generated kernels", runFuse, Lower,
     kChangesRounding | kMovesReads},
    {"copy-overwritten", "Have external kernels overwrite copies of activations in backward",
     runMeasuredIfAny<copyOverwritten, isLaunch>, Lower},
    {"in-place", "Have pointwise calls overwrite operands that nothing needs later",
     runMeasured<writeInPlace>, Lower},
    {"look-up-rows", "Have frozen embeddings read at their homes, instead of copied whole", runLookUpRows,
     Lower},
    {"chunk", "Group parameters into chunks and spell out the optimizer's update", runChunk, Lower},
    {"split-experts", "After 'chunk': cut stacks of experts into parts that move and are updated alone",
     runSplitExperts, Lower, kChangesRounding | kMovesReads},
    {"group-products", "Multiply all experts in one kernel where LibTorch would take one at a time",
     runMeasuredIfAny<groupProducts, multipliesGroupByGroup>, Lower, kChangesRounding | kOnlyForGpus},
    {"direct-gradients", "After 'chunk': have gradients made in their chunks",
     runMeasured<writeGradientsDirectly>, Lower},
    {"price-shared-kernels", "After 'chunk': charge one launch for neighbouring small collects or updates",
     runPriceSharedKernels, Lower},

    {"insert-frees", "Schedule with no budget: allocate at first use, free after the last",
     runPlain<insertFrees>, None, 0, Stage::Logical, Stage::Scheduled},
    {"plan", "Schedule within --budget: insert prefetches, offloads, frees, recomputation and waits", runPlan,
     None, 0, Stage::Logical, Stage::Planned},
    {"assign-arena", "Give every allocation an offset in the arena", runAssignArena, None, 0,
     Stage::Scheduled, Stage::Placed},
    {"insert-waits", "Add the waits that order the lanes", runPlain<insertWaits>, None, 0, Stage::Placed,
     Stage::Planned},
    {"verify", "Prove a plan safe in every order of its lanes, or check a logical graph", runVerify, None, 0,
     std::nullopt},
};

} // namespace

llvm::ArrayRef<Pass> allPasses() { return kPasses; }

} // namespace memopt::passes
