#include "runtime/device/Calibration.h"

#include "runtime/device/HostMemory.h"
#include "support/AtomicFile.h"
#include "support/DiskCache.h"
#include "support/Failure.h"
#include "support/MachineFile.h"
#include "support/Parallel.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>

#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>

namespace memopt::runtime {
namespace {

using Clock = std::chrono::steady_clock;

/// Bytes per parameter of the update that is timed: what it holds, and what it reads plus writes.
constexpr int64_t kStateBytes = 14, kTrafficBytes = 26, kEncodedTrafficBytes = 14;

Bandwidth rate(Bytes size, Seconds time) {
  return {static_cast<double>(size.count) / std::max(time.count(), 1e-9)};
}

/// An AdamW update over `memory`, whose first aligned block holds the settings.
optimizer::Update updateIn(std::byte *memory, Bytes size) {
  const int64_t count = (size - kAlignment).count / kStateBytes / kAlignment.count * kAlignment.count;
  std::byte *arrays = memory + kAlignment.count;
  return {WeightFormat::SplitBF16,
          false,
          count,
          arrays,
          arrays + 2 * count,
          {arrays + 4 * count, arrays + 8 * count},
          arrays + 12 * count,
          reinterpret_cast<UpdateSettings *>(memory),
          nullptr};
}

/// Ordinary positive numbers in every array, and settings that keep them so.
void fillState(std::byte *memory, Bytes size) {
  touchPages(memory, size);
  std::memset(memory, 0x3c, size.count);
  const UpdateSettings settings{.learningRate = 1e-6, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8};
  std::memcpy(memory, &settings, sizeof settings);
}

class Calibrator {
public:
  Calibrator(Device &device, std::byte *scratch, Bytes size)
      : device(device), scratch(scratch),
        size(size), half{size.count / 2 / kAlignment.count * kAlignment.count},
        host(device.allocateHost(size)), state(mapPages(size * 4)), update(updateIn(state.get(), size * 4)) {
    fillState(state.get(), size * 4);
    fillState(host.get(), size);
  }

  Machine run() {
    Machine machine{.name = device.name()};
    measureDevice(machine);
    machine.toDevice = copyRates(true, false).first;
    machine.toHost = copyRates(false, true).second;
    std::tie(machine.toDeviceDuplex, machine.toHostDuplex) = copyRates(true, true);
    machine.hostUpdate = updateRate([rounds = 0]() mutable { return rounds++ < 3; });
    std::tie(machine.toDeviceBusy, machine.toHostBusy) = copyRates(true, true, &machine.hostUpdateBusy);
    update.encodesSlots = true;
    const Bandwidth encoded = updateRate([rounds = 0]() mutable { return rounds++ < 3; });
    machine.encodedShare = std::min(encoded.bytesPerSecond / machine.hostUpdate.bytesPerSecond, 1.0);
    machine.toDeviceDuplex = slower(machine.toDeviceDuplex, machine.toDevice);
    machine.toHostDuplex = slower(machine.toHostDuplex, machine.toHost);
    machine.toDeviceBusy = slower(machine.toDeviceBusy, machine.toDeviceDuplex);
    machine.toHostBusy = slower(machine.toHostBusy, machine.toHostDuplex);
    machine.hostUpdateBusy = slower(machine.hostUpdateBusy, machine.hostUpdate);
    return machine;
  }

  bool copiesPinnedMemory() const { return device.isPinned(host.get()); }

private:
  static constexpr int kCopies = 24, kTinyRepeats = 32;

  /// In the timelines of real steps, whose updates come in many pieces, the host's lane takes this much
  /// longer.
  static constexpr double kHostTimeInStep = 1.12;

  /// Contention never speeds anything up; a measurement that says so is noise.
  static Bandwidth slower(Bandwidth a, Bandwidth b) { return {std::min(a.bytesPerSecond, b.bytesPerSecond)}; }

  void measureDevice(Machine &machine) {
    device.copy(Lane::Compute, Direction::ToDevice, scratch, host.get(), size);
    optimizer::Update onDevice = updateIn(scratch, size);
    device.launch(onDevice);
    machine.deviceUpdate =
        rate({onDevice.count * kTrafficBytes}, device.measure([&] { device.launch(onDevice); }));
    const auto timeOfOne = [&](auto &&work) {
      return device.measure([&] {
        for (int repeat = 0; repeat < kTinyRepeats; ++repeat)
          work();
      }) / kTinyRepeats;
    };
    onDevice.count = 1;
    machine.kernelLatency = timeOfOne([&] { device.launch(onDevice); });
    machine.copyLatency = timeOfOne([&] {
      device.copy(Lane::ToHost, Direction::ToHost, host.get(), scratch, kAlignment);
      device.wait(Lane::Compute, *device.record(Lane::ToHost, false));
      device.wait(Lane::ToHost, *device.record(Lane::Compute, false));
    });
  }

  template <class Continue> Bandwidth updateRate(Continue &&more) {
    const Clock::time_point start = Clock::now();
    int64_t rounds = 0;
    do {
      optimizer::runOnHost(update);
      ++rounds;
    } while (more());
    return rate({rounds * update.count * (update.encodesSlots ? kEncodedTrafficBytes : kTrafficBytes)},
                (Clock::now() - start) * kHostTimeInStep);
  }

  /// When each of a lane's copies has ended, after a first event for their start.
  using Marks = std::vector<std::unique_ptr<Event>>;

  /// With `busy`, the host updates meanwhile, and its rate goes there. One direction may be much slower, so
  /// nothing counts after the other has ended.
  std::pair<Bandwidth, Bandwidth> copyRates(bool up, bool down, Bandwidth *busy = nullptr) {
    Marks ups, downs;
    const auto mark = [&] {
      ups.push_back(device.record(Lane::ToDevice, true));
      downs.push_back(device.record(Lane::ToHost, true));
    };
    mark();
    for (int copy = 0; copy < (busy ? 2 : 1) * kCopies; ++copy) {
      if (up)
        device.copy(Lane::ToDevice, Direction::ToDevice, scratch, host.get(), half);
      if (down)
        device.copy(Lane::ToHost, Direction::ToHost, host.get() + half.count, scratch + half.count, half);
      mark();
    }
    std::atomic<bool> copying = true;
    if (busy) {
      for (Lane lane : {Lane::ToDevice, Lane::ToHost})
        device.enqueue(lane, [&copying] { copying = false; });
      *busy = updateRate([&copying] { return copying.load(); });
    }
    device.synchronize();
    const auto length = [this](const Marks &marks) { return device.between(*marks.front(), *marks.back()); };
    const Seconds together = up && down ? std::min(length(ups), length(downs)) : Seconds::max();
    return {rateWithin(ups, together), rateWithin(downs, together)};
  }

  /// Of the copies that have begun within `time`.
  Bandwidth rateWithin(const Marks &marks, Seconds time) {
    int64_t copies = 1;
    while (copies + 1 < std::ssize(marks) && device.between(*marks.front(), *marks[copies]) < time)
      ++copies;
    return rate(half * copies, device.between(*marks.front(), *marks[copies]));
  }

  Device &device;
  std::byte *scratch;
  Bytes size, half;
  Memory host, state;
  optimizer::Update update;
};

/// Empty if there is nowhere to cache.
std::filesystem::path cacheFile(const Device &device) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string identity =
      std::string(host.data()) + device.name() + device.where().str() + std::to_string(parallelThreads());
  return inCache("machine-" + llvm::utohexstr(llvm::xxHash64(identity)) + ".json");
}

} // namespace

Machine calibrate(Device &device, std::byte *scratch, Bytes scratchSize) {
  const std::filesystem::path file = cacheFile(device);
  try {
    return readMachineFile(file).machine;
  } catch (const Failure &) { // Not cached yet, or by another version.
  }
  // The CPU backend's arena is host memory, so it can measure in a block of its own.
  const bool ownScratch = device.where().is_cpu();
  // Under stress its rates are random anyway, and are not cached.
  const Bytes size = ownScratch ? Bytes{device.wantsPoison() ? 1 << 20 : 16 << 20}
                                : std::min(scratchSize, kCalibrationBytes);
  if (size < Bytes{64 << 10})
    return {};
  const Memory own = ownScratch ? mapPages(size) : nullptr;
  const std::shared_ptr<void> active = device.activate();
  Calibrator calibrator(device, ownScratch ? own.get() : scratch, size);
  Machine machine = calibrator.run();
  if (!file.empty() && !device.wantsPoison() && calibrator.copiesPinnedMemory() &&
      (ownScratch || size * 2 >= kCalibrationBytes)) {
    try {
      std::filesystem::create_directories(file.parent_path());
      writeFile(file, toJsonText({machine}));
    } catch (const std::exception &) { // A cache that cannot be written only costs the next run a second.
    }
  }
  return machine;
}

} // namespace memopt::runtime
