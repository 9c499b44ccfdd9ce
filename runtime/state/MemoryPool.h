/// \file
/// The memory that a model may use: a device, the arena on it, and the budgets of both device and host.
#pragma once

#include "runtime/state/CacheMemory.h"
#include "runtime/state/Heap.h"
#include "support/Failure.h"
#include "support/PageTables.h"

#include <map>
#include <optional>

namespace memopt::runtime {

/// The largest arena that leaves `device` room for what its libraries load later.
Bytes largestArena(const Device &device);

/// What the process may still take for buffers, with or without a budget for the host.
Bytes freeHostMemory(std::optional<int64_t> hostBudget);

/// What does not fit on the device exceeds the host, unless `toMove` of the state goes to the disk.
struct ShortOfHost : Failure {
  ShortOfHost(Failure message, Bytes toMove) : Failure(std::move(message)), toMove(toMove) {}
  Bytes toMove;
};

class MemoryPool {
public:
  /// Each budget is by default nearly all that is free. `hostAdvice` says what else would help a host that is
  /// too small.
  MemoryPool(std::unique_ptr<Device> device, std::optional<int64_t> budget, std::optional<int64_t> hostBudget,
             std::string hostAdvice = {});

  MemoryPool(const MemoryPool &) = delete;
  MemoryPool &operator=(const MemoryPool &) = delete;
  ~MemoryPool();

  /// See `memopt::fixAddress`.
  static void fixAddress(const c10::Storage &storage);

  CacheMemory &caches() { return cacheMemory; }
  Heap &heap() { return heapMemory; }
  Device &device() const { return *backend; }
  Bytes budget() const { return deviceBudget; }
  /// The budget, or less if the device does not have that much.
  Bytes arenaLimit() const { return limit; }

  std::byte *arena() const { return arenaMemory.get(); }
  /// The same from an offset on, with a share in its ownership.
  Memory arenaFrom(Bytes offset) const { return {arenaMemory, arena() + offset.count}; }
  Bytes arenaSize() const { return arenaBytes; }
  /// What the arena, the caches and the heap leave of the limit.
  Bytes roomBesideArena() const {
    return limit - arenaBytes - cacheMemory.onDevice() - heapMemory.besideArena();
  }
  /// What an arena of at least `needed` should have. Growing it moves every resident through the host, so one
  /// that is near the limit takes all that the page tables leave. Any other gets `toGrow` more.
  Bytes arenaSizeFor(Bytes needed, Bytes toGrow = {}) const {
    const Bytes wanted = needed + toGrow;
    return wanted * 8 > limit * 7 ? std::max(limit - pageTablesFor(pinnedByPlans), needed) : wanted;
  }
  /// Loses what the arena holds. `Store::resizeArena` saves that first.
  void replaceArena(Bytes size);

  /// Host memory that the device can address, for a tensor that no plan has counted. Throws `ShortOfHost`.
  Memory allocateOnHost(Bytes size) const;
  /// How much of that is in use, beyond what was when the host's room was measured.
  Bytes unplannedOnHost() const { return {*unplanned - unplannedWhenMeasured}; }
  /// Frees what no cache uses any more, if the host holds some. The lanes must be idle.
  void freeUnplanned() {
    if (unplannedOnHost() > Bytes{})
      cacheMemory.dropIdle();
  }

  /// Host memory for what one run offloads. Plans share it, since one runs at a time.
  Memory spillSpace(Bytes size);
  Bytes spillSize() const { return spillBytes; }
  void releaseSpillSpace();

  /// Finds how much host memory the process may still take. Call it before the model's state is there.
  void measureHostRoom();
  /// What is left of that for buffers. Empty if it has not been measured.
  std::optional<Bytes> hostRoom() const { return room ? std::optional(*room - unplannedOnHost()) : room; }
  /// The same at this moment.
  Bytes freeHostMemory() const { return runtime::freeHostMemory(hostBudget); }
  /// Throws `ShortOfHost`, which says which limit of the host to raise. State on the disk would first take
  /// the place of what is `resident`.
  [[noreturn]] void refuseHost(Bytes shortfall, Bytes resident = {}) const;

  /// The operators that have wanted more workspace than a plan gave them, each with the most that it wanted.
  std::map<std::string, Bytes> unevenWorkspaces;
  Bytes pinnedByPlans; ///< The most host memory that any plan has had.

private:
  std::unique_ptr<Device> backend;
  Bytes deviceBudget, limit;
  std::optional<int64_t> hostBudget;
  std::string hostAdvice;
  std::optional<Bytes> room;
  std::shared_ptr<std::atomic<int64_t>> unplanned = std::make_shared<std::atomic<int64_t>>();
  int64_t unplannedWhenMeasured = 0;
  Memory arenaMemory, spill;
  Bytes arenaBytes, spillBytes;
  CacheMemory cacheMemory{*this};
  Heap heapMemory{*this};

public:
  /// Those of executors that are gone, until a run ends. Destroying one while another thread launches kernels
  /// could take cuBLAS's workspace from that thread.
  std::vector<std::unique_ptr<Recording>> oldRecordings;
};

} // namespace memopt::runtime
