/// \file
/// The weights that a plan hands from one run to the next.
///
/// A backward pass ends with the first layers, where the next forward pass begins. So their weights can fill
/// the arena between runs, and still give way to activations in between. Such a plan needs no special node:
/// it fetches each weight before its first call, and frees it after its last call at the same offset. A run
/// that follows a whole run skips that fetch.
#pragma once

#include "ir/Graph.h"

namespace memopt::ir {

struct Carried {
  BufferId buffer;
  Bytes offset;
  NodeId fetch, free; ///< The first prefetch and the last free.
};

/// The parameters that `plan` does not change, and that lie where it first fetches them when it ends.
std::vector<Carried> findCarried(const Graph &plan);

/// The same as offsets by name, which other plans of the model can share.
using CarryOffsets = std::map<std::string, Bytes>;
CarryOffsets carryOffsetsOf(const Graph &plan);

} // namespace memopt::ir
