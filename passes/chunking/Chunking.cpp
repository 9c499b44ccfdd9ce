#include "passes/chunking/Chunking.h"

#include "ir/Editing.h"
#include "ir/UpdateCalls.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringSet.h>

namespace memopt::passes {
namespace {

using namespace ir;

/// Adds one process's chunks to a graph, with the calls that collect their gradients and update them.
class ChunkRewriter {
public:
  ChunkRewriter(Graph &graph, const ChunkLayout &layout, const UpdateOptions &options, const Machine &machine)
      : graph(graph), layout(layout), options(options), machine(machine) {
    for (const Chunk &chunk : layout.chunks) {
      ChunkBuffers &made = buffers.emplace_back();
      made.weights = graph.addBuffer(chunk.weightBuffer());
      for (const ChunkMember &member : layout.wholeChunks()[buffers.size() - 1].members)
        places[member.name] = {buffers.size() - 1, &member};
      if (!chunk.format)
        continue;
      made.gradients = graph.addBuffer(chunk.gradientBuffer(keepsWide()));
      for (size_t slice = 0; slice < chunk.slices.size(); ++slice)
        made.slices.push_back(graph.addBuffer(chunk.sliceBuffer(slice)));
    }
    controls = graph.addBuffer({{sizeof(Controls)}, Role::Input, kControlsName.str()});
    settings = graph.addBuffer({kSettingsPair * layout.trainedCount, Role::Input, kSettingsName.str()});
    stats = graph.addBuffer({{sizeof(GradientStats)}, Role::Output, kStatsName.str()});
    partials = graph.addBuffer({{0}, Role::Temporary, "squares"});
  }

  virtual ~ChunkRewriter() = default;

  void run() {
    const bool trains =
        llvm::any_of(graph.nodes, [](const Node &node) { return node.op == builtin::kGradient; });
    for (Node &node : std::exchange(graph.nodes, {}))
      lower(std::move(node));
    if (trains) {
      graph.buffers[partials].size = Bytes{partialTotal * elementSize(DType::F64)};
      appendStats();
      for (size_t chunk = 0; chunk < layout.chunks.size(); ++chunk)
        for (const ChunkMember &member : layout.chunks[chunk].members)
          if (withGradient.contains(member.name))
            for (const Piece &piece : member.pieces)
              appendUpdate(chunk, member, piece);
    }
    dropUnusedBuffers(graph);
    numberVersions(graph);
  }

protected:
  /// Where a parameter lies among `layout.wholeChunks()`.
  struct Place {
    size_t chunk = 0;
    const ChunkMember *member = nullptr;
  };

  /// Appends what takes the place of `node`, one of the graph's own.
  virtual void lower(Node node) {
    if (node.op == builtin::kGradient) {
      const Place &place = placeOf(node.operands[0]);
      makeCollect(node, node.operands[1], place.chunk, *place.member);
    }
    for (Operand &operand : node.operands)
      if (graph.buffers[operand.buffer].role == Role::Parameter) {
        const Place &place = placeOf(operand);
        moveTo(operand, buffers[place.chunk].weights, *place.member);
      }
    graph.nodes.push_back(std::move(node));
  }

  /// Appends the calls that turn the partial sums into the stats.
  virtual void appendStats() { appendFinish(allPartials(), controls, stats); }

  const Place &placeOf(const Operand &parameter) const {
    return places.find(graph.buffers[parameter.buffer].name)->second;
  }

  static void moveTo(Operand &operand, BufferId buffer, const ChunkMember &member) {
    operand.buffer = buffer;
    operand.offset += member.offset.count / elementSize(operand.dtype);
  }

  /// Makes `node` collect `source` into this process's gradients of `member`. The norm counts it unless
  /// `uncounted` takes its squares. Operands: the gradient, its place in the chunk, its partial sums, the
  /// controls.
  void makeCollect(Node &node, Operand source, size_t chunk, const ChunkMember &member,
                   std::optional<Operand> uncounted = std::nullopt) {
    const WeightFormat format = *layout.chunks[chunk].format;
    const int64_t weightSize = elementSizes(format).weight, count = member.size.count / weightSize;
    ChunkBuffers &made = buffers[chunk];
    node.op = builtin::kCollect;
    node.operands = {
        flatView(source.buffer, Access::Read, source.dtype, count, source.offset),
        flatView(made.gradients, made.collected || options.accumulate ? Access::Write : Access::Define,
                 gradientType(format, keepsWide()), count, member.gradientOffset.count / weightSize),
        uncounted.value_or(flatView(partials, partialTotal == 0 ? Access::Define : Access::Write, DType::F64,
                                    partialCount(count), partialTotal)),
        whole(controls, Access::Read)};
    const bool wasWidened = layout.isSharded() && source.dtype != weightType(format);
    node.arguments = {integer(static_cast<int64_t>(wasWidened ? WeightFormat::F32 : format)),
                      {.kind = Argument::Kind::Bool, .integer = options.accumulate}};
    price(node);
    partialTotal += uncounted ? 0 : partialCount(count);
    made.collected = true;
    withGradient.insert(member.name);
  }

  /// Operands: the partial sums, the controls, the stats.
  void appendFinish(Operand sums, BufferId steering, BufferId result) {
    Node node{.op = builtin::kFinish.str(), .phase = Phase::Backward};
    node.operands = {std::move(sums), whole(steering, Access::Read), whole(result, Access::Define)};
    price(node);
    graph.append(std::move(node));
  }

  Operand allPartials() const { return flatView(partials, Access::Read, DType::F64, partialTotal); }

  Operand whole(BufferId buffer, Access access) const {
    return flatView(buffer, access, DType::U8, graph.buffers[buffer].size.count);
  }

  void price(Node &node) const { node.time = machine.kernelLatency + traffic(node) / machine.deviceUpdate; }

  struct ChunkBuffers {
    BufferId weights = -1, gradients = -1;
    std::vector<BufferId> slices;
    bool collected = false;
  };

  Graph &graph;
  const ChunkLayout &layout;
  const UpdateOptions &options;
  const Machine &machine;
  std::vector<ChunkBuffers> buffers;
  BufferId controls, stats;

private:
  bool keepsWide() const { return options.accumulate || (layout.isSharded() && options.wideReduction); }

  void appendUpdate(size_t chunk, const ChunkMember &member, const Piece &piece) {
    const ChunkBuffers &made = buffers[chunk];
    Node node = updateCall(*layout.chunks[chunk].format, keepsWide(), member, piece,
                           {made.weights, made.gradients, made.slices[piece.slice], settings,
                            options.needsStats ? std::optional(stats) : std::nullopt});
    price(node);
    graph.append(std::move(node));
  }

  llvm::StringMap<Place> places;
  llvm::StringSet<> withGradient;
  BufferId settings, partials;
  int64_t partialTotal = 0;
};

/// A whole chunk is an activation that an all-gather makes from the ranks' shards. Its gradient is a
/// temporary, which a reduce-scatter sums in place; the rank then collects its own share as one process would
/// a gradient. The first argument of either collective is a tag, by which the ranks agree on their order.
class ShardRewriter final : public ChunkRewriter {
public:
  ShardRewriter(Graph &graph, const ChunkLayout &layout, const UpdateOptions &options, const Machine &machine)
      : ChunkRewriter(graph, layout, options, machine), wholes(layout.chunks.size()),
        plainControls(graph.addBuffer({{sizeof(Controls)}, Role::Input, kPlainControlsName.str()})) {
    for (const Node &node : graph.nodes) {
      if (node.op == builtin::kGradient) {
        const Place &place = placeOf(node.operands[0]);
        wholes[place.chunk].awaited.push_back(place.member);
        continue;
      }
      for (const Operand &operand : node.operands)
        if (graph.buffers[operand.buffer].role == Role::Parameter)
          wholes[placeOf(operand).chunk].used = true;
    }
  }

private:
  struct Whole {
    BufferId weights = -1, gradients = -1;
    bool used = false;
    std::vector<const ChunkMember *> awaited; ///< The members that get a gradient.
    size_t arrived = 0;
  };

  bool isCut(size_t chunk) const {
    return !layout.chunks[chunk].replicated && layout.chunks[chunk].size > Bytes{};
  }

  void lower(Node node) override {
    // Whatever the backward pass alone reads is gathered before it, so that no gather waits for a reduction.
    if (node.phase != Phase::Forward && !std::exchange(inBackward, true))
      for (size_t chunk = 0; chunk < wholes.size(); ++chunk)
        if (wholes[chunk].used && isCut(chunk))
          gather(chunk, node);
    if (node.op == builtin::kGradient)
      return lowerGradient(std::move(node));
    for (Operand &operand : node.operands) {
      if (graph.buffers[operand.buffer].role != Role::Parameter)
        continue;
      const Place &place = placeOf(operand);
      if (isCut(place.chunk) && operand.changes())
        throw Failure("this step writes to " + place.member->name + ", which is sharded",
                      "give an example that makes the same write, so that every rank keeps all of it");
      moveTo(operand, isCut(place.chunk) ? gather(place.chunk, node) : buffers[place.chunk].weights,
             *place.member);
    }
    graph.nodes.push_back(std::move(node));
  }

  /// A ring's time, for `size` bytes in all.
  Seconds timeOf(Bytes size) const {
    const int others = layout.ranks - 1;
    return machine.kernelLatency + machine.hopLatency * others +
           Bytes{size.count / layout.ranks * others} / machine.interconnect + size / machine.deviceUpdate;
  }

  BufferId gather(size_t chunk, const Node &user) {
    BufferId &gathered = wholes[chunk].weights;
    if (gathered >= 0)
      return gathered;
    const Chunk &shard = layout.chunks[chunk];
    gathered = graph.addBuffer({shard.size * layout.ranks, Role::Activation, shard.name + ".whole"});
    graph.append({.op = builtin::kAllGather.str(),
                  .operands = {whole(buffers[chunk].weights, Access::Read), whole(gathered, Access::Define)},
                  .arguments = {integer(2 * static_cast<int64_t>(chunk))},
                  .module = user.module,
                  .time = timeOf(shard.size * layout.ranks)});
    return gathered;
  }

  Operand unwantedSquares(int64_t count) {
    const BufferId scratch =
        graph.addBuffer({{partialCount(count) * elementSize(DType::F64)}, Role::Temporary});
    return flatView(scratch, Access::Define, DType::F64, partialCount(count));
  }

  void lowerGradient(Node node) {
    const Place place = placeOf(node.operands[0]);
    const Chunk &shard = layout.chunks[place.chunk];
    const WeightFormat format = *shard.format;
    const DType type = gradientType(format, options.wideReduction);
    const int64_t width = elementSizes(format).weight, count = place.member->size.count / width;
    const int64_t share = shard.gradientSize.count / width,
                  all = share * (shard.replicated ? 1 : layout.ranks);
    Whole &made = wholes[place.chunk];
    if (made.arrived == 0)
      made.gradients =
          graph.addBuffer({{all * elementSize(type)}, Role::Temporary, shard.name + ".whole.grad"});
    const Operand source = node.operands[1];
    node.op = builtin::kCollect;
    node.operands = {flatView(source.buffer, Access::Read, source.dtype, count, source.offset),
                     flatView(made.gradients, made.arrived == 0 ? Access::Define : Access::Write, type, count,
                              place.member->gradientOffset.count / width),
                     unwantedSquares(count), whole(plainControls, Access::Read)};
    node.arguments = {integer(static_cast<int64_t>(format)),
                      {.kind = Argument::Kind::Bool, .integer = type != weightType(format)}};
    price(node);
    graph.nodes.push_back(std::move(node));
    if (++made.arrived == made.awaited.size())
      reduce(
          place.chunk, flatView(made.gradients, Access::Write, type, all),
          flatView(made.gradients, Access::Write, type, share, shard.replicated ? 0 : share * layout.rank));
  }

  /// The second argument lists the `trainedIndex` of each parameter that has a gradient.
  void reduce(size_t chunk, const Operand &all, const Operand &share) {
    const Chunk &shard = layout.chunks[chunk];
    const std::string module = graph.nodes.back().module;
    Argument parameters{.kind = Argument::Kind::List};
    for (const ChunkMember *member : wholes[chunk].awaited)
      parameters.items.push_back(integer(member->trainedIndex));
    graph.append({.op = builtin::kReduceScatter.str(),
                  .operands = {all, share},
                  .arguments = {integer(2 * static_cast<int64_t>(chunk) + 1), parameters},
                  .phase = Phase::Backward,
                  .module = module,
                  .time = timeOf(graph.buffers[all.buffer].size * (shard.replicated ? 2 : 1))});
    const int64_t width = elementSizes(*shard.format).weight;
    for (const ChunkMember &part : shard.members) {
      if (llvm::none_of(wholes[chunk].awaited,
                        [&](const ChunkMember *member) { return member->trainedIndex == part.trainedIndex; }))
        continue;
      Node node{.phase = Phase::Backward, .module = module};
      Operand source = share;
      source.offset += part.gradientOffset.count / width;
      const bool counts = !shard.replicated || layout.rank == 0;
      makeCollect(node, source, chunk, part,
                  counts ? std::nullopt : std::optional(unwantedSquares(part.size.count / width)));
      graph.append(std::move(node));
    }
  }

  /// The rank's own norm, which starts its statistics, becomes the one partial sum of the common ones.
  void appendStats() override {
    static_assert(offsetof(GradientStats, norm) == 0);
    const BufferId own = graph.addBuffer({{sizeof(GradientStats)}, Role::Temporary, "own_verdict"});
    appendFinish(allPartials(), plainControls, own);
    graph.append({.op = builtin::kReduceNorm.str(),
                  .operands = {flatView(own, Access::Write, DType::F64, 1)},
                  .phase = Phase::Backward,
                  .time = 2 * timeOf({})});
    appendFinish(flatView(own, Access::Read, DType::F64, 1), controls, stats);
  }

  std::vector<Whole> wholes;
  BufferId plainControls;
  bool inBackward = false;
};

} // namespace

void applyChunks(Graph &graph, const ChunkLayout &layout, const UpdateOptions &options,
                 const Machine &machine) {
  if (layout.isSharded())
    ShardRewriter(graph, layout, options, machine).run();
  else
    ChunkRewriter(graph, layout, options, machine).run();
}

void priceSharedKernels(Graph &graph, const Machine &machine) {
  const Node *first = nullptr; // Of the calls that share the last kernel.
  for (Node &call : graph.nodes) {
    const bool isSmall = (call.op == builtin::kCollect || call.op == builtin::kUpdate) &&
                         !call.operands.empty() &&
                         elementCount(call.operands[0]) <= kMostElementsToShareKernel;
    if (isSmall && first && first->op == call.op && &call < first + kMostInKernel)
      call.time = traffic(call) / machine.deviceUpdate;
    else
      first = isSmall ? &call : nullptr;
  }
}

} // namespace memopt::passes
