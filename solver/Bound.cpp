// Every bound here has one form. Give each lane's work a price. In a second, the simulator does no more
// priced work than its best mix of running lanes, so a stretch of the step lasts at least the price of the
// cheapest way to do its work, over that rate. The budget enters at one call, the *waist*: what does not fit
// beside that call's own buffers must be copied or replayed.

#include "solver/Bound.h"

#include "solver/Recompute.h"
#include "solver/Simulator.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>
#include <map>
#include <numeric>

namespace memopt::solver {
namespace {

constexpr int kPriceSteps = 20, kRoomSteps = 128;

/// Of a second of each lane's uncontended work, such that the simulator does at most 1 per second.
class Prices {
public:
  Prices(const Problem &problem, double onCompute, double up, double down, double onHost) {
    const std::array<double, kLaneCount> raw{onCompute, up, down, onHost};
    double rate = std::ranges::max(raw);
    for (unsigned busy = 0; problem.overlap && busy < 8; ++busy) {
      const auto speeds = laneSpeeds(problem.machine, busy & 1, busy & 2, busy & 4);
      rate = std::max(rate, std::inner_product(raw.begin(), raw.end(), speeds.begin(), 0.0));
    }
    compute = onCompute / rate;
    host = onHost / rate;
    perByteUp = up / rate / problem.machine.toDevice.bytesPerSecond;
    perByteDown = down / rate / problem.machine.toHost.bytesPerSecond;
  }

  Seconds up(Bytes size) const { return Seconds(perByteUp * static_cast<double>(size.count)); }
  Seconds down(Bytes size) const { return Seconds(perByteDown * static_cast<double>(size.count)); }
  Seconds roundTrip(Bytes size) const { return up(size) + down(size); }

  const char *resource() const {
    const bool link = perByteUp + perByteDown > 0;
    return host > 0 ? (link ? "the host's optimizer and the link" : "compute and the host's optimizer")
           : link   ? "the link to the host"
                    : "compute";
  }

  double compute, host, perByteUp, perByteDown;
};

std::vector<Prices> priceGrid(const Problem &problem) {
  std::vector<Prices> grid;
  for (int up = 0; up <= kPriceSteps; ++up)
    for (int down = 0; up + down <= kPriceSteps; ++down)
      for (int host = 0; up + down + host <= kPriceSteps; ++host)
        grid.emplace_back(problem, kPriceSteps - up - down - host, up, down, host);
  return grid;
}

/// Lies under the time of a stretch, as a function of the room that the stretch is given at the waist.
struct Line {
  Seconds time;
  double perByte;
  const char *resource;

  Seconds at(Bytes room) const { return time - Seconds(perByte * static_cast<double>(room.count)); }
};

const Line &highest(llvm::ArrayRef<Line> lines, Bytes room) {
  return *std::ranges::max_element(lines, {}, [&](const Line &line) { return line.at(room); });
}

/// What updating one chunk takes.
struct ChunkWork {
  Seconds onDevice{0}, onHost{0};
  Bytes weights; ///< What the update writes and a call up to the waist reads.
  Bytes gradients, state;
};

class Bounder {
public:
  explicit Bounder(const Problem &problem) : problem(problem), grid(priceGrid(problem)) {
    for (CallIndex call = 0; call < problem.updateBegin; ++call)
      total += problem.calls[call].time;
    findWaist();
    measureBuffers();
    measureChunks();
    measureCuts();
  }

  Bound run() const {
    const Bound cycle = wholeCycle(), split = headAndTail();
    return split.time > cycle.time ? split : cycle;
  }

private:
  Bytes ownRoom(CallIndex call) const {
    Bytes own;
    for (const Use &use : problem.calls[call].uses)
      own += problem.room(use.buffer);
    return own;
  }

  /// The largest call near the start of the backward pass, where most is saved; or the largest of all.
  void findWaist() {
    const bool trains = problem.backwardBegin < problem.updateBegin;
    const CallIndex begin = trains ? problem.backwardBegin : 0;
    waist = begin;
    Seconds passed{0};
    for (CallIndex call = begin; call < problem.updateBegin && (!trains || passed <= total / 32); ++call) {
      passed += problem.calls[call].time;
      if (ownRoom(call) > ownRoom(waist))
        waist = call;
    }
    for (CallIndex call = 0; call <= waist; ++call)
      head += problem.calls[call].time;
    room = std::max(problem.budget - ownRoom(waist), Bytes{});
    atWaist.resize(problem.buffers.size());
    for (const Use &use : problem.calls[waist].uses)
      atWaist[use.buffer] = true;
  }

  /// A buffer of the waist's own never has to move.
  Bytes movable(BufferIndex buffer) const { return atWaist[buffer] ? Bytes{} : problem.buffers[buffer].size; }

  void measureBuffers() {
    readInHead.resize(problem.buffers.size());
    writtenInTail.resize(problem.buffers.size());
    std::vector<bool> seen(problem.buffers.size());
    for (CallIndex call = 0; call < problem.updateBegin; ++call) {
      if (call == waist + 1)
        seen.assign(seen.size(), false);
      for (const Use &use : problem.calls[call].uses) {
        const bool isState = problem.buffers[use.buffer].lifetime == Lifetime::State;
        if (use.reads && !seen[use.buffer] && isState) {
          if (call <= waist)
            readInHead[use.buffer] = true;
          else
            stateInTail += movable(use.buffer);
          if (call <= waist || !readInHead[use.buffer])
            otherState[use.buffer] = movable(use.buffer);
        }
        seen[use.buffer] = true;
        if (use.writes && call > waist)
          writtenInTail[use.buffer] = true;
      }
    }
  }

  void measureChunks() {
    std::vector<bool> counted(problem.buffers.size());
    for (const Chunk &chunk : problem.chunks) {
      ChunkWork &work = chunks.emplace_back();
      for (CallIndex update : chunk.updates) {
        work.onDevice += problem.calls[update].time;
        work.onHost += problem.calls[update].traffic / problem.machine.hostUpdate;
        waitsForAll &= readsLastResult(problem.calls[update]);
        for (const Use &use : problem.calls[update].uses) {
          if (!counted[use.buffer])
            countOperand(use, work);
          counted[use.buffer] = true;
        }
      }
      // An update whose weights the head does not need could run in the tail.
      const Use &first = problem.calls[chunk.updates.front()].uses.front();
      waitsForAll &= first.writes && readInHead[first.buffer];
    }
  }

  bool readsLastResult(const Call &update) const {
    return llvm::any_of(problem.calls[problem.updateBegin - 1].uses, [&](const Use &made) {
      return made.writes &&
             llvm::any_of(update.uses, [&](const Use &use) { return use.buffer == made.buffer; });
    });
  }

  void countOperand(const Use &use, ChunkWork &work) {
    const Buffer &buffer = problem.buffers[use.buffer];
    if (use.writes && use.reads && buffer.optimizerState) {
      work.state += movable(use.buffer);
      otherState.erase(use.buffer);
    } else if (use.writes && use.reads && readInHead[use.buffer]) {
      work.weights += movable(use.buffer);
      otherState.erase(use.buffer);
    } else if (!use.writes && writtenInTail[use.buffer] && buffer.lifetime != Lifetime::Output) {
      work.gradients += buffer.size;
      otherState.erase(use.buffer);
    }
  }

  /// The cut counts aligned sizes where copies move exact ones, so each buffer's padding is taken off.
  void measureCuts() {
    const ReplayRules rules(problem);
    Bytes padding;
    for (BufferIndex buffer = 0; buffer < std::ssize(problem.buffers); ++buffer)
      if (rules.firstWriter[buffer] >= 0)
        padding += problem.room(buffer) - problem.buffers[buffer].size;
    SavingCut cut(problem, rules, waist + 1, {}, atWaist);
    const bool trains = problem.backwardBegin < problem.updateBegin;
    const bool replays = problem.recomputation != Recomputation::Never;
    for (int halfOctave = -4; halfOctave <= 20; ++halfOctave) {
      const double exchange = problem.machine.toDevice.bytesPerSecond * std::exp2(halfOctave / 2.0);
      cuts[exchange] =
          trains ? std::max(cut.minimise({replays ? exchange : 1e30}) - padding, Bytes{}) : Bytes{};
    }
  }

  /// At most the saved bytes + `exchange` x the replay time of any plan.
  Bytes cutAt(double exchange) const {
    const auto above = cuts.upper_bound(exchange);
    return above == cuts.begin() ? Bytes{} : std::prev(above)->second;
  }

  /// Over a whole update, what is not in the arena at the waist comes in once, and goes out once if changed.
  Bound wholeCycle() const {
    Bytes frozen;
    for (const auto &[buffer, size] : otherState)
      frozen += size;
    std::vector<Line> lines;
    for (const Prices &price : grid) {
      const double perByte = price.perByteUp + price.perByteDown;
      Seconds time = price.compute * total * problem.accumulate + price.up(frozen);
      if (perByte > 0)
        time += price.roundTrip(cutAt(price.compute / perByte));
      for (const ChunkWork &chunk : chunks)
        time += std::min(price.host * chunk.onHost + price.up(chunk.weights) + price.down(chunk.gradients),
                         price.compute * chunk.onDevice + price.roundTrip(chunk.state + chunk.weights));
      lines.push_back({time, perByte, price.resource()});
    }
    const Line &line = highest(lines, room);
    return {line.at(room), line.resource};
  }

  /// From the waist to the end of the backward pass, by the room for all but optimizer state.
  std::vector<Line> tailLines() const {
    Bytes gradients;
    for (const ChunkWork &chunk : chunks)
      gradients += chunk.gradients;
    const Bytes spilled = waitsForAll ? gradients - problem.budget : Bytes{};
    std::vector<Line> lines{{total - head, 0, "compute"}};
    for (const auto &[exchange, cut] : cuts)
      for (double downShare : {0.0, 0.5, 1.0}) {
        const double up = problem.machine.toDevice.bytesPerSecond / exchange;
        const Prices price(problem, 1, up, up * downShare, 0);
        lines.push_back({price.compute * (total - head) + price.up(cut + stateInTail) + price.down(spilled),
                         price.perByteUp, "recomputation and the link"});
      }
    return lines;
  }

  /// From the end of one backward pass to the next waist, by the room for optimizer state. If updates wait
  /// for the verdict, all of them lie in here.
  std::vector<Line> headLines() const {
    std::vector<Line> lines{{head, 0, "compute"}};
    if (!waitsForAll)
      return lines;
    for (const Prices &price : grid) {
      // At its start the whole arena may hold what the updates need. At its end, changed weights may fill
      // the room that the state leaves, so their way out is either left aside or given all the room.
      Seconds stateOnly = price.compute * head - price.up(problem.budget), withWeights = stateOnly;
      for (const ChunkWork &chunk : chunks) {
        const Seconds onHost = price.host * chunk.onHost + price.up(chunk.weights);
        const Seconds onDevice = price.compute * chunk.onDevice + price.roundTrip(chunk.state) +
                                 price.up(chunk.weights + chunk.gradients);
        stateOnly += std::min(onHost, onDevice);
        withWeights += std::min(onHost, onDevice + price.down(chunk.weights));
      }
      lines.push_back({stateOnly, price.perByteDown, price.resource()});
      lines.push_back({withWeights - price.down(room), 0, price.resource()});
    }
    return lines;
  }

  /// The two stretches share the room. Giving both the better end of each step keeps the minimum a bound.
  Bound headAndTail() const {
    const std::vector<Line> heads = headLines(), tails = tailLines();
    Bound least{Seconds::max()};
    for (int step = 0; step < kRoomSteps; ++step) {
      const Bytes forState{room.count / kRoomSteps * (step + 1) + kRoomSteps};
      const Bytes forRest{room.count - room.count / kRoomSteps * step};
      const Line &first = highest(heads, forState), &second = highest(tails, forRest);
      const bool headBinds = first.at(forState) - head >= second.at(forRest) - (total - head);
      if (const Seconds time = first.at(forState) + second.at(forRest); time < least.time)
        least = {time, headBinds ? first.resource : second.resource};
    }
    least.time += (problem.accumulate - 1) * (head + highest(tails, room).at(room));
    return least;
  }

  const Problem &problem;
  const std::vector<Prices> grid;
  CallIndex waist = 0;
  Seconds total{0}, head{0}; ///< Of the forward and backward calls, and of those up to the waist.
  Bytes room;                ///< Beside the waist's own buffers.
  std::vector<bool> atWaist, readInHead, writtenInTail;
  Bytes stateInTail;
  std::map<BufferIndex, Bytes> otherState; ///< Read by the step, and not counted in `chunks`.
  std::vector<ChunkWork> chunks;
  bool waitsForAll = true; ///< Every update follows the whole backward pass and precedes the next waist.
  std::map<double, Bytes> cuts;
};

} // namespace

Bound lowerBound(const Problem &problem) {
  return problem.updateBegin == 0 ? Bound{Seconds(0), "compute"} : Bounder(problem).run();
}

} // namespace memopt::solver
