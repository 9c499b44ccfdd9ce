#include "runtime/state/Store.h"

#include "runtime/Operators.h"
#include "runtime/Tensors.h"
#include "runtime/compression/Kernels.h"
#include "runtime/device/HostMemory.h"
#include "runtime/ranks/WholeState.h"
#include "runtime/state/StateValues.h"
#include "support/Parallel.h"
#include "support/Ranges.h"
#include "support/Shifts.h"

#include <llvm/ADT/STLExtras.h>

#include <cstring>
#include <set>

namespace memopt::runtime {
namespace {

using ir::Role;

void copyPiece(WeightFormat format, bool encodesSlots, const ir::Piece &from, const std::byte *source,
               const ir::Piece &to, std::byte *target) {
  const ElementSizes sizes = elementSizes(format);
  for (const auto &[old, slot] : llvm::zip(from.slots, to.slots))
    std::copy_n(source + old.count, slotBytes(format, encodesSlots, from.count), target + slot.count);
  std::copy_n(source + from.master.count, from.count * sizes.master, target + to.master.count);
}

} // namespace

bool Store::holds(Role role) {
  return role == Role::Parameter || role == Role::Gradient || role == Role::OptimizerState ||
         role == Role::ModuleBuffer || role == Role::Constant;
}

void Store::resizeArena(Bytes size) {
  for (auto &[key, entry] : entries)
    if (entry.buffer.resident)
      leaveDevice(entry);
  carried.clear();
  pool.replaceArena(size);
}

void Store::add(StateTensor tensor) {
  const Key key{tensor.role, tensor.name};
  const auto [added, isNew] = tensors.try_emplace(key, std::move(tensor));
  const StateTensor &kept = added->second;
  if (isNew && kept.role != Role::Parameter)
    declare({extent(kept.view), kept.role, kept.name},
            [&kept](std::byte *to) { writeWorkingCopy(kept, {}, extent(kept.view), to); });
  if (isNew && kept.sharesMemory())
    sharedRanges[kept.sharedRange].emplace_back(kept.name, kept.sharedOffset);
}

std::shared_ptr<void> Store::addConstant(StateTensor constant) {
  std::shared_ptr<void> &users = constantUsers[constant.name];
  if (!users) {
    users = std::make_shared<char>();
    add(std::move(constant));
  }
  return users;
}

void Store::dropUnusedConstants() {
  std::erase_if(constantUsers, [this](const auto &constant) {
    if (constant.second.use_count() > 1)
      return false;
    entries.erase({Role::Constant, constant.first});
    tensors.erase({Role::Constant, constant.first});
    return true;
  });
}

void Store::redescribe(const StateTensor &parameter) {
  assert(chunks.chunks.empty());
  StateTensor &kept = tensors.at({Role::Parameter, parameter.name});
  kept.view = parameter.view;
  kept.format = parameter.format;
}

void Store::clear() {
  carried.clear();
  diskQueue.reset();
  ringBytes = {};
  weightFiles.clear();
  entries.clear();
  constantUsers.clear();
  savings.clear();
  sharedRanges.clear();
  tensors.clear();
  chunks = {};
}

void Store::setLayout(ir::ChunkLayout layout) {
  chunks = std::move(layout);
  for (const auto &[name, range] : sharedRanges)
    ir::shareMemory(chunks, range);
  std::set<std::string> encoded;
  for (const auto &[key, tensor] : tensors)
    if (tensor.encodesSlots)
      encoded.insert(tensor.name);
  ir::encodeSlots(chunks, encoded);
  if (group)
    ir::shard(chunks, group->rank(), group->size());
  for (const ir::Chunk &chunk : chunks.chunks) {
    declare(chunk.weightBuffer(), [this, &chunk](std::byte *to) { writeWeights(chunk, to); });
    if (const Bytes saving = expectedSaving(chunk); saving > Bytes{})
      savings[chunk.name] = saving;
    for (size_t slice = 0; slice < chunk.slices.size(); ++slice)
      declare(chunk.sliceBuffer(slice),
              [this, &chunk, slice](std::byte *to) { writeMasters(chunk, slice, to); });
  }
}

void Store::readAtHome(const std::set<std::string> &tables) {
  for (const ir::Chunk &chunk : chunks.chunks)
    if (chunk.members.size() == 1 && tables.contains(chunk.members.front().name) && !chunk.replicated &&
        !chunk.weightsOnDisk)
      chunks.tablesAtHome.insert(chunk.members.front().name);
}

void Store::addSlots(int slotCount) {
  ir::ChunkLayout grown = chunks;
  ir::setSlotCount(grown, slotCount);
  Bytes needed = grown.optimizerBytes();
  for (const auto &[key, entry] : entries)
    if ((!entry.buffer.resident && !entry.buffer.onDisk) || key.first == Role::OptimizerState)
      needed += entry.buffer.size;
  if (needed > pool.hostRoom().value_or(needed))
    pool.refuseHost(needed - *pool.hostRoom());
  std::vector<ir::Buffer> staying = residents();
  std::erase_if(staying, [](const ir::Buffer &buffer) { return buffer.role == Role::OptimizerState; });
  arrange(staying);
  std::map<Key, Entry> slices; // Nothing changes until all of them have their memory.
  for (const auto &[old, chunk] : llvm::zip(chunks.chunks, grown.chunks)) {
    const auto keyOf = [&name = chunk](size_t slice) {
      return Key{Role::OptimizerState, name.sliceName(slice)};
    };
    for (size_t slice = 0; slice < chunk.slices.size(); ++slice)
      slices[keyOf(slice)] = {{chunk.slices[slice], Role::OptimizerState, chunk.sliceName(slice)},
                              {pool.device().allocateHost(chunk.slices[slice])}};
    for (const auto &[oldMember, member] : llvm::zip(old.members, chunk.members))
      for (const auto &[from, to] : llvm::zip(oldMember.pieces, member.pieces))
        copyPiece(*chunk.format, member.encodesSlots, from, contents(entries.at(keyOf(from.slice))).get(), to,
                  slices.at(keyOf(to.slice)).host.data.get());
  }
  ir::setSlotCount(chunks, slotCount);
  for (ir::Chunk &chunk : chunks.chunks)
    chunk.stateOnDisk = false;
  for (auto &[key, entry] : slices)
    entries[key] = std::move(entry);
}

void Store::declare(ir::Buffer buffer, std::function<void(std::byte *)> initialise) {
  buffer.resident.reset();
  const Key key{buffer.role, buffer.name};
  entries.try_emplace(key, Entry{std::move(buffer), {}, std::move(initialise)});
}

Store::Entry &Store::entryFor(const ir::Buffer &buffer) {
  if (buffer.role == Role::Gradient)
    declare(buffer.whole(), [](std::byte *) {});
  return entries.at({buffer.role, buffer.name});
}

void Store::writeWeights(const ir::Chunk &chunk, std::byte *weights) const {
  for (const ir::ChunkMember &member : chunk.members)
    writeWorkingCopy(tensors.at({Role::Parameter, member.name}), member.start, member.size,
                     weights + member.offset.count);
}

void Store::writeMasters(const ir::Chunk &chunk, size_t slice, std::byte *state) const {
  if (!hasMaster(chunk.format))
    return;
  for (const ir::ChunkMember &member : chunk.members) {
    const StateTensor &tensor = tensors.at({Role::Parameter, member.name});
    if (tensor.originalType == c10::kBFloat16)
      continue; // Its master's low bits start as zeros.
    for (const ir::Piece &piece : member.pieces) {
      if (static_cast<size_t>(piece.slice) != slice)
        continue;
      const int64_t first = member.start.count / elementSizes(*chunk.format).weight + piece.first;
      const at::Tensor values = firstValues(tensor, first, piece.count).to(c10::kFloat);
      optimizer::narrow(*chunk.format, piece.count, values.const_data_ptr<float>(), nullptr,
                        state + piece.master.count);
    }
    tensor.releaseSource(tensor.source);
  }
}

Bytes Store::hostBytesBeside(const ir::Graph &plan) const {
  std::set<Key> planned;
  for (const ir::Buffer &buffer : plan.buffers)
    planned.emplace(buffer.role, buffer.name);
  Bytes unplanned, largest;
  for (const auto &[key, entry] : entries) {
    if (!planned.contains(key))
      largest = std::max(largest, entry.buffer.size);
    if ((!planned.contains(key) && !entry.buffer.onDisk) || key.first == Role::Constant)
      unplanned += entry.buffer.size;
  }
  for (const auto &[key, tensor] : tensors)
    if (tensor.isEmpty && isRoundedAndFrozen(tensor))
      unplanned += extent(tensor.view) * 2; // Its value will be kept in fp32 too.
  return unplanned + ringBytes + largest;   // A resident is loaded and read through a block of its size.
}

void Store::transfer(Direction direction, const Entry &entry, std::byte *host) {
  std::byte *onDevice = pool.arena() + entry.buffer.resident->count;
  if (direction == Direction::ToDevice)
    pool.device().copy(Lane::Compute, direction, onDevice, host, entry.buffer.size);
  else
    pool.device().copy(Lane::Compute, direction, host, onDevice, entry.buffer.size);
  pool.device().synchronize();
}

/// `to` holds zeros.
void Store::load(const Entry &entry, std::byte *to) {
  if (entry.initialise)
    entry.initialise(to);
  else if (entry.buffer.resident)
    transfer(Direction::ToHost, entry, to);
  else if (entry.host.isCompressed())
    compression::expand(entry.host.layout, entry.host.data.get(), to);
  else
    readFromDisk(entry, to);
}

Memory Store::contents(const Entry &entry) {
  if (entry.host.isPlain())
    return entry.host.data;
  // Only a copy from the device gains from pinned memory.
  Memory copy =
      entry.buffer.resident ? pool.device().allocateHost(entry.buffer.size) : mapPages(entry.buffer.size);
  load(entry, copy.get());
  return copy;
}

/// It is plain afterwards.
void Store::moveToHost(Entry &entry) {
  if (entry.host.isPlain())
    return;
  Memory host = pool.device().allocateHost(entry.buffer.size);
  load(entry, host.get());
  entry.host = {std::move(host)};
  entry.initialise = nullptr;
  entry.disk = {};
  entry.buffer.resident.reset();
  entry.buffer.onDisk = false;
}

void Store::leaveDevice(Entry &entry) {
  if (entry.host.data)
    return;
  if (!entry.buffer.onDisk)
    return moveToHost(entry);
  if (entry.disk.isWritable && (entry.initialise || entry.buffer.resident))
    writeToDisk(entry, contents(entry).get());
  entry.initialise = nullptr;
  entry.buffer.resident.reset();
}

void Store::moveToDevice(Entry &entry, Bytes offset) {
  if (!entry.host.isPlain()) {
    if (stagingBytes < entry.buffer.size) {
      staging.reset();
      staging = pool.device().allocateHost(entry.buffer.size);
      stagingBytes = entry.buffer.size;
    }
    parallelFor(entry.buffer.size.count, 1 << 20,
                [this](int64_t begin, int64_t end) { std::memset(staging.get() + begin, 0, end - begin); });
    load(entry, staging.get());
    entry.initialise = nullptr;
  }
  carried.clear();
  entry.buffer.resident = offset;
  entry.streams = false;
  const HostHome old = std::exchange(entry.host, {});
  transfer(Direction::ToDevice, entry, (old.isPlain() ? old.data : staging).get());
}

/// Through the host, that would take seconds and as much pinned memory as they are large.
void Store::shiftResidents(const std::map<const Entry *, Bytes> &wanted) {
  std::vector<Entry *> moving;
  std::vector<Shift> shifts;
  Bytes spare;
  for (auto &[key, entry] : entries) {
    const auto offset = wanted.find(&entry);
    if (offset == wanted.end())
      continue;
    spare = std::max(spare, aligned(offset->second + entry.buffer.size));
    if (entry.buffer.resident && entry.buffer.resident != offset->second) {
      moving.push_back(&entry);
      shifts.push_back({*entry.buffer.resident, offset->second, entry.buffer.size});
    }
  }
  for (const ShiftStep &step : orderShifts(shifts, spare, pool.arenaSize())) {
    Entry &entry = *moving[step.index];
    if (!step.to) {
      leaveDevice(entry);
      continue;
    }
    carried.clear();
    transfer(Direction::ToHost, entry, pool.arena() + step.to->count);
    entry.buffer.resident = step.to;
  }
}

void Store::arrange(llvm::ArrayRef<ir::Buffer> buffers) {
  const PlainDispatch plain;
  std::map<const Entry *, Bytes> wanted;
  for (const ir::Buffer &buffer : buffers)
    if (buffer.resident && buffer.role != Role::Constant)
      wanted[&entryFor(buffer)] = *buffer.resident - buffer.offsetInWhole();
  for (auto &[key, entry] : entries)
    if (entry.buffer.resident && !wanted.contains(&entry))
      leaveDevice(entry);
  shiftResidents(wanted);
  for (auto &[key, entry] : entries)
    if (wanted.contains(&entry) && !entry.buffer.resident)
      moveToDevice(entry, wanted[&entry]);
  staging.reset();
  stagingBytes = {};
  compressStreamed(buffers);
  for (auto &[key, entry] : entries)
    if (!wanted.contains(&entry))
      leaveDevice(entry);
  for (auto &[key, tensor] : tensors)
    if (!isRoundedAndFrozen(tensor))
      tensor.source.reset();
}

std::vector<ir::Buffer> Store::residents() const {
  std::vector<ir::Buffer> found;
  for (const auto &[key, entry] : entries)
    if (entry.buffer.resident)
      found.push_back(entry.buffer);
  return found;
}

Bytes Store::residentsEnd() const {
  return largestOf(residents(), [](const ir::Buffer &each) { return *each.resident + aligned(each.size); });
}

std::map<std::string, std::byte *> Store::addressesOnDevice() const {
  std::map<std::string, std::byte *> found;
  const auto add = [&](const Entry &entry, const std::string &name, Bytes offset) {
    const Device &device = pool.device();
    if (entry.buffer.resident)
      found[name] = pool.arena() + (*entry.buffer.resident + offset).count;
    else if (entry.host.data && (device.where().is_cpu() || device.isPinned(entry.host.data.get())))
      found[name] = entry.host.isPlain() ? entry.host.data.get() + offset.count : nullptr;
  };
  for (const auto &[key, entry] : entries)
    if (key.first == Role::ModuleBuffer)
      add(entry, key.second, {});
  for (const ir::Chunk &chunk : chunks.chunks)
    for (const ir::ChunkMember &member : chunk.members)
      add(entries.at({Role::Parameter, chunk.name}), member.name, member.offset);
  return found;
}

Memory Store::hostCopy(const ir::Buffer &buffer) {
  Entry &entry = entryFor(buffer);
  assert(!entry.buffer.resident);
  if (entry.host.isCompressed()) // A copy may still be reading it.
    pool.device().synchronize();
  moveToHost(entry);
  entry.staysPlain = true;
  return {entry.host.data, entry.host.data.get() + buffer.offsetInWhole().count};
}

Store::Place Store::placeOf(const std::string &parameter) {
  for (const ir::Chunk &chunk : chunks.chunks) {
    const auto member = std::ranges::find(chunk.members, parameter, &ir::ChunkMember::name);
    if (member == chunk.members.end())
      continue;
    const ir::Buffer &buffer = entries.at({Role::Parameter, chunk.name}).buffer;
    if (buffer.resident) // The place must not keep an old arena alive.
      return {Memory(Memory(), pool.arena() + (*buffer.resident + member->offset).count), true};
    if (buffer.onDisk)
      break;
    const Memory home = hostCopy(buffer);
    return {Memory(home, home.get() + member->offset.count), pool.device().isPinned(home.get())};
  }
  return {};
}

Bytes Store::bytesToTouch(const std::set<std::string> &names) const {
  Bytes total;
  const auto add = [&](const ir::Buffer &buffer) {
    if (entries.at({buffer.role, buffer.name}).initialise && !buffer.onDisk)
      total += buffer.size;
  };
  for (const ir::Chunk &chunk : chunks.chunks) {
    if (llvm::none_of(chunk.members,
                      [&](const ir::ChunkMember &member) { return names.contains(member.name); }))
      continue;
    add(chunk.weightBuffer());
    for (size_t slice = 0; slice < chunk.slices.size(); ++slice)
      add(chunk.sliceBuffer(slice));
  }
  return total;
}

bool Store::isUntouched(const StateTensor &tensor) const {
  const auto isAsDeclared = [&](const std::string &name) {
    return entries.at({tensor.role, name}).initialise != nullptr;
  };
  if (tensor.role != Role::Parameter)
    return isAsDeclared(tensor.name);
  return llvm::all_of(chunks.wholeChunks(), [&](const ir::Chunk &chunk) {
    return std::ranges::count(chunk.members, tensor.name, &ir::ChunkMember::name) == 0 ||
           isAsDeclared(chunk.name);
  });
}

void Store::access(Role role, const std::string &name, bool writes, UseData use) {
  const PlainDispatch plain;
  if (diskQueue)
    diskQueue->finish();
  const auto own = [&](const std::string &ownName, bool changes, UseData useOwn) {
    Entry &entry = entries.at({role, ownName});
    if (changes)
      carried.erase(ownName);
    if (changes && entry.initialise)
      leaveDevice(entry);
    const Memory data = contents(entry);
    useOwn(data.get());
    if (changes && entry.streams && !entry.staysPlain && entry.host.data)
      return storeCompressed(entry, data);
    if (!changes || entry.host.data)
      return;
    if (entry.buffer.onDisk && !entry.disk.isWritable) {
      if (std::memcmp(data.get(), contents(entry).get(), entry.buffer.size.count) == 0)
        return;
      prepareDiskWrite(entry.buffer);
    }
    if (entry.buffer.resident)
      transfer(Direction::ToDevice, entry, data.get());
    else
      writeToDisk(entry, data.get());
  };
  if (!group)
    return own(name, writes, use);
  if (role != Role::ModuleBuffer)
    return accessWholeChunk(*group, chunks, name, writes, own, use);
  own(name, true, [&](std::byte *data) {
    takeFromRank0(*group, name, data, entries.at({role, name}).buffer.size);
    use(data);
  });
}

} // namespace memopt::runtime
