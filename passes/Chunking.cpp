#include "passes/Chunking.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringMap.h>

#include <algorithm>
#include <numeric>

namespace memopt::passes {
namespace {

using namespace ir;

/// Keeps a member aligned in every array of its chunk, the narrowest having two bytes per element.
constexpr int64_t kMemberElements = kAlignment.count / 2;

constexpr Bytes kRulePair{2 * sizeof(Rule)};
constexpr size_t kRulesOperand = 5;

/// Enough chunks for a fine-grained plan, few enough that a copy's latency does not show.
Bytes defaultChunkSize(const Graph &graph) {
  Bytes total;
  for (const Buffer &buffer : graph.buffers)
    if (buffer.role == Role::Parameter)
      total += buffer.size;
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

void sliceState(Chunk &chunk, Bytes chunkSize) {
  const ElementSizes sizes = elementSizes(*chunk.format);
  const int64_t limit = roundUp(chunkSize.count / sizes.weight + 1, kMemberElements);
  for (ChunkMember &member : chunk.members) {
    const int64_t elements = member.size.count / sizes.weight;
    if (elements == 0 || member.rule < 0)
      continue;
    const int64_t parts = (elements + limit - 1) / limit;
    const int64_t stride = roundUp((elements + parts - 1) / parts, kMemberElements);
    for (int64_t first = 0; first < elements; first += stride) {
      if (chunk.slices.empty() || first > 0)
        chunk.slices.emplace_back();
      Piece piece{.first = first,
                  .count = std::min(stride, elements - first),
                  .slice = static_cast<int32_t>(chunk.slices.size() - 1)};
      const auto take = [&](int elementSize) {
        Bytes &end = chunk.slices.back();
        return std::exchange(end, end + aligned({piece.count * elementSize}));
      };
      piece.firstMoment = take(sizes.moment);
      piece.secondMoment = take(sizes.moment);
      piece.master = take(sizes.master);
      member.pieces.push_back(piece);
    }
  }
}

Bytes roomFor(Bytes size, std::optional<WeightFormat> format) {
  return format ? Bytes{roundUp(size.count, kMemberElements * elementSizes(*format).weight)} : aligned(size);
}

/// Places the members one after the other, except that with `overlapping` their weights stay where they are.
void placeMembers(Chunk &chunk, Bytes chunkSize, bool overlapping) {
  chunk.size = chunk.gradientSize = {};
  chunk.slices.clear();
  for (ChunkMember &member : chunk.members) {
    if (!overlapping)
      member.offset = chunk.size;
    chunk.size = std::max(chunk.size, roomFor(member.offset + member.size, chunk.format));
    member.pieces.clear();
    if (member.rule >= 0)
      member.gradientOffset =
          std::exchange(chunk.gradientSize, chunk.gradientSize + roomFor(member.size, chunk.format));
  }
  if (chunk.format)
    sliceState(chunk, chunkSize);
}

DType weightType(WeightFormat format) {
  switch (format) {
  case WeightFormat::F32:
    return DType::F32;
  case WeightFormat::F64:
    return DType::F64;
  case WeightFormat::BF16:
  case WeightFormat::SplitBF16:
    return DType::BF16;
  case WeightFormat::F16:
  case WeightFormat::MasterF16:
    return DType::F16;
  }
  return DType::F32;
}

class ChunkRewriter {
public:
  ChunkRewriter(Graph &graph, const ChunkLayout &layout, const UpdateOptions &options,
                const solver::Machine &machine)
      : graph(graph), layout(layout), options(options), machine(machine) {
    for (const Chunk &chunk : layout.chunks) {
      ChunkBuffers &made = buffers.emplace_back();
      made.weights = graph.addBuffer({chunk.size, Role::Parameter, chunk.name, chunk.format});
      for (const ChunkMember &member : chunk.members)
        members[member.name] = {buffers.size() - 1, &member};
      if (!chunk.format)
        continue;
      const int64_t elements = chunk.gradientSize.count / elementSizes(*chunk.format).weight;
      const Bytes gradientSize{elements * elementSize(gradientType(*chunk.format))};
      made.gradients = graph.addBuffer({gradientSize, Role::Gradient, chunk.name + ".grad"});
      for (size_t slice = 0; slice < chunk.slices.size(); ++slice)
        made.slices.push_back(
            graph.addBuffer({chunk.slices[slice], Role::OptimizerState, chunk.sliceName(slice)}));
    }
    controls = graph.addBuffer({{sizeof(Controls)}, Role::Input, kControlsName.str()});
    rules = graph.addBuffer({kRulePair * layout.ruleCount, Role::Input, kRulesName.str()});
    verdict = graph.addBuffer({{sizeof(Verdict)}, Role::Output, kVerdictName.str()});
    partials = graph.addBuffer({{0}, Role::Temporary, "squares"});
  }

  void run() {
    bool trains = false;
    for (Node &node : graph.nodes) {
      if (node.op == builtin::kGradient) {
        lowerGradient(node);
        trains = true;
      }
      for (Operand &operand : node.operands)
        moveIntoChunk(operand);
    }
    if (trains) {
      graph.buffers[partials].size = Bytes{partialTotal * elementSize(DType::F64)};
      appendFinish();
      for (size_t chunk = 0; chunk < layout.chunks.size(); ++chunk)
        for (const ChunkMember &member : layout.chunks[chunk].members)
          if (members.find(member.name)->second.hasGradient)
            for (const Piece &piece : member.pieces)
              appendUpdate(chunk, member, piece);
    }
    dropUnusedBuffers(graph);
    numberVersions(graph);
  }

private:
  struct ChunkBuffers {
    BufferId weights = -1, gradients = -1;
    std::vector<BufferId> slices;
    bool collected = false;
  };
  struct Placement {
    size_t chunk = 0;
    const ChunkMember *member = nullptr;
    bool hasGradient = false;
  };

  DType gradientType(WeightFormat format) const {
    return options.accumulate && format != WeightFormat::F64 ? DType::F32 : weightType(format);
  }

  Operand whole(BufferId buffer, Access access) const {
    return flatView(buffer, access, DType::U8, graph.buffers[buffer].size.count);
  }

  void price(Node &node) const { node.time = machine.kernelLatency + traffic(node) / machine.deviceUpdate; }

  void moveIntoChunk(Operand &operand) {
    if (graph.buffers[operand.buffer].role != Role::Parameter)
      return;
    const Placement &place = members.find(graph.buffers[operand.buffer].name)->second;
    operand.buffer = buffers[place.chunk].weights;
    operand.offset += place.member->offset.count / elementSize(operand.dtype);
  }

  /// Operands: the gradient, its place in the chunk, its partial sums, the controls.
  void lowerGradient(Node &node) {
    Placement &place = members.find(graph.buffers[node.operands[0].buffer].name)->second;
    const WeightFormat format = *layout.chunks[place.chunk].format;
    const int64_t weightSize = elementSizes(format).weight;
    const int64_t count = place.member->size.count / weightSize;
    ChunkBuffers &chunk = buffers[place.chunk];
    const Operand source = node.operands[1];
    node.op = builtin::kCollect;
    node.operands = {flatView(source.buffer, Access::Read, source.dtype, count, source.offset),
                     flatView(chunk.gradients,
                              chunk.collected || options.accumulate ? Access::Write : Access::Define,
                              gradientType(format), count, place.member->gradientOffset.count / weightSize),
                     flatView(partials, partialTotal == 0 ? Access::Define : Access::Write, DType::F64,
                              partialCount(count), partialTotal),
                     whole(controls, Access::Read)};
    node.arguments = {{.kind = Argument::Kind::Int, .integer = static_cast<int64_t>(format)},
                      {.kind = Argument::Kind::Bool, .integer = options.accumulate}};
    price(node);
    partialTotal += partialCount(count);
    chunk.collected = place.hasGradient = true;
  }

  /// Operands: the partial sums, the controls, the verdict.
  void appendFinish() {
    Node node{.op = builtin::kFinish.str(), .phase = Phase::Backward};
    node.operands = {flatView(partials, Access::Read, DType::F64, partialTotal),
                     whole(controls, Access::Read), whole(verdict, Access::Define)};
    price(node);
    graph.append(std::move(node));
  }

  /// Operands: weights, gradients, both moments, the master (perhaps empty), two rules, perhaps the verdict.
  void appendUpdate(size_t chunk, const ChunkMember &member, const Piece &piece) {
    const WeightFormat format = *layout.chunks[chunk].format;
    const ElementSizes sizes = elementSizes(format);
    const ChunkBuffers &made = buffers[chunk];
    const auto first = [&](Bytes offset) { return offset.count / sizes.weight + piece.first; };
    const auto state = [&](Bytes offset, int elementSize) {
      return flatView(made.slices[piece.slice], Access::Write, DType::U8, piece.count * elementSize,
                      offset.count);
    };
    Node node{.op = builtin::kUpdate.str(), .phase = Phase::Update, .module = member.name};
    node.operands = {
        flatView(made.weights, Access::Write, weightType(format), piece.count, first(member.offset)),
        flatView(made.gradients, Access::Read, gradientType(format), piece.count,
                 first(member.gradientOffset)),
        state(piece.firstMoment, sizes.moment),
        state(piece.secondMoment, sizes.moment),
        state(piece.master, sizes.master),
        flatView(rules, Access::Read, DType::U8, kRulePair.count, kRulePair.count * member.rule)};
    if (options.needsVerdict)
      node.operands.push_back(whole(verdict, Access::Read));
    node.arguments = {{.kind = Argument::Kind::Int, .integer = static_cast<int64_t>(format)},
                      {.kind = Argument::Kind::Bool, .integer = options.accumulate}};
    price(node);
    graph.append(std::move(node));
  }

  Graph &graph;
  const ChunkLayout &layout;
  const UpdateOptions &options;
  const solver::Machine &machine;
  std::vector<ChunkBuffers> buffers;
  llvm::StringMap<Placement> members;
  BufferId controls, rules, verdict, partials;
  int64_t partialTotal = 0;
};

} // namespace

ChunkLayout layOutChunks(const Graph &graph, std::optional<Bytes> chunkSize) {
  const Bytes limit = chunkSize.value_or(defaultChunkSize(graph));
  ChunkLayout layout{.chunkSize = limit};
  std::map<std::optional<WeightFormat>, size_t> open;
  for (BufferId id : parametersByFirstUse(graph)) {
    const Buffer &parameter = graph.buffers[id];
    const Bytes room = roomFor(parameter.size, parameter.format);
    auto found = open.find(parameter.format);
    if (found == open.end() || layout.chunks[found->second].size + room > limit) {
      found = open.insert_or_assign(parameter.format, layout.chunks.size()).first;
      layout.chunks.push_back({"chunk" + std::to_string(found->second), parameter.format});
    }
    Chunk &chunk = layout.chunks[found->second];
    chunk.members.push_back({parameter.name, chunk.size, parameter.size});
    if (parameter.format)
      chunk.members.back().rule = layout.ruleCount++;
    chunk.size += room;
  }
  for (Chunk &chunk : layout.chunks)
    placeMembers(chunk, limit, /*overlapping=*/false);
  return layout;
}

void shareMemory(ChunkLayout &layout, const SharedRange &range) {
  Chunk shared;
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
    placeMembers(*home, layout.chunkSize, /*overlapping=*/false);
  }
  placeMembers(shared, layout.chunkSize, /*overlapping=*/true);
  layout.chunks.insert(layout.chunks.begin() + static_cast<std::ptrdiff_t>(place), std::move(shared));
  std::erase_if(layout.chunks, [](const Chunk &chunk) { return chunk.members.empty(); });
  for (size_t index = 0; index < layout.chunks.size(); ++index)
    layout.chunks[index].name = "chunk" + std::to_string(index);
}

void applyChunks(Graph &graph, const ChunkLayout &layout, const UpdateOptions &options,
                 const solver::Machine &machine) {
  ChunkRewriter(graph, layout, options, machine).run();
}

int32_t ruleOf(const Node &update) {
  return static_cast<int32_t>(update.operands.at(kRulesOperand).offset / kRulePair.count);
}

} // namespace memopt::passes
