/// \file
/// The CUDA kernels' memory bandwidth, beside that of a plain copy on the device.
#ifdef MEMOPT_WITH_CUDA
#include "benchmarks/optimizer/Workload.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <stdexcept>

namespace memopt::optimizer {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(cudaGetErrorString(status));
}

/// Owns the operands of one benchmark.
class DeviceMemory {
public:
  void *filled(int64_t size) {
    char *data = allocate(size);
    int64_t done = std::min<int64_t>(size, static_cast<int64_t>(pattern.size() * sizeof(uint16_t)));
    check(cudaMemcpy(data, pattern.data(), done, cudaMemcpyHostToDevice));
    for (; done < size; done *= 2)
      check(cudaMemcpy(data + done, data, std::min(done, size - done), cudaMemcpyDeviceToDevice));
    return data;
  }

  template <class T> const T *place(const T &value) {
    void *data = allocate(sizeof(T));
    check(cudaMemcpy(data, &value, sizeof(T), cudaMemcpyHostToDevice));
    return static_cast<const T *>(data);
  }

private:
  char *allocate(int64_t size) {
    void *data = nullptr;
    check(cudaMalloc(&data, size));
    blocks.emplace_back(data, cudaFree);
    return static_cast<char *>(data);
  }

  std::vector<std::unique_ptr<void, cudaError_t (*)(void *)>> blocks;
  std::vector<uint16_t> pattern = makePattern();
};

/// Queues one kernel on the default stream.
using Launcher = std::function<void()>;

template <WeightFormat Format, bool EncodesSlots = false>
Launcher prepareUpdate(DeviceMemory &memory, int64_t count) {
  constexpr ElementSizes kSizes = elementSizes(Format);
  const auto array = [&](int size) { return size ? memory.filled(count * size) : nullptr; };
  const Update work{Format,
                    false,
                    count,
                    array(kSizes.weight),
                    array(kSizes.weight),
                    {array(kSizes.slot), array(kSizes.slot)},
                    array(kSizes.master),
                    memory.place(kSettings),
                    memory.place(GradientStats{}),
                    EncodesSlots};
  return [work] { launch(&work, 1, nullptr); };
}

Launcher prepareCollect(DeviceMemory &memory, int64_t count) {
  auto *partials = static_cast<double *>(memory.filled(partialCount(count) * int64_t{sizeof(double)}));
  const Collect work{
      WeightFormat::SplitBF16, false, count, memory.filled(count * 2), memory.filled(count * 2), partials,
      memory.place(Controls{})};
  return [work] { launch(&work, 1, nullptr); };
}

Launcher prepareCopy(DeviceMemory &memory, int64_t count) {
  return [to = memory.filled(count * 4), from = memory.filled(count * 4), count] {
    check(cudaMemcpyAsync(to, from, count * 4, cudaMemcpyDeviceToDevice, nullptr));
  };
}

using Prepare = Launcher (*)(DeviceMemory &, int64_t);

void measureOnGpu(benchmark::State &state, Prepare prepare, int bytesPerElement) {
  // Launches come in batches, as in a step, so that the wait for the last one does not show.
  constexpr int kBatch = 32;
  try {
    DeviceMemory memory;
    const Launcher launcher = prepare(memory, state.range(0));
    launcher();
    check(cudaDeviceSynchronize());
    while (state.KeepRunningBatch(kBatch)) {
      for (int index = 0; index < kBatch; ++index)
        launcher();
      check(cudaDeviceSynchronize());
    }
    reportRates(state, state.range(0), bytesPerElement);
  } catch (const std::runtime_error &error) {
    state.SkipWithError(error.what());
  }
}

} // namespace

void registerCudaBenchmarks(int64_t elements) {
  if (int devices = 0; cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    benchmark::AddCustomContext("CUDA benchmarks", "skipped, since there is no GPU");
    return;
  }
  const auto add = [&](const char *name, Prepare prepare, int bytesPerElement) {
    return benchmark::RegisterBenchmark(name, measureOnGpu, prepare, bytesPerElement)
        ->ArgName("elements")
        ->Arg(elements)
        ->MinTime(0.1)
        ->UseRealTime()
        ->Unit(benchmark::kMicrosecond);
  };
  add("cuda/update_SplitBF16", prepareUpdate<WeightFormat::SplitBF16>, updateTraffic(WeightFormat::SplitBF16))
      ->Arg(1 << 24)
      ->Arg(1 << 10);
  add("cuda/update_SplitBF16_8bit", prepareUpdate<WeightFormat::SplitBF16, true>,
      updateTraffic(WeightFormat::SplitBF16, true));
  add("cuda/update_F32", prepareUpdate<WeightFormat::F32>, updateTraffic(WeightFormat::F32));
  add("cuda/collect_BF16", prepareCollect, 2 + 2)->Arg(1 << 24);
  add("cuda/copy_F32", prepareCopy, 4 + 4);
}

} // namespace memopt::optimizer
#endif
