#include "tests/passes/Oracles.h"

#include <llvm/ADT/BitVector.h>
#include <llvm/ADT/Hashing.h>
#include <llvm/ADT/STLExtras.h>

#include <array>
#include <deque>
#include <set>

namespace memopt::test {
namespace {

using namespace ir;

/// Cells [begin, end) of one memory, which holds a cell per host copy and then a cell per aligned arena unit.
struct Touch {
  int64_t begin = 0, end = 0;
  bool writes = false;
};

/// Per node, what each operand touches; for a copy, its source and its destination. A buffer with no range,
/// as in a logical graph, is at its host cell.
std::vector<std::vector<Touch>> findTouches(const Graph &graph) {
  std::vector<std::optional<Bytes>> offsets;
  for (const Buffer &buffer : graph.buffers)
    offsets.push_back(buffer.resident);
  const auto touch = [&](BufferId id, bool onHost, bool writes) {
    if (onHost || !offsets[id])
      return Touch{id, id + 1, writes};
    const int64_t begin = std::ssize(offsets) + offsets[id]->count / kAlignment.count;
    return Touch{begin, begin + aligned(graph.buffers[id].size).count / kAlignment.count, writes};
  };
  std::vector<std::vector<Touch>> touches;
  for (const Node &node : graph.nodes) {
    std::vector<Touch> &own = touches.emplace_back();
    const bool prefetch = node.kind == NodeKind::Prefetch;
    if (node.kind == NodeKind::Alloc)
      offsets[node.buffer] = node.offset;
    if (prefetch || node.kind == NodeKind::Offload)
      own = {touch(node.buffer, prefetch, false), touch(node.buffer, !prefetch, true)};
    for (const Operand &operand : node.operands)
      own.push_back(graph.buffers[operand.buffer].size.count == 0
                        ? Touch{}
                        : touch(operand.buffer, node.lane == Lane::Host, operand.changes()));
  }
  return touches;
}

bool conflict(const std::vector<Touch> &first, const std::vector<Touch> &second) {
  for (const Touch &a : first)
    for (const Touch &b : second)
      if ((a.writes || b.writes) && a.begin < b.end && b.begin < a.end)
        return true;
  return false;
}

class Interpreter {
public:
  Interpreter(const Graph &graph, Random &random)
      : graph(graph), random(random), touches(findTouches(graph)) {}

  Observations run() {
    for (step = 0; step < kObservedSteps + 1; ++step) {
      for (BufferId id = 0; id < std::ssize(graph.buffers); ++id)
        if (step == 0 || graph.buffers[id].role == Role::Input)
          store(home(id), llvm::hash_value(graph.buffers[id].name));
      runLanes();
      for (BufferId id = 0; id < std::ssize(graph.buffers); ++id)
        if (graph.buffers[id].role == Role::Output)
          observe(step, graph.buffers[id].name, load(home(id)));
    }
    return std::move(observations);
  }

private:
  static constexpr int kObservedSteps = 2;

  Touch home(BufferId id) const {
    const Buffer &buffer = graph.buffers[id];
    if (!buffer.resident)
      return {id, id + 1};
    const int64_t begin = std::ssize(graph.buffers) + buffer.resident->count / kAlignment.count;
    return {begin, begin + aligned(buffer.size).count / kAlignment.count};
  }

  void store(Touch place, uint64_t value) {
    cells.resize(std::max<size_t>(cells.size(), place.end));
    std::fill(cells.begin() + place.begin, cells.begin() + place.end, value);
  }

  /// A range that is partly overwritten reads as noise.
  uint64_t load(Touch place) {
    cells.resize(std::max<size_t>(cells.size(), place.end));
    for (int64_t cell = place.begin; cell < place.end; ++cell)
      if (cells[cell] != cells[place.begin])
        return random();
    return place.begin == place.end ? 0 : cells[place.begin];
  }

  void observe(int when, const std::string &what, uint64_t value) {
    if (when < kObservedSteps)
      observations[{when, what}] = value;
  }

  /// Lanes take turns of random length, so that one often runs as far ahead as its waits allow.
  void runLanes() {
    std::array<std::deque<size_t>, kLaneCount> lanes;
    for (size_t position = 0; position < graph.nodes.size(); ++position)
      lanes[indexOf(graph.nodes[position].lane)].push_back(position);
    std::set<NodeId> finished;
    while (finished.size() < graph.nodes.size()) {
      std::deque<size_t> &lane = lanes[random() % kLaneCount];
      for (uint64_t turn = random() % 64; turn > 0 && !lane.empty(); --turn, lane.pop_front()) {
        const Node &node = graph.nodes[lane.front()];
        if (node.kind == NodeKind::Wait && !finished.contains(node.target))
          break;
        execute(node, touches[lane.front()]);
        finished.insert(node.id);
      }
    }
  }

  void execute(const Node &node, const std::vector<Touch> &places) {
    if (node.kind == NodeKind::Prefetch || node.kind == NodeKind::Offload)
      store(places[1], load(places[0]));
    if (node.kind != NodeKind::Call || (node.deferred && step == 0))
      return;
    const int when = step - int{node.deferred};
    uint64_t inputs = llvm::hash_combine(node.replays.value_or(node.id), when), effects = 0;
    for (size_t index = 0; index < places.size(); ++index)
      if (const Operand &operand = node.operands[index]; operand.needsData()) {
        uint64_t &digest = operand.access == Access::Effect ? effects : inputs;
        digest = llvm::hash_combine(digest, load(places[index]));
      }
    for (size_t index = 0; index < places.size(); ++index)
      if (const Operand &operand = node.operands[index]; operand.changes())
        store(places[index],
              llvm::hash_combine(inputs, index, operand.access == Access::Effect ? effects : 0));
    if (!node.replays)
      observe(when, "#" + std::to_string(node.id), llvm::hash_combine(inputs, effects));
  }

  const Graph &graph;
  Random &random;
  std::vector<std::vector<Touch>> touches;
  std::vector<uint64_t> cells;
  Observations observations;
  int step = 0;
};

} // namespace

bool hasRace(const Graph &placed) {
  const std::vector<std::vector<Touch>> touches = findTouches(placed);
  const std::vector<Node> &nodes = placed.nodes;
  std::vector<llvm::BitVector> follows(nodes.size(), llvm::BitVector(nodes.size()));
  for (size_t later = 0; later < nodes.size(); ++later) {
    for (size_t earlier = later; earlier-- > 0;) {
      const bool direct =
          nodes[earlier].lane == nodes[later].lane || nodes[earlier].id == nodes[later].target;
      if (follows[later][earlier])
        continue;
      if (direct)
        follows[later].set(earlier) |= follows[earlier];
      else if (conflict(touches[earlier], touches[later]))
        return true;
    }
  }
  return false;
}

Observations interpret(const Graph &graph, Random &random) { return Interpreter(graph, random).run(); }

} // namespace memopt::test
