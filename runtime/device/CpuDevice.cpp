#include "runtime/device/AllocatorHook.h"
#include "runtime/device/Device.h"
#include "runtime/device/HostMemory.h"
#include "runtime/device/Worker.h"
#include "support/Failure.h"
#include "support/Resources.h"

#include <llvm/ADT/Hashing.h>

#include <array>
#include <cstring>
#include <random>
#include <thread>

namespace memopt::runtime {
namespace {

using Clock = std::chrono::steady_clock;

struct CpuEvent final : Event {
  Worker::Moment reached;
};

/// The compute lane is the calling thread, because LibTorch's CPU kernels are synchronous.
class CpuDevice final : public Device {
public:
  CpuDevice() { hookCpuAllocator(); }

  c10::Device where() const override { return c10::kCPU; }
  std::string name() const override { return "cpu"; }
  Bytes totalMemory() const override { return totalHostMemory(); }
  Bytes freeMemory() const override { return availableHostMemory(); }
  Bytes contextMemory() const override { return {}; }
  Memory allocateArena(Bytes size) override { return mapPages(size); }
  Memory allocateHost(Bytes size) override { return mapPages(size); }
  /// Under stress, half of all addresses pass for pageable, which they only are on CUDA.
  bool isPinned(const std::byte *address) const override {
    return !stress || llvm::hash_value(address) % 2 == 0;
  }
  std::shared_ptr<void> activate() override { return nullptr; }

  void copy(Lane lane, Direction, void *to, const void *from, Bytes size) override {
    enqueue(lane, [=] { std::memcpy(to, from, size.count); });
  }

  void enqueue(Lane lane, std::function<void()> task) override {
    if (stress && random() % 8 == 0)
      push(lane, [delay = std::chrono::microseconds(random() % 400)] { std::this_thread::sleep_for(delay); });
    push(lane, std::move(task));
  }

  void setCounter(Lane lane, uint32_t &counter, uint32_t value) override {
    enqueue(lane, [&counter, value] { std::atomic_ref(counter).store(value); });
  }

  void awaitCounter(Lane lane, uint32_t &counter, uint32_t value) override {
    enqueue(lane, [&counter, value] {
      while (!hasReached(counter, value))
        std::this_thread::sleep_for(kCounterPoll);
    });
  }

  void communicate(Lane lane, std::function<void()> calls) override { enqueue(lane, std::move(calls)); }

  void launchTogether(llvm::ArrayRef<OptimizerWork> works) override {
    for (const OptimizerWork &work : works)
      std::visit([](const auto &kernel) { optimizer::runOnHost(kernel); }, work);
  }

  std::unique_ptr<Event> record(Lane lane, bool) override {
    auto event = std::make_unique<CpuEvent>();
    if (lane == Lane::Compute) {
      std::promise<Clock::time_point> now;
      now.set_value(Clock::now());
      event->reached = now.get_future();
    } else {
      event->reached = workers[indexOf(lane) - 1].mark();
    }
    return event;
  }

  void wait(Lane lane, const Event &event) override {
    push(lane, [reached = static_cast<const CpuEvent &>(event).reached] { reached.wait(); });
  }

  void holdCaller(const Event &event) override { await(event); }
  void await(const Event &event) override { wait(Lane::Compute, event); }

  Seconds between(const Event &start, const Event &end) override {
    return static_cast<const CpuEvent &>(end).reached.get() -
           static_cast<const CpuEvent &>(start).reached.get();
  }

  void synchronize() override {
    for (Lane lane : {Lane::ToDevice, Lane::ToHost, Lane::Host, Lane::Collective})
      wait(Lane::Compute, *record(lane, false));
  }

  std::unique_ptr<Recording> capture(llvm::function_ref<void()>) override { return nullptr; }

  Seconds measure(llvm::function_ref<void()> work) override {
    const Clock::time_point start = Clock::now();
    work();
    return Clock::now() - start;
  }

  bool waitsForDevice(llvm::function_ref<void()> work) override {
    work();
    return false;
  }

  bool wantsPoison() const override { return stress; }

private:
  void push(Lane lane, std::function<void()> task) {
    if (lane == Lane::Compute)
      task();
    else
      workers[indexOf(lane) - 1].push(std::move(task));
  }

  const bool stress = isUnderStress();
  std::minstd_rand random{std::random_device()()};
  std::array<Worker, kLaneCount - 1> workers;
};

} // namespace

bool isUnderStress() {
  const char *setting = std::getenv("MEMOPT_STRESS");
  return setting && std::string_view(setting) == "1";
}

std::unique_ptr<Device> makeCpuDevice() { return std::make_unique<CpuDevice>(); }

#ifndef MEMOPT_WITH_CUDA
bool cudaAvailable() { return false; }

std::unique_ptr<Device> makeCudaDevice() {
  throw Failure("this build of mem-opt has no CUDA backend",
                "install the CUDA Toolkit and build again, or use --device cpu");
}
#endif

} // namespace memopt::runtime
