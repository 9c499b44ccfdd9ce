/// \file
/// 8-bit optimizer state, for host and CUDA code alike. Formats.h explains the linkage.
///
/// Values are rounded to a *grid*: the floats with three bits of mantissa. A block's codes count the grid's
/// points down from its largest magnitude, which spans a factor of 2^16 if the block needs a sign and 2^32 if
/// not. So encoding what was decoded changes nothing, and a checkpoint can hold plain values.
///
/// Rounding is stochastic. To nearest, a second moment that decays by 0.1% a step would never move. The noise
/// follows from the value, its place and the step count alone, so every kernel, budget and resumed run gives
/// the same bits.
#pragma once

#include "runtime/optimizer/Formats.h"

namespace memopt::optimizer {
namespace {

inline constexpr int kGridShift = 20;

/// Zeros stand for zeros.
struct SlotBlock {
  uint32_t header; ///< Twice the grid point just below code 1, plus 1 if the codes' top bits are signs.
  uint8_t codes[kSlotBlockElements];
};
static_assert(sizeof(SlotBlock) == kSlotBlockBytes);

/// Successive steps get unrelated seeds.
MEMOPT_INLINE uint32_t roundingSeed(uint32_t step) {
  uint32_t seed = step * 0x9E3779B1U;
  seed = (seed ^ seed >> 15) * 0x2C1B3C6DU;
  return (seed ^ seed >> 13) * 0x297A2D39U;
}

// The templates take a `uint32_t` or a vector of them, as `Lanes::Bits` is.

/// The number of the grid point just below or just above the magnitude of the float with these bits, which is
/// at `place` in its block.
template <class Bits> MEMOPT_INLINE Bits gridPoint(Bits bits, Bits place, uint32_t seed) {
  const Bits given = bits & 0x7FFFFFFFU, plainNan = Bits{} + 0x7FC00000U;
  const Bits magnitude = given < plainNan ? given : plainNan;
  const Bits noise = ((magnitude + place * 0x3779U) * 0x9E3779B1U + seed) >> (32 - kGridShift);
  return (magnitude + noise) >> kGridShift;
}

MEMOPT_INLINE uint32_t headerFor(uint32_t largestPoint, bool hasNegatives) {
  const uint32_t codes = hasNegatives ? 127 : 255;
  return (largestPoint > codes ? largestPoint - codes : 0) << 1 | (hasNegatives ? 1 : 0);
}

/// A value below a block's range becomes zero, except in a block without signs, which may be a divisor.
template <class Bits> MEMOPT_INLINE Bits encodeElement(Bits point, Bits bits, uint32_t header) {
  const Bits base = Bits{} + (header >> 1), floor = Bits{} + (~header & 1);
  const Bits code = (point > base ? point : base) - base, least = point < floor ? point : floor;
  return (code > least ? code : least) | (bits >> 24 & 0x80U);
}

/// The bits of a float.
template <class Bits> MEMOPT_INLINE Bits decodeElement(Bits code, uint32_t header) {
  const Bits sign = code & (header & 1) << 7, magnitude = code ^ sign;
  return (magnitude == 0 ? Bits{} : (magnitude + (header >> 1)) << kGridShift) | sign << 24;
}

#ifndef __CUDACC__
template <class Lanes, class Slot>
MEMOPT_INLINE void decodeBlock(const SlotBlock &block, Slot *__restrict values) {
  const uint32_t header = block.header;
#pragma GCC unroll 4
  for (int index = 0; index < kSlotBlockElements; index += Lanes::kWidth)
    Codec<Lanes>::store(values + index, bitCast<typename Lanes::Real>(
                                            decodeElement(Lanes::load8(block.codes + index), header)));
}

template <class Lanes, class Slot>
MEMOPT_INLINE void encodeBlock(const Slot *__restrict values, uint32_t seed, SlotBlock &block) {
  using Bits = typename Lanes::Bits;
  constexpr int kVectors = kSlotBlockElements / Lanes::kWidth;
  Bits bits[kVectors], points[kVectors], largest{}, allBits{};
#pragma GCC unroll 8
  for (int vector = 0; vector < kVectors; ++vector) {
    const auto first = static_cast<uint32_t>(vector * Lanes::kWidth);
    bits[vector] = bitCast<Bits>(Codec<Lanes>::load(values + first));
    points[vector] = gridPoint<Bits>(bits[vector], Lanes::counting() + first, seed);
    largest = points[vector] > largest ? points[vector] : largest;
    allBits |= bits[vector];
  }
  const uint32_t header = block.header = headerFor(Lanes::largest(largest), Lanes::hasTopBit(allBits));
#pragma GCC unroll 8
  for (int vector = 0; vector < kVectors; ++vector)
    Lanes::store8(block.codes + vector * Lanes::kWidth, encodeElement(points[vector], bits[vector], header));
}
#endif

} // namespace
} // namespace memopt::optimizer
