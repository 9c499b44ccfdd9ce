/// \file
/// The part of the store that keeps state on the disk.

#include "runtime/device/HostMemory.h"
#include "runtime/state/StateValues.h"
#include "support/Failure.h"
#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/MathExtras.h>

namespace memopt::runtime {
namespace {

bool isReadableFromFile(const StateTensor &tensor) {
  return tensor.origin && !tensor.format && !tensor.source.defined() && !tensor.quantized &&
         !isRounded(tensor);
}

bool canLeaveHost(const ir::Chunk &chunk) {
  return !chunk.format && !chunk.replicated && !chunk.weightsOnDisk;
}

} // namespace

std::set<std::string> Store::readableFromFiles() const {
  std::set<std::string> names;
  for (const auto &[key, tensor] : tensors)
    if (key.first == ir::Role::Parameter && isReadableFromFile(tensor))
      names.insert(tensor.name);
  return names;
}

bool Store::isOnDisk(const ir::Buffer &buffer) const {
  const auto entry = entries.find({buffer.role, buffer.name});
  return entry != entries.end() && entry->second.buffer.onDisk;
}

bool Store::canMoveToDisk(const std::string &folder, bool frozenOnly) const {
  return llvm::any_of(chunks.chunks, [&](const ir::Chunk &chunk) {
    if (canLeaveHost(chunk))
      return !folder.empty() || homeInOwnFiles(chunk).has_value();
    return !folder.empty() && !frozenOnly && !chunk.stateOnDisk && !chunk.slices.empty();
  });
}

/// The caller may have changed a weight since it was loaded.
bool Store::isInFiles(const Entry &entry, const DiskHome &home) {
  if (entry.initialise)
    return true;
  const Memory present = contents(entry), inFiles = mapPages(entry.buffer.size);
  return llvm::all_of(home.extents, [&](const DiskHome::Extent &extent) {
    if (!extent.range.file->isUnchanged())
      return false;
    readInParallel(extent.range, inFiles.get(), extent.size);
    return std::memcmp(inFiles.get(), present.get() + extent.offset.count, extent.size.count) == 0;
  });
}

std::optional<DiskHome> Store::homeInOwnFiles(const ir::Chunk &chunk) const {
  DiskHome home;
  for (const ir::ChunkMember &member : chunk.members) {
    const StateTensor &known = tensor(ir::Role::Parameter, member.name);
    if (!isReadableFromFile(known))
      return std::nullopt;
    home.extents.push_back(
        {{known.origin->file, known.origin->offset + member.start.count}, member.offset, member.size});
  }
  return home;
}

DiskHome Store::reserveOnDisk(Bytes size) {
  if (!offloadFile)
    offloadFile = checkpoint::DataFile::createIn(offloadFolder);
  return {{{offloadFile->reserve(size.count), {}, size}}, /*isWritable=*/true};
}

bool Store::moveToDisk(Bytes size, const std::string &folder, Machine &machine, bool frozenOnly) {
  offloadFolder = folder;
  // Every prefix of the bit-reversed order is evenly spaced, so that reads spread over the step. Huge
  // chunks come last, since the device has no room to fetch one while it computes.
  std::vector<ir::Chunk *> order;
  for (ir::Chunk &chunk : chunks.chunks)
    order.push_back(&chunk);
  std::ranges::sort(order, {}, [this](const ir::Chunk *chunk) {
    return std::pair(chunk->size > chunks.chunkSize * 4,
                     llvm::reverseBits(static_cast<uint32_t>(chunk - chunks.chunks.data())));
  });

  // Nothing changes until all has its space, since the disk may be full.
  const bool canWrite = !folder.empty();
  const Bytes before = diskBytes();
  Bytes moved;
  std::map<Entry *, DiskHome> homes;
  const auto isEnough = [&] {
    return moved >= size + DiskQueue::ringBytes(before + moved, canWrite) - ringBytes;
  };
  const auto add = [&](Entry &entry, DiskHome home) {
    homes[&entry] = std::move(home);
    moved += entry.buffer.size;
  };
  for (const bool inOwnFiles : {true, false}) {
    for (const ir::Chunk *chunk : order) {
      Entry &entry = entries.at({ir::Role::Parameter, chunk->name});
      if (isEnough() || !canLeaveHost(*chunk) || homes.contains(&entry))
        continue;
      if (const auto home = inOwnFiles ? homeInOwnFiles(*chunk) : std::nullopt;
          home && isInFiles(entry, *home))
        add(entry, *home);
      else if (!inOwnFiles && canWrite)
        add(entry, reserveOnDisk(chunk->size));
    }
  }
  for (const ir::Chunk *chunk : order)
    if (canWrite && !frozenOnly && !isEnough() && !chunk->stateOnDisk)
      for (size_t slice = 0; slice < chunk->slices.size(); ++slice)
        add(entries.at({ir::Role::OptimizerState, chunk->sliceName(slice)}),
            reserveOnDisk(chunk->slices[slice]));
  if (moved == Bytes{})
    return false;

  if (const Bytes ring = DiskQueue::ringBytes(before + moved, canWrite); ring > ringBytes) {
    if (diskQueue)
      diskQueue->finish();
    diskQueue.reset();
    diskQueue = std::make_unique<DiskQueue>(pool.device(), before + moved, canWrite);
    ringBytes = ring;
  }
  diskQueue->calibrate(llvm::to_vector(llvm::map_range(homes, [](const auto &each) { return &each.second; })),
                       machine);
  for (auto &[entry, home] : homes)
    if (entry->host.data && home.isWritable)
      writeToDisk({entry->buffer, {}, nullptr, home}, contents(*entry).get());
  for (auto &[entry, home] : homes) {
    for (const DiskHome::Extent &extent : home.extents)
      weightFiles.insert(extent.range.file);
    entry->disk = std::move(home);
    entry->buffer.onDisk = true;
    entry->host = {};
  }
  for (ir::Chunk &chunk : chunks.chunks) {
    chunk.weightsOnDisk = isOnDisk(chunk.weightBuffer());
    if (chunk.weightsOnDisk)
      for (const ir::ChunkMember &member : chunk.members)
        chunks.tablesAtHome.erase(member.name);
    chunk.stateOnDisk = !chunk.slices.empty() && isOnDisk(chunk.sliceBuffer(0));
  }
  return true;
}

Bytes Store::diskBytes() const {
  return sumOf(entries, [](const auto &entry) {
    return entry.second.buffer.onDisk ? entry.second.buffer.size : Bytes{};
  });
}

void Store::copyWithDisk(Lane lane, Direction direction, const ir::Buffer &buffer, std::byte *onDevice) {
  DiskHome &home = entries.at({buffer.role, buffer.name}).disk;
  if (buffer.part) { // It is frozen, and of a chunk with one member.
    DiskHome own = home;
    own.extents.front().range.offset += buffer.part->offset.count;
    own.extents.front().size = buffer.size;
    diskQueue->fetch(lane, own, onDevice);
  } else if (direction == Direction::ToDevice) {
    diskQueue->fetch(lane, home, onDevice);
  } else {
    diskQueue->store(lane, home, onDevice);
  }
}

void Store::requireSoundDisk() {
  if (diskQueue)
    diskQueue->requireSound();
  for (const std::shared_ptr<checkpoint::DataFile> &file : weightFiles)
    file->requireUnchanged();
}

void Store::prepareDiskWrite(const ir::Buffer &buffer) {
  Entry &entry = entries.at({buffer.role, buffer.name});
  if (entry.disk.isWritable)
    return;
  if (offloadFolder.empty()) {
    const auto chunk = std::ranges::find(chunks.chunks, buffer.name, &ir::Chunk::name);
    throw Failure("frozen weights such as " + chunk->members.front().name +
                      " cannot change, because they are read from the model's own files",
                  "give --offload-dir, or raise --host-budget");
  }
  const Memory data = contents(entry);
  Entry moved{entry.buffer, {}, nullptr, reserveOnDisk(buffer.size)};
  writeToDisk(moved, data.get());
  entry = std::move(moved);
}

void Store::readFromDisk(const Entry &entry, std::byte *to) {
  diskQueue->finish();
  for (const DiskHome::Extent &extent : entry.disk.extents)
    readInParallel(extent.range, to + extent.offset.count, extent.size);
}

void Store::writeToDisk(const Entry &entry, const std::byte *from) {
  diskQueue->finish();
  const checkpoint::FileRange &range = entry.disk.extents.front().range;
  range.file->write(range.offset, from, entry.buffer.size.count);
}

} // namespace memopt::runtime
