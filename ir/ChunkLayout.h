/// \file
/// How a model's parameters, gradients and optimizer state are grouped into buffers.
#pragma once

#include "ir/Graph.h"

#include <map>
#include <numeric>
#include <set>

namespace memopt::ir {

/// Keeps a piece aligned in every array of its state, the narrowest having two bytes per element.
inline constexpr int64_t kPieceElements = kAlignment.count / 2;

/// A run of one parameter's elements whose optimizer state lies together in one buffer.
struct Piece {
  int64_t first = 0, count = 0;      ///< Elements of the parameter.
  int32_t slice = 0;                 ///< Index into `Chunk::slices`.
  llvm::SmallVector<Bytes, 2> slots; ///< The offset of each state slot in that slice.
  Bytes master;                      ///< The same for what the master has beyond the weight.
};

struct ChunkMember {
  std::string name;
  Bytes offset, size;        ///< In the chunk's weights.
  int32_t trainedIndex = -1; ///< Numbers the trained parameters from 0. A frozen one has -1.
  std::vector<Piece> pieces; ///< Empty for a frozen parameter.
  /// In the chunk's gradients, were they as wide as the weights. Equals `offset` unless members overlap.
  Bytes gradientOffset;
  Bytes start; ///< In a shard: how much of the parameter lies before this part. Pieces count from there.
  bool encodesSlots = false; ///< Its state slots have 8 bits per element.
  /// If it is a stack of experts that a plan may cut: the elements of each part. No piece crosses their ends.
  int64_t partElements = 0;
};

/// Parameters of one format, in order of first use. Its weights are one buffer and its gradients another.
/// Its optimizer state is cut into slices, so that a huge parameter's state can stream through the device.
struct Chunk {
  std::string name;
  std::optional<WeightFormat> format; ///< Not set for frozen parameters.
  Bytes size;                         ///< Of the weights.
  std::vector<ChunkMember> members;
  std::vector<Bytes> slices;
  Bytes gradientSize; ///< Were they as wide as the weights.
  /// Every rank holds all of it, because its members overlap or the forward pass writes to them.
  bool replicated = false;
  bool weightsOnDisk = false, stateOnDisk = false; ///< See `Buffer::onDisk`.

  Bytes optimizerBytes() const { return std::accumulate(slices.begin(), slices.end(), Bytes{}); }
  std::string sliceName(size_t slice) const { return name + ".state" + std::to_string(slice); }
  Buffer weightBuffer() const {
    return {.size = size, .role = Role::Parameter, .name = name, .format = format, .onDisk = weightsOnDisk};
  }
  Buffer sliceBuffer(size_t slice) const {
    return {
        .size = slices[slice], .role = Role::OptimizerState, .name = sliceName(slice), .onDisk = stateOnDisk};
  }
  /// Its gradients, in the weights' type or, if `wide`, in the type that several are summed in.
  Buffer gradientBuffer(bool wide) const;
};

/// Belongs to a model's state, and is shared by all of its plans.
struct ChunkLayout {
  std::vector<Chunk> chunks;
  int32_t trainedCount = 0;
  Bytes chunkSize;
  int slotCount = 0; ///< The optimizer's state slots for each trained parameter.
  /// If the state is sharded: the chunks before they were cut. `chunks` are then this rank's shards of them.
  /// Their slots are never encoded, since a shard may start in the middle of a block.
  std::vector<Chunk> wholes;
  int rank = 0, ranks = 1;
  /// The frozen embeddings whose rows are read at their homes, by every step that does nothing else with
  /// them.
  std::set<std::string> tablesAtHome;

  bool isSharded() const { return !wholes.empty(); }
  const std::vector<Chunk> &wholeChunks() const { return isSharded() ? wholes : chunks; }

  /// These are of this rank's chunks.
  Bytes weightBytes() const;
  Bytes gradientBytes(bool wide) const;
  Bytes optimizerBytes() const;
};

/// Lays out every parameter buffer of `graph`, unused ones last. A chunk holds about `chunkSize` bytes of
/// weights, or one larger parameter; by default that follows from the size of the model. Those named
/// in `apart` share no chunk with others. `views` has parameters' shapes by name, since one that `graph` does
/// not use may be a stack of experts in a later graph.
ChunkLayout layOutChunks(const Graph &graph, std::optional<Bytes> chunkSize = std::nullopt, int slotCount = 2,
                         const std::set<std::string> &apart = {},
                         const std::map<std::string, Operand> &views = {});

/// Gives 8-bit slots to the trained parameters with these names.
void encodeSlots(ChunkLayout &layout, const std::set<std::string> &names);

/// The names and offsets of parameters that overlap in one range of memory, in the order of their updates.
using SharedRange = std::vector<std::pair<std::string, Bytes>>;

/// Moves the parameters of `range` to a chunk of their own, where each keeps its own gradient and optimizer
/// state. The trainable ones must have one format, and that without a master; the others may have any type.
void shareMemory(ChunkLayout &layout, const SharedRange &range);

/// Leaves `rank` of `ranks` an equal run of each chunk's bytes, with the parts of members that lie there.
void shard(ChunkLayout &layout, int rank, int ranks);

/// Changes the sizes of the slices and the offsets within them, and nothing else.
void setSlotCount(ChunkLayout &layout, int slotCount);

} // namespace memopt::ir
