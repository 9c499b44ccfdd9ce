/// \file
/// What an executor does for a caller who stops its run halfway.

#include "runtime/executor/Executor.h"

#include "ir/Editing.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/SaveAndRestore.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace memopt::runtime {

using ir::NodeKind;

void Executor::findStops(const std::vector<Task> &tasks) {
  const std::vector<Parts> parts = partsOf(plan);
  for (Stop stop : {Stop::AfterForward, Stop::AfterBackward, Stop::End}) {
    StopPlace &place = stops[static_cast<size_t>(stop)];
    place.node = positionOf(stop, plan);
    // A buffer that only waits for its Free is as good as gone.
    std::vector<bool> usedAgain(plan.buffers.size());
    for (size_t index = plan.nodes.size(); index-- > place.node;) {
      const ir::Node &node = plan.nodes[index];
      if (node.buffer >= 0)
        usedAgain[node.buffer] = node.kind == NodeKind::Offload;
      for (const ir::Operand &operand : node.operands)
        if (node.lane != Lane::Host)
          usedAgain[operand.buffer] = true;
    }
    std::vector<std::byte *> allocated(plan.buffers.size());
    const auto fill = [&](ir::BufferId id, size_t index) {
      if (usedAgain[id] && allocated[id])
        place.held[id] = {allocated[id], parts[index]};
    };
    for (size_t index = 0; stop != Stop::End && index < place.node; ++index) {
      const ir::Node &node = plan.nodes[index];
      if (node.kind == NodeKind::Alloc)
        allocated[node.buffer] = tasks[index].onDevice;
      else if (node.kind == NodeKind::Free && usedAgain[node.buffer])
        place.held.erase(node.buffer);
      else if (node.kind == NodeKind::Prefetch)
        fill(node.buffer, index);
      for (const ir::Operand &operand : node.operands)
        if (operand.changes() && node.lane != Lane::Host)
          fill(operand.buffer, index);
    }
  }
}

/// The copy is on the compute lane, so that it does not queue behind the offloads of activations.
void Executor::deliver(const Task &offload) {
  const ir::BufferId id = offload.node->buffer;
  device.copy(Lane::Compute, Direction::ToHost, run->outside.at(id), offload.onDevice, plan.buffers[id].size);
  device.wait(offload.node->lane, *device.record(Lane::Compute, false));
  run->delivered.insert(id);
  run->hasDelivered = true;
}

/// An output that is complete at a stop may have its offload beyond it.
void Executor::deliverTheRest() {
  for (size_t index = run->next; index < batches.size(); ++index) {
    if (batches[index].tasks.empty())
      continue;
    const Task &task = batches[index].tasks.front();
    if (task.node->kind == NodeKind::Offload && plan.buffers[task.node->buffer].role == ir::Role::Output &&
        run->outside.contains(task.node->buffer)) {
      deliver(task);
      run->outside.erase(task.node->buffer);
    }
  }
}

/// The caller's stream waits only for what uses the caller's memory. So after backward it can go on to the
/// next batch.
void Executor::holdCallerBack() {
  if (const std::unique_ptr<Event> delivery = std::move(run->delivery))
    device.holdCaller(*delivery);
  if (std::exchange(run->hasDelivered, false) || store.ranks())
    device.holdCaller(*device.record(Lane::Compute, false));
  for (const std::unique_ptr<Event> &fetch : std::exchange(run->outsideFetches, {}))
    device.holdCaller(*fetch);
}

void Executor::noteNeeds(Batch &batch) const {
  for (const Task &task : batch.tasks) {
    const ir::Node &node = *task.node;
    batch.time += node.time;
    batch.draws |= node.draw >= 0;
    batch.needsCallersThread |=
        node.kind == NodeKind::Call ? !ir::isNative(node) : plan.buffers[node.buffer].onDisk;
  }
}

/// A copy is alone in its batch.
bool Executor::needsCaller(const Batch &batch, Pause pause) const {
  return batch.needsCallersThread || (batch.draws && !pause.keepsGenerator) ||
         (!pause.keepsOutside && !batch.tasks.empty() &&
          run->outside.contains(batch.tasks.front().node->buffer));
}

/// The number of batches that must have been queued by then.
size_t Executor::placeOf(Pause pause) const {
  const auto isOutput = [this](const auto &port) {
    return plan.buffers[port.first].role == ir::Role::Output;
  };
  if (run->trace || (!pause.keepsOutside && llvm::any_of(run->outside, isOutput)))
    return present().batch;
  size_t count = run->next;
  Seconds queued{0};
  for (size_t index = run->next; index < present().batch; ++index) {
    const Batch &batch = batches[index];
    if (queued < pause.after || needsCaller(batch, pause))
      count = index + 1;
    queued += batch.lane == Lane::Compute ? batch.time : Seconds{0};
  }
  return count;
}

void Executor::allowEarlyBackward(const Outside &outside) {
  if (!run->trace)
    run->earlyBackward = outside;
}

void Executor::passStop(const std::atomic<bool> &mustStop) {
  deliverTheRest();
  if (std::exchange(run->hasDelivered, false))
    run->delivery = device.record(Lane::Compute, false);
  setOutside(*std::exchange(run->earlyBackward, std::nullopt));
  run->hasPassedStop = true;
  while (run->next < stops[static_cast<size_t>(Stop::AfterBackward)].batch && !run->failure && !mustStop &&
         !needsCaller(batches[run->next], {.keepsOutside = true}))
    queue(batches[run->next++]);
}

void Executor::goOn(const std::atomic<bool> &mustStop, AroundCall aroundCall) noexcept {
  const llvm::SaveAndRestore<AroundCall> aside(run->aroundCall, aroundCall);
  try {
    const std::shared_ptr<void> active = device.activate();
    while (run->next < present().batch && !run->failure && !mustStop)
      queue(batches[run->next++]);
    if (run->earlyBackward && run->stop == Stop::AfterForward && !run->failure && !mustStop)
      passStop(mustStop);
  } catch (const std::exception &) {
    run->failure = std::current_exception();
    run->parts &= kDeferredUpdate;
  }
}

void Executor::abandon() {
  run->parts &= run->stop == Stop::AfterForward ? kDeferredUpdate | kForward : kDeferredUpdate | kModel;
  runTo(Stop::End);
}

void Executor::awaitFetches(llvm::StringRef name) {
  if (const std::optional<ir::BufferId> id = run ? findPort(name) : std::nullopt)
    if (const auto fetch = run->lastFetches.extract(*id))
      device.await(*fetch.mapped());
}

void Executor::refresh(llvm::StringRef name) {
  const std::optional<ir::BufferId> id = findPort(name);
  const auto held = id ? present().held.find(*id) : present().held.end();
  if (held == present().held.end())
    return;
  const std::shared_ptr<void> active = device.activate();
  device.wait(Lane::Compute, *device.record(Lane::ToDevice, false));
  device.copy(Lane::Compute, Direction::ToDevice, held->second.address, homes[*id].get(),
              plan.buffers[*id].size);
  // The plan does not know of this write, so whatever is fetched to the range next would not wait for it.
  run->lastFetches[*id] = device.record(Lane::Compute, false);
  device.wait(Lane::ToDevice, *run->lastFetches[*id]);
}

const ir::Node *Executor::finishCall() const {
  const auto found =
      std::ranges::find_if(plan.nodes, [](const ir::Node &node) { return node.op == ir::builtin::kFinish; });
  // A rank whose shards get no gradient has no partial sums.
  return found == plan.nodes.end() || ir::elementCount(found->operands.front()) == 0 ? nullptr : &*found;
}

double Executor::endKeepingGradients(bool accumulates) {
  assert(run->stop == Stop::AfterBackward);
  const std::shared_ptr<void> active = device.activate();
  const double squares = sumOfSquares();
  for (const auto &[id, held] : present().held)
    if (const ir::Buffer &buffer = plan.buffers[id]; buffer.role == ir::Role::Gradient && !accumulates)
      device.copy(Lane::Compute, Direction::ToHost, store.hostCopy(buffer).get(), held.address, buffer.size);
  abandon();
  return squares;
}

double Executor::sumOfSquares() {
  const std::shared_ptr<void> active = device.activate();
  device.synchronize();
  std::vector<double> partials;
  if (const ir::Node *finish = finishCall()) {
    const ir::BufferId id = finish->operands.front().buffer;
    const Held &held = present().held.at(id);
    const Bytes size = plan.buffers[id].size;
    partials.resize(size.count / sizeof(double));
    if ((held.filledBy & run->parts) != 0)
      device.copy(Lane::Compute, Direction::ToHost, partials.data(), held.address, size);
    else
      std::memcpy(partials.data(), homes[id].get(), size.count);
  }
  device.synchronize();
  return std::accumulate(partials.begin(), partials.end(), 0.0);
}

void Executor::resumeForUpdate(double squares) {
  const std::shared_ptr<void> active = device.activate();
  begin(kUpdate);
  runTo(Stop::AfterBackward);
  device.synchronize();
  for (const auto &[id, held] : present().held)
    if (const ir::Buffer &buffer = plan.buffers[id]; buffer.role == ir::Role::Gradient)
      device.copy(Lane::Compute, Direction::ToDevice, held.address, store.hostCopy(buffer).get(),
                  buffer.size);
  std::vector<double> partials;
  if (const ir::Node *finish = finishCall()) {
    const ir::BufferId id = finish->operands.front().buffer;
    partials.resize(plan.buffers[id].size.count / sizeof(double));
    partials.front() = squares;
    device.copy(Lane::Compute, Direction::ToDevice, present().held.at(id).address, partials.data(),
                plan.buffers[id].size);
  }
  device.synchronize();
}

} // namespace memopt::runtime
