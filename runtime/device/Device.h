/// \file
/// What the runtime needs from a backend: memory, lanes, and events between them.
#pragma once

#include "runtime/optimizer/Kernels.h"
#include "support/Lane.h"
#include "support/Units.h"

#include <c10/core/Device.h>
#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/STLFunctionalExtras.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <variant>

namespace memopt::runtime {

/// Destruction releases the native event without blocking.
struct Event {
  virtual ~Event() = default;
};

/// Work on the compute lane that was recorded once and can be queued again at little cost.
struct Recording {
  virtual ~Recording() = default;
  virtual void replay() = 0;
};

using Memory = std::shared_ptr<std::byte>;
using OptimizerWork = std::variant<optimizer::Collect, optimizer::Finish, optimizer::Update>;
enum class Direction : uint8_t { ToDevice, ToHost };

/// Device memory that is left free for the kernels and handles that libraries load after planning.
inline constexpr Bytes kLibraryRoom{768 << 20};

inline bool hasReached(uint32_t &counter, uint32_t value) {
  return static_cast<int32_t>(std::atomic_ref(counter).load() - value) >= 0;
}

/// How long a thread sleeps between two looks at a counter.
inline constexpr std::chrono::microseconds kCounterPoll{20};

/// Its methods work whichever GPU is the current one.
class Device {
public:
  virtual ~Device() = default;

  virtual c10::Device where() const = 0;
  virtual std::string name() const = 0;
  virtual Bytes totalMemory() const = 0;
  /// Includes what PyTorch's allocator has cached, which this call releases.
  virtual Bytes freeMemory() const = 0;
  /// What the device has lost to its context and to library handles, outside any arena.
  virtual Bytes contextMemory() const = 0;
  /// Whether PyTorch's fast kernels for attention and convolution take bf16 on this device.
  virtual bool hasBf16Kernels() const { return true; }
  /// Whether a desktop shares the device, and may need more of its memory at any moment.
  virtual bool drivesDisplay() const { return false; }

  virtual Memory allocateArena(Bytes size) = 0;
  /// Zeroed host memory for `copy` and for the host lane. It is pinned unless the system has no more of that.
  virtual Memory allocateHost(Bytes size) = 0;
  /// The same, but always pinned, for an operand that does not fit the arena. Throws `Failure` otherwise.
  virtual Memory allocatePinned(Bytes size) { return allocateHost(size); }
  /// Whether kernels can address this part of a block from `allocateHost`, and copies reach it at full speed.
  virtual bool isPinned(const std::byte *) const { return true; }

  /// While the result lives, LibTorch kernels that this thread calls run on the compute lane.
  [[nodiscard]] virtual std::shared_ptr<void> activate() = 0;

  /// Both ranges must stay allocated until the copy completes. The one outside the arena may be on the
  /// device.
  virtual void copy(Lane lane, Direction direction, void *to, const void *from, Bytes size) = 0;
  /// Runs `task`, which must not throw or use the device, on the host in the order of `lane`.
  virtual void enqueue(Lane lane, std::function<void()> task) = 0;
  /// These two order a copy lane against threads of the host, through a counter in memory from
  /// `allocatePinned`. The lane sets it, or waits until it has reached `value`. Counters wrap around.
  virtual void setCounter(Lane lane, uint32_t &counter, uint32_t value) = 0;
  virtual void awaitCounter(Lane lane, uint32_t &counter, uint32_t value) = 0;
  /// Puts the LibTorch calls that `calls` makes on `lane`. They may block it, and must not throw or allocate.
  virtual void communicate(Lane lane, std::function<void()> calls) = 0;
  /// Queues an optimizer kernel on the compute lane. Several works must be able to share it.
  virtual void launchTogether(llvm::ArrayRef<OptimizerWork> works) = 0;
  void launch(const OptimizerWork &work) { launchTogether(work); }

  /// Marks all work queued on `lane` so far. Only timed events can be given to `between`.
  [[nodiscard]] virtual std::unique_ptr<Event> record(Lane lane, bool timed) = 0;
  /// Delays later work on `lane`.
  virtual void wait(Lane lane, const Event &event) = 0;
  /// Delays the caller's own later work on the device, which must not be active, until such an event.
  virtual void holdCaller(const Event &event) = 0;
  /// Blocks until an event of any lane but the host's has completed.
  virtual void await(const Event &event) = 0;
  /// Both events must have completed. If `end` is on the host lane, `start` is on an idle compute lane.
  virtual Seconds between(const Event &start, const Event &end) = 0;
  /// Blocks until all lanes are idle.
  virtual void synchronize() = 0;
  /// The same, for clean-up after a failure. A lost device is reported by its next use.
  void drain() noexcept {
    try {
      synchronize();
    } catch (const std::exception &) {
    }
  }

  /// Records the kernels that `work` queues, without running them. Null if that cannot be done.
  virtual std::unique_ptr<Recording> capture(llvm::function_ref<void()> work) = 0;
  /// Runs `work` and returns how long its kernels took, leaving out the time to launch them.
  virtual Seconds measure(llvm::function_ref<void()> work) = 0;
  /// Runs `work` and tells whether it waited for the device.
  virtual bool waitsForDevice(llvm::function_ref<void()> work) = 0;

  /// Whether freed ranges should be overwritten, so that a wrong plan gives a wrong result.
  virtual bool wantsPoison() const { return false; }

  /// Tells the user what slows the device down. It may be empty.
  std::function<void(const std::string &)> notice;
};

/// Whether MEMOPT_STRESS=1 in the environment asks for slow checks, as the tests do.
bool isUnderStress();

/// An arena in host memory, with a thread for each lane but compute. Under stress it poisons freed ranges and
/// delays its lanes at random.
std::unique_ptr<Device> makeCpuDevice();

/// False in a build without CUDA.
bool cudaAvailable();

/// The current CUDA device. Throws `Failure` if there is none.
std::unique_ptr<Device> makeCudaDevice();

} // namespace memopt::runtime
