#include "engine/planned/WeightStream.h"

#include "runtime/DataAccess.h"
#include "support/EvenShare.h"
#include "support/Failure.h"
#include "support/Ranges.h"

namespace memopt::engine {

namespace {

/// The ring keeps room for this many of its largest chunk, so that the link never waits.
constexpr int64_t kChunksInRing = 4;

Bytes roomOf(const WeightStream::Chunk *chunk) { return aligned(chunk->buffer.size); }

} // namespace

void WeightStream::follow(std::vector<const Chunk *> chunks) {
  std::erase_if(chunks, [this](const Chunk *chunk) { return roomOf(chunk) > largestIn(room); });
  if (chunks == followed)
    return;
  for (const auto &[chunk, place] : std::exchange(held, {}))
    pointAtHome(*chunk);
  release(fetched.size());
  order = followed = std::move(chunks);
  next = 0;
  hold();
  fetchAhead();
}

/// Takes them from all along the order, so that the others' copies overlap their kernels.
void WeightStream::hold() {
  const Bytes total = sumOf(order, roomOf);
  const Bytes least = total <= room ? Bytes{} : largestOf(order, roomOf) * kChunksInRing;
  EvenShare share(room - least, total, EvenShare::Rounding::Down);
  ringSize = room;
  for (const Chunk *chunk : order)
    if (share.picks(roomOf(chunk), ringSize - roomOf(chunk) >= least && !held.contains(chunk)))
      held[chunk] = fetch(*chunk, ringSize -= roomOf(chunk));
  std::erase_if(order, [this](const Chunk *chunk) { return held.contains(chunk); });
}

WeightStream::Fetched WeightStream::fetch(const Chunk &chunk, Bytes offset) {
  const runtime::HostHome home = chunk.home();
  home.fetch(device, Lane::ToDevice, ring + offset.count, chunk.buffer.size);
  return {&chunk, offset, device.record(Lane::ToDevice, false), home.layout};
}

void WeightStream::receive(Fetched &arriving) {
  device.wait(Lane::Compute, *std::exchange(arriving.arrival, nullptr));
  runtime::expandOnDevice(device, arriving.layout, ring + arriving.offset.count);
  point(*arriving.chunk, ring + arriving.offset.count);
}

void WeightStream::use(const Chunk &chunk) {
  if (const auto kept = held.find(&chunk); kept != held.end()) {
    if (kept->second.arrival)
      receive(kept->second);
    return;
  }
  const auto find = [&] { return std::ranges::find(fetched, &chunk, &Fetched::chunk); };
  if (find() == fetched.end()) {
    if (order.empty() || order[next] != &chunk)
      return;
    release(fetched.size());
    fetchAhead();
  }
  const auto found = find();
  if (!found->arrival)
    return;
  receive(*found);
  // The one before stays, since the uses of neighbours may alternate.
  if (const ptrdiff_t before = found - fetched.begin(); before > 1) {
    release(before - 1);
    fetchAhead();
  }
}

bool WeightStream::pointsIntoRing(const Chunk &chunk) const {
  if (const auto kept = held.find(&chunk); kept != held.end())
    return !kept->second.arrival;
  const auto found = std::ranges::find(fetched, &chunk, &Fetched::chunk);
  return found != fetched.end() && !found->arrival;
}

void WeightStream::makeReadable(const Chunk &chunk) {
  if (chunk.compressible && !pointsIntoRing(chunk))
    makePlain(chunk);
}

void WeightStream::makePlain(const Chunk &chunk) {
  if (!chunk.compressible || !chunk.compressible->isCompressed())
    return;
  const runtime::Memory home = store.hostCopy(chunk.buffer);
  if (!device.where().is_cpu() && !device.isPinned(home.get()))
    throw Failure("the system has no more pinned memory for the weights", "call the model again");
  if (!pointsIntoRing(chunk))
    pointAtHome(chunk);
}

void WeightStream::pointAtHome(const Chunk &chunk) const {
  if (const runtime::HostHome home = chunk.home(); home.isPlain())
    return point(chunk, home.data.get());
  for (const auto &[storage, offset] : chunk.members)
    runtime::closeStorage(*storage.unsafeGetStorageImpl());
}

void WeightStream::point(const Chunk &chunk, std::byte *start) const {
  for (const auto &[storage, offset] : chunk.members)
    runtime::openStorage(*storage.unsafeGetStorageImpl(), start + offset.count);
}

/// Their ranges are free once the kernels that are queued have run.
void WeightStream::release(size_t count) {
  for (; count > 0; --count) {
    pointAtHome(*fetched.front().chunk);
    fetched.pop_front();
  }
  device.wait(Lane::ToDevice, *device.record(Lane::Compute, false));
}

void WeightStream::fetchAhead() {
  for (; !order.empty(); next = (next + 1) % order.size()) {
    const Chunk &chunk = *order[next];
    const Bytes size = chunk.buffer.size;
    Bytes offset =
        fetched.empty() ? Bytes{} : fetched.back().offset + aligned(fetched.back().chunk->buffer.size);
    if (offset + size > ringSize)
      offset = {};
    const auto isInTheWay = [&](const Fetched &each) {
      return each.chunk == &chunk ||
             (each.offset < offset + size && offset < each.offset + each.chunk->buffer.size);
    };
    if (std::ranges::any_of(fetched, isInTheWay))
      return;
    fetched.push_back(fetch(chunk, offset));
  }
}

} // namespace memopt::engine
