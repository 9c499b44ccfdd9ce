/// \file
/// A lossless form of bf16 weights that expands in place, so that it needs no room of its own in the arena.
///
/// The plain bytes are seen as 64 *rows* of equal length, and a short remainder that stays as it is. A *tile*
/// is one 512-byte *segment* of each row, all at the same column. Its compressed form takes its segments of
/// the first few rows, about 44, and only those rows are stored and copied. So whoever expands a tile
/// overwrites nothing but what it has read itself.
///
/// Each element keeps its sign and mantissa in one byte. Its exponent becomes an *offset* from its segment's
/// base, modulo 256, and that a 2-bit code: one of the three commonest offsets, or an *escape*. The escaped
/// offsets of the whole tile are coded in the same way on a second *level*, and those on a third. What
/// escapes from that is stored as bytes. Any bytes can be stored this way, but only weights gain from it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace memopt::compression {

inline constexpr int kRows = 64, kSegmentElements = 256, kSegmentBytes = 2 * kSegmentElements;
inline constexpr int kTileElements = kRows * kSegmentElements, kTileBytes = kRows * kSegmentBytes;

/// What trained and random weights nearly always fit in, and the most that is worth expanding.
inline constexpr int kUsualRows = 44, kMostRows = 56;

inline constexpr int kLevels = 3, kEscape = 3;

/// Byte `code` is the offset that it stands for on `level`. Weights thin out slowly towards zero, and quickly
/// above their usual size.
template <int level>
inline constexpr uint32_t kOffsets = level == 0   ? 0x070605
                                     : level == 1 ? 0x080403
                                                  : 0x020100;

/// The codes that one GPU thread reads. Code `i` is in word `i / 16`, at bit `i % 8 * 4 + i / 8 % 2 * 2`.
/// A level's last run is filled up with zeros.
struct alignas(16) Run {
  static constexpr int kCodes = 64;
  uint32_t words[4];
};

/// On the first level a run is a square of the tile, eight rows by eight elements, row by row. The squares
/// come row by row too.
inline constexpr int kSide = 8, kSquaresAcross = kSegmentElements / kSide;

/// A tile's segments, joined. Only as much of `escaped` exists as the stored rows have room for.
struct Tile {
  uint8_t signAndMantissa[kRows][kSegmentElements];
  Run firstLevel[kTileElements / Run::kCodes];
  uint8_t bases[kRows];
  /// The runs of the second level, those of the third, and then the bytes.
  Run escaped[(kMostRows * kSegmentBytes - sizeof signAndMantissa - sizeof firstLevel - sizeof bases) /
              sizeof(Run)];
};
static_assert(sizeof(Tile) == kMostRows * kSegmentBytes);

/// How `size` plain bytes are stored: the first `rows` rows, and then the remainder.
struct Layout {
  int64_t size = 0;
  int rows = kRows; ///< With all of them, the bytes are plain.

  bool isCompressed() const { return rows < kRows; }
  int64_t tiles() const { return size / kTileBytes; }
  int64_t rowBytes() const { return tiles() * kSegmentBytes; }
  int64_t storedRowBytes() const { return rows * rowBytes(); }
  int64_t remainder() const { return size % kTileBytes; }
  int64_t storedBytes() const { return storedRowBytes() + remainder(); }
};

} // namespace memopt::compression
