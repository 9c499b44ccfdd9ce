/// \file
/// Seeded graphs for property tests.
#pragma once

#include "ir/Graph.h"

#include <random>

namespace memopt::test {

using Random = std::mt19937_64;

/// A training step with in-place, random and dead calls, effects, workspaces and empty buffers.
/// Buffer names are unique.
ir::Graph randomCapture(Random &random);

/// The same, chunked.
ir::Graph randomStep(Random &random, bool accumulate = false);

/// A placed schedule of `logical` with no waits, which moves buffers at random and on random lanes.
ir::Graph randomSchedule(const ir::Graph &logical, Random &random);

} // namespace memopt::test
