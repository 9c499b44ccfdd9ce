/// \file
/// How each weight format is read, rounded and written, for host and CUDA code alike.
///
/// The code is generic over *lanes*: a type that says how to work on `kWidth` elements at once. `Real` holds
/// their values and `Bits` one 32-bit integer each; both have the usual operators. See `ScalarLanes`.
///
/// Files compiled for different instruction sets include this. All of it has internal linkage and calls no
/// inline function of the standard library, so the linker cannot give portable code an AVX copy.
#pragma once

#include "support/OptimizerData.h"

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define MEMOPT_INLINE __device__ __forceinline__
#else
#define MEMOPT_INLINE inline __attribute__((always_inline))
#endif

namespace memopt::optimizer {
namespace {

enum class BFloat16 : uint16_t {};
enum class Half : uint16_t {};
enum class LowBits : uint16_t {}; ///< What an fp32 master has beyond its bf16 weight.

template <class WeightType, class SlotType, class MasterType = void> struct Layout {
  using Weight = WeightType;
  using Slot = SlotType; ///< Also the precision that each operation of a rule is rounded to.
  using Master = MasterType;
  /// The type of the arithmetic, and of a wide gradient.
  using Scalar = std::conditional_t<std::is_same_v<Weight, double>, double, float>;
  static constexpr bool kHasMaster = !std::is_void_v<Master>;
};

/// Calls `visit(layout, gradient)` with values whose types describe `format` and its gradient.
template <class Visitor> void withLayout(WeightFormat format, bool wideGradient, Visitor visit) {
  const auto choose = [&](auto layout) {
    using Format = decltype(layout);
    if (wideGradient)
      visit(layout, typename Format::Scalar{});
    else
      visit(layout, typename Format::Weight{});
  };
  switch (format) {
  case WeightFormat::F32:
    return choose(Layout<float, float>{});
  case WeightFormat::F64:
    return choose(Layout<double, double>{});
  case WeightFormat::BF16:
    return choose(Layout<BFloat16, BFloat16>{});
  case WeightFormat::F16:
    return choose(Layout<Half, Half>{});
  case WeightFormat::SplitBF16:
    return choose(Layout<BFloat16, float, LowBits>{});
  case WeightFormat::MasterF16:
    return choose(Layout<Half, float, float>{});
  }
}

template <class To, class From> MEMOPT_INLINE To bitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

#ifdef __CUDACC__
MEMOPT_INLINE float halfToFloat(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
MEMOPT_INLINE uint32_t floatToHalf(float value) { return __half_as_ushort(__float2half_rn(value)); }
#else
inline constexpr uint32_t kHalfRebias = (127 - 15) << 23;

MEMOPT_INLINE float halfToFloat(uint32_t bits) {
  const uint32_t sign = (bits & 0x8000) << 16, magnitude = bits & 0x7FFF;
  if (magnitude < 0x0400)
    return bitCast<float>(sign | bitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
  return bitCast<float>(
      sign | (magnitude < 0x7C00 ? (magnitude << 13) + kHalfRebias : (magnitude << 13) | 0x7F800000));
}

MEMOPT_INLINE uint32_t floatToHalf(float value) {
  const uint32_t sign = bitCast<uint32_t>(value) >> 16 & 0x8000, bits = bitCast<uint32_t>(value) & 0x7FFFFFFF;
  const auto magnitude = bitCast<float>(bits);
  if (!(magnitude < 0x1p16F))
    return sign | (bits > 0x7F800000 ? 0x7E00 : 0x7C00);
  // Floats just above one half are as far apart as subnormal halves, so the addition does the rounding.
  if (magnitude < 0x1p-14F)
    return sign | (bitCast<uint32_t>(magnitude + 0.5F) - bitCast<uint32_t>(0.5F));
  return sign | (bits - kHalfRebias + 0xFFF + (bits >> 13 & 1)) >> 13;
}
#endif

/// One element at a time: a CUDA thread, the portable kernels, and the tail of a vector loop.
template <class Scalar> struct ScalarLanes {
  using Real = Scalar;
  using Bits = uint32_t;
  using Sum = double; ///< Running sums of squares. In double, no finite float can overflow or vanish.
  static constexpr int kWidth = 1;

  static MEMOPT_INLINE Real splat(Scalar value) { return value; }
  static MEMOPT_INLINE Real load(const Scalar *from) { return *from; }
  static MEMOPT_INLINE void store(Scalar *to, Real value) { *to = value; }
  template <class T> static MEMOPT_INLINE Bits load16(const T *from) { return static_cast<Bits>(*from); }
  /// `bits` must be below 2^16.
  template <class T> static MEMOPT_INLINE void store16(T *to, Bits bits) { *to = static_cast<T>(bits); }
  static MEMOPT_INLINE Bits load8(const uint8_t *from) { return *from; }
  static MEMOPT_INLINE void store8(uint8_t *to, Bits bits) { *to = static_cast<uint8_t>(bits); }
  /// Each lane's number.
  static MEMOPT_INLINE Bits counting() { return 0; }
  /// `bits` must be below 2^16.
  static MEMOPT_INLINE uint32_t largest(Bits bits) { return bits; }
  static MEMOPT_INLINE bool hasTopBit(Bits bits) { return bits >> 31 != 0; }
  static MEMOPT_INLINE Real fromHalf(Bits bits) { return halfToFloat(bits); }
  static MEMOPT_INLINE Bits toHalf(Real value) { return floatToHalf(value); }
  static MEMOPT_INLINE float multiplyAdd(float a, float b, float c) { return fmaf(a, b, c); }
  static MEMOPT_INLINE double multiplyAdd(double a, double b, double c) { return fma(a, b, c); }
  static MEMOPT_INLINE float squareRoot(float value) { return sqrtf(value); }
  static MEMOPT_INLINE double squareRoot(double value) { return sqrt(value); }
  static MEMOPT_INLINE void addSquares(Sum &sum, double value) { sum += value * value; }
  static MEMOPT_INLINE double total(Sum sum) { return sum; }
};

/// Reads and writes every storage type as `Lanes::Real`.
template <class Lanes> struct Codec {
  using Real = typename Lanes::Real;
  using Bits = typename Lanes::Bits;

  /// Rounding adds to the bits, which could carry a NaN's payload into infinity or zero.
  static MEMOPT_INLINE Bits bitsWithPlainNan(Real value) {
    return value == value ? bitCast<Bits>(value) : Bits{} + 0x7FC00000U; // NOLINT(misc-redundant-expression)
  }

  /// To nearest, ties to even.
  static MEMOPT_INLINE Bits toBFloat16(Real value) {
    const Bits bits = bitsWithPlainNan(value);
    return (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
  }

  template <class T> static MEMOPT_INLINE Real load(const T *from) {
    if constexpr (std::is_same_v<T, BFloat16>)
      return bitCast<Real>(Lanes::load16(from) << 16);
    else if constexpr (std::is_same_v<T, Half>)
      return Lanes::fromHalf(Lanes::load16(from));
    else
      return Lanes::load(from);
  }

  template <class T> static MEMOPT_INLINE void store(T *to, Real value) {
    if constexpr (std::is_same_v<T, BFloat16>)
      Lanes::store16(to, toBFloat16(value));
    else if constexpr (std::is_same_v<T, Half>)
      Lanes::store16(to, Lanes::toHalf(value));
    else
      Lanes::store(to, value);
  }

  /// What a `T` would keep of `value`.
  template <class T> static MEMOPT_INLINE Real roundTo(Real value) {
    if constexpr (std::is_same_v<T, BFloat16>)
      return bitCast<Real>(toBFloat16(value) << 16);
    else if constexpr (std::is_same_v<T, Half>)
      return Lanes::fromHalf(Lanes::toHalf(value));
    else
      return value;
  }

  /// The parameter's value at `index`, in its full precision. What the model has written to the weight since
  /// the last update overrules the master.
  template <class Weight, class Master>
  static MEMOPT_INLINE Real loadParameter(const Weight *weight, const Master *master, int64_t index) {
    if constexpr (std::is_void_v<Master>) {
      return load(weight + index);
    } else if constexpr (std::is_same_v<Master, LowBits>) {
      // The low bits are negative, as a signed number, exactly when the weight was rounded up.
      const Bits signExtended = (Lanes::load16(master + index) ^ 0x8000U) - 0x8000U;
      const Bits high = Lanes::load16(weight + index) << 16, whole = high + signExtended;
      // Under a weight that has become zero, they would borrow from the sign.
      return bitCast<Real>((high ^ whole) >> 31 == 0 ? whole : high);
    } else {
      const Real whole = load(master + index), working = load(weight + index);
      return roundTo<Weight>(whole) == working ? whole : working;
    }
  }

  template <class Weight, class Master>
  static MEMOPT_INLINE void storeParameter(Weight *weight, Master *master, int64_t index, Real value) {
    if constexpr (std::is_same_v<Master, LowBits>) {
      const Bits bits = bitsWithPlainNan(value);
      Lanes::store16(weight + index, (bits + 0x8000U) >> 16);
      Lanes::store16(master + index, bits & 0xFFFFU);
    } else {
      store(weight + index, value);
      if constexpr (!std::is_void_v<Master>)
        store(master + index, value);
    }
  }
};

} // namespace
} // namespace memopt::optimizer
