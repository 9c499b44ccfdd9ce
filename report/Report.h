/// \file
/// A plan, explained in one HTML page that has no script and loads nothing.
#pragma once

#include "passes/chunking/Chunking.h"
#include "passes/planning/Planner.h"

namespace memopt::report {

/// What is known of any model, planned or paged. Copies are per update.
struct Facts {
  std::string title;       ///< Any bytes.
  std::string device, amp; ///< As their flags spell them.
  bool trains = true;
  int64_t parameterCount = 0;
  Bytes budget, peak, resident, minimum, host;
  Bytes toDevice, toHost, withDisk, offloaded, recomputed;
  Bytes stateResident, stateStreamed, stateOnHost;
};

struct Plan {
  const ir::Graph &graph; ///< The planned one.
  const passes::PlanRequest &request;
  const passes::Summary &summary;
  const passes::Footprint &footprint;
  const ir::ChunkLayout &layout;
  passes::LowerBound bound;
  std::vector<passes::SweepPoint> sweep;
};

/// The page's size is bounded, however large the graph is.
std::string plannedPage(const Facts &facts, const Plan &plan);

std::string pagedPage(const Facts &facts, const std::string &pagedBecause);

} // namespace memopt::report
