/// \file
/// The part of the store that compresses the frozen weights that stream. Only their homes on the host change:
/// the arena and `access` have the plain bytes. The host's budget counts those too, so any chunk can become
/// plain again.

#include "runtime/compression/Kernels.h"
#include "runtime/device/HostMemory.h"
#include "runtime/state/StateValues.h"
#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::runtime {
namespace {

/// The host reads a compressed chunk through a plain copy. If the chunks together are this many times as
/// large as that, they have saved its room.
constexpr int64_t kChunksPerCopy = 4;

} // namespace

void Store::allowCompression(const Machine &machine) {
  // An expansion delays the kernels even where the copy would not have, so it must be well ahead.
  constexpr double kMargin = 2;
  const Bytes plain{compression::kRows}, stored{compression::kUsualRows};
  const bool gains = (plain + stored) / machine.deviceUpdate * kMargin < (plain - stored) / machine.toDevice;
  compresses = !group && (gains || isUnderStress());
}

/// It goes by the types alone, so that a plan does not depend on the weights' values.
Bytes Store::expectedSaving(const ir::Chunk &chunk) const {
  if (!compresses || chunk.format || chunk.replicated || chunk.size == Bytes{})
    return {};
  // Two bytes of another type are likely to escape from every level, which takes three quarters as much
  // again.
  const Bytes others = sumOf(chunk.members, [this](const ir::ChunkMember &member) {
    return tensor(ir::Role::Parameter, member.name).view.dtype == ir::DType::BF16 ? Bytes{} : member.size;
  });
  const auto rows = static_cast<int>(compression::kUsualRows +
                                     compression::kRows * 3 / 4 * others.count / chunk.size.count);
  return rows > compression::kMostRows
             ? Bytes{}
             : chunk.size - Bytes{compression::Layout{chunk.size.count, rows}.storedBytes()};
}

std::map<std::string, Bytes> Store::expectedSavings() const {
  std::map<std::string, Bytes> expected = savings;
  const auto entryOf = [this](const auto &saving) -> const Entry & {
    return entries.at({ir::Role::Parameter, saving.first});
  };
  const Bytes total = sumOf(savings, [&](const auto &saving) { return entryOf(saving).buffer.size; });
  std::erase_if(expected, [&](const auto &saving) {
    const Entry &entry = entryOf(saving);
    return entry.staysPlain || (entry.streams && !entry.host.isCompressed()) ||
           entry.buffer.size * kChunksPerCopy > total;
  });
  return expected;
}

std::vector<compression::Layout> Store::compressedLayouts() const {
  std::vector<compression::Layout> layouts;
  for (const auto &[key, entry] : entries)
    if (entry.host.isCompressed())
      layouts.push_back(entry.host.layout);
  return layouts;
}

const HostHome *Store::compressibleHome(const ir::Buffer &buffer) {
  if (buffer.role != ir::Role::Parameter || buffer.part || !savings.contains(buffer.name))
    return nullptr;
  Entry &entry = entryFor(buffer);
  assert(!entry.buffer.resident && !entry.buffer.onDisk);
  leaveDevice(entry);
  return &entry.host;
}

void Store::compressStreamed(llvm::ArrayRef<ir::Buffer> buffers) {
  std::vector<Entry *> streamed;
  for (const ir::Buffer &buffer : buffers)
    if (buffer.role == ir::Role::Parameter && !buffer.resident && !buffer.part &&
        savings.contains(buffer.name))
      if (Entry &entry = entryFor(buffer); !entry.buffer.onDisk && !entry.staysPlain)
        streamed.push_back(&entry);
  // With the largest first, the plain copy is smallest when the host is fullest.
  std::ranges::stable_sort(streamed, std::greater(), [](const Entry *entry) { return entry->buffer.size; });
  Bytes total = sumOf(streamed, [](const Entry *entry) { return entry->buffer.size; });
  Memory plain;
  Bytes plainSize;
  for (Entry *entry : streamed) {
    const Bytes size = entry->buffer.size;
    if (size * kChunksPerCopy > total) {
      total -= size;
    } else if (!entry->streams && entry->host.data) {
      storeCompressed(*entry, Memory(entry->host.data));
    } else if (!entry->streams) {
      if (std::exchange(plainSize, size) != size) {
        plain.reset();
        plain = mapPages(size);
      }
      load(*entry, plain.get()); // The members fill all of it, so it need not hold zeros.
      storeCompressed(*entry, plain);
    }
  }
}

/// Makes `plain` the entry's value, and leaves it plain if it does not compress. It may be the present home.
void Store::storeCompressed(Entry &entry, const Memory &plain) {
  const Bytes size = entry.buffer.size;
  const compression::Compressor compressor(plain.get(), size.count);
  const compression::Layout &layout = compressor.layout();
  if (!entry.host.data || entry.host.layout.rows != layout.rows) {
    entry.host = {
        plain}; // The old home is freed first, and the value is safe if there is no room for the new.
    entry.initialise = nullptr;
    entry.host = {pool.device().allocateHost({layout.storedBytes()}), layout};
  }
  entry.streams = true;
  if (layout.isCompressed())
    compressor.write(entry.host.data.get());
  else if (entry.host.data != plain)
    copyBytes(entry.host.data.get(), plain.get(), size);
}

} // namespace memopt::runtime
