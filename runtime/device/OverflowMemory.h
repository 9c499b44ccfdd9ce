/// \file
/// Where a kernel's allocations go that its plan has no room for: host memory that the device can address.
/// That is slow, but it keeps the budget. Only the compute lane uses it, so a block can serve again at once.
#pragma once

#include "runtime/device/Device.h"

#include <llvm/ADT/STLExtras.h>

#include <bit>
#include <map>
#include <vector>

namespace memopt::runtime {

/// The lanes must be idle when it is destroyed.
class OverflowMemory {
public:
  explicit OverflowMemory(Device &device) : device(device) {}

  std::byte *take(Bytes size) {
    // Sizes that depend on values differ in every step, and must not each get a block of their own.
    const Bytes rounded = aligned({static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size.count)))});
    auto block =
        llvm::find_if(blocks, [&](const Block &each) { return !each.taken && each.size == rounded; });
    if (block == blocks.end())
      block = blocks.insert(block, {device.allocatePinned(rounded), rounded});
    block->taken = true;
    return block->memory.get();
  }

  /// False if `address` is not from here.
  bool give(const void *address) {
    const auto block = llvm::find_if(blocks, [&](const Block &each) { return each.memory.get() == address; });
    return block != blocks.end() && std::exchange(block->taken, false);
  }

  void giveAll() {
    for (Block &block : blocks)
      block.taken = false;
  }

  /// A call of `op` has come here for the given time.
  void note(const std::string &op, Bytes wanted, int times) {
    // A library may need a run or two to choose its algorithm on a new thread.
    constexpr int kTimesToAnnounce = 3;
    noted[op] = std::max(noted[op], wanted);
    if (times == kTimesToAnnounce && frequent.empty())
      frequent = op;
  }

  /// For the caller's thread. `ops` gets the operators that have come here, each with the most that it has
  /// wanted. The user hears, once, of one that keeps coming.
  void report(std::map<std::string, Bytes> &ops) {
    for (const auto &[op, wanted] : std::exchange(noted, {}))
      ops[op] = std::max(ops[op], wanted);
    if (!frequent.empty() && device.notice && !std::exchange(announced, true))
      device.notice(frequent +
                    " needs more memory for these values than when it was profiled, so it works partly "
                    "from host memory; --mode paged may be faster");
  }

private:
  struct Block {
    Memory memory;
    Bytes size;
    bool taken = false;
  };

  Device &device;
  std::map<std::string, Bytes> noted;
  std::string frequent; ///< The first operator that has kept coming.
  std::vector<Block> blocks;
  bool announced = false;
};

} // namespace memopt::runtime
