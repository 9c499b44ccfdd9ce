#include "engine/planned/WeightStream.h"

namespace memopt::engine {

void WeightStream::follow(std::vector<const Chunk *> chunks) {
  std::erase_if(chunks, [this](const Chunk *chunk) { return aligned(chunk->size) > largestIn(ringSize); });
  if (chunks == order)
    return;
  release(fetched.size());
  order = std::move(chunks);
  next = 0;
  fetchAhead();
}

void WeightStream::use(const Chunk &chunk) {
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
  device.wait(Lane::Compute, *std::exchange(found->arrival, nullptr));
  point(chunk, ring + found->offset.count);
  // The one before stays, since the uses of neighbours may alternate.
  if (const ptrdiff_t before = found - fetched.begin(); before > 1) {
    release(before - 1);
    fetchAhead();
  }
}

void WeightStream::point(const Chunk &chunk, std::byte *start) const {
  for (const auto &[storage, offset] : chunk.members)
    storage.set_data_ptr_noswap({start + offset.count, device.where()});
}

/// Their ranges are free once the kernels that are queued have run.
void WeightStream::release(size_t count) {
  for (; count > 0; --count) {
    point(*fetched.front().chunk, fetched.front().chunk->home);
    fetched.pop_front();
  }
  device.wait(Lane::ToDevice, *device.record(Lane::Compute, false));
}

void WeightStream::fetchAhead() {
  for (; !order.empty(); next = (next + 1) % order.size()) {
    const Chunk &chunk = *order[next];
    Bytes offset = fetched.empty() ? Bytes{} : fetched.back().offset + aligned(fetched.back().chunk->size);
    if (offset + chunk.size > ringSize)
      offset = {};
    const auto isInTheWay = [&](const Fetched &each) {
      return each.chunk == &chunk ||
             (each.offset < offset + chunk.size && offset < each.offset + each.chunk->size);
    };
    if (std::ranges::any_of(fetched, isInTheWay))
      return;
    device.copy(Lane::ToDevice, runtime::Direction::ToDevice, ring + offset.count, chunk.home, chunk.size);
    fetched.push_back({&chunk, offset, device.record(Lane::ToDevice, false)});
  }
}

} // namespace memopt::engine
