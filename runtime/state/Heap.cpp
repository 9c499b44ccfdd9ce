#include "runtime/state/Heap.h"

#include "runtime/state/MemoryPool.h"
#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::runtime {
namespace {

constexpr Bytes kSmallestSegment{32 << 20};

} // namespace

class Heap::Scope final : public AllocationScope {
public:
  explicit Scope(Heap &heap) : AllocationScope(heap.pool.device().where()), heap(heap) {}

  void *allocate(Bytes size) override { return heap.take(size); }
  bool release(void *address) override { return Segment::give(address); }

private:
  Heap &heap;
};

Heap::~Heap() {
  try {
    vacate();
  } catch (const std::exception &) { // NOLINT(bugprone-empty-catch): its tensors then keep their segments.
  }
}

std::unique_ptr<AllocationScope> Heap::serve(Bytes arenaStart) {
  if (segments.empty())
    segments.push_back(std::make_shared<Segment>(pool.arenaFrom(arenaStart),
                                                 std::max(pool.arenaSize() - arenaStart, Bytes{})));
  most = reach = {};
  return std::make_unique<Scope>(*this);
}

Bytes Heap::room(Bytes arenaStart) const {
  return std::max(pool.arenaSize() - arenaStart, Bytes{}) + own + pool.roomBesideArena();
}

std::byte *Heap::take(Bytes size) {
  std::byte *block = nullptr;
  for (auto next = segments.begin(); !block && next != segments.end(); ++next)
    block = (*next)->take(size);
  if (!block) {
    const Bytes needed = aligned(size), left = pool.roomBesideArena();
    const bool fits = needed <= left;
    const Bytes wanted = fits ? std::min(std::max({needed * 2, own, kSmallestSegment}), left)
                              : std::max(needed, kSmallestSegment);
    segments.push_back(std::make_shared<Segment>(
        fits ? pool.device().allocateArena(wanted) : pool.device().allocatePinned(wanted), wanted));
    own += fits ? wanted : Bytes{};
    overflowed |= !fits;
    block = segments.back()->take(size);
  }
  if (segments.front()->contains(block))
    reach = std::max(reach, Bytes{block - pool.arena()} + size);
  most = std::max(most, sumOf(segments, [](const auto &segment) { return segment->inUse(); }));
  return block;
}

bool Heap::holds(const c10::Storage &storage) const {
  const void *address = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  return llvm::any_of(segments, [&](const auto &segment) { return segment->contains(address); });
}

/// NumPy has the address of one that cannot be resized.
bool Heap::canMove(const c10::Storage &storage) const { return holds(storage) && storage.resizable(); }

void Heap::keep(const c10::Storage &storage) {
  if (holds(storage))
    kept.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
}

bool Heap::holdsOnlyKept() {
  std::erase_if(kept, [](const auto &entry) { return entry.second.expired(); });
  size_t blocks = 0;
  for (const std::shared_ptr<Segment> &segment : segments)
    blocks += segment->blockCount();
  return blocks <= kept.size();
}

bool Heap::vacate() {
  if (segments.empty())
    return true;
  std::vector<c10::Storage> alive;
  for (const auto &[key, weak] : kept)
    if (c10::Storage storage(weak.lock()); storage && canMove(storage))
      alive.push_back(std::move(storage));
  pool.caches().adopt(alive);
  const bool isArenaFree = segments.front()->blockCount() == 0;
  kept.clear();
  segments.clear();
  own = {};
  overflowed = false;
  return isArenaFree;
}

} // namespace memopt::runtime
