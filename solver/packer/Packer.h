/// \file
/// Gives blocks with known lifetimes offsets in one arena. Deterministic: limits count work, not time.
#pragma once

#include "support/Units.h"

#include <llvm/ADT/ArrayRef.h>

#include <optional>
#include <vector>

namespace memopt::solver {

/// Live over the half-open range [lower, upper).
struct Block {
  int64_t lower = 0, upper = 0;
  Bytes size;
  std::optional<Bytes> offset; ///< If set, the packer does not choose it. Such blocks must not collide.
};

struct Packing {
  std::vector<Bytes> offsets; ///< Each is a sum of sizes, so aligned sizes give aligned offsets.
  Bytes height;               ///< Above the capacity if no fit was found.
};

/// The most bytes live at once, which no packing can beat.
Bytes livePeak(llvm::ArrayRef<Block> blocks);

/// A good packing in close to linear time, plus at most about a third of a second of search.
Packing packQuickly(llvm::ArrayRef<Block> blocks);

/// `packQuickly` and then, if that exceeds `capacity`, a search. An `effort` of 1 is about a second of it.
/// Returns the lowest packing found.
Packing pack(llvm::ArrayRef<Block> blocks, Bytes capacity, double effort);

} // namespace memopt::solver
