/// \file
/// Keeps the tensors of an eagerly running model within one arena, by moving them while it runs.
///
/// A tensor's storage gives its address only to the call that uses it. Each call fetches and pins its
/// operands, and whatever it allocates may evict other pages. Between calls the pager prefetches along the
/// last step's order, and evicts ahead of need: farthest next use first. What cannot be placed at all is
/// used from host memory that the device can address, so the budget holds whatever the model does.
#pragma once

#include "runtime/paged/Page.h"
#include "runtime/paged/Ranges.h"

#include <deque>
#include <unordered_set>

namespace memopt::runtime {

class Pager {
public:
  struct Statistics {
    Bytes peak;             ///< The end of the highest range ever used.
    Bytes live, livePeak;   ///< Pages other than state, wherever they are.
    Bytes largestCall;      ///< The most that one call has had pinned.
    Bytes lastKernel;       ///< The most that the last kernel had allocated at once.
    Bytes toDevice, toHost; ///< These and the rest count from the start of the step.
    Bytes offloaded, recomputed;
    Bytes usedFromHost;
  };

  Pager(Device &device, std::byte *arena, Bytes arenaSize, std::optional<Bytes> spillLimit);
  Pager(const Pager &) = delete;
  Pager &operator=(const Pager &) = delete;
  ~Pager();

  /// A page whose data is at `home`.
  PagePtr addState(Memory home, Bytes size, ir::Role role, AccessOrder::Key key);
  /// A page whose host copy the caller fills at once, before any call of the step.
  PagePtr addHostData(Bytes size, ir::Role role, AccessOrder::Key key);

  /// A storage for `size` bytes of `page`, from `start` on. A page that is not state has just one, and dies
  /// with it.
  c10::Storage makeStorage(const PagePtr &page, Bytes start, Bytes size);
  c10::Storage makeStorage(const PagePtr &page) { return makeStorage(page, {}, page->size); }
  /// Null for a tensor that is not paged.
  static PagePtr pageOf(const at::TensorBase &tensor);
  static PagePtr pageOf(const c10::Storage &storage);

  /// Where a paged storage starts in its page.
  static Bytes startOf(const c10::Storage &storage);

  /// `order` must stay until the step ends.
  void beginStep(AccessOrder &order);
  /// Blocks until all lanes are idle.
  void synchronize();

  /// One kernel on the compute lane. While it lives its pages stay where they are. Calls nest only through
  /// `use`, which may run a recipe.
  class Call {
  public:
    /// A call of the step, which takes a place in the access order.
    Call(Pager &pager, AccessOrder::Key key);
    Call(const Call &) = delete;
    Call &operator=(const Call &) = delete;
    ~Call();

    /// Makes the page's data usable, and returns its address. A Define leaves the old contents behind.
    std::byte *use(const PagePtr &page, ir::Access access);

    /// The same for a paged storage, whose tensors then have their data for as long as this call lives.
    void open(const c10::Storage &storage, ir::Access access);

    /// Runs `kernel` with its allocations in the arena.
    void run(llvm::function_ref<void()> kernel);

    /// If the kernel allocated `storage`, makes it follow a new page and returns that.
    PagePtr adopt(const c10::Storage &storage, ir::Role role);

  private:
    friend class Pager;
    class Scope;
    explicit Call(Pager &pager) : pager(pager) {}
    void pin(const PagePtr &page);
    void unpin(Page &page);
    PagePtr takeAllocation(const void *address);

    Pager &pager;
    std::optional<AccessOrder::Key> key; ///< Not set for a recipe.
    std::vector<PagePtr> pinned;
    std::vector<c10::Storage> opened;
    std::map<const void *, PagePtr> allocations;
    Bytes pinnedBytes;
    int adopted = 0;
  };

  /// Starts a copy to the host, unless it has the data. The device keeps its copy.
  void writeBack(Page &page);
  /// Frees the device's copy, and takes the host's as the data.
  void forgetDeviceCopy(Page &page);
  /// Computes the dropped pages that rely on this version of the page, and ends that version. It must come
  /// before the page is fetched for a write, since the fetch may drop others.
  void prepareForWrite(Page &page);
  /// Queues `work` on the host lane, after all copies of `pages`, whose host copies it may change.
  void runOnHost(llvm::ArrayRef<Page *> pages, std::function<void()> work);

  const Statistics &statistics() const { return stats; }
  Bytes spillSize() const { return spill.total(); }
  void limitSpill(std::optional<Bytes> size) { spill.setLimit(size); }

private:
  friend struct Page;

  // Pager.cpp: where a page's data is.
  PagePtr makePage(Bytes size, ir::Role role, AccessOrder::Key key);
  void attach(c10::StorageImpl &storage, const PagePtr &page, Bytes start);
  static void storageDied(void *context);
  bool placeInFreeRange(Page &page, Lane lane);
  void transfer(Page &page, Direction direction);
  std::byte *makeUsable(Page &page, ir::Access access);
  void returnPinnedCopy(Page &page);
  void evict(Page &page);
  void leaveDevice(Page &page);
  void discard(Page &page);
  void forget(Page &page);

  // Policy.cpp: which pages move.
  void lookAhead();
  bool prefetch(Page &page, int64_t position);
  void keepHeadroom();
  bool place(Page &page, Lane lane);
  void evictAll();
  int64_t distance(const Page &page) const;

  // Recipes.cpp: pages that are computed again.
  bool tryDrop(Page &page);
  void holdInputs(Page &page);
  void releaseInputs(Page &page);
  void settle(Page &page);
  void rebuild(Page &page);

  Device &device;
  std::byte *arena;
  Bytes arenaSize;
  LaneOrder lanes;
  FreeRanges free;
  SpillPool spill;
  std::unordered_set<Page *> pages;
  std::unordered_map<AccessOrder::Key, Page *> byKey;
  std::map<Bytes, Page *> resident;
  std::vector<PagePtr> keptByLibraries;

  AccessOrder *order = nullptr;
  int64_t calls = 0;
  int64_t prefetchedTo = 0;                        ///< The first position that has not been looked at.
  std::deque<std::pair<int64_t, Bytes>> underWay;  ///< Prefetches, by the position that they are for.
  bool crowded = false;                            ///< The model has not fitted, so evict ahead of need.
  std::unordered_set<AccessOrder::Key> tightCalls; ///< Those that found the arena too fragmented.
  Statistics stats;
};

} // namespace memopt::runtime
