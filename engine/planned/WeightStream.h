/// \file
/// Brings the weights that are not resident through a ring in the arena, ahead of the direct calls that read
/// them. It goes round the order in which a plan fetched them, so the next token's first weights come while
/// the last token is being chosen.
///
/// A weight's tensor points into the ring only from its first use until it gives way to another. Otherwise it
/// points at its home in pinned memory, so a call that strays from the order is slow, but right.
#pragma once

#include "runtime/device/Device.h"

#include <c10/core/Storage.h>

#include <deque>

namespace memopt::engine {

class WeightStream {
public:
  struct Chunk {
    std::byte *home;
    Bytes size;
    std::vector<std::pair<c10::Storage, Bytes>> members; ///< Each with its offset.
  };

  /// A larger chunk is read at its home.
  static Bytes largestIn(Bytes ring) { return {ring.count / 2}; }

  WeightStream(runtime::Device &device, std::byte *ring, Bytes ringSize)
      : device(device), ring(ring), ringSize(ringSize) {}
  WeightStream(const WeightStream &) = delete;
  WeightStream &operator=(const WeightStream &) = delete;
  ~WeightStream() { device.drain(); }

  /// The chunks must outlive the stream. With none, every weight stays at its home.
  void follow(std::vector<const Chunk *> chunks);

  /// Comes before each kernel on the compute lane that reads the chunk.
  void use(const Chunk &chunk);

private:
  struct Fetched {
    const Chunk *chunk;
    Bytes offset;
    std::unique_ptr<runtime::Event> arrival; ///< Null once the compute lane has waited for it.
  };

  void point(const Chunk &chunk, std::byte *start) const;
  void release(size_t count);
  void fetchAhead();

  runtime::Device &device;
  std::byte *ring;
  Bytes ringSize;
  std::vector<const Chunk *> order;
  size_t next = 0; ///< In `order`.
  std::deque<Fetched> fetched;
};

} // namespace memopt::engine
