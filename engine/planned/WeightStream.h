/// \file
/// Brings the weights that are not resident through a ring in the arena, ahead of the direct calls that read
/// them. It goes round the order in which a plan fetched them, so the next token's first weights come while
/// the last token is being chosen. Room that the ring does not need holds some of the weights for good.
///
/// A weight's tensor points into the ring only from its first use until it gives way to another. Otherwise it
/// points at its home in pinned memory, so a call that strays from the order is slow, but right. While that
/// home is compressed the tensor is closed instead, and such a call makes the home plain for good.
#pragma once

#include "runtime/state/Store.h"

#include <c10/core/Storage.h>

#include <deque>

namespace memopt::engine {

class WeightStream {
public:
  struct Chunk {
    ir::Buffer buffer;
    const runtime::HostHome *compressible;               ///< Its home, if that may be compressed.
    std::byte *plain;                                    ///< Otherwise this is.
    std::vector<std::pair<c10::Storage, Bytes>> members; ///< Each with its offset.

    runtime::HostHome home() const {
      return compressible ? *compressible : runtime::HostHome{runtime::Memory(runtime::Memory(), plain)};
    }
  };

  /// A larger chunk is read at its home.
  static Bytes largestIn(Bytes ring) { return {ring.count / 2}; }

  WeightStream(runtime::Store &store, std::byte *ring, Bytes room)
      : store(store), device(store.pool.device()), ring(ring), room(room) {}
  WeightStream(const WeightStream &) = delete;
  WeightStream &operator=(const WeightStream &) = delete;
  ~WeightStream() { device.drain(); }

  /// The chunks must outlive the stream. With none, every weight stays at its home.
  void follow(std::vector<const Chunk *> chunks);

  /// Comes before each kernel on the compute lane that reads the chunk.
  void use(const Chunk &chunk);

  /// Follows the `use` of all of a kernel's chunks, of which one may have driven another out.
  void makeReadable(const Chunk &chunk);

  /// From here on its tensors have memory at all times, as code needs that bypasses the dispatcher.
  void makePlain(const Chunk &chunk);

  void pointAtHome(const Chunk &chunk) const;

private:
  struct Fetched {
    const Chunk *chunk;
    Bytes offset;
    std::unique_ptr<runtime::Event> arrival; ///< Null once the compute lane has waited for it.
    compression::Layout layout;
  };

  void point(const Chunk &chunk, std::byte *start) const;
  bool pointsIntoRing(const Chunk &chunk) const;
  void hold();
  Fetched fetch(const Chunk &chunk, Bytes offset);
  void receive(Fetched &arriving);
  void release(size_t count);
  void fetchAhead();

  runtime::Store &store;
  runtime::Device &device;
  std::byte *ring;
  Bytes room, ringSize; ///< The chunks that are held lie between the two.
  std::vector<const Chunk *> followed;
  std::vector<const Chunk *> order; ///< The same without those that are held.
  size_t next = 0;                  ///< In `order`.
  std::deque<Fetched> fetched;
  std::map<const Chunk *, Fetched> held;
};

} // namespace memopt::engine
