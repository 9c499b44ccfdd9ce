#include "runtime/WarningFilter.h"
#include "runtime/device/Device.h"
#include "runtime/device/cuda/Check.h"
#include "runtime/device/cuda/CudaHook.h"
#include "runtime/device/cuda/Gpu.h"
#include "runtime/device/cuda/HostLane.h"
#include "runtime/device/cuda/HostPool.h"
#include "runtime/device/cuda/Streams.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDAGuard.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>

namespace memopt::runtime {
namespace {

struct CudaEvent final : Event {
  /// `gpu` must be the current one.
  CudaEvent(c10::DeviceIndex gpu, unsigned flags) : gpu(gpu) {
    check(cudaEventCreateWithFlags(&handle, flags), "creating an event");
  }
  CudaEvent(const CudaEvent &) = delete;
  CudaEvent &operator=(const CudaEvent &) = delete;
  ~CudaEvent() override {
    releaseOn(gpu, [this] { cudaEventDestroy(handle); });
  }
  c10::DeviceIndex gpu;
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
  CudaRecording(c10::DeviceIndex gpu, Streams &streams) : gpu(gpu), streams(streams) {}
  CudaRecording(const CudaRecording &) = delete;
  CudaRecording &operator=(const CudaRecording &) = delete;
  ~CudaRecording() override {
    // After torch 2.11, this takes cuBLAS's workspaces from the stream, on which more products may follow.
    releaseOn(gpu, [this] {
      graph.reset();
      if (c10::cuda::getCurrentCUDAStream(gpu).stream() == streams.of(Lane::Compute))
        streams.lendBlasWorkspaces();
    });
  }
  void replay() override { graph.replay(); }

  c10::DeviceIndex gpu;
  Streams &streams;
  at::cuda::CUDAGraph graph;
};

/// Notices the warning that LibTorch gives, in its debug mode, whenever it waits for the device.
struct SyncListener final : c10::WarningHandler {
  void process(const c10::Warning &warning) override { heard |= reportsWait(warning); }
  bool heard = false;
};

template <class Work> auto allAs(llvm::ArrayRef<OptimizerWork> works) {
  return llvm::to_vector<kMostInKernel>(
      llvm::map_range(works, [](const OptimizerWork &work) { return std::get<Work>(work); }));
}

c10::DeviceIndex currentGpu() {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return c10::cuda::current_device();
}

/// Each method that calls CUDA first makes its GPU the current one. Events and kernels must be on their
/// stream's GPU, and any other call would create a context on the caller's.
class CudaDevice final : public Device {
public:
  CudaDevice()
      : index(currentGpu()), traits(traitsOf(index)), streams(Streams::borrow(index)), host(index, traits) {
    const c10::cuda::CUDAGuard onDevice(index);
    hookCudaAllocator();
    Memory counters = host.pin(kAlignment);
    if (!counters)
      throw Failure(
          "CUDA cannot pin any host memory",
          "stop what else is pinning memory, check the driver with nvidia-smi, or use --device cpu");
    hostLane.emplace(stream(Lane::Host), std::move(counters));
  }

  c10::Device where() const override { return {c10::kCUDA, index}; }
  std::string name() const override { return at::cuda::getDeviceProperties(index)->name; }
  bool hasBf16Kernels() const override { return traits.hasBf16Kernels; }
  bool drivesDisplay() const override { return traits.drivesDisplay; }
  Bytes totalMemory() const override { return memoryInfo().second; }

  Bytes freeMemory() const override {
    releaseCachedBlocks(index);
    return memoryInfo().first;
  }

  Bytes contextMemory() const override {
    const auto [free, total] = memoryInfo();
    return total - free - *inArenas;
  }

  Memory allocateArena(Bytes size) override {
    const Memory arena = allocateOn(index, size);
    if (!arena)
      throw Failure("could not allocate " + toString(size) + " on the GPU, which has " +
                        toString(freeMemory()) + " free",
                    "lower the budget, or stop what else is using the GPU");
    *inArenas += size;
    return {arena.get(), [arena, size, total = inArenas](std::byte *) { *total -= size; }};
  }

  Memory allocateHost(Bytes size) override {
    Memory block = host.allocate(size);
    if (notice && !isPinned(block.get()) && !std::exchange(hasNoticedPageable, true))
      notice("no more host memory can be pinned after " + toString(host.pinnedBytes()) +
             ", so the rest is pageable and slower to copy; raise " +
             (traits.pinnedLimit ? "MEMOPT_PINNED_MIB" : "--budget to offload less"));
    return block;
  }

  Memory allocatePinned(Bytes size) override {
    Memory block = host.allocate(size);
    if (!isPinned(block.get()))
      block = host.pin(size);
    if (!block)
      throw Failure("an operator's tensor of " + toString(size) +
                        " does not fit the budget, and no more host memory can be pinned to hold it",
                    "raise --budget, or use a smaller batch");
    return block;
  }

  bool isPinned(const std::byte *address) const override { return !host.isPageable(address); }

  std::shared_ptr<void> activate() override {
    const cudaStream_t callers = c10::cuda::getCurrentCUDAStream(index);
    auto guard = std::make_shared<c10::cuda::CUDAStreamGuard>(
        c10::cuda::getStreamFromExternal(stream(Lane::Compute), index));
    check(cudaSetDevice(index), "choosing the GPU"); // Gives a new thread its context.
    // The caller's own kernels may still be writing the batch.
    const CudaEvent ready(index, cudaEventDisableTiming);
    check(cudaEventRecord(ready.handle, callers), "recording an event");
    wait(Lane::Compute, ready);
    streams->lendBlasWorkspaces();
    return guard;
  }

  void copy(Lane lane, Direction, void *to, const void *from, Bytes size) override {
    const c10::cuda::CUDAGuard onDevice(index);
    // The driver may read pageable memory during the call, before the work that the lane waits for has
    // written it.
    if (host.isPageable(from) || host.isPageable(to))
      check(cudaStreamSynchronize(stream(lane)), "running");
    check(cudaMemcpyAsync(to, from, size.count, cudaMemcpyDefault, stream(lane)), "copying");
  }

  void enqueue(Lane lane, std::function<void()> task) override {
    if (lane == Lane::Host) {
      hostIsBusy = true;
      return hostLane->enqueue(std::move(task));
    }
    const c10::cuda::CUDAGuard onDevice(index);
    using Task = std::function<void()>;
    auto owned = std::make_unique<Task>(std::move(task));
    const cudaHostFn_t run = [](void *data) { (*std::unique_ptr<Task>(static_cast<Task *>(data)))(); };
    check(cudaLaunchHostFunc(stream(lane), run, owned.get()), "queueing host work");
    [[maybe_unused]] const Task *ownedByDriver = owned.release();
  }

  void setCounter(Lane lane, uint32_t &counter, uint32_t value) override {
    const c10::cuda::CUDAGuard onDevice(index);
    check(cudaSetDevice(index), "choosing the GPU"); // The driver's API needs a context on this thread.
    hostLane->setCounter(stream(lane), counter, value);
  }

  void awaitCounter(Lane lane, uint32_t &counter, uint32_t value) override {
    const c10::cuda::CUDAGuard onDevice(index);
    check(cudaSetDevice(index), "choosing the GPU");
    hostLane->awaitCounter(stream(lane), counter, value);
  }

  void communicate(Lane lane, std::function<void()> calls) override {
    const c10::cuda::CUDAStreamGuard onLane(c10::cuda::getStreamFromExternal(stream(lane), index));
    calls();
  }

  void launchTogether(llvm::ArrayRef<OptimizerWork> works) override {
    const c10::cuda::CUDAGuard onDevice(index);
    if (const auto *finish = std::get_if<optimizer::Finish>(&works.front()))
      optimizer::launch(*finish, stream(Lane::Compute));
    else if (std::holds_alternative<optimizer::Collect>(works.front()))
      optimizer::launch(allAs<optimizer::Collect>(works).data(), works.size(), stream(Lane::Compute));
    else
      optimizer::launch(allAs<optimizer::Update>(works).data(), works.size(), stream(Lane::Compute));
  }

  std::unique_ptr<Event> record(Lane lane, bool timed) override {
    if (lane == Lane::Host)
      return std::make_unique<HostEvent>(hostLane->mark());
    return recordWith(lane, timed ? cudaEventDefault : cudaEventDisableTiming);
  }

  void wait(Lane lane, const Event &event) override {
    const c10::cuda::CUDAGuard onDevice(index);
    const auto *onHost = dynamic_cast<const HostEvent *>(&event);
    if (onHost && lane != Lane::Host) {
      check(cudaSetDevice(index), "choosing the GPU"); // The driver's API needs a context on this thread.
      hostLane->holdBack(stream(lane), onHost->mark);
    } else if (!onHost && lane == Lane::Host) {
      hostLane->waitFor(handleOf(event));
    } else if (!onHost) {
      check(cudaStreamWaitEvent(stream(lane), handleOf(event)), "ordering streams");
    }
  }

  void holdCaller(const Event &event) override {
    const c10::cuda::CUDAGuard onDevice(index);
    check(cudaStreamWaitEvent(c10::cuda::getCurrentCUDAStream(index), handleOf(event)), "ordering streams");
  }

  void await(const Event &event) override {
    const c10::cuda::CUDAGuard onDevice(index);
    check(cudaEventSynchronize(handleOf(event)), "waiting for a copy");
  }

  Seconds between(const Event &start, const Event &end) override {
    if (const auto *onHost = dynamic_cast<const HostEvent *>(&end))
      return onHost->mark.reached.get() - static_cast<const CudaEvent &>(start).queued;
    const c10::cuda::CUDAGuard onDevice(index);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, handleOf(start), handleOf(end)), "reading a timer");
    return Seconds(milliseconds * 1e-3);
  }

  void synchronize() override {
    const bool sleeps = std::exchange(hostIsBusy, false);
    const auto drain = llvm::make_scope_exit([this] { hostLane->drain(); });
    try {
      const c10::cuda::CUDAGuard onDevice(index);
      // Spinning wakes sooner, but would take a core from the host's optimizer.
      if (sleeps)
        for (Lane lane : {Lane::Compute, Lane::ToHost})
          check(cudaEventSynchronize(handleOf(*recordWith(lane, cudaEventBlockingSync))), "running");
      for (size_t lane = 0; lane < kLaneCount; ++lane)
        check(cudaStreamSynchronize(stream(static_cast<Lane>(lane))), "running");
    } catch (const std::exception &) {
      hostLane->abandon();
      throw;
    }
  }

  std::unique_ptr<Recording> capture(llvm::function_ref<void()> work) override {
    auto recording = std::make_unique<CudaRecording>(index, *streams);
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
  cudaStream_t stream(Lane lane) const { return streams->of(lane); }

  std::unique_ptr<Event> recordWith(Lane lane, unsigned flags) {
    const c10::cuda::CUDAGuard onDevice(index);
    auto event = std::make_unique<CudaEvent>(index, flags);
    check(cudaEventRecord(event->handle, stream(lane)), "recording an event");
    return event;
  }

  std::pair<Bytes, Bytes> memoryInfo() const {
    const c10::cuda::CUDAGuard onDevice(index);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for free memory");
    return {{static_cast<int64_t>(free)}, {static_cast<int64_t>(total)}};
  }

  c10::DeviceIndex index;
  GpuTraits traits;
  std::shared_ptr<Streams> streams;
  HostPool host;
  std::optional<HostLane> hostLane;
  std::shared_ptr<Bytes> inArenas = std::make_shared<Bytes>();
  bool hostIsBusy = false, hasNoticedPageable = false;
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
