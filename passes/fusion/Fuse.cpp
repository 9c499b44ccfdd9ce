/// \file
/// Decides what to fuse. Two edits alternate: *merging* steps that work on the same points, and *recomputing*
/// a tensor in the steps that read it. Neither may raise what is live across calls that stay unfused.
#include "passes/fusion/Fuse.h"

#include "passes/fusion/Algebra.h"
#include "passes/fusion/Schedule.h"
#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::fusion {
namespace {

constexpr int kRounds = 4;
constexpr int32_t kFarthestMerge = 256;
/// A kernel beyond these runs out of registers.
constexpr int64_t kMostInstructions = 128, kMostLoads = 16, kMostStores = 10;

/// A call that writes less is not worth compiling a kernel for, unless it is fused with another.
constexpr Bytes kWorthOwnKernel{64 << 20};

/// What may be overlooked beside a tensor of this size: weights, and statistics of its rows.
Bytes slackBeside(Bytes size) { return {size.count / 8}; }

/// The edits that may not make a step larger than the largest call, even for a while.
enum class Confined : uint8_t { None, Merges, All };

class Fuser {
public:
  /// `confined` has an entry for each call.
  Fuser(const ir::Graph &graph, std::vector<Confined> confined)
      : schedule(graph), steps(schedule.steps), tensors(schedule.tensors), confined(std::move(confined)),
        mergedInto(steps.size(), -1) {
    // The largest call sets the smallest budget. Fusion raises that only to a small share of what is stored.
    constexpr int64_t kShare = 16;
    Bytes stored;
    for (const Tensor &tensor : tensors) {
      const auto readsLater = [&](StepId reader) {
        return tensor.maker < 0 || steps[reader].phase > steps[tensor.maker].phase;
      };
      if (llvm::any_of(tensor.readers, readsLater))
        stored += tensor.size;
    }
    largestCall = {stored.count / kShare};
    for (const Step &step : steps) {
      Bytes room = sizeOf(step.reads);
      for (TensorId made : step.makes)
        if (!llvm::is_contained(step.reads, tensors[made].previous))
          room += tensors[made].size;
      largestCall = std::max(largestCall, room);
    }
    constexpr int64_t kForSumsAndWeights = 64;
    largestCall += Bytes{largestCall.count / kForSumsAndWeights};
  }

  /// If some steps end too large, gives nothing and confines their calls further in `next`.
  std::optional<ir::Graph> run(std::vector<Confined> &next) {
    for (int round = 0; round < kRounds; ++round) {
      const bool merged = mergeAll();
      if (!recomputeAll() && !merged)
        break;
    }
    fuseLoneBroadcasts();
    bool allFit = true;
    for (size_t id = 0; id < steps.size(); ++id) {
      size_t whole = id;
      while (mergedInto[whole] >= 0)
        whole = mergedInto[whole];
      if (steps[whole].isFused && steps[whole].program && roomOf(*steps[whole].program) > largestCall) {
        next[id] = confined[whole] == Confined::None ? Confined::Merges : Confined::All;
        allFit = false;
      }
    }
    return allFit ? std::optional(schedule.toGraph()) : std::nullopt;
  }

private:
  Bytes sizeOf(llvm::ArrayRef<TensorId> ids) const {
    return sumOf(ids, [&](TensorId id) { return tensors[id].size; });
  }

  /// Loads of one tensor through several layouts mostly meet in the cache.
  Bytes bytesRead(const Program &program) const {
    Bytes total;
    for (TensorId id : loadsOf(program)) {
      Bytes read;
      for (const Instruction &load : program.instructions)
        if (load.op == Op::Load && load.tensor == id)
          read += Bytes{load.layout.elements() * ir::elementSize(load.dtype)};
      const ir::Buffer &buffer = schedule.graph.buffers[tensors[id].buffer];
      total += read >= buffer.size
                   ? tensors[id].size
                   : Bytes{std::llround(static_cast<double>(read.count) * buffer.growth.value_or(1))};
    }
    return total;
  }

  /// The size of those `ids` that nothing reads from `place` on. State takes its room in any case.
  Bytes deadAt(llvm::ArrayRef<TensorId> ids, int32_t place) const {
    return sumOf(ids, [&](TensorId id) {
      return tensors[id].isTransient && !schedule.isReadFrom(id, place) ? tensors[id].size : Bytes{};
    });
  }

  bool areIntactAt(llvm::ArrayRef<TensorId> ids, int32_t place) const {
    return llvm::all_of(ids, [&](TensorId id) { return schedule.isIntactAt(id, place); });
  }

  Bytes roomOf(const Program &program) const { return sizeOf(loadsOf(program)) + sizeOf(storesOf(program)); }

  bool fits(const Program &program, bool isConfined) const {
    return program.suitsOneBlock() && std::ssize(program.instructions) <= kMostInstructions &&
           program.count(Op::Load) <= kMostLoads && std::ssize(storesOf(program)) <= kMostStores &&
           (!isConfined || roomOf(program) <= largestCall);
  }

  /// ATen's pointwise kernels load one element at a time if an operand is broadcast, at under half the speed.
  void fuseLoneBroadcasts() {
    for (StepId id : schedule.order) {
      const Step &step = steps[id];
      const auto broadcasts = [](const Instruction &load) {
        return load.op == Op::Load && load.layout.elements() > 1 &&
               load.layout.elements() < load.layout.points();
      };
      if (step.program && !step.isFused && step.program->columns == 0 &&
          sizeOf(step.makes) >= kWorthOwnKernel && llvm::any_of(step.program->instructions, broadcasts) &&
          fits(*step.program, /*isConfined=*/true))
        schedule.assign(id, *step.program);
    }
  }

  bool mergeAll() {
    bool changed = false;
    for (StepId id : std::vector(schedule.order))
      while (steps[id].program && mergeWithEarlier(id))
        changed = true;
    return changed;
  }

  /// Tries the makers of what the step reads, and then the other readers; the nearest first.
  bool mergeWithEarlier(StepId id) {
    const Step &step = steps[id];
    llvm::SmallVector<std::pair<int32_t, StepId>> candidates;
    const auto consider = [&](StepId other, int32_t penalty) {
      if (other < 0 || !steps[other].program || steps[other].phase != step.phase)
        return;
      if (const int32_t distance = step.place - steps[other].place;
          distance > 0 && distance <= kFarthestMerge)
        candidates.emplace_back(distance + penalty, other);
    };
    for (TensorId read : step.reads) {
      consider(tensors[read].maker, 0);
      if (std::ssize(tensors[read].readers) <= kFarthestMerge) {
        for (StepId reader : tensors[read].readers)
          consider(reader, kFarthestMerge);
        continue;
      }
      // There are fewer steps in reach than readers.
      for (int32_t place = std::max(step.place - kFarthestMerge, 0); place < step.place; ++place)
        if (llvm::is_contained(steps[schedule.order[place]].reads, read))
          consider(schedule.order[place], kFarthestMerge);
    }
    sortUnique(candidates);
    return llvm::any_of(candidates, [&](const auto &candidate) { return tryMerge(candidate.second, id); });
  }

  /// The merged step keeps the identity of the second.
  bool tryMerge(StepId firstId, StepId secondId) {
    Step &first = steps[firstId], &second = steps[secondId];
    std::optional<Program> both = merge(*first.program, *second.program);
    if (!both)
      return false;
    prune(*both, [&](TensorId id) {
      return !tensors[id].isTransient ||
             llvm::any_of(tensors[id].readers, [&](StepId reader) { return reader != secondId; });
    });
    const Confined stricter = std::max(confined[firstId], confined[secondId]);
    if (both->instructions.empty() || !fits(*both, stricter != Confined::None) ||
        !(hoist(secondId, firstId) || sink(firstId, secondId)))
      return false;
    confined[secondId] = stricter;
    mergedInto[firstId] = secondId;
    second.time += first.time;
    second.traffic += first.traffic;
    Tensors read = first.reads;
    read.append(second.reads);
    schedule.remove(firstId);
    schedule.assign(secondId, std::move(*both));
    trimMakersOf(read);
    return true;
  }

  /// Gives a step the place of an earlier one, if all else that it reads is ready there.
  bool hoist(StepId id, StepId targetId) {
    Step &step = steps[id], &target = steps[targetId];
    const auto isReady = [&](TensorId read) {
      return tensors[read].maker < 0 || steps[tensors[read].maker].place <= target.place;
    };
    if (!llvm::all_of(step.reads, isReady))
      return false;
    if (step.stretch != target.stretch &&
        sizeOf(storesOf(*step.program)) >
            deadAt(step.reads, step.place + 1) + slackBeside(sizeOf(step.reads)))
      return false;
    const int32_t from = step.place;
    schedule.reorder(target.place, id);
    schedule.reorder(from, targetId);
    std::swap(step.stretch, target.stretch);
    return true;
  }

  /// Moves a step down to a later one, and whatever needs its results on the way to just after that.
  bool sink(StepId id, StepId targetId) {
    const Step &step = steps[id], &target = steps[targetId];
    llvm::SmallVector<StepId, 16> staying, following;
    Tensors delayed = step.makes, held = step.reads;
    for (int32_t place = step.place + 1; place < target.place; ++place) {
      const StepId otherId = schedule.order[place];
      const Step &other = steps[otherId];
      if (llvm::none_of(other.reads, [&](TensorId read) { return llvm::is_contained(delayed, read); })) {
        staying.push_back(otherId);
        continue;
      }
      if ((!other.program && other.call->op != ir::builtin::kGradient) ||
          llvm::any_of(other.makes, [&](TensorId made) { return llvm::is_contained(target.reads, made); }))
        return false;
      following.push_back(otherId);
      delayed.append(other.makes);
      held.append(other.reads);
    }
    llvm::erase_if(held, [&](TensorId read) { return llvm::is_contained(delayed, read); });
    sortUnique(held);
    const Bytes made = sizeOf(storesOf(*step.program));
    if (!areIntactAt(held, target.place) ||
        (step.stretch != target.stretch && deadAt(held, target.place) > made + slackBeside(made)))
      return false;
    for (StepId follower : following)
      steps[follower].stretch = target.stretch;
    staying.append({id, targetId});
    staying.append(following);
    schedule.reorder(step.place, staying);
    return true;
  }

  void trimMakersOf(llvm::ArrayRef<TensorId> ids) {
    for (TensorId id : ids)
      if (!schedule.isWanted(id))
        schedule.trim(tensors[id].maker);
  }

  /// What the graph is spared if some readers compute a tensor themselves.
  enum class Gain : uint8_t { Loads, Saving, Existence };

  bool recomputeAll() {
    bool changed = false;
    for (auto id = static_cast<TensorId>(tensors.size()); id-- > 0;) {
      const Tensor &tensor = tensors[id];
      if (tensor.maker < 0 || !steps[tensor.maker].program || !tensor.isTransient)
        continue;
      auto readers = llvm::to_vector<2>(tensor.readers);
      if (tryRecompute(id, readers, Gain::Existence)) {
        changed = true;
        continue;
      }
      llvm::erase_if(readers,
                     [&](StepId reader) { return steps[reader].phase == steps[tensor.maker].phase; });
      if (tryRecompute(id, readers, Gain::Saving)) {
        changed = true;
        continue;
      }
      for (StepId reader : llvm::to_vector<2>(tensor.readers))
        changed |= tensor.maker >= 0 && tryRecompute(id, reader, Gain::Loads);
    }
    return changed;
  }

  /// Goes back either to the maker's inputs or just to its other results, whichever is less to read.
  std::optional<Program> recomputedIn(StepId readerId, TensorId id) const {
    const Step &reader = steps[readerId];
    std::optional<Program> best;
    const bool hasOthers = steps[tensors[id].maker].makes.size() > 1;
    for (const bool stopsEarly : {false, true}) {
      if (stopsEarly && !hasOthers)
        break;
      std::optional<Program> program =
          recompute(*reader.program, *steps[tensors[id].maker].program, id,
                    [&](TensorId other) { return stopsEarly || llvm::is_contained(reader.reads, other); });
      if (program && fits(*program, confined[readerId] == Confined::All) &&
          areIntactAt(loadsOf(*program), reader.place) && (!best || bytesRead(*program) < bytesRead(*best)))
        best = std::move(program);
    }
    return best;
  }

  bool tryRecompute(TensorId id, llvm::ArrayRef<StepId> readers, Gain gain) {
    if (readers.empty() ||
        !llvm::all_of(readers, [&](StepId reader) { return steps[reader].program.has_value(); }))
      return false;
    const Step &maker = steps[tensors[id].maker];
    std::vector<Program> programs;
    Bytes moreTraffic;
    Tensors held;
    int32_t last = 0;
    bool isNear = true;
    for (StepId readerId : readers) {
      const Step &reader = steps[readerId];
      std::optional<Program> program = recomputedIn(readerId, id);
      if (!program)
        return false;
      moreTraffic += bytesRead(*program) - bytesRead(*reader.program);
      for (TensorId load : loadsOf(*program))
        if (!llvm::is_contained(reader.reads, load) && !llvm::is_contained(held, load))
          held.push_back(load);
      last = std::max(last, reader.place);
      isNear &= reader.stretch == maker.stretch;
      programs.push_back(std::move(*program));
    }

    const Bytes size = tensors[id].size;
    Bytes allowed = gain == Gain::Loads ? Bytes{-size.count / 2} : slackBeside(size);
    if (gain == Gain::Existence && isNear)
      allowed += size + (storesOf(*maker.program).size() == 1 ? bytesRead(*maker.program) : Bytes{});
    const Bytes freed = gain == Gain::Loads ? Bytes{} : size;
    if (moreTraffic > allowed || (!isNear && deadAt(held, last) > freed + slackBeside(size)))
      return false;

    // ATen's kernel has other last digits than its formula, and a reader may look for the original's maximum.
    if (gain != Gain::Existence && !maker.isFused) {
      if (!fits(*maker.program, /*isConfined=*/true))
        return false;
      schedule.assign(tensors[id].maker, *maker.program);
    }

    Tensors read;
    for (size_t index = 0; index < readers.size(); ++index) {
      read.append(steps[readers[index]].reads);
      schedule.assign(readers[index], std::move(programs[index]));
    }
    trimMakersOf(read);
    for (StepId reader : readers)
      schedule.trim(reader);
    return true;
  }

  Schedule schedule;
  std::vector<Step> &steps;
  std::vector<Tensor> &tensors;
  std::vector<Confined> confined;
  std::vector<StepId> mergedInto;
  Bytes largestCall;
};

} // namespace
} // namespace memopt::fusion

// A group often shrinks again as it grows, so the limit on its room is first checked only at the end.
void memopt::passes::fuse(ir::Graph &graph) {
  constexpr int kHopefulTries = 4;
  using fusion::Confined;
  std::vector<Confined> confined(graph.nodes.size());
  std::optional<ir::Graph> fused;
  for (int tries = 0; !fused; ++tries) {
    if (tries == kHopefulTries)
      confined.assign(confined.size(), Confined::All);
    fused = fusion::Fuser(graph, confined).run(confined);
  }
  graph = std::move(*fused);
}
