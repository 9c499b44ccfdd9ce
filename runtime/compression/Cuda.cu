/// \file
/// The CUDA kernel. A block reads one tile, decodes its levels from the last to the first, and overwrites it
/// with its values. Each thread has one run of each level. A warp moves one segment at a time, so accesses
/// coalesce.
#include "runtime/compression/Kernels.h"
#include "runtime/optimizer/Launch.cuh"

#include <cub/block/block_scan.cuh>

namespace memopt::compression {
namespace {

constexpr int kThreads = kTileElements / Run::kCodes, kLanes = kSquaresAcross;
constexpr uint32_t kEachByte = 0x01010101, kSigns = 0x80 * kEachByte;

/// The end of a tile, from its bases on, which any thread may need.
constexpr int kTailStart = offsetof(Tile, bases), kTailRuns = (sizeof(Tile) - kTailStart) / sizeof(Run);
constexpr int kBaseRuns = sizeof(Tile::bases) / sizeof(Run);
static_assert(kTailRuns % kThreads == 0);

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

/// A run's offsets, four to a word.
struct alignas(16) Offsets {
  uint32_t words[Run::kCodes / 4];
};

/// One thread's part of a level.
struct Level {
  Run run;
  bool isInUse;
  int escapesBefore, nextRuns;

  /// All threads of the block must construct it together.
  __device__ Level(const Run &run, bool isInUse, Scan::TempStorage &storage) : run(run), isInUse(isInUse) {
    int own = 0, all = 0;
    for (const uint32_t word : run.words)
      own += __popc(word & word >> 1 & 0x55555555);
    Scan(storage).ExclusiveSum(own, escapesBefore, all);
    nextRuns = (all + Run::kCodes - 1) / Run::kCodes;
  }

  /// Reads up to eight bytes more of `escaped` than it uses.
  template <int level> __device__ Offsets decode(const void *escaped) const {
    Offsets offsets;
    unsigned next = escapesBefore;
#pragma unroll
    for (int index = 0; index < Run::kCodes / 4; ++index) {
      const uint32_t codes = run.words[index / 4] >> (index % 2 * 16 + index / 2 % 2 * 2) & 0x3333;
      const uint32_t escapes = codes & codes >> 1 & 0x1111, escapesSoFar = escapes * 0x1111;
      const uint32_t *const words = static_cast<const uint32_t *>(escaped) + next / 4;
      // A code selects its byte of the offsets, and the nth escape, as 3 + n, the nth of the next four.
      offsets.words[index] = __byte_perm(kOffsets<level>, __funnelshift_r(words[0], words[1], next * 8),
                                         codes + (escapesSoFar & escapes * 7));
      next += escapesSoFar >> 12 & 7;
    }
    return offsets;
  }
};

/// Four elements from one byte of each argument.
__device__ uint2 joinFour(uint32_t rest, uint32_t offsets, uint32_t bases) {
  const uint32_t exponents = ((offsets & ~kSigns) + (bases & ~kSigns)) ^ ((offsets ^ bases) & kSigns);
  const uint32_t lowBytes = (rest & ~kSigns) | (exponents << 7 & kSigns);
  const uint32_t highBytes = (rest & kSigns) | (exponents >> 1 & ~kSigns);
  return {__byte_perm(lowBytes, highBytes, 0x5140), __byte_perm(lowBytes, highBytes, 0x7362)};
}

__global__ void __launch_bounds__(kThreads) expandKernel(std::byte *data, int64_t rowBytes, int rows) {
  __shared__ Run tail[kTailRuns + 1];
  __shared__ Offsets escaped[kThreads + 1];
  __shared__ Scan::TempStorage scans[kLevels];
  const int thread = static_cast<int>(threadIdx.x), lane = thread % kLanes,
            firstRow = thread / kLanes * kSide;
  std::byte *const column = data + int64_t{blockIdx.x} * kSegmentBytes;
  const auto inTile = [&](unsigned byte) {
    return column + byte / kSegmentBytes * rowBytes + byte % kSegmentBytes;
  };

  // All loads are under way before the first is needed.
  const Run firstRun = *reinterpret_cast<Run *>(inTile(offsetof(Tile, firstLevel) + thread * sizeof(Run)));
  Run ofTail[kTailRuns / kThreads]{};
#pragma unroll
  for (int turn = 0; turn < kTailRuns / kThreads; ++turn)
    if (const int byte = kTailStart + (turn * kThreads + thread) * sizeof(Run); byte < rows * kSegmentBytes)
      ofTail[turn] = *reinterpret_cast<Run *>(inTile(byte));
  uint2 rests[kSide];
#pragma unroll
  for (int row = 0; row < kSide; ++row)
    rests[row] = *reinterpret_cast<uint2 *>(inTile((firstRow + row) * kSegmentElements + lane * kSide));
#pragma unroll
  for (int turn = 0; turn < kTailRuns / kThreads; ++turn)
    tail[turn * kThreads + thread] = ofTail[turn];
  __syncthreads();

  const auto levelAt = [&](const Run *runs, int count, Scan::TempStorage &storage) {
    return Level(thread < count ? runs[thread] : Run{}, thread < count, storage);
  };
  const Level first(firstRun, true, scans[0]);
  const Run *const secondRuns = tail + kBaseRuns, *const thirdRuns = secondRuns + first.nextRuns;
  const Level second = levelAt(secondRuns, first.nextRuns, scans[1]);
  const Level third = levelAt(thirdRuns, second.nextRuns, scans[2]);

  if (third.isInUse)
    escaped[thread] = third.decode<2>(thirdRuns + second.nextRuns);
  __syncthreads();
  Offsets offsets{};
  if (second.isInUse)
    offsets = second.decode<1>(escaped);
  __syncthreads();
  if (second.isInUse)
    escaped[thread] = offsets;
  __syncthreads();
  offsets = first.decode<0>(escaped);

#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    const uint32_t bases = reinterpret_cast<const uint8_t *>(tail)[firstRow + row] * kEachByte;
    const uint2 front = joinFour(rests[row].x, offsets.words[2 * row], bases);
    const uint2 back = joinFour(rests[row].y, offsets.words[2 * row + 1], bases);
    reinterpret_cast<uint4 *>(column + (firstRow + row) * rowBytes)[lane] = {front.x, front.y, back.x,
                                                                             back.y};
  }
}

} // namespace

void launchExpansion(const Layout &layout, std::byte *data, void *stream) {
  queueKernel("expand", expandKernel, layout.tiles(), kThreads, stream, data, layout.rowBytes(), layout.rows);
}

} // namespace memopt::compression
