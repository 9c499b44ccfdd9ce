#include "ir/ChunkLayout.h"

#include "ir/ops/Experts.h"
#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace memopt::ir {
namespace {

/// A shard is a whole number of these, so that it cuts no element and no cache line.
constexpr int64_t kShardBytes = 64;

/// The most alignment that a library tells apart when it picks a kernel.
constexpr int64_t kTellingAlignment = 32;

/// Enough chunks for a fine-grained plan, few enough that a copy's latency does not show.
Bytes defaultChunkSize(const Graph &graph) {
  const Bytes total = sumOf(graph.buffers, [](const Buffer &buffer) {
    return buffer.role == Role::Parameter ? buffer.size : Bytes{};
  });
  return aligned({std::clamp<int64_t>(total.count / 128, 16 << 10, 32 << 20)});
}

std::vector<BufferId> parametersByFirstUse(const Graph &graph) {
  std::vector<BufferId> order;
  std::vector<bool> seen(graph.buffers.size());
  const auto add = [&](BufferId id) {
    if (graph.buffers[id].role == Role::Parameter && !seen[id])
      order.push_back(id);
    seen[id] = true;
  };
  for (const Node &node : graph.nodes)
    for (const Operand &operand : node.operands)
      add(operand.buffer);
  for (size_t id = 0; id < graph.buffers.size(); ++id)
    add(static_cast<BufferId>(id));
  return order;
}

void sliceState(Chunk &chunk, const ChunkLayout &layout) {
  if (!chunk.format)
    return;
  chunk.slices.clear();
  const ElementSizes sizes = elementSizes(*chunk.format);
  const int64_t limit = roundUp(layout.chunkSize.count / sizes.weight + 1, kPieceElements);
  for (ChunkMember &member : chunk.members) {
    const int64_t elements = member.size.count / sizes.weight;
    member.pieces.clear();
    if (elements == 0 || member.trainedIndex < 0)
      continue;
    const int64_t span = member.partElements > 0 ? member.partElements : elements;
    const int64_t stride = roundUp(divideUp(span, divideUp(span, limit)), kPieceElements);
    for (int64_t first = 0; first < elements; first += member.pieces.back().count) {
      if (chunk.slices.empty() || first > 0)
        chunk.slices.emplace_back();
      Piece piece{.first = first,
                  .count = std::min({stride, elements - first, span - first % span}),
                  .slice = static_cast<int32_t>(chunk.slices.size() - 1)};
      const auto take = [&](int64_t size) {
        Bytes &end = chunk.slices.back();
        return std::exchange(end, end + aligned({size}));
      };
      for (int slot = 0; slot < layout.slotCount; ++slot)
        piece.slots.push_back(take(slotBytes(*chunk.format, member.encodesSlots, piece.count)));
      piece.master = take(piece.count * sizes.master);
      member.pieces.push_back(piece);
    }
  }
}

/// The largest power of two that divides `size`, up to the arena's own alignment.
int64_t alignmentOf(Bytes size) {
  return std::min(size.count == 0 ? kAlignment.count : size.count & -size.count, kAlignment.count);
}

/// Places the members one after the other, except that with `overlapping` their weights stay where they are.
/// Those of the roundest sizes go first, so that with no padding each is as aligned as its own rows can be.
void placeMembers(Chunk &chunk, const ChunkLayout &layout, bool overlapping) {
  chunk.size = chunk.gradientSize = {};
  if (!overlapping)
    std::ranges::stable_sort(chunk.members, std::greater(),
                             [](const ChunkMember &member) { return alignmentOf(member.size); });
  for (ChunkMember &member : chunk.members) {
    if (!overlapping)
      member.offset = chunk.size;
    chunk.size = std::max(chunk.size, member.offset + member.size);
    if (member.trainedIndex >= 0)
      member.gradientOffset = std::exchange(chunk.gradientSize, chunk.gradientSize + member.size);
  }
  sliceState(chunk, layout);
}

/// What the calls of a graph do with a parameter.
struct Usage {
  bool used = false, written = false;
  /// It is a convolution's, which was profiled aligned, and might otherwise take another workspace.
  bool wantsAlignment = false;
  int64_t partElements = 0;
};

int64_t partElementsOf(const Operand &stack) {
  return expertsPerPart(stack) < stack.sizes[0] ? expertsPerPart(stack) * stack.strides[0] : 0;
}

std::vector<Usage> usagesIn(const Graph &graph, const std::map<std::string, Operand> &views) {
  std::vector<Usage> usages(graph.buffers.size());
  for (const Node &node : graph.nodes) {
    for (const Operand &operand : node.operands) {
      usages[operand.buffer].used = true;
      usages[operand.buffer].written |= operand.changes();
      usages[operand.buffer].wantsAlignment |= operand.sizes.size() > 2;
    }
    if (isGroupedProduct(node) && isWholeStack(graph, node.operands[1]))
      usages[node.operands[1].buffer].partElements = partElementsOf(node.operands[1]);
  }
  for (BufferId id = 0; id < std::ssize(usages); ++id) {
    const auto found = views.find(graph.buffers[id].name);
    if (usages[id].used || found == views.end())
      continue;
    Operand view = found->second;
    view.buffer = id;
    if (isWholeStack(graph, view) && elementCount(view) > 0)
      usages[id].partElements = partElementsOf(view);
  }
  return usages;
}

Chunk shardOf(const Chunk &whole, const ChunkLayout &layout) {
  Chunk shard{whole.name, whole.format, {roundUp(divideUp(whole.size.count, layout.ranks), kShardBytes)}};
  const Bytes begin = shard.size * layout.rank, end = begin + shard.size;
  for (const ChunkMember &member : whole.members) {
    const Bytes from = std::max(member.offset, begin), to = std::min(member.offset + member.size, end);
    if (from < to)
      shard.members.push_back({.name = member.name,
                               .offset = from - begin,
                               .size = to - from,
                               .trainedIndex = member.trainedIndex,
                               .gradientOffset = from - begin,
                               .start = from - member.offset,
                               .encodesSlots = member.encodesSlots});
  }
  if (shard.format)
    shard.gradientSize = shard.size;
  sliceState(shard, layout);
  return shard;
}

} // namespace

Buffer Chunk::gradientBuffer(bool wide) const {
  const ElementSizes sizes = elementSizes(format.value_or(WeightFormat::F32));
  const Bytes bytes{gradientSize.count / sizes.weight * (wide ? sizes.wideGradient : sizes.weight)};
  return {bytes, Role::Gradient, name + ".grad"};
}

Bytes ChunkLayout::weightBytes() const { return sumOf(chunks, &Chunk::size); }

Bytes ChunkLayout::gradientBytes(bool wide) const {
  return sumOf(chunks, [wide](const Chunk &chunk) { return chunk.gradientBuffer(wide).size; });
}

Bytes ChunkLayout::optimizerBytes() const { return sumOf(chunks, &Chunk::optimizerBytes); }

ChunkLayout layOutChunks(const Graph &graph, std::optional<Bytes> chunkSize, int slotCount,
                         const std::set<std::string> &apart, const std::map<std::string, Operand> &views) {
  const Bytes limit = chunkSize.value_or(defaultChunkSize(graph));
  const std::vector<Usage> usages = usagesIn(graph, views);
  ChunkLayout layout{.chunkSize = limit, .slotCount = slotCount};
  std::map<std::pair<std::optional<WeightFormat>, bool>, size_t> open;
  const auto addChunk = [&](std::optional<WeightFormat> format) {
    layout.chunks.push_back({"chunk" + std::to_string(layout.chunks.size()), format});
    return layout.chunks.size() - 1;
  };
  for (BufferId id : parametersByFirstUse(graph)) {
    const Buffer &parameter = graph.buffers[id];
    const bool alone = usages[id].wantsAlignment && alignmentOf(parameter.size) < kTellingAlignment;
    const std::pair kind(parameter.format, apart.contains(parameter.name));
    const auto found = open.find(kind);
    if (!alone && (found == open.end() || layout.chunks[found->second].size + parameter.size > limit))
      open[kind] = addChunk(parameter.format);
    const size_t index = alone ? addChunk(parameter.format) : open[kind];
    Chunk &chunk = layout.chunks[index];
    chunk.members.push_back({parameter.name, chunk.size, parameter.size});
    if (parameter.format)
      chunk.members.back().trainedIndex = layout.trainedCount++;
    if (parameter.size > limit)
      chunk.members.back().partElements = usages[id].partElements;
    chunk.size += parameter.size;
    chunk.replicated |= usages[id].written;
  }
  for (Chunk &chunk : layout.chunks)
    placeMembers(chunk, layout, /*overlapping=*/false);
  return layout;
}

void encodeSlots(ChunkLayout &layout, const std::set<std::string> &names) {
  for (Chunk &chunk : layout.chunks) {
    for (ChunkMember &member : chunk.members)
      member.encodesSlots = names.contains(member.name);
    sliceState(chunk, layout);
  }
}

void shareMemory(ChunkLayout &layout, const SharedRange &range) {
  Chunk shared{.replicated = true};
  size_t place = layout.chunks.size();
  for (const auto &[name, offset] : range) {
    const auto isNamed = [&wanted = name](const ChunkMember &member) { return member.name == wanted; };
    const auto home = llvm::find_if(layout.chunks,
                                    [&](const Chunk &chunk) { return llvm::any_of(chunk.members, isNamed); });
    shared.members.push_back(*llvm::find_if(home->members, isNamed));
    shared.members.back().offset = offset;
    if (home->format)
      shared.format = home->format;
    place = std::min<size_t>(place, home - layout.chunks.begin());
    std::erase_if(home->members, isNamed);
    placeMembers(*home, layout, /*overlapping=*/false);
  }
  placeMembers(shared, layout, /*overlapping=*/true);
  layout.chunks.insert(layout.chunks.begin() + static_cast<std::ptrdiff_t>(place), std::move(shared));
  std::erase_if(layout.chunks, [](const Chunk &chunk) { return chunk.members.empty(); });
  for (size_t index = 0; index < layout.chunks.size(); ++index)
    layout.chunks[index].name = "chunk" + std::to_string(index);
}

void shard(ChunkLayout &layout, int rank, int ranks) {
  layout.wholes = layout.chunks;
  layout.rank = rank;
  layout.ranks = ranks;
  for (Chunk &chunk : layout.chunks)
    if (!chunk.replicated)
      chunk = shardOf(chunk, layout);
  for (Chunk &whole : layout.wholes) {
    for (ChunkMember &member : whole.members)
      member.encodesSlots = false;
    sliceState(whole, layout);
  }
}

void setSlotCount(ChunkLayout &layout, int slotCount) {
  layout.slotCount = slotCount;
  for (Chunk &chunk : llvm::concat<Chunk>(layout.chunks, layout.wholes))
    sliceState(chunk, layout);
}

} // namespace memopt::ir
