/// \file
/// Cuts row-wise chains into tiles, so that their intermediates never exist whole. See
/// docs/internals/passes.md.
///
/// A tile of an intermediate is a buffer like any other. Whether the backward pass finds it kept, offloaded
/// or recomputed is the solver's choice.
#pragma once

#include "passes/tiling/RowChains.h"

namespace memopt::passes {

/// About how many tiles the chains get.
struct TileCounts {
  int first = 1; ///< Each of the first round.
  int later =
      1; ///< The later one with the largest call. Any other gets as many as bring its own down to that size.
  bool attention = false; ///< It is cut first. See SplitAttention.h.
  bool experts = false;   ///< Their stacks are cut last. See SplitExperts.h.

  bool any() const { return first > 1 || later > 1 || attention || experts; }
  auto operator<=>(const TileCounts &) const = default;
};

/// The rows of a chain, and about how many tiles they are cut into.
struct TileGrid {
  int64_t batches, tokens;
  int count;

  bool operator==(const TileGrid &) const = default;
};

/// Whole batches, or tokens of one batch.
struct Tile {
  int64_t firstBatch = 0, batches = 1, firstToken = 0;
  std::optional<int64_t> tokens; ///< If not all from the first on.

  int64_t tokensOf(int64_t all) const { return tokens.value_or(all - firstToken); }
};

std::vector<Tile> tilesOf(const TileGrid &grid);

struct Chains {
  std::vector<RowChain> first, later;
};

Bytes largestCallIn(const std::vector<RowChain> &chains);

/// The counts above 1 that are worth trying for `chains`, rising. They depend on sizes alone. `others` are
/// tiled too. Where `isLastResort`, the graph may grow much longer.
std::vector<int> tileCounts(const ir::Graph &graph, const std::vector<RowChain> &chains,
                            const std::vector<RowChain> &others = {}, bool isLastResort = false);

/// `graph` is not yet chunked, and `chains` are its own. Leaves the new calls unmeasured. With
/// `wideProducts`, the device multiplies 16-bit matrices into an fp32 result. Returns the distinct grids.
std::vector<TileGrid> tile(ir::Graph &graph, const Chains &chains, TileCounts counts, bool wideProducts);

} // namespace memopt::passes
