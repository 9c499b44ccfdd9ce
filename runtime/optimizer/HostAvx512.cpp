/// \file
/// The host kernels for AVX-512 (F and DQ). Nothing here may run before the processor is checked.
#include "runtime/optimizer/HostLoops.h"

// GCC 12 warns about the deliberately undefined values inside its own intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

namespace memopt::optimizer {
namespace {

struct Avx512Lanes {
  using Real = float __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));
  struct Sum {
    __m512d low, high;
  };
  static constexpr int kWidth = 16;

  static Real splat(float value) { return _mm512_set1_ps(value); }
  static Real load(const float *from) { return _mm512_loadu_ps(from); }
  static void store(float *to, Real value) { _mm512_storeu_ps(to, value); }
  static Bits load16(const void *from) {
    return extend(_mm256_loadu_si256(static_cast<const __m256i *>(from)));
  }
  static void store16(void *to, Bits bits) { _mm256_storeu_si256(static_cast<__m256i *>(to), pack(bits)); }
  static Bits load8(const void *from) {
    return bitCast<Bits>(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i *>(from))));
  }
  static void store8(void *to, Bits bits) {
    _mm_storeu_si128(static_cast<__m128i *>(to), _mm512_cvtepi32_epi8(bitCast<__m512i>(bits)));
  }
  static Bits counting() { return Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }
  static uint32_t largest(Bits bits) { return _mm512_reduce_max_epu32(bitCast<__m512i>(bits)); }
  static bool hasTopBit(Bits bits) { return _mm512_movepi32_mask(bitCast<__m512i>(bits)) != 0; }
  static Real fromHalf(Bits bits) { return _mm512_cvtph_ps(pack(bits)); }
  static Bits toHalf(Real value) { return extend(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
  static Real multiplyAdd(Real a, Real b, Real c) { return _mm512_fmadd_ps(a, b, c); }
  static Real squareRoot(Real value) { return _mm512_sqrt_ps(value); }

  static void addSquares(Sum &sum, Real value) {
    const __m512d low = _mm512_cvtps_pd(_mm512_castps512_ps256(value));
    const __m512d high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(value, 1));
    sum = {_mm512_fmadd_pd(low, low, sum.low), _mm512_fmadd_pd(high, high, sum.high)};
  }

  static double total(const Sum &sum) { return _mm512_reduce_add_pd(sum.low + sum.high); }

private:
  static Bits extend(__m256i shorts) { return bitCast<Bits>(_mm512_cvtepu16_epi32(shorts)); }
  static __m256i pack(Bits bits) { return _mm512_cvtepi32_epi16(bitCast<__m512i>(bits)); }
};

} // namespace

constinit const BlockKernels kAvx512Kernels{updateBlock<Avx512Lanes>, collectBlock<Avx512Lanes>};

} // namespace memopt::optimizer
