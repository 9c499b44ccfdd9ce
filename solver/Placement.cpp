#include "solver/Placement.h"

#include "support/EvenShare.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace memopt::solver {
namespace {

/// State below this share of the whole is small.
constexpr double kSmallShare = 1.0 / 4096;

} // namespace

Placer::Placer(const Problem &problem) : problem(problem), needsStats(problem.needsStats()) {
  formGroups();
  obeyShares();
  frontFirst.resize(groups.size());
  std::iota(frontFirst.begin(), frontFirst.end(), 0);
  spreadOut = frontFirst;
  // A resident byte of a trainable chunk saves more copying than a frozen one, and one from the disk most.
  const auto rank = [&](size_t index) {
    const Group &group = groups[index];
    const bool onDisk =
        llvm::any_of(group.buffers, [&](BufferIndex buffer) { return problem.buffers[buffer].onDisk; });
    return group.urgent ? 0 : onDisk ? 1 : group.chunk >= 0 ? 2 : 3;
  };
  std::ranges::stable_sort(frontFirst, {}, rank);
  // Every prefix of the bit-reversed order is evenly spaced.
  std::ranges::sort(spreadOut, {}, [&](size_t group) {
    return std::pair(rank(group), llvm::reverseBits(static_cast<uint32_t>(group)));
  });
}

void Placer::formGroups() {
  std::vector<int32_t> groupOf(problem.buffers.size(), -1);
  const auto isLoose = [&](BufferIndex buffer) {
    return groupOf[buffer] < 0 && problem.buffers[buffer].lifetime == Lifetime::State &&
           problem.room(buffer) > Bytes{};
  };
  const auto joinLastGroup = [&](BufferIndex buffer) {
    groupOf[buffer] = static_cast<int32_t>(groups.size() - 1);
    groups.back().buffers.push_back(buffer);
    groups.back().room += problem.room(buffer);
    total += problem.room(buffer);
  };
  for (int32_t chunk = 0; chunk < std::ssize(problem.chunks); ++chunk) {
    groups.push_back({.chunk = chunk, .firstUse = problem.updateBegin});
    for (CallIndex update : problem.chunks[chunk].updates)
      for (const Use &use : problem.calls[update].uses)
        if (isLoose(use.buffer))
          joinLastGroup(use.buffer);
  }
  for (CallIndex call = 0; call < problem.updateBegin; ++call)
    for (const Use &use : problem.calls[call].uses) {
      if (isLoose(use.buffer)) {
        groups.push_back({.firstUse = call});
        joinLastGroup(use.buffer);
      }
      if (groupOf[use.buffer] < 0)
        continue;
      Group &group = groups[groupOf[use.buffer]];
      group.firstUse = std::min(group.firstUse, call);
      group.urgent |= call < problem.backwardBegin && call - group.firstUse > problem.backwardBegin / 4;
    }
  for (Group &group : groups)
    group.urgent |= group.room <= scaled(total, kSmallShare);
  std::ranges::stable_sort(groups, {}, &Group::firstUse);
}

/// The resident ones come first in the step, where there is least time to fetch them.
void Placer::obeyShares() {
  forced.resize(problem.buffers.size());
  const auto obey = [&](std::optional<double> offloaded, bool Buffer::*isOfKind) {
    if (!offloaded)
      return;
    std::vector<BufferIndex> buffers;
    Bytes all, before;
    for (const Group &group : groups)
      for (BufferIndex buffer : group.buffers)
        if (problem.buffers[buffer].*isOfKind) {
          buffers.push_back(buffer);
          all += problem.room(buffer);
        }
    for (BufferIndex buffer : buffers) {
      if (problem.buffers[buffer].continues)
        continue;
      const Bytes room = problem.roomOfWhole(buffer);
      for (BufferIndex part : partsOf(problem.buffers, buffer))
        forced[part] = before + scaled(room, 0.5) < scaled(all, 1 - *offloaded);
      before += room;
    }
  };
  obey(problem.offloadedWeights, &Buffer::weights);
  obey(problem.offloadedState, &Buffer::optimizerState);
}

Residents Placer::chooseResidents(const PlacementChoice &choice) const {
  Residents residents{std::vector<std::optional<Bytes>>(problem.buffers.size())};
  for (BufferIndex buffer = 0; buffer < std::ssize(forced); ++buffer)
    if (forced[buffer].value_or(false))
      residents.offsets[buffer] = std::exchange(residents.end, residents.end + problem.room(buffer));
  const auto fill = [&](bool withState) {
    const auto isWanted = [&](BufferIndex buffer) {
      return !residents.offsets[buffer] && !forced[buffer].has_value() &&
             (withState || !problem.buffers[buffer].optimizerState);
    };
    for (size_t index : choice.spread ? spreadOut : frontFirst) {
      const auto wanted = llvm::make_filter_range(groups[index].buffers, isWanted);
      Bytes end = residents.end;
      for (BufferIndex buffer : wanted)
        end += problem.roomOfWhole(buffer);
      if (end > choice.resident)
        continue;
      for (BufferIndex buffer : wanted)
        for (BufferIndex part : partsOf(problem.buffers, buffer))
          residents.offsets[part] = std::exchange(residents.end, residents.end + problem.room(part));
    }
  };
  if (choice.stateLast)
    fill(false);
  fill(true);
  return residents;
}

void Placer::chooseSites(const PlacementChoice &choice, Placement &placement) const {
  const auto isResident = [&](BufferIndex buffer) { return placement.isResident(buffer); };
  std::vector<const Group *> away;
  Bytes awayBytes;
  for (const Group &group : groups)
    if (group.chunk >= 0 && !llvm::all_of(group.buffers, isResident)) {
      away.push_back(&group);
      awayBytes += group.room;
    }
  // The host cannot reach a resident buffer, or one on the disk.
  const auto suitsHost = [&](const Group &group) {
    return llvm::none_of(problem.chunks[group.chunk].updates, [&](CallIndex update) {
      return llvm::any_of(problem.calls[update].uses, [&](const Use &use) {
        return isResident(use.buffer) || problem.buffers[use.buffer].onDisk;
      });
    });
  };

  // Where updates wait for the gradient norm, the gradients that came last are still on the device. With none
  // to wait for, those that come first leave the most time.
  const double atEnd = choice.early * (1 - choice.earlySpread);
  const Bytes earlyBytes = scaled(awayBytes, atEnd);
  constexpr auto kNearest = EvenShare::Rounding::Nearest;
  EvenShare among(atEnd < 1 ? (choice.early - atEnd) / (1 - atEnd) : 0, kNearest);
  EvenShare early(choice.earlyStreamed, kNearest), deferred(choice.streamed, kNearest);
  Bytes before;
  for (const Group *group : away) {
    const Bytes middle = before + scaled(group->room, 0.5);
    before += group->room;
    UpdateSite &site = placement.sites[group->chunk];
    site.deferred = problem.chunks[group->chunk].deferred.value_or(
        (needsStats ? middle : awayBytes - middle) >= earlyBytes && !among.picks(group->room));
    site.onHost = !(site.deferred ? deferred : early).picks(group->room) && suitsHost(*group);
  }
}

Placement Placer::place(const PlacementChoice &choice) const {
  Placement placement{problem.residents ? *problem.residents : chooseResidents(choice),
                      std::vector<UpdateSite>(problem.chunks.size())};
  chooseSites(choice, placement);
  return placement;
}

} // namespace memopt::solver
