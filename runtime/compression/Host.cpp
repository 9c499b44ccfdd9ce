/// \file
/// The loops over a segment have fixed lengths and work on bytes, so that the compiler vectorises them.
#include "runtime/compression/Kernels.h"
#include "support/Parallel.h"
#include "support/Units.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <tuple>

namespace memopt::compression {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Neighbouring tiles share their pages, so one thread takes several.
constexpr int64_t kTilesPerTask = 16;

using SegmentBytes = std::array<uint8_t, kSegmentElements>;

/// One level's offsets, in the order of its codes.
using Offsets = std::array<uint8_t, kTileElements + 1>;

constexpr uint8_t offsetOf(uint32_t offsets, int code) { return offsets >> code * 8; }

constexpr bool isAmong(uint8_t offset, uint8_t first, uint8_t last) {
  return static_cast<uint8_t>(offset - first) <= last - first;
}

constexpr uint8_t kFirstCommon = offsetOf(kOffsets<0>, 0), kLastCommon = offsetOf(kOffsets<0>, 2);

const uint16_t *wordsAt(const std::byte *segment) { return reinterpret_cast<const uint16_t *>(segment); }

SegmentBytes exponentsOf(const uint16_t *words) {
  SegmentBytes exponents;
  for (int index = 0; index < kSegmentElements; ++index)
    exponents[index] = static_cast<uint8_t>(words[index] >> 7);
  return exponents;
}

/// Counts each half in a byte, which is as wide as what it counts.
template <class Predicate> int countOf(const SegmentBytes &exponents, Predicate holds) {
  uint8_t first = 0, second = 0;
  for (int index = 0; index < kSegmentElements / 2; ++index) {
    first += holds(exponents[index]) ? 1 : 0;
    second += holds(exponents[index + kSegmentElements / 2]) ? 1 : 0;
  }
  return first + second;
}

/// How many offsets escape from each level.
struct Escapes {
  std::array<uint16_t, kLevels> counts{};

  int bits() const { return 2 * counts[0] + 2 * counts[1] + 8 * counts[2]; }
  int64_t tileBytes() const {
    const int64_t runs = divideUp(counts[0], Run::kCodes) + divideUp(counts[1], Run::kCodes);
    return int64_t{offsetof(Tile, escaped)} + runs * int64_t{sizeof(Run)} + counts[2];
  }
};

/// Each level and those before it cover one range of offsets.
Escapes escapesOf(const SegmentBytes &exponents, uint8_t base) {
  const auto outside = [&](uint8_t first, uint8_t last) {
    return static_cast<uint16_t>(
        countOf(exponents, [=](uint8_t each) { return !isAmong(each - base, first, last); }));
  };
  constexpr uint8_t kLargest = offsetOf(kOffsets<1>, 2);
  return {{outside(kFirstCommon, kLastCommon), outside(offsetOf(kOffsets<1>, 0), kLargest),
           outside(offsetOf(kOffsets<2>, 0), kLargest)}};
}

uint8_t medianOf(const SegmentBytes &exponents) {
  uint8_t median = 0;
  for (int bit = 0x80; bit != 0; bit >>= 1) {
    const auto tried = static_cast<uint8_t>(median | bit);
    if (countOf(exponents, [tried](uint8_t each) { return each >= tried; }) >= kSegmentElements / 2)
      median = tried;
  }
  return median;
}

/// The median, which outliers do not move, is the second or the third of the commonest exponents.
std::pair<uint8_t, Escapes> bestBase(const SegmentBytes &exponents) {
  const uint8_t low = medianOf(exponents) - kLastCommon, high = low + 1;
  const Escapes ofLow = escapesOf(exponents, low), ofHigh = escapesOf(exponents, high);
  return ofLow.bits() < ofHigh.bits() ? std::pair(low, ofLow) : std::pair(high, ofHigh);
}

/// Where the first level has the eight elements of `row` that are in its `square`.
int positionOf(int row, int square) {
  return (row / kSide * kSquaresAcross + square) * Run::kCodes + row % kSide * kSide;
}

void splitSegment(const uint16_t *__restrict words, int row, Tile &__restrict tile, Offsets &offsets) {
  SegmentBytes inRow;
  const uint8_t base = tile.bases[row];
  for (int index = 0; index < kSegmentElements; ++index) {
    tile.signAndMantissa[row][index] = (words[index] >> 8 & 0x80) | (words[index] & 0x7F);
    inRow[index] = (words[index] >> 7) - base;
  }
  for (int square = 0; square < kSquaresAcross; ++square)
    std::memcpy(&offsets[positionOf(row, square)], &inRow[square * kSide], kSide);
}

void joinSegment(const Tile &__restrict tile, const Offsets &offsets, int row, uint16_t *__restrict words) {
  SegmentBytes inRow;
  for (int square = 0; square < kSquaresAcross; ++square)
    std::memcpy(&inRow[square * kSide], &offsets[positionOf(row, square)], kSide);
  for (int index = 0; index < kSegmentElements; ++index) {
    const uint16_t rest = tile.signAndMantissa[row][index];
    const uint8_t exponent = tile.bases[row] + inRow[index];
    words[index] = (rest & 0x80) << 8 | exponent << 7 | (rest & 0x7F);
  }
}

/// Sixteen codes, from a byte each.
uint32_t wordOf(const uint8_t *codes) {
  std::array<uint64_t, 2> halves{};
  std::memcpy(halves.data(), codes, sizeof halves);
  uint64_t bits = halves[0] | halves[1] << 2;
  bits = (bits | bits >> 4) & 0x00FF00FF00FF00FF;
  bits = (bits | bits >> 8) & 0x0000FFFF0000FFFF;
  return static_cast<uint32_t>(bits | bits >> 16);
}

/// Writes the runs of the first `count` offsets, and leaves only those that escape. Returns the runs' end.
template <int level> Run *encodeLevel(Offsets &offsets, int &count, Run *runs) {
  const int padded = static_cast<int>(divideUp(count, Run::kCodes)) * Run::kCodes;
  std::fill(&offsets[count], &offsets[padded], offsetOf(kOffsets<level>, 0));
  int kept = 0;
  for (int first = 0; first < padded; first += Run::kCodes, ++runs) {
    std::array<uint8_t, Run::kCodes> inRun, codes, escapes;
    std::memcpy(inRun.data(), &offsets[first], inRun.size());
    for (int index = 0; index < Run::kCodes; ++index) {
      codes[index] = kEscape;
      for (int code = 0; code < kEscape; ++code)
        codes[index] -= inRun[index] == offsetOf(kOffsets<level>, code) ? kEscape - code : 0;
      escapes[index] = codes[index] == kEscape ? 1 : 0;
    }
    for (int word = 0; word < std::ssize(runs->words); ++word)
      runs->words[word] = wordOf(&codes[word * 16]);
#pragma GCC unroll 16
    for (int index = 0; index < Run::kCodes; ++index) {
      offsets[kept] = inRun[index];
      kept += escapes[index];
    }
  }
  count = kept;
  return runs;
}

void encode(Offsets &offsets, Tile &tile) {
  int count = kTileElements;
  encodeLevel<0>(offsets, count, tile.firstLevel);
  Run *const third = encodeLevel<1>(offsets, count, tile.escaped);
  Run *const end = encodeLevel<2>(offsets, count, third);
  std::memcpy(end, offsets.data(), count);
}

int escapesIn(std::span<const Run> runs) {
  int count = 0;
  for (const Run &run : runs)
    for (const uint32_t word : run.words)
      count += std::popcount(word & word >> 1 & 0x55555555);
  return count;
}

/// `escaped` has one byte more than is used.
template <int level> void decodeLevel(std::span<const Run> runs, const uint8_t *escaped, uint8_t *offsets) {
  for (const Run &run : runs) {
    for (const uint32_t word : run.words) {
#pragma GCC unroll 16
      for (int index = 0; index < 16; ++index) {
        const int code = static_cast<int>(word >> (index % 8 * 4 + index / 8 * 2) & 3);
        *offsets++ = offsetOf(kOffsets<level> | uint32_t{*escaped} << kEscape * 8, code);
        escaped += (code + 1) / 4;
      }
    }
  }
}

void decode(const Tile &tile, Offsets &offsets, Offsets &scratch) {
  const auto levelAfter = [](std::span<const Run> before, const Run *start) {
    return std::span(start, divideUp(escapesIn(before), Run::kCodes));
  };
  const std::span second = levelAfter(tile.firstLevel, tile.escaped);
  const std::span third = levelAfter(second, second.data() + second.size());
  std::memcpy(scratch.data(), third.data() + third.size(), escapesIn(third));
  decodeLevel<2>(third, scratch.data(), offsets.data());
  decodeLevel<1>(second, offsets.data(), scratch.data());
  decodeLevel<0>(tile.firstLevel, scratch.data(), offsets.data());
}

int64_t segmentAt(const Layout &layout, int row, int64_t tile) {
  return row * layout.rowBytes() + tile * kSegmentBytes;
}

/// The processor does not follow as many streams as there are rows.
void prefetchSegment(const std::byte *segment) {
  constexpr int kCacheLine = 64;
  for (int line = 0; line < kSegmentBytes; line += kCacheLine)
    __builtin_prefetch(segment + line);
}

void expandRows(const Layout &layout, const std::byte *stored, std::byte *plain) {
  parallelFor(layout.tiles(), kTilesPerTask, [&](int64_t begin, int64_t end) {
    Tile tile;
    Offsets offsets{}, scratch{};
    for (int64_t index = begin; index < end; ++index) {
      for (int row = 0; row < layout.rows; ++row)
        std::memcpy(reinterpret_cast<std::byte *>(&tile) + row * kSegmentBytes,
                    stored + segmentAt(layout, row, index), kSegmentBytes);
      decode(tile, offsets, scratch);
      for (int row = 0; row < kRows; ++row) {
        if (row < layout.rows && index + 1 < end)
          prefetchSegment(stored + segmentAt(layout, row, index + 1));
        joinSegment(tile, offsets, row, reinterpret_cast<uint16_t *>(plain + segmentAt(layout, row, index)));
      }
    }
  });
}

} // namespace

Compressor::Compressor(const std::byte *plain, int64_t size) : plain(plain), found{size} {
  const int64_t tiles = found.tiles();
  if (tiles == 0)
    return;
  bases.resize(tiles * kRows);
  std::vector<Escapes> escapes(bases.size());
  parallelFor(std::ssize(bases), kTilesPerTask * kRows, [&](int64_t begin, int64_t end) {
    for (int64_t segment = begin; segment < end; ++segment)
      std::tie(bases[segment], escapes[segment]) =
          bestBase(exponentsOf(wordsAt(plain + segment * kSegmentBytes)));
  });
  for (int64_t segment = tiles; segment < std::ssize(escapes); ++segment)
    for (int level = 0; level < kLevels; ++level)
      escapes[segment].counts[level] += escapes[segment - tiles].counts[level];
  const Escapes most = std::ranges::max(std::span(escapes).last(tiles), {}, &Escapes::tileBytes);
  if (const int64_t rows = divideUp(most.tileBytes(), kSegmentBytes); rows <= kMostRows)
    found.rows = static_cast<int>(rows);
}

void Compressor::write(std::byte *stored) const {
  parallelFor(found.tiles(), kTilesPerTask, [&](int64_t begin, int64_t end) {
    Tile tile{};
    Offsets offsets;
    for (int64_t index = begin; index < end; ++index) {
      for (int row = 0; row < kRows; ++row) {
        if (index + 1 < end)
          prefetchSegment(plain + segmentAt(found, row, index + 1));
        tile.bases[row] = bases[row * found.tiles() + index];
        splitSegment(wordsAt(plain + segmentAt(found, row, index)), row, tile, offsets);
      }
      encode(offsets, tile);
      for (int row = 0; row < found.rows; ++row)
        std::memcpy(stored + segmentAt(found, row, index),
                    reinterpret_cast<const std::byte *>(&tile) + row * kSegmentBytes, kSegmentBytes);
    }
  });
  std::memcpy(stored + found.storedRowBytes(), plain + found.size - found.remainder(), found.remainder());
}

void expand(const Layout &layout, const std::byte *stored, std::byte *plain) {
  expandRows(layout, stored, plain);
  std::memcpy(plain + layout.size - layout.remainder(), stored + layout.storedRowBytes(), layout.remainder());
}

void expandInPlace(const Layout &layout, std::byte *data) { expandRows(layout, data, data); }

} // namespace memopt::compression
