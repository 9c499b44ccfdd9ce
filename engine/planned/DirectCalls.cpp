/// \file
/// When the planned engine lets a call run directly. An earlier call's plan shows that the weights are on the
/// device, and about how much memory such a call needs.

#include "engine/planned/PlannedEngine.h"

#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {
namespace {

/// Unfused code holds up to about this many tensors like its largest.
constexpr int64_t kLargeTensorsAtOnce = 8;

int64_t elementsIn(llvm::ArrayRef<at::Tensor> tensors) {
  return std::max<int64_t>(sumOf(tensors, [](const at::Tensor &tensor) { return tensor.numel(); }), 1);
}

bool onlyComputes(const Plan &plan) {
  const ir::Graph &graph = plan.compiled.planned;
  return plan.written.empty() && !plan.compiled.tiles.any() &&
         llvm::none_of(graph.nodes, [&](const ir::Node &node) {
           return node.draw >= 0 || (node.kind == ir::NodeKind::Prefetch &&
                                     graph.buffers[node.buffer].role == ir::Role::Parameter);
         });
}

} // namespace

std::optional<Precedent> PlannedEngine::precedent(llvm::ArrayRef<at::Tensor> inputs) const {
  const PlanPtr plan = lastEvaluation.lock();
  if (!plan || store.ranks() || !allowsDirectCalls || !onlyComputes(*plan))
    return std::nullopt;
  Bytes outputs, largest;
  std::set<std::string> chunks;
  for (const ir::Buffer &buffer : plan->compiled.planned.buffers) {
    if (buffer.role == ir::Role::Output)
      outputs += aligned(buffer.size);
    else if (buffer.role == ir::Role::Parameter && buffer.resident)
      chunks.insert(buffer.name);
    else if (!runtime::Store::holds(buffer.role))
      largest = std::max(largest, buffer.size);
  }
  return Precedent{std::move(chunks), elementsIn(inputs), outputs + largest * kLargeTensorsAtOnce};
}

/// Attention may grow with the square of the inputs. A cache is replaced layer by layer, which leaves gaps.
bool PlannedEngine::hasRoomLike(const Precedent &precedent, llvm::ArrayRef<at::Tensor> inputs,
                                llvm::ArrayRef<at::Tensor> caches) const {
  const double growth =
      std::max(static_cast<double>(elementsIn(inputs)) / static_cast<double>(precedent.inputElements), 1.0);
  const auto cached =
      static_cast<double>(sumOf(caches, [](const at::Tensor &each) { return each.nbytes(); }));
  return std::max(static_cast<double>(precedent.memory.count) * growth * growth, cached * 1.5) <=
         static_cast<double>(pool.heap().room(direct->residentsEnd).count);
}

bool PlannedEngine::callDirectly(Precedent &precedent, llvm::ArrayRef<at::Tensor> inputs,
                                 llvm::ArrayRef<at::Tensor> caches, llvm::function_ref<void()> work,
                                 frontend::NamedTensors &written) {
  runtime::Device &device = pool.device();
  const auto isOnDevice = [&](const at::Tensor &tensor) {
    return tensor.device() == device.where() && !frontend::lacksMemory(tensor);
  };
  if (precedent.isSpent || !allowsDirectCalls || !llvm::all_of(inputs, isOnDevice) ||
      !llvm::all_of(caches, isOnDevice))
    return false;
  if (!direct) {
    settle();
    runner.lendArena();
    pool.caches().dropIdle();
    direct = DirectRun::start(context);
  }
  if (!direct || !std::ranges::includes(direct->residentChunks, precedent.chunks) ||
      !hasRoomLike(precedent, inputs, caches))
    return false;

  runtime::Heap &heap = pool.heap();
  std::shared_ptr<void> active = device.activate();
  try {
    direct->call(work, written);
  } catch (...) {
    endDirectCalls();
    throw;
  }
  runner.notePeak(std::max(heap.arenaReach(), direct->residentsEnd) + heap.besideArena());
  const std::unique_ptr<runtime::Event> done = device.record(Lane::Compute, false);
  active.reset();
  device.holdCaller(*done);
  precedent.isSpent = heap.hasOverflowed() || !heap.holdsOnlyKept();
  precedent.inputElements = std::max(precedent.inputElements, elementsIn(inputs));
  precedent.memory = std::max(precedent.memory, heap.mostInUse());
  ++directCalls;
  return true;
}

void PlannedEngine::endDirectCalls() {
  if (!direct)
    return;
  direct.reset();
  pool.device().synchronize();
  if (pool.heap().vacate())
    return;
  options.notice("the model has kept a tensor where mem-opt cannot move it, which holds the old arena until "
                 "it is freed");
  allowsDirectCalls = false;
  runner.dropExecutors();
  store.resizeArena(pool.arenaSize());
}

} // namespace memopt::engine
