#include "runtime/Device.h"
#include "runtime/HostMemory.h"
#include "runtime/cuda/Check.h"
#include "runtime/cuda/CudaHook.h"
#include "runtime/cuda/HostLane.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDAGuard.h>
#include <llvm/ADT/ScopeExit.h>

#include <array>

namespace memopt::runtime {
namespace {

struct CudaEvent final : Event {
  explicit CudaEvent(unsigned flags) { check(cudaEventCreateWithFlags(&handle, flags), "creating an event"); }
  CudaEvent(const CudaEvent &) = delete;
  CudaEvent &operator=(const CudaEvent &) = delete;
  ~CudaEvent() override { cudaEventDestroy(handle); }
  cudaEvent_t handle = nullptr;
  std::chrono::steady_clock::time_point queued = std::chrono::steady_clock::now();
};

struct HostEvent final : Event {
  explicit HostEvent(HostLane::Mark mark) : mark(std::move(mark)) {}
  HostLane::Mark mark;
};

cudaEvent_t handleOf(const Event &event) { return static_cast<const CudaEvent &>(event).handle; }

/// LibTorch's graph class keeps random kernels in step with the generator.
struct CudaRecording final : Recording {
  void replay() override { graph.replay(); }
  at::cuda::CUDAGraph graph;
};

/// Notices the warning that LibTorch gives, in its debug mode, whenever it waits for the device.
struct SyncListener final : c10::WarningHandler {
  void process(const c10::Warning &warning) override {
    heard |= warning.msg().find("synchronizing CUDA operation") != std::string::npos;
  }
  bool heard = false;
};

using Streams = std::array<cudaStream_t, kLaneCount>;

/// cuBLAS keeps a workspace for each stream that it has seen, so streams are reused and never destroyed.
class StreamPool {
public:
  static std::shared_ptr<Streams> borrow(c10::DeviceIndex device) {
    static auto *const pool = new StreamPool;
    const std::scoped_lock lock(pool->mutex);
    auto &sets = pool->sets[device];
    for (const std::shared_ptr<Streams> &set : sets)
      if (set.use_count() == 1)
        return set;
    auto set = std::make_shared<Streams>();
    for (cudaStream_t &stream : *set)
      check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    return sets.emplace_back(std::move(set));
  }

private:
  std::mutex mutex;
  std::map<c10::DeviceIndex, std::vector<std::shared_ptr<Streams>>> sets;
};

class CudaDevice final : public Device {
public:
  CudaDevice() {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    index = c10::cuda::current_device();
    hookCudaAllocator();
    streams = StreamPool::borrow(index);
    hostLane.emplace(stream(Lane::Host), pin(kAlignment));
  }

  c10::Device where() const override { return {c10::kCUDA, index}; }
  std::string name() const override { return at::cuda::getDeviceProperties(index)->name; }
  Bytes totalMemory() const override { return memoryInfo().second; }
  Bytes freeMemory() const override { return memoryInfo().first; }
  Bytes contextMemory() const override { return totalMemory() - freeMemory() - *inArenas; }

  Memory allocateArena(Bytes size) override {
    const c10::cuda::CUDAGuard onDevice(index);
    void *address = nullptr;
    if (cudaMalloc(&address, size.count) != cudaSuccess) {
      (void)cudaGetLastError();
      throw Failure("could not allocate " + toString(size) + " on the GPU, which has " +
                        toString(freeMemory()) + " free",
                    "lower the budget, or stop what else is using the GPU");
    }
    *inArenas += size;
    return {static_cast<std::byte *>(address), [size, total = inArenas](std::byte *arena) {
              cudaFree(arena);
              *total -= size;
            }};
  }

  Memory allocateHost(Bytes size) override {
    // A registration has a fixed cost, so small blocks share one.
    constexpr Bytes kSlab{2 << 20};
    if (size * 4 > kSlab)
      return pin(size);
    if (!slab || slabUsed + aligned(size) > kSlab) {
      slab = pin(kSlab);
      slabUsed = {};
    }
    return {slab, slab.get() + std::exchange(slabUsed, slabUsed + aligned(size)).count};
  }

  std::shared_ptr<void> activate() override {
    const cudaStream_t callers = c10::cuda::getCurrentCUDAStream(index);
    auto guard = std::make_shared<c10::cuda::CUDAStreamGuard>(
        c10::cuda::getStreamFromExternal(stream(Lane::Compute), index));
    check(cudaSetDevice(index), "choosing the GPU"); // Gives a new thread its context.
    // The caller's own kernels may still be writing the batch.
    const CudaEvent ready(cudaEventDisableTiming);
    check(cudaEventRecord(ready.handle, callers), "recording an event");
    wait(Lane::Compute, ready);
    // These keep a workspace for the life of the thread, which must not come from an arena.
    at::cuda::getCurrentCUDABlasHandle();
    at::cuda::getCUDABlasLtWorkspace();
    return guard;
  }

  void copy(Lane lane, Direction, void *to, const void *from, Bytes size) override {
    check(cudaMemcpyAsync(to, from, size.count, cudaMemcpyDefault, stream(lane)), "copying");
  }

  void enqueue(Lane lane, std::function<void()> task) override {
    if (lane == Lane::Host) {
      hostIsBusy = true;
      return hostLane->enqueue(std::move(task));
    }
    using Task = std::function<void()>;
    auto owned = std::make_unique<Task>(std::move(task));
    const cudaHostFn_t run = [](void *data) { (*std::unique_ptr<Task>(static_cast<Task *>(data)))(); };
    check(cudaLaunchHostFunc(stream(lane), run, owned.get()), "queueing host work");
    [[maybe_unused]] const Task *ownedByDriver = owned.release();
  }

  void communicate(Lane lane, std::function<void()> calls) override {
    const c10::cuda::CUDAStreamGuard onLane(c10::cuda::getStreamFromExternal(stream(lane), index));
    calls();
  }

  void launch(const OptimizerWork &work) override {
    std::visit([this](const auto &kernel) { optimizer::launch(kernel, stream(Lane::Compute)); }, work);
  }

  std::unique_ptr<Event> record(Lane lane, bool timed) override {
    if (lane == Lane::Host)
      return std::make_unique<HostEvent>(hostLane->mark());
    return recordWith(lane, timed ? cudaEventDefault : cudaEventDisableTiming);
  }

  void wait(Lane lane, const Event &event) override {
    const auto *onHost = dynamic_cast<const HostEvent *>(&event);
    if (onHost && lane != Lane::Host)
      hostLane->holdBack(stream(lane), onHost->mark);
    else if (!onHost && lane == Lane::Host)
      hostLane->waitFor(handleOf(event));
    else if (!onHost)
      check(cudaStreamWaitEvent(stream(lane), handleOf(event)), "ordering streams");
  }

  void await(const Event &event) override {
    check(cudaEventSynchronize(handleOf(event)), "waiting for a copy");
  }

  Seconds between(const Event &start, const Event &end) override {
    if (const auto *onHost = dynamic_cast<const HostEvent *>(&end))
      return onHost->mark.reached.get() - static_cast<const CudaEvent &>(start).queued;
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, handleOf(start), handleOf(end)), "reading a timer");
    return Seconds(milliseconds * 1e-3);
  }

  void synchronize() override {
    const bool sleeps = std::exchange(hostIsBusy, false);
    const auto drain = llvm::make_scope_exit([this] { hostLane->drain(); });
    try {
      // Spinning wakes sooner, but would take a core from the host's optimizer.
      if (sleeps)
        for (Lane lane : {Lane::Compute, Lane::ToHost})
          check(cudaEventSynchronize(handleOf(*recordWith(lane, cudaEventBlockingSync))), "running");
      for (cudaStream_t each : *streams)
        check(cudaStreamSynchronize(each), "running");
    } catch (const Failure &) {
      hostLane->abandon();
      throw;
    }
  }

  std::unique_ptr<Recording> capture(llvm::function_ref<void()> work) override {
    auto recording = std::make_unique<CudaRecording>();
    const c10::MempoolId_t pool = at::cuda::graph_pool_handle();
    SyncListener quiet; // An empty graph is no reason for a warning.
    const c10::WarningUtils::WarningHandlerGuard listening(&quiet);
    recording->graph.capture_begin(pool, cudaStreamCaptureModeRelaxed);
    bool complete = true;
    try {
      work();
    } catch (const std::exception &) {
      complete = false;
    }
    try {
      recording->graph.capture_end();
      return complete ? std::move(recording) : nullptr;
    } catch (const c10::Error &) {
      // LibTorch leaves its allocator and generator capturing. An empty capture resets the generator.
      (void)cudaGetLastError();
      c10::cuda::CUDACachingAllocator::endAllocateToPool(index, pool);
      at::cuda::CUDAGraph empty;
      empty.capture_begin({0, 0}, cudaStreamCaptureModeRelaxed);
      empty.capture_end();
      return nullptr;
    }
  }

  Seconds measure(llvm::function_ref<void()> work) override {
    // The launches queue up behind a spinning kernel, and then run back to back.
    constexpr int64_t kSpinCycles = 1'500'000;
    at::cuda::sleep(kSpinCycles);
    const std::unique_ptr<Event> start = record(Lane::Compute, true);
    work();
    const std::unique_ptr<Event> end = record(Lane::Compute, true);
    synchronize();
    return between(*start, *end);
  }

  bool waitsForDevice(llvm::function_ref<void()> work) override {
    SyncListener listener;
    const c10::WarningUtils::WarningHandlerGuard listening(&listener);
    c10::cuda::WarningState &state = c10::cuda::warning_state();
    const auto restore = llvm::make_scope_exit(
        [&state, mode = state.get_sync_debug_mode()] { state.set_sync_debug_mode(mode); });
    state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
    work();
    return listener.heard;
  }

private:
  cudaStream_t stream(Lane lane) const { return (*streams)[indexOf(lane)]; }

  std::unique_ptr<Event> recordWith(Lane lane, unsigned flags) {
    auto event = std::make_unique<CudaEvent>(flags);
    check(cudaEventRecord(event->handle, stream(lane)), "recording an event");
    return event;
  }

  std::pair<Bytes, Bytes> memoryInfo() const {
    const c10::cuda::CUDAGuard onDevice(index);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for free memory");
    return {{static_cast<int64_t>(free)}, {static_cast<int64_t>(total)}};
  }

  Memory pin(Bytes size) const {
    const c10::cuda::CUDAGuard onDevice(index);
    Memory pages = mapPages(size);
    touchPages(pages.get(), size);
    check(cudaHostRegister(pages.get(), size.count, cudaHostRegisterMapped), "pinning host memory");
    std::byte *start = pages.get();
    return {start, [pages = std::move(pages)](std::byte *pinned) { cudaHostUnregister(pinned); }};
  }

  c10::DeviceIndex index = 0;
  std::shared_ptr<Streams> streams;
  std::optional<HostLane> hostLane;
  std::shared_ptr<Bytes> inArenas = std::make_shared<Bytes>();
  Memory slab;
  Bytes slabUsed;
  bool hostIsBusy = false;
};

} // namespace

bool cudaAvailable() {
  int count = 0;
  const bool found = cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
  (void)cudaGetLastError();
  return found;
}

std::unique_ptr<Device> makeCudaDevice() {
  if (!cudaAvailable())
    throw Failure("no CUDA GPU was found", "check the driver with nvidia-smi, or use --device cpu");
  return std::make_unique<CudaDevice>();
}

} // namespace memopt::runtime
