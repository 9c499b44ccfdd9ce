#include "runtime/DataAccess.h"
#include "runtime/paged/Pager.h"

#include <llvm/ADT/Hashing.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::runtime {

/// Makes each allocation of a kernel a pinned page.
class Pager::Call::Scope final : public AllocationScope {
public:
  explicit Scope(Call &call) : AllocationScope(call.pager.device.where()), call(call) {}

  void *allocate(Bytes size) override {
    PagePtr page = call.pager.makePage(size, ir::Role::Temporary, 0);
    call.pin(page);
    mostPinned = std::max(mostPinned, call.pinnedBytes);
    std::byte *address = call.pager.makeUsable(*page, ir::Access::Define);
    call.allocations[address] = std::move(page);
    return address;
  }

  bool release(void *address) override {
    const PagePtr page = call.takeAllocation(address);
    if (!page)
      return false;
    (page->offset ? page->onDevice : page->onHost).set(Lane::Compute, call.pager.lanes.signal(Lane::Compute));
    std::erase(call.pinned, page);
    call.unpin(*page);
    return true;
  }

  Bytes roomForTrials() const override {
    return std::max(Bytes{(call.pager.arenaSize - call.pinnedBytes).count / 2}, call.pinnedBytes);
  }

  Bytes mostPinned;

private:
  Call &call;
};

Pager::Call::Call(Pager &pager, AccessOrder::Key key) : pager(pager), key(key) {
  ++pager.calls;
  pager.order->enterCall(key);
  if (pager.tightCalls.contains(key))
    pager.evictAll();
  else
    pager.lookAhead();
}

Pager::Call::~Call() {
  for (const c10::Storage &storage : opened)
    closeStorage(*storage.unsafeGetStorageImpl());
  std::shared_ptr<Signal> done;
  try {
    done = pager.lanes.signal(Lane::Compute);
  } catch (const std::exception &) { // The device is lost, which its next use reports.
  }
  for (const PagePtr &page : pinned) {
    (page->offset ? page->onDevice : page->onHost).set(Lane::Compute, done);
    if (key && !page->offset && page->size > Bytes{})
      pager.tightCalls.insert(*key);
    // What a kernel neither frees nor returns belongs to a library, which remembers the address.
    const auto isPage = [&](const auto &allocation) { return allocation.second == page; };
    if (std::uncaught_exceptions() == 0 && llvm::any_of(allocations, isPage))
      pager.keptByLibraries.push_back(page);
    else
      unpin(*page);
  }
}

void Pager::Call::pin(const PagePtr &page) {
  if (llvm::is_contained(pinned, page))
    return;
  pinned.push_back(page);
  ++page->pins;
  page->lastUse = pager.calls;
  pinnedBytes += aligned(page->size);
  if (key)
    pager.stats.largestCall = std::max(pager.stats.largestCall, pinnedBytes);
}

void Pager::Call::unpin(Page &page) {
  if (--page.pins == 0) {
    page.usedFromHost = false;
    pager.returnPinnedCopy(page);
  }
  pinnedBytes -= aligned(page.size);
  pager.settle(page);
}

std::byte *Pager::Call::use(const PagePtr &page, ir::Access access) {
  const bool again = llvm::is_contained(pinned, page);
  if (access != ir::Access::Read)
    pager.prepareForWrite(*page);
  pin(page);
  if (key && !again) {
    pager.order->notePage(page->key);
    page->nextUse = pager.order->nextUse(page->key);
  }
  std::byte *address = pager.makeUsable(*page, access);
  if (access != ir::Access::Read)
    page->recipe.reset();
  return address;
}

void Pager::Call::open(const c10::Storage &storage, ir::Access access) {
  std::byte *address = use(pageOf(storage), access);
  opened.push_back(storage);
  openStorage(*storage.unsafeGetStorageImpl(), address + startOf(storage).count);
}

void Pager::Call::run(llvm::function_ref<void()> kernel) {
  const Bytes operands = pinnedBytes;
  Scope scope(*this);
  kernel();
  pager.stats.lastKernel = std::max(scope.mostPinned, operands) - operands;
}

PagePtr Pager::Call::takeAllocation(const void *address) {
  auto found = allocations.extract(address);
  return found ? std::move(found.mapped()) : nullptr;
}

PagePtr Pager::Call::adopt(const c10::Storage &storage, ir::Role role) {
  PagePtr page = pageOf(storage) ? nullptr : takeAllocation(storage.data());
  if (!page)
    return nullptr;
  page->role = role;
  page->key = llvm::hash_combine(*key, adopted++);
  page->nextUse = pager.order->nextUse(page->key);
  pager.byKey[page->key] = page.get();
  pager.attach(*storage.unsafeGetStorageImpl(), page, {});
  return page;
}

} // namespace memopt::runtime
