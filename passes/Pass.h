/// \file
/// What a pass is, and what it is given. Passes.cpp lists them all, and Pipeline.h runs them.
#pragma once

#include "ir/verify/Verifier.h"
#include "passes/chunking/Chunking.h"
#include "passes/planning/Planner.h"
#include "passes/tiling/Tiling.h"

namespace memopt::passes {

struct PassContext {
  std::optional<Bytes> budget; ///< Overrides the graph's own.
  PlanRequest request;         ///< For `plan`, but for its budget. Other passes use its machine.
  UpdateOptions update;
  std::optional<Bytes> chunkSize;
  llvm::StringRef fileName = "capture"; ///< For errors.
  ir::Stage stage = ir::Stage::Logical; ///< Of the graph, as the passes so far have left it.
  bool verifiesEachPass = true;

  // The rest is for a graph that was captured from a model.

  bool onGpu = true;
  uint8_t forbidden = 0;                   ///< Passes with one of these `Pass::Caveat`s are left out.
  const ir::ChunkLayout *layout = nullptr; ///< The model's. Without one, `chunk` lays out the graph.
  /// How many tiles `tile` makes. It sets these to 1 if a kernel refuses them. By default the budget decides.
  std::optional<TileCounts> tiles;
  std::vector<TileGrid> grids; ///< What `tile` has cut.
  /// Runs each unmeasured call for its allocations, workspace and time. Returns false if a kernel refuses its
  /// call, or does not make the results that the pass expected.
  std::function<bool(ir::Graph &)> measure;
  /// Computes those of the buffers that it can, and names the constant that replaces each.
  std::function<std::map<ir::BufferId, std::string>(const ir::Graph &, llvm::ArrayRef<ir::BufferId>)>
      evaluate;
};

struct Pass {
  /// When the compiler runs it: once after capture, once for each tile count, or never by itself.
  enum class Group : uint8_t { None, Simplify, Lower };
  enum Caveat : uint8_t {
    kChangesRounding = 1,
    kMovesReads = 2, ///< It would not see that a write to one parameter changes another that overlaps it.
    kOnlyForGpus = 4,
  };

  llvm::StringLiteral name, description;
  llvm::Error (*run)(ir::Graph &, PassContext &);
  Group group = Group::None;
  uint8_t caveats = 0;
  /// `Logical` means just that stage; another means that one or a later.
  std::optional<ir::Stage> needs = ir::Stage::Logical;
  std::optional<ir::Stage> leaves; ///< If not the stage that it found.
};

/// In the order in which the compiler runs them.
llvm::ArrayRef<Pass> allPasses();

} // namespace memopt::passes
