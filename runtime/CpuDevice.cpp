#include "runtime/AllocatorHook.h"
#include "runtime/Device.h"
#include "runtime/HostMemory.h"
#include "support/Failure.h"

#include <array>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <random>
#include <thread>

namespace memopt::runtime {
namespace {

using Clock = std::chrono::steady_clock;

struct CpuEvent final : Event {
  std::shared_future<Clock::time_point> reached;
};

/// Runs tasks in order on a thread of its own.
class Worker {
public:
  Worker() : thread([this](const std::stop_token &stop) { serve(stop); }) {}

  void push(std::function<void()> task) {
    const std::scoped_lock lock(mutex);
    tasks.push_back(std::move(task));
    arrived.notify_one();
  }

private:
  void serve(const std::stop_token &stop) {
    std::unique_lock lock(mutex);
    while (arrived.wait(lock, stop, [this] { return !tasks.empty(); })) {
      const std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::mutex mutex;
  std::condition_variable_any arrived;
  std::deque<std::function<void()>> tasks;
  std::jthread thread;
};

/// The compute lane is the calling thread, because LibTorch's CPU kernels are synchronous.
class CpuDevice final : public Device {
public:
  CpuDevice() {
    hookCpuAllocator();
    const char *setting = std::getenv("MEMOPT_STRESS");
    stress = setting && std::string_view(setting) == "1";
  }

  c10::Device where() const override { return c10::kCPU; }
  std::string name() const override { return "cpu"; }
  Bytes totalMemory() const override { return totalHostMemory(); }
  Bytes freeMemory() const override { return availableHostMemory(); }
  Bytes contextMemory() const override { return {}; }
  Memory allocateArena(Bytes size) override { return mapPages(size); }
  Memory allocateHost(Bytes size) override { return mapPages(size); }
  std::shared_ptr<void> activate() override { return nullptr; }

  void copy(Lane lane, Direction, void *to, const void *from, Bytes size) override {
    enqueue(lane, [=] { std::memcpy(to, from, size.count); });
  }

  void enqueue(Lane lane, std::function<void()> task) override {
    if (stress && random() % 8 == 0)
      push(lane, [delay = std::chrono::microseconds(random() % 400)] { std::this_thread::sleep_for(delay); });
    push(lane, std::move(task));
  }

  void launch(const OptimizerWork &work) override {
    std::visit([](const auto &kernel) { optimizer::runOnHost(kernel); }, work);
  }

  std::unique_ptr<Event> record(Lane lane, bool) override {
    auto promise = std::make_shared<std::promise<Clock::time_point>>();
    auto event = std::make_unique<CpuEvent>();
    event->reached = promise->get_future();
    push(lane, [promise] { promise->set_value(Clock::now()); });
    return event;
  }

  void wait(Lane lane, const Event &event) override {
    push(lane, [reached = static_cast<const CpuEvent &>(event).reached] { reached.wait(); });
  }

  Seconds between(const Event &start, const Event &end) override {
    return static_cast<const CpuEvent &>(end).reached.get() -
           static_cast<const CpuEvent &>(start).reached.get();
  }

  void synchronize() override {
    for (Lane lane : {Lane::ToDevice, Lane::ToHost, Lane::Host})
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

  bool stress = false;
  std::minstd_rand random{std::random_device()()};
  std::array<Worker, kLaneCount - 1> workers;
};

} // namespace

std::unique_ptr<Device> makeCpuDevice() { return std::make_unique<CpuDevice>(); }

#ifndef MEMOPT_WITH_CUDA
bool cudaAvailable() { return false; }

std::unique_ptr<Device> makeCudaDevice() {
  throw Failure("this build of mem-opt has no CUDA backend",
                "install the CUDA Toolkit and build again, or use --device cpu");
}
#endif

} // namespace memopt::runtime
