/// \file
/// Looks for the strategy with the cheapest draft. Limits count drafts, not time.
#pragma once

#include "solver/Draft.h"

#include <array>
#include <map>

namespace memopt::solver {

class Search {
public:
  Search(const Problem &problem, Drafter &drafter);

  /// Tries a coarse grid, and refines its best points.
  void explore();

  /// Leaves more room unused from now on, and adapts the best strategy to that.
  void widenMargin(Bytes wider);

  Strategy best() const { return strategyAt(incumbent); }

private:
  enum Knob : uint8_t {
    Resident,
    Recomputed,
    Streamed,
    Slack,
    Early,
    EarlySpread,
    EarlyStreamed,
    Segment,
    SparedTail,
    Spread,
    StateLast,
    StateFirst,
    Resharded,
    Depth,
    CarriedShare,
    KnobCount
  };
  using Point = std::array<int, KnobCount>;
  struct Range {
    int low = 0, high = 0;
  };

  Strategy strategyAt(const Point &point) const;
  Point clamped(Point point) const;
  std::vector<Point> grid() const;
  std::vector<Point> moves(int stride) const;
  double price(const Point &point);
  Point refine(Point point, int stride, int finestStride, int drafts);
  void wander(int drafts);

  const Problem &problem;
  Drafter &drafter;
  std::array<Range, KnobCount> ranges;
  Bytes mostResident, margin;

  Point incumbent{};
  std::map<Point, double> prices; ///< At the present margin.
};

} // namespace memopt::solver
