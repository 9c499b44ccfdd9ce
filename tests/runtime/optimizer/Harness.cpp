#include "tests/runtime/optimizer/Harness.h"

#include <algorithm>
#include <cassert>
#include <random>

#ifdef MEMOPT_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace memopt::optimizer::test {
namespace {

constexpr size_t kAlignment = 256;

/// Finite in every type, so that an update of a guard changes it.
constexpr std::byte kGuard{0x3B};

size_t alignUp(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

#ifdef MEMOPT_WITH_CUDA
bool hasGpu() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0;
}

template <class Visitor> void visitPointers(Collect &work, Visitor visit) {
  visit(work.source, work.target, work.partials, work.controls);
}
template <class Visitor> void visitPointers(Finish &work, Visitor visit) {
  visit(work.partials, work.controls, work.stats);
}
template <class Visitor> void visitPointers(Update &work, Visitor visit) {
  visit(work.weight, work.gradient, work.slots[0], work.slots[1], work.master, work.settings, work.stats);
}

template <class T> void relocate(T *&pointer, const Memory &memory, void *device) {
  if (pointer)
    pointer = reinterpret_cast<T *>(static_cast<std::byte *>(device) +
                                    (reinterpret_cast<const std::byte *>(pointer) - memory.data()));
}

/// Captures the launch in a graph before the device has any data, which shows that it neither synchronizes
/// nor reads a scalar on the host.
template <class Work> void runOnGpu(std::vector<Work> works, Memory &memory) {
  void *device = nullptr;
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  size_t nodes = 0;
  ASSERT_EQ(cudaMalloc(&device, memory.size()), cudaSuccess);
  for (Work &work : works)
    visitPointers(work, [&](auto *&...pointers) { (relocate(pointers, memory, device), ...); });

  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  if constexpr (std::is_same_v<Work, Finish>)
    launch(works.front(), stream);
  else
    launch(works.data(), works.size(), stream);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphGetNodes(graph, nullptr, &nodes), cudaSuccess);
  EXPECT_EQ(nodes, 1U);
  ASSERT_EQ(cudaGraphInstantiateWithFlags(&executable, graph, 0), cudaSuccess);

  ASSERT_EQ(cudaMemcpyAsync(device, memory.data(), memory.size(), cudaMemcpyDefault, stream), cudaSuccess);
  ASSERT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  ASSERT_EQ(cudaMemcpyAsync(memory.data(), device, memory.size(), cudaMemcpyDefault, stream), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
  cudaFree(device);
}
#else
bool hasGpu() { return false; }
template <class Work> void runOnGpu(const std::vector<Work> &, Memory &) { FAIL() << "built without CUDA"; }
#endif

template <class Work> void runOn(Backend backend, const std::vector<Work> &works, Memory &memory) {
  if (!backend.isa)
    runOnGpu(works, memory);
  else if constexpr (std::is_same_v<Work, Finish>)
    runOnHost(works.front());
  else
    for (const Work &work : works)
      runOnHost(work, *backend.isa);
  EXPECT_TRUE(memory.guardsAreIntact());
}

} // namespace

void Array::fill(double low, double high, unsigned seed) const {
  // Long arrays repeat, to save time. A prime period lines up with no block.
  constexpr int64_t kPeriod = 4099;
  std::mt19937_64 generator(seed);
  std::uniform_real_distribution<double> distribution(low, high);
  for (int64_t index = 0; index < std::min(count, kPeriod); ++index)
    set(index, distribution(generator));
  for (int64_t index = kPeriod; index < count; index += kPeriod)
    std::memcpy(data + index * sizeOf(type), data, std::min(kPeriod, count - index) * sizeOf(type));
}

Memory::Memory(int64_t count)
    : capacity(alignUp(count * 4 * sizeof(double) + 64 * kAlignment)),
      block(static_cast<std::byte *>(std::aligned_alloc(kAlignment, capacity))) {}

std::byte *Memory::take(size_t size, size_t shift) {
  const size_t begin = used + kAlignment + shift, end = begin + size;
  const size_t next = alignUp(end + kAlignment);
  assert(next <= capacity);
  for (const auto &[from, to] : {std::pair(used, begin), std::pair(end, next)}) {
    std::fill(data() + from, data() + to, kGuard);
    guards.emplace_back(from, to);
  }
  used = next;
  return static_cast<std::byte *>(std::memset(data() + begin, 0xFF, size));
}

bool Memory::guardsAreIntact() const {
  return std::ranges::all_of(guards, [&](const auto &guard) {
    return std::all_of(data() + guard.first, data() + guard.second,
                       [](std::byte byte) { return byte == kGuard; });
  });
}

void PrintTo(const Backend &backend, std::ostream *stream) {
  *stream << (backend.isa ? nameOf(*backend.isa) : "cuda");
}

void KernelTest::SetUp() {
  const std::optional<Isa> isa = GetParam().isa;
  if (!isa && !hasGpu())
    GTEST_SKIP() << "needs a GPU and a build with CUDA";
  if (isa && *isa > supportedIsa())
    GTEST_SKIP() << "this processor lacks " << nameOf(*isa);
}

void KernelTest::run(const std::vector<Collect> &works, Memory &memory) { runOn(GetParam(), works, memory); }
void KernelTest::run(const Finish &work, Memory &memory) { runOn(GetParam(), std::vector{work}, memory); }
void KernelTest::run(const std::vector<Update> &works, Memory &memory) { runOn(GetParam(), works, memory); }

} // namespace memopt::optimizer::test
