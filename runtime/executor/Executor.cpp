#include "runtime/executor/Executor.h"

#include "ir/RowLookup.h"
#include "ir/Spill.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/SaveAndRestore.h>

#include <cstring>

namespace memopt::runtime {
namespace {

using ir::NodeKind;

/// Kernels that average less than this finish about as fast as the host can launch them.
constexpr Seconds kLaunchBound{40e-6};
constexpr size_t kFewestToRecord = 3;

/// A run can only pause between two batches.
constexpr size_t kLongestBatch = 256;

bool isCopy(const ir::Node &node) {
  return node.kind == NodeKind::Prefetch || node.kind == NodeKind::Offload;
}

llvm::SmallVector<ir::BufferId> buffersOf(const ir::Node &node) {
  llvm::SmallVector<ir::BufferId> buffers;
  if (isCopy(node))
    buffers.push_back(node.buffer);
  for (const ir::Operand &operand : node.operands)
    buffers.push_back(operand.buffer);
  return buffers;
}

/// Those that need a home on the host.
std::vector<ir::BufferId> buffersOnHost(const ir::Graph &plan) {
  std::vector<bool> needed(plan.buffers.size());
  for (const ir::Node &node : plan.nodes)
    if (isCopy(node) || node.lane == Lane::Host)
      for (ir::BufferId id : buffersOf(node))
        needed[id] = true;
  std::vector<ir::BufferId> found;
  for (ir::BufferId id = 0; id < std::ssize(needed); ++id)
    if (const ir::Role role = plan.buffers[id].role;
        needed[id] || role == ir::Role::Input || role == ir::Role::Output)
      found.push_back(id);
  return found;
}

Bytes spillSizeWith(const ir::Graph &plan, const ir::SharedSpill &shared) {
  Bytes size = shared.size;
  for (ir::BufferId id : buffersOnHost(plan))
    if (!Store::holds(plan.buffers[id].role) && !shared.offsets.contains(id))
      size += aligned(plan.buffers[id].size);
  return size;
}

} // namespace

Executor::Executor(const ir::Graph &plan, Store &store, bool useRecordings)
    : plan(plan), store(store), device(store.pool.device()), carried(ir::findCarried(plan)),
      homes(plan.buffers.size()), compressibleHomes(plan.buffers.size()), fetched(plan.buffers.size()) {
  for (ir::BufferId id = 0; id < std::ssize(plan.buffers); ++id)
    if (const ir::Role role = plan.buffers[id].role; role == ir::Role::Input || role == ir::Role::Output)
      ports.try_emplace(plan.buffers[id].name, id);
  findHomes();
  std::vector<Task> tasks = placeTasks();
  findStops(tasks);
  if (device.wantsPoison())
    addPoisons(tasks);
  formBatches(std::move(tasks));
  for (Batch &batch : batches) {
    noteNeeds(batch);
    shareKernels(batch);
    batch.recordable = useRecordings && batch.lane == Lane::Compute &&
                       batch.tasks.size() >= kFewestToRecord &&
                       batch.time < kLaunchBound * batch.tasks.size();
  }
}

Executor::~Executor() {
  if (run)
    device.drain();
  for (Batch &batch : batches)
    if (batch.recording)
      store.pool.oldRecordings.push_back(std::move(batch.recording));
}

Bytes Executor::spillSize(const ir::Graph &plan) { return spillSizeWith(plan, ir::layOutSharedSpill(plan)); }

void Executor::findHomes() {
  const ir::SharedSpill shared = ir::layOutSharedSpill(plan);
  const Memory spill = store.pool.spillSpace(spillSizeWith(plan, shared));
  std::vector<bool> needsPlainHome(plan.buffers.size());
  for (const ir::Node &node : plan.nodes) {
    if (node.kind == NodeKind::Offload)
      needsPlainHome[node.buffer] = true;
    for (const ir::Operand &operand : node.operands)
      if (operand.changes() && plan.buffers[operand.buffer].onDisk)
        store.prepareDiskWrite(plan.buffers[operand.buffer]);
  }
  Bytes used = shared.size;
  for (ir::BufferId id : buffersOnHost(plan)) {
    const ir::Buffer &buffer = plan.buffers[id];
    if (const auto found = shared.offsets.find(id); found != shared.offsets.end()) {
      homes[id] = Memory(spill, spill.get() + found->second.count);
    } else if (!Store::holds(buffer.role)) {
      homes[id] = Memory(spill, spill.get() + std::exchange(used, used + aligned(buffer.size)).count);
    } else if (!store.isOnDisk(buffer)) {
      // An older plan may still make its update, which reads no frozen weight.
      compressibleHomes[id] = needsPlainHome[id] ? nullptr : store.compressibleHome(buffer);
      homes[id] = compressibleHomes[id] ? nullptr : store.hostCopy(buffer);
    }
  }
}

void Executor::loadConstants() {
  const std::shared_ptr<void> active = device.activate();
  for (const ir::Buffer &buffer : plan.buffers) {
    if (buffer.role != ir::Role::Constant || !buffer.resident)
      continue;
    std::erase_if(store.carried,
                  [&](const auto &weight) { return weight.second < *buffer.resident + buffer.size; });
    device.copy(Lane::Compute, Direction::ToDevice, store.pool.arena() + buffer.resident->count,
                store.hostCopy(buffer).get(), buffer.size);
  }
}

std::vector<Executor::Task> Executor::placeTasks() {
  std::vector<Bytes> offsets;
  for (const ir::Buffer &buffer : plan.buffers)
    offsets.push_back(buffer.resident.value_or(Bytes{}));
  llvm::DenseSet<ir::NodeId> replayed;
  for (const ir::Node &node : plan.nodes)
    if (node.replays)
      replayed.insert(*node.replays);

  std::vector<bool> isUnread(plan.buffers.size());
  std::vector<Task> tasks(plan.nodes.size());
  for (size_t index = 0; index < tasks.size(); ++index) {
    const ir::Node &node = plan.nodes[index];
    Task &task = tasks[index];
    task.node = &node;
    if (node.kind == NodeKind::Alloc)
      offsets[node.buffer] = *node.offset;
    std::vector<std::byte *> addresses;
    for (ir::BufferId id : buffersOf(node)) {
      addresses.push_back(node.lane == Lane::Host ? homes[id].get() : store.pool.arena() + offsets[id].count);
      if (node.lane != Lane::Host)
        task.reach = std::max(task.reach, offsets[id] + plan.buffers[id].size);
      if (node.kind == NodeKind::Call && isUnread[id])
        task.expands.emplace_back(id, addresses.back());
      isUnread[id] = node.kind == NodeKind::Prefetch && compressibleHomes[id];
    }
    if (node.kind == NodeKind::Prefetch)
      fetched[node.buffer] = true;
    if (node.buffer >= 0) {
      task.onDevice = store.pool.arena() + offsets[node.buffer].count;
      task.onHost = homes[node.buffer].get();
    }
    if (node.kind != NodeKind::Call)
      continue;
    task.savesRandomState = node.draw >= 0 && replayed.contains(node.id);
    if (ir::isCollective(node))
      task.call.emplace<PlacedCollective>(node, addresses, device.where());
    else if (node.op == ir::kLookUpRows)
      task.call.emplace<PlacedLookup>(node, addresses, store);
    else if (node.op.starts_with("memopt."))
      task.call = placeBuiltin(node, task.addresses = std::move(addresses));
    else
      task.call.emplace<PlacedCall>(plan, node, std::move(addresses), device.where());
  }
  return tasks;
}

/// A range is overwritten by whichever lane finishes with it last.
void Executor::addPoisons(std::vector<Task> &tasks) const {
  std::vector<std::array<Task *, kLaneCount>> lastUse(plan.buffers.size());
  for (Task &task : tasks) {
    const ir::Node &node = *task.node;
    if (node.lane != Lane::Host)
      for (ir::BufferId id : buffersOf(node))
        lastUse[id][indexOf(node.lane)] = &task;
    if (node.kind != NodeKind::Free || std::ranges::count(carried, node.id, &ir::Carried::free) > 0)
      continue;
    auto poison = std::make_shared<Poison>();
    poison->start = task.onDevice;
    poison->size = plan.buffers[node.buffer].size;
    for (Task *user : std::exchange(lastUse[node.buffer], {})) {
      if (user) {
        user->poisons.push_back(poison);
        ++poison->lanes;
      }
    }
  }
}

void Executor::formBatches(std::vector<Task> tasks) {
  const std::vector<Parts> parts = partsOf(plan);
  llvm::DenseSet<ir::NodeId> targets;
  for (const ir::Node &node : plan.nodes)
    if (node.kind == NodeKind::Wait)
      targets.insert(node.target);

  // Work of other lanes that is listed between the calls of an open batch does not depend on them, or they
  // would signal, so it is queued first.
  std::optional<Batch> open;
  const auto close = [&] {
    if (open)
      batches.push_back(*std::exchange(open, std::nullopt));
  };
  const auto noteStops = [&](size_t index) {
    for (StopPlace &stop : stops) {
      if (stop.node == index) {
        close();
        stop.batch = batches.size();
      }
    }
  };
  for (size_t index = 0; index < tasks.size(); ++index) {
    noteStops(index);
    Task &task = tasks[index];
    const ir::Node &node = *task.node;
    if (node.kind == NodeKind::Alloc || node.kind == NodeKind::Free)
      continue;
    const auto *call = std::get_if<PlacedCall>(&task.call);
    const bool steersGenerator = task.savesRandomState || (node.replays && node.draw >= 0);
    const bool joins = node.lane == Lane::Compute && node.kind == NodeKind::Call && !steersGenerator &&
                       (!call || call->canBeRecorded()) && task.poisons.empty() && !ir::isCollective(node) &&
                       !std::holds_alternative<PlacedLookup>(task.call);
    if (node.lane == Lane::Compute && open &&
        (!joins || open->parts != parts[index] || !task.expands.empty()))
      close();
    const bool extendsHostBatch = node.lane == Lane::Host && node.kind == NodeKind::Call &&
                                  !batches.empty() && batches.back().lane == Lane::Host &&
                                  !batches.back().waitsFor && !batches.back().signals &&
                                  batches.back().parts == parts[index];
    if (joins && !open)
      open = Batch{.parts = parts[index]};
    else if (!joins && !extendsHostBatch)
      batches.push_back({.lane = node.lane, .parts = parts[index]});
    Batch &batch = joins ? *open : batches.back();
    if (node.kind == NodeKind::Wait) {
      batch.waitsFor = node.target;
      continue;
    }
    batch.tasks.push_back(std::move(task));
    batch.signals = targets.contains(node.id);
    if (joins && (batch.signals || batch.tasks.size() == kLongestBatch))
      close();
  }
  noteStops(tasks.size());
}

void Executor::shareKernels(Batch &batch) {
  for (auto first = batch.tasks.begin(); batch.lane == Lane::Compute && first != batch.tasks.end();) {
    SharedKernel kernel;
    const auto end = std::find_if_not(first, batch.tasks.end(), [&](const Task &task) {
      const auto *work = std::get_if<OptimizerWork>(&task.call);
      return work && kernel.tryAdd(*work, *task.node, task.addresses);
    });
    if (end - first > 1)
      first->shared = kernel.works();
    first = std::max(end, first + 1);
  }
}

std::optional<ir::BufferId> Executor::findPort(llvm::StringRef name) const {
  const auto found = ports.find(name);
  return found == ports.end() ? std::nullopt : std::optional(found->second);
}

std::byte *Executor::home(llvm::StringRef name) const {
  const std::optional<ir::BufferId> id = findPort(name);
  return id ? homes[*id].get() : nullptr;
}

void Executor::begin(Parts parts, std::vector<ir::Span> *trace, bool idle) {
  assert(!run);
  run = Run{parts, trace, idle};
  const ir::CarryOffsets left = std::exchange(store.carried, {});
  for (const ir::Carried &weight : carried)
    if (const auto found = left.find(plan.buffers[weight.buffer].name);
        found != left.end() && found->second == weight.offset)
      run->needless.insert(weight.fetch);
}

void Executor::setOutside(const Outside &outside) {
  run->outside.clear();
  for (const auto &[name, address] : outside)
    if (const std::optional<ir::BufferId> id = findPort(name))
      run->outside[*id] = address;
}

void Executor::runTo(Stop stop, const Outside &outside, std::optional<Pause> pause) {
  auto drain = llvm::make_scope_exit([this] {
    device.drain();
    run.reset();
  });
  store.requireSoundDisk();
  run->stop = stop;
  run->promised = run->parts;
  const bool keepsOutside = run->isPaused || run->hasPassedStop;
  run->hasPassedStop &= stop == Stop::AfterForward;
  if (!keepsOutside)
    setOutside(outside);
  {
    const std::shared_ptr<void> active = device.activate();
    if (run->trace && !run->origin)
      run->origin = device.record(Lane::Compute, true);
    // The compute lane is behind the caller's stream, which may still be writing what is fetched.
    if (!outside.empty() && !keepsOutside)
      device.wait(Lane::ToDevice, *device.record(Lane::Compute, false));
    const size_t last = pause ? placeOf(*pause) : present().batch;
    while (run->next < (run->failure ? batches.size() : last))
      queue(batches[run->next++]);
    if ((stop == Stop::End && !pause) || run->failure) {
      end();
      return drain.release();
    }
    run->isPaused = pause.has_value();
    if (pause && pause->keepsOutside)
      return drain.release();
    deliverTheRest();
    // The caller may use the same group next, and on the host only waiting puts that in order.
    if (store.ranks() && device.where().is_cpu())
      device.wait(Lane::Compute, *device.record(Lane::Collective, false));
  }
  holdCallerBack();
  drain.release();
}

void Executor::queue(Batch &batch) {
  if (batch.waitsFor)
    return device.wait(batch.lane, *run->signals.at(*batch.waitsFor));
  const bool isOwed = ir::isCollective(*batch.tasks.front().node) && run->next <= present().batch;
  const bool runs = (batch.parts & (isOwed ? run->promised : run->parts)) != 0;
  try {
    expandOperands(batch.tasks.front());
    if (runs && !run->trace) {
      runBatch(batch);
    } else if (runs) {
      for (const Task &task : batch.tasks) {
        std::unique_ptr<Event> start = device.record(batch.lane, true);
        runTask(task);
        run->timed.push_back({task.node->id, std::move(start), device.record(batch.lane, true)});
      }
    }
  } catch (const std::exception &) {
    run->failure = run->failure ? run->failure : std::current_exception();
    run->parts &= kDeferredUpdate;
  }
  for (const std::shared_ptr<Poison> &poison : batch.tasks.back().poisons)
    device.enqueue(batch.lane, [poison] {
      if (++poison->done % poison->lanes == 0)
        std::memset(poison->start, 0xff, poison->size.count);
    });
  if (batch.signals)
    run->signals[batch.tasks.back().node->id] = device.record(batch.lane, false);
}

void Executor::end() {
  // Hundreds of events are best freed while the device still has work.
  run->signals.clear();
  device.synchronize();
  const Run ended = *std::exchange(run, std::nullopt);
  store.pool.oldRecordings.clear();
  overflow.report(store.pool.unevenWorkspaces);
  store.requireSoundDisk();
  if (ended.failure)
    std::rethrow_exception(ended.failure);
  if ((ended.parts & kModel) == kModel && !ended.idle)
    for (const ir::Carried &weight : carried)
      store.carried[plan.buffers[weight.buffer].name] = weight.offset;
  for (const Timed &span : ended.timed)
    ended.trace->push_back(
        {span.node, device.between(*ended.origin, *span.start), device.between(*ended.origin, *span.end)});
}

void Executor::runBatch(Batch &batch) {
  if (batch.lane == Lane::Host) {
    device.enqueue(Lane::Host, [&batch] {
      for (const Task &task : batch.tasks)
        optimizer::runOnHost(std::get<optimizer::Update>(std::get<OptimizerWork>(task.call)));
    });
    return;
  }
  if (run->idle)
    return runTasks(batch.tasks);
  // The first run is a plain one, so that a single step does not pay for recordings.
  if (batch.recordable && !run->aroundCall && ++batch.runs == 2) {
    const llvm::SaveAndRestore<bool> meanwhile(recording, true);
    batch.recording = device.capture([&] { runTasks(batch.tasks); });
    batch.recordable = false;
  }
  if (batch.recording && !run->aroundCall) // A replay uses the generator, even if it draws nothing.
    batch.recording->replay();
  else
    runTasks(batch.tasks);
}

void Executor::runTasks(llvm::ArrayRef<Task> tasks) {
  while (!tasks.empty()) {
    const std::vector<OptimizerWork> &shared = tasks.front().shared;
    for (const Task &task : tasks.take_front(shared.size()))
      highest = std::max(highest, task.reach);
    shared.empty() ? runTask(tasks.front()) : device.launchTogether(shared);
    tasks = tasks.drop_front(std::max<size_t>(shared.size(), 1));
  }
}

void Executor::runCopy(const Task &task) {
  const ir::Node &node = *task.node;
  const ir::Buffer &buffer = plan.buffers[node.buffer];
  if (run->needless.contains(node.id))
    return;
  if (buffer.onDisk)
    return store.copyWithDisk(node.lane,
                              node.kind == NodeKind::Prefetch ? Direction::ToDevice : Direction::ToHost,
                              buffer, task.onDevice);
  if (const HostHome *home = compressibleHomes[node.buffer]) {
    run->unexpanded[node.buffer] = home->layout;
    return home->fetch(device, node.lane, task.onDevice, buffer.size);
  }
  const auto outside = run->outside.find(node.buffer);
  const bool replaced = outside != run->outside.end();
  if (node.kind == NodeKind::Prefetch) {
    const bool fromOutside = replaced && buffer.role == ir::Role::Input;
    device.copy(node.lane, Direction::ToDevice, task.onDevice, fromOutside ? outside->second : task.onHost,
                buffer.size);
    if (buffer.role == ir::Role::Input && run->stop != Stop::End)
      run->lastFetches[node.buffer] = device.record(node.lane, false);
    if (fromOutside && run->stop != Stop::End)
      run->outsideFetches.push_back(device.record(node.lane, false));
    return;
  }
  if (replaced && buffer.role == ir::Role::Output)
    deliver(task);
  else if (replaced)
    run->outside.erase(outside); // The plan has written to this input, and the caller's copy must stay.
  if (fetched[node.buffer] || !run->delivered.contains(node.buffer))
    device.copy(node.lane, Direction::ToHost, task.onHost, task.onDevice, buffer.size);
}

/// No CUDA graph includes this, since a new value of the weights may take another form.
void Executor::expandOperands(const Task &task) {
  for (const auto &[id, address] : task.expands)
    if (const auto fetch = run->unexpanded.extract(id))
      expandOnDevice(device, fetch.mapped(), address);
}

void Executor::runTask(const Task &task) {
  const ir::Node &node = *task.node;
  highest = std::max(highest, task.reach);
  if (isCopy(node))
    runCopy(task);
  else if (const auto *collective = std::get_if<PlacedCollective>(&task.call))
    device.communicate(
        node.lane, [collective, ranks = store.ranks(), idle = run->idle] { collective->run(*ranks, idle); });
  else if (const auto *call = std::get_if<PlacedCall>(&task.call))
    runCall(task, *call);
  else if (const auto *lookup = std::get_if<PlacedLookup>(&task.call))
    lookup->run(device);
  else if (const auto &work = std::get<OptimizerWork>(task.call); node.lane == Lane::Host)
    device.enqueue(Lane::Host, [&work] { optimizer::runOnHost(std::get<optimizer::Update>(work)); });
  else
    device.launch(work);
}

void Executor::runCall(const Task &task, const PlacedCall &call) {
  if (run->idle)
    return;
  const ir::Node &node = *task.node;
  if (task.savesRandomState)
    randomStates[node.id].first = randomState(device.where());
  at::Tensor resumeFrom;
  if (node.replays && node.draw >= 0) {
    resumeFrom = randomState(device.where());
    setRandomState(device.where(), randomStates.at(*node.replays).first);
  }
  const auto resume = llvm::make_scope_exit([&] {
    if (resumeFrom.defined())
      setRandomState(device.where(), resumeFrom);
  });
  try {
    // Memory cannot be pinned during a recording, so a call that overflows ends it and is run plainly.
    const auto make = [&] { call.run(hostValues, recording ? nullptr : &overflow); };
    run->aroundCall ? run->aroundCall(node, make) : make();
  } catch (const c10::Error &error) {
    throw Failure(node.op + (node.module.empty() ? "" : " in " + node.module) + " failed: " + causeOf(error),
                  "check that the batch's values suit the model");
  }
  if (task.savesRandomState)
    randomStates[node.id].second = randomState(device.where());
  if (!resumeFrom.defined())
    return;
  const at::Tensor reached = randomState(device.where()), &expected = randomStates.at(*node.replays).second;
  if (!haveSameBytes(reached, expected))
    throw Failure("another thread drew from the default generator, so " + node.op + " cannot be recomputed",
                  "give that thread a generator of its own, or use --recompute never");
}

} // namespace memopt::runtime
