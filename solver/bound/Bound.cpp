// The bound is a Lagrangian dual. Put a price on each lane's work, low enough that a second of the simulator
// never does work worth more than a second, and a rent on each byte of the arena. Then no plan is faster than
// the cheapest way to do all the work, less the rent for the whole arena. Any prices give a bound, so looking
// for the best can only be incomplete, never wrong.

#include "solver/bound/Bound.h"

#include "solver/Simulator.h"
#include "solver/bound/Demand.h"
#include "support/Ranges.h"

#include <cmath>
#include <random>

namespace memopt::solver {
namespace {

constexpr int kTrials = 12000;

/// Each is at least 0, in seconds per second of the lane's work. A rent is per second that the bytes would
/// take to reach the device.
enum Price : uint8_t { HeadUp, HeadDown, Host, WaistRent, CarryRent, TailUp, TailDown, EndRent, PriceCount };
using Prices = std::array<double, PriceCount>;

/// The prices within one stretch: of a second of compute or of the host, and of a byte copied.
struct Tariff {
  double compute, up, down, host;
};

double bytes(Bytes size) { return static_cast<double>(size.count); }

/// The cheapest way to meet a demand at given prices. The rents are for a byte that is in the arena at the
/// waist, for one that is there when the backward pass ends, and for one that is there between two runs.
class Bill {
public:
  Bill(const Problem &problem, Tariff head, Tariff tail, double waist, double end, double between)
      : problem(problem), runs(problem.accumulate), head(head), tail(tail), waist(waist), end(end),
        between(between), headsUp(head.up + (runs - 1) * tail.up), tailsUp(runs * tail.up) {}

  Seconds total(const Demand &demand) const {
    // The heads of the later runs hold no update, and pay the tail's prices.
    double sum = (head.compute + (runs - 1) * tail.compute) * demand.head.count() +
                 runs * tail.compute * demand.tail.count() + saved(demand) + unchanged(demand.otherState, 1) +
                 unchanged(demand.compressedState, demand.compressedShare);
    for (const ChunkDemand &chunk : demand.chunks)
      sum += std::min(onHost(chunk), onDevice(chunk));
    return Seconds(sum - waist * bytes(demand.room) - (end + between) * bytes(problem.budget));
  }

private:
  double orResident(double moved) const { return std::min(moved, waist + end + between); }

  /// The cut is concave in the exchange rate, so its chords lie below it.
  double saved(const Demand &demand) const {
    const double perByte = std::min(waist, tailsUp + head.down + (runs - 1) * tail.down);
    if (perByte <= 0)
      return 0;
    const double exchange = runs * tail.compute / perByte;
    const auto above = demand.cuts.upper_bound(exchange), below = std::prev(above);
    const double part =
        above == demand.cuts.end() ? 0 : (exchange - below->first) / (above->first - below->first);
    return perByte * (bytes(below->second) + (part > 0 ? part * bytes(above->second - below->second) : 0));
  }

  /// Of state that starts each run on the host, and is first read in the tail.
  double intoTail(double share = 1) const { return std::min(share * tailsUp, waist + share * headsUp); }

  /// Of state that the head reads, and that may be carried there from the run before.
  double intoHead(double share) const { return std::min(share * headsUp, end + between); }

  /// `share` of each byte is copied.
  double unchanged(const StateDemand &state, double share) const {
    return bytes(state.headOnly) * orResident(share * headsUp) +
           bytes(state.tailOnly) * orResident(intoTail(share)) +
           bytes(state.both) * orResident(intoHead(share) + std::min(waist, share * tailsUp));
  }

  double onHost(const ChunkDemand &chunk) const {
    const double gradientOut = std::min(tail.down, end + head.down);
    return head.host * chunk.onHost.count() + bytes(chunk.weights.headOnly) * headsUp +
           bytes(chunk.weights.tailOnly) * intoTail() +
           bytes(chunk.weights.both) * (headsUp + std::min(waist, tailsUp)) +
           bytes(chunk.gradients) * gradientOut +
           bytes(chunk.accumulators) * (intoTail() + (runs - 1) * tail.down + gradientOut);
  }

  double onDevice(const ChunkDemand &chunk) const {
    const double in = std::min(head.up, tail.up + end), out = std::min(head.down, waist + tail.down);
    const double outAndBack = std::min(head.down + tailsUp, waist + std::min(head.down, tail.down));
    const double gradient = std::min(end, tail.down + head.up);
    return head.compute * chunk.onDevice.count() + bytes(chunk.optimizerState) * orResident(in + out) +
           bytes(chunk.weights.headOnly) * orResident(headsUp + out) +
           bytes(chunk.weights.tailOnly) * orResident(intoTail()) +
           bytes(chunk.weights.both) * orResident(headsUp + outAndBack) + bytes(chunk.gradients) * gradient +
           bytes(chunk.accumulators) * orResident(intoTail() + (runs - 1) * tail.down + gradient);
  }

  const Problem &problem;
  double runs;
  Tariff head, tail;
  double waist, end, between;
  double headsUp, tailsUp; ///< Of one byte in each run.
};

class Bounder {
public:
  explicit Bounder(const Problem &problem) : problem(problem), demand(measureDemand(problem)) {
    for (unsigned busy = 0; busy < speeds.size(); ++busy)
      speeds[busy] = laneSpeeds(problem.machine, busy & 1, busy & 2, busy & 4);
  }

  Bound run() const {
    Bound bound = climb(false);
    if (demand.updatesInHead)
      if (Bound split = climb(true); split.time > bound.time)
        bound = std::move(split);
    return bound;
  }

private:
  /// Lowers the prices until no mix of lanes earns more than 1, and gives compute what is left.
  Tariff tariff(double &up, double &down, double &host) const {
    double earned = problem.overlap ? 0 : std::max({up, down, host});
    for (size_t busy = 0; problem.overlap && busy < speeds.size(); ++busy)
      earned = std::max(earned, up * speeds[busy][indexOf(Lane::ToDevice)] +
                                    down * speeds[busy][indexOf(Lane::ToHost)] +
                                    host * speeds[busy][indexOf(Lane::Host)]);
    for (double *price : {&up, &down, &host})
      *price /= std::max(earned, 1.0);
    return {problem.overlap ? std::max(1 - earned, 0.0) : 1, up / problem.machine.toDevice.bytesPerSecond,
            down / problem.machine.toHost.bytesPerSecond, host};
  }

  /// Only a `split` step has prices of its own for the tail. That is sound if no update can run there.
  Seconds evaluate(Prices &prices, bool split) const {
    const double link = problem.machine.toDevice.bytesPerSecond;
    double idleHost = 0;
    const Tariff head = tariff(prices[HeadUp], prices[HeadDown], prices[Host]);
    const Tariff tail = split ? tariff(prices[TailUp], prices[TailDown], idleHost) : head;
    return Bill(problem, head, tail, prices[WaistRent] / link, split ? prices[EndRent] / link : 0,
                prices[CarryRent] / link)
        .total(demand);
  }

  /// A random ascent, which passes the ridges on which moving one price at a time would stop.
  Bound climb(bool split) const {
    std::mt19937 random; // Its default seed, and its raw output, are the same everywhere.
    const auto unit = [&] { return std::ldexp(static_cast<double>(random()), -32); };
    Prices best{};
    Seconds time = evaluate(best, split);
    for (int trial = 0; trial < kTrials; ++trial) {
      Prices next = best;
      const double reach = std::exp2(-9 * unit());
      for (size_t price = 0; price < (split ? PriceCount : TailUp); ++price)
        if (unit() < 0.6)
          next[price] = std::max(0.0, next[price] + reach * (2 * unit() - 1));
      if (const Seconds bound = evaluate(next, split); bound > time) {
        time = bound;
        best = next;
      }
    }
    return {time, resource(best, time, split)};
  }

  const char *resource(const Prices &prices, Seconds time, bool split) const {
    constexpr double kNotable = 0.05;
    Seconds compute = (demand.head + demand.tail) * problem.accumulate;
    for (const ChunkDemand &chunk : demand.chunks)
      compute += chunk.onDevice;
    if (time <= compute * (1 + kNotable))
      return "compute";
    // Where the host has little to do, its price can be anything.
    Prices freeHost = prices;
    freeHost[Host] = 0;
    if (evaluate(freeHost, split) < time * (1 - kNotable))
      return "the host's optimizer and the link";
    const bool replays = demand.cuts.size() > 1 && std::max(prices[HeadUp], prices[TailUp]) < 1 - kNotable;
    return replays ? "the link and recomputation" : "the link";
  }

  const Problem &problem;
  Demand demand;
  std::array<std::array<double, kLaneCount>, 8> speeds;
};

/// What is on the disk and does not fit the arena is read at least once for each update.
Seconds diskTime(const Problem &problem) {
  std::vector<bool> isRead(problem.buffers.size());
  Bytes read;
  for (const Call &call : problem.calls)
    for (const Use &use : call.uses)
      if (problem.buffers[use.buffer].onDisk && use.reads && !isRead[use.buffer]) {
        isRead[use.buffer] = true;
        read += problem.buffers[use.buffer].size;
      }
  return std::max(read - problem.budget, Bytes{}) / problem.machine.fromDisk;
}

} // namespace

Bound lowerBound(const Problem &problem) {
  Bound bound = problem.updateBegin == 0 ? Bound{Seconds(0), "compute"} : Bounder(problem).run();
  if (const Seconds reading = diskTime(problem); reading > bound.time)
    bound = {reading, "the disk"};
  const Seconds transfers =
      sumOf(problem.calls, [&](const Call &call) { return call.transfer * problem.accumulate; });
  return transfers > bound.time ? Bound{transfers, "the collectives"} : bound;
}

} // namespace memopt::solver
