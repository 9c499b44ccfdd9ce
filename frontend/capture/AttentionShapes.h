/// \file
/// cuDNN has the fastest attention on some GPUs, but takes about a quarter of a second to build its kernels
/// for each new shape. This tells which shapes are worth that.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <utility>

namespace memopt::frontend {

class AttentionShapes {
public:
  struct Shape {
    int64_t heads; ///< Of all rows together.
    int64_t queries, keys, width;

    auto operator<=>(const Shape &) const = default;
  };

  /// Those of the first few steps with a new shape are, so a collator's buckets are, and those that take
  /// long.
  bool areWorthBuilding(const Shape &shape) {
    if (shape.queries == 1) // Decoding never meets a shape twice.
      return false;
    if (steps < kSteps)
      hasNew |= built.insert(shape).second;
    return built.contains(shape) ||
           static_cast<double>(shape.heads * shape.queries) * static_cast<double>(shape.keys * shape.width) >
               kLongWork;
  }

  void endStep() { steps += std::exchange(hasNew, false) ? 1 : 0; }

private:
  static constexpr int kSteps = 16;
  /// From here, another kernel loses more over a model's layers in one step.
  static constexpr double kLongWork = 0x1p37;

  std::set<Shape> built;
  int steps = 0;
  bool hasNew = false;
};

} // namespace memopt::frontend
