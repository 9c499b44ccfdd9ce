/// \file
/// The host kernels for AVX2 with FMA and F16C. Nothing here may run before the processor is checked.
#include "runtime/optimizer/HostLoops.h"

#include <immintrin.h>

namespace memopt::optimizer {
namespace {

struct Avx2Lanes {
  using Real = float __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));
  struct Sum {
    __m256d low, high;
  };
  static constexpr int kWidth = 8;

  static Real splat(float value) { return _mm256_set1_ps(value); }
  static Real load(const float *from) { return _mm256_loadu_ps(from); }
  static void store(float *to, Real value) { _mm256_storeu_ps(to, value); }
  static Bits load16(const void *from) { return extend(_mm_loadu_si128(static_cast<const __m128i *>(from))); }
  static void store16(void *to, Bits bits) { _mm_storeu_si128(static_cast<__m128i *>(to), pack(bits)); }
  static Bits load8(const void *from) { return bitCast<Bits>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
  static void store8(void *to, Bits bits) { _mm_storeu_si64(to, _mm_packus_epi16(pack(bits), __m128i{})); }
  static Bits counting() { return Bits{0, 1, 2, 3, 4, 5, 6, 7}; }
  static uint32_t largest(Bits bits) { return ~_mm_cvtsi128_si32(_mm_minpos_epu16(~pack(bits))) & 0xFFFFU; }
  static bool hasTopBit(Bits bits) { return _mm256_movemask_ps(bitCast<__m256>(bits)) != 0; }
  static Real fromHalf(Bits bits) { return _mm256_cvtph_ps(pack(bits)); }
  static Bits toHalf(Real value) { return extend(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
  static Real multiplyAdd(Real a, Real b, Real c) { return _mm256_fmadd_ps(a, b, c); }
  static Real squareRoot(Real value) { return _mm256_sqrt_ps(value); }

  static void addSquares(Sum &sum, Real value) {
    const __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(value));
    const __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
    sum = {_mm256_fmadd_pd(low, low, sum.low), _mm256_fmadd_pd(high, high, sum.high)};
  }

  static double total(const Sum &sum) {
    const __m256d both = sum.low + sum.high;
    return both[0] + both[1] + both[2] + both[3];
  }

private:
  static Bits extend(__m128i shorts) { return bitCast<Bits>(_mm256_cvtepu16_epi32(shorts)); }

  static __m128i pack(Bits bits) {
    const auto words = bitCast<__m256i>(bits);
    return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  }
};

} // namespace

constinit const BlockKernels kAvx2Kernels{updateBlock<Avx2Lanes>, collectBlock<Avx2Lanes>};

} // namespace memopt::optimizer
