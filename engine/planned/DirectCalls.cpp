/// \file
/// When the planned engine lets a call run directly. An earlier call's plan shows which weights such a call
/// reads, and about how much memory it needs.

#include "engine/planned/PlannedEngine.h"

#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {
namespace {

/// Unfused code holds up to about this many tensors like its largest.
constexpr int64_t kLargeTensorsAtOnce = 8;

std::vector<int64_t> elementsIn(llvm::ArrayRef<at::Tensor> tensors) {
  std::vector<int64_t> counts;
  for (const at::Tensor &tensor : tensors)
    counts.push_back(std::max<int64_t>(tensor.numel(), 1));
  return counts;
}

bool onlyComputes(const Plan &plan) {
  return plan.written.empty() && !plan.compiled.tiles.any() &&
         llvm::none_of(plan.compiled.planned.nodes, [](const ir::Node &node) { return node.draw >= 0; });
}

/// Those that it fetches come once for each time.
std::vector<std::string> chunksReadBy(const ir::Graph &plan) {
  std::vector<std::string> chunks;
  std::vector<bool> isListed(plan.buffers.size());
  for (const ir::Node &node : plan.nodes) {
    if (node.kind == ir::NodeKind::Prefetch)
      isListed[node.buffer] = false;
    for (const ir::Operand &operand : node.operands)
      if (const ir::Buffer &buffer = plan.buffers[operand.buffer];
          buffer.role == ir::Role::Parameter && !isListed[operand.buffer]) {
        isListed[operand.buffer] = true;
        chunks.push_back(buffer.name);
      }
  }
  return chunks;
}

/// Kernels read a chunk that is too large for the ring over the link, some of them more than once.
bool mostlyFit(llvm::ArrayRef<Bytes> chunks, Bytes ring) {
  const auto ifTooLarge = [&](Bytes size) {
    return aligned(size) > WeightStream::largestIn(ring) ? size : Bytes{};
  };
  return sumOf(chunks, ifTooLarge) * 3 <= sumOf(chunks, std::identity());
}

/// A plan that streams may leave room for just a chunk or two. This is what gives the ring room for four of
/// most chunks and the heap as much, up to a third of the arena.
Bytes roomForStreaming(llvm::ArrayRef<Bytes> streamed, Bytes arena) {
  Bytes room{arena.count / 3};
  for (Bytes size : streamed)
    if (mostlyFit(streamed, aligned(size) * 2))
      room = std::min(room, aligned(size) * 8);
  return room;
}

/// Attention may grow with the square of the inputs. A cache is replaced layer by layer, which leaves gaps.
Bytes heapFor(const Precedent &precedent, llvm::ArrayRef<at::Tensor> inputs,
              llvm::ArrayRef<at::Tensor> caches) {
  constexpr double kBeyondAnyBudget = 0x1p60;
  double growth = 1;
  for (const auto &[input, known] : llvm::zip(inputs, precedent.inputElements))
    growth = std::max(growth, static_cast<double>(input.numel()) / static_cast<double>(known));
  const auto cached =
      static_cast<double>(sumOf(caches, [](const at::Tensor &each) { return each.nbytes(); }));
  const double needed = std::max(static_cast<double>(precedent.memory.count) * growth * growth, cached * 1.5);
  return {static_cast<int64_t>(std::min(needed, kBeyondAnyBudget))};
}

} // namespace

std::optional<Precedent> PlannedEngine::precedent(llvm::ArrayRef<at::Tensor> inputs) const {
  const PlanPtr plan = lastEvaluation.lock();
  if (!plan || store.ranks() || !allowsDirectCalls || !onlyComputes(*plan))
    return std::nullopt;
  Bytes outputs, largest;
  for (const ir::Buffer &buffer : plan->compiled.planned.buffers) {
    if (buffer.role == ir::Role::Output)
      outputs += aligned(buffer.size);
    else if (!runtime::Store::holds(buffer.role))
      largest = std::max(largest, buffer.size);
  }
  return Precedent{chunksReadBy(plan->compiled.planned), elementsIn(inputs),
                   outputs + largest * kLargeTensorsAtOnce};
}

/// Weights that are not resident get half of the arena's free part, and the heap the rest. Where plans carry
/// weights, few are resident, so they get more until a call needs half of the heap that this leaves.
Bytes PlannedEngine::roomForWeights(Bytes forHeap) const {
  const Bytes quarter = kAlignment * ((pool.arenaSize() - store.residentsEnd()).count / 4 / kAlignment.count);
  return quarter * (compiler.carriesWeights() && forHeap * 2 <= quarter ? 3 : 2);
}

/// The residents that lie beyond `end` go to the host, if that has room for them.
void PlannedEngine::evictResidentsBeyond(Bytes end) {
  std::vector<ir::Buffer> residents = store.residents();
  Bytes leaving;
  for (ir::Buffer &buffer : residents) {
    if (*buffer.resident + aligned(buffer.size) > end) {
      buffer.resident.reset();
      leaving += buffer.size;
    }
  }
  if (leaving > Bytes{} && leaving <= pool.freeHostMemory()) {
    runner.dropExecutors();
    store.arrange(residents);
  }
}

void PlannedEngine::startDirectCalls(const Precedent &precedent, Bytes forHeap) {
  settle();
  runner.lendArena();
  pool.caches().dropIdle();
  const std::vector<ir::Buffer> residents = store.residents();
  std::vector<Bytes> streamed;
  for (const ir::Chunk &chunk : store.layout().chunks)
    if (llvm::is_contained(precedent.chunks, chunk.name) &&
        std::ranges::count(residents, chunk.name, &ir::Buffer::name) == 0)
      streamed.push_back(chunk.size);
  if (!streamed.empty() && !mostlyFit(streamed, roomForWeights(forHeap)) && store.diskBytes() == Bytes{})
    evictResidentsBeyond(pool.arenaSize() - roomForStreaming(streamed, pool.arenaSize()));
  direct = DirectRun::start(context, streamed.empty() ? Bytes{} : roomForWeights(forHeap));
}

bool PlannedEngine::callDirectly(Precedent &precedent, llvm::ArrayRef<at::Tensor> inputs,
                                 std::vector<at::Tensor> caches, llvm::function_ref<void()> work,
                                 frontend::NamedTensors &written) {
  runtime::Device &device = pool.device();
  const auto isOnDevice = [&](const at::Tensor &tensor) {
    return tensor.device() == device.where() && !frontend::lacksMemory(tensor);
  };
  if (precedent.isSpent || !allowsDirectCalls || !llvm::all_of(inputs, isOnDevice) ||
      !llvm::all_of(caches, isOnDevice) || inputs.size() != precedent.inputElements.size())
    return false;
  const Bytes forHeap = heapFor(precedent, inputs, caches);
  const bool lacksRing = direct && direct->ring == Bytes{} && !direct->sizesOnHost(precedent.chunks).empty();
  // While the ring shrinks, the caches wait on the host.
  if (lacksRing || (direct && direct->ring > roomForWeights(forHeap) && forHeap <= pool.freeHostMemory()))
    endDirectCalls();
  if (!direct)
    startDirectCalls(precedent, forHeap);
  if (!direct || !mostlyFit(direct->sizesOnHost(precedent.chunks), direct->ring) ||
      forHeap > pool.heap().room(direct->heapStart))
    return false;

  caches.clear(); // The heap has no room for all the old ones beside the new.
  runtime::Heap &heap = pool.heap();
  std::shared_ptr<void> active = device.activate();
  try {
    direct->call(precedent.chunks, work, written);
    heap.rethrowFailure();
  } catch (...) {
    endDirectCalls();
    throw;
  }
  runner.notePeak(std::max(heap.arenaReach(), direct->heapStart) + heap.besideArena());
  const std::unique_ptr<runtime::Event> done = device.record(Lane::Compute, false);
  active.reset();
  device.holdCaller(*done);
  precedent.isSpent = heap.hasOverflowed() || heap.hasExported() || !heap.holdsOnlyKept();
  if (heap.hasOverflowed())
    options.notice(
        "a call needed more memory than earlier ones like it, so it worked partly from host memory");
  for (auto [input, known] : llvm::zip(inputs, precedent.inputElements))
    known = std::max(known, input.numel());
  precedent.memory = std::max(precedent.memory, heap.mostInUse());
  ++directCalls;
  return true;
}

void PlannedEngine::endDirectCalls() {
  direct.reset();
  if (!pool.heap().isInUse())
    return;
  pool.device().synchronize();
  if (pool.heap().vacate())
    return;
  // A tensor that cannot move keeps the old arena, which leaves the next one that much less of the budget.
  allowsDirectCalls = false;
  runner.dropExecutors();
  store.resizeArena({});
}

} // namespace memopt::engine
