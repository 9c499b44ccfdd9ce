/// \file
/// The bytes in use at each position, with logarithmic changes and queries. Ranges are half-open.
#pragma once

#include "solver/Plan.h"

namespace memopt::solver {

class LoadProfile {
public:
  explicit LoadProfile(llvm::ArrayRef<Bytes> loads);

  void add(Position begin, Position end, Bytes size);

  /// The first position in the range whose load exceeds `limit`, or `end`.
  Position firstAbove(Position begin, Position end, Bytes limit) const;

  /// The last position in the range whose load exceeds `limit`, or `begin - 1`.
  Position lastAbove(Position begin, Position end, Bytes limit) const;

private:
  struct Query {
    Position begin, end;
    bool fromEnd;
  };
  /// A node of a segment tree. Its `peak` includes its own `added` but not its ancestors'.
  struct Node {
    Bytes peak, added;
  };

  Position find(const Query &query, size_t node, Position low, Position high, Bytes limit) const;
  void refreshAncestors(size_t node);

  Position width;
  std::vector<Node> nodes;
};

} // namespace memopt::solver
