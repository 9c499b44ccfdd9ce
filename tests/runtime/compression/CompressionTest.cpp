#include "runtime/compression/Kernels.h"

#include <gtest/gtest.h>

#ifdef MEMOPT_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include <bit>
#include <cstring>
#include <random>

namespace memopt::compression {
namespace {

using Words = std::vector<uint16_t>;

Words normalWeights(int64_t count, float deviation = 0.02F) {
  std::mt19937 random;
  std::normal_distribution<float> normal(0, deviation);
  Words words(count);
  for (uint16_t &word : words)
    word = std::bit_cast<uint32_t>(normal(random)) >> 16;
  return words;
}

void expandOnGpuIfAny([[maybe_unused]] const Layout &layout, std::vector<std::byte> &data) {
#ifdef MEMOPT_WITH_CUDA
  if (void *onGpu = nullptr; cudaMalloc(&onGpu, data.size()) == cudaSuccess) {
    cudaMemcpy(onGpu, data.data(), data.size(), cudaMemcpyHostToDevice);
    launchExpansion(layout, static_cast<std::byte *>(onGpu), nullptr);
    EXPECT_EQ(cudaMemcpy(data.data(), onGpu, data.size(), cudaMemcpyDeviceToHost), cudaSuccess);
    cudaFree(onGpu);
    return;
  }
#endif
  expandInPlace(layout, data.data());
}

/// Requires each way of expanding to give the same bytes back.
int rowsAfterRoundTrip(const Words &words, int64_t bytesLess = 0) {
  const auto *start = reinterpret_cast<const std::byte *>(words.data());
  const std::vector plain(start, start + std::ssize(words) * 2 - bytesLess);
  const Compressor compressor(plain.data(), std::ssize(plain));
  const Layout layout = compressor.layout();
  if (!layout.isCompressed())
    return layout.rows;
  std::vector<std::byte> stored(layout.storedBytes()), apart(plain.size()), inPlace = plain;
  compressor.write(stored.data());
  expand(layout, stored.data(), apart.data());
  EXPECT_TRUE(apart == plain);

  std::fill_n(inPlace.begin(), layout.size - layout.remainder(), std::byte{0xFF});
  std::copy_n(stored.begin(), layout.storedRowBytes(), inPlace.begin());
  std::vector<std::byte> onGpu = inPlace;
  expandInPlace(layout, inPlace.data());
  EXPECT_TRUE(inPlace == plain);
  expandOnGpuIfAny(layout, onGpu);
  EXPECT_TRUE(onGpu == plain);
  return layout.rows;
}

/// Normal weights save a row where their scale suits the exponents' code.
bool areUsual(int rows) { return rows == kUsualRows || rows == kUsualRows - 1; }

TEST(Compression, NormalWeightsOfAnyScaleFitTheUsualRows) {
  for (const float deviation : {1e-30F, 0.02F, 0.03F, 1.0F, 1e30F})
    EXPECT_PRED1(areUsual, rowsAfterRoundTrip(normalWeights(40 * kTileElements, deviation))) << deviation;
}

TEST(Compression, KeepsARemainderOfAnyLength) {
  for (const int64_t bytesLess : {1, 2, 15, 511, kTileBytes - 1})
    EXPECT_PRED1(areUsual, rowsAfterRoundTrip(normalWeights(3 * kTileElements), bytesLess));
}

TEST(Compression, KeepsEveryBitPatternInOrder) {
  Words words(1 << 16);
  for (size_t index = 0; index < words.size(); ++index)
    words[index] = index;
  EXPECT_LT(rowsAfterRoundTrip(words), kUsualRows);
}

TEST(Compression, KeepsEveryBitPatternAsAnOutlier) {
  Words words = normalWeights(31 << 16);
  for (size_t pattern = 0; pattern < 1 << 16; ++pattern)
    words[pattern * 31] = pattern * 40503; // An odd factor only changes the order.
  EXPECT_LE(rowsAfterRoundTrip(words), kMostRows);
}

TEST(Compression, KeepsSegmentsOfNothingButZerosOrNans) {
  for (const uint16_t word : {0x0000, 0x8000, 0x0001, 0x7F80, 0xFFFF})
    EXPECT_LT(rowsAfterRoundTrip(Words(2 * kTileElements, word)), kUsualRows);
}

TEST(Compression, KeepsATileWhoseLaterLevelsAreNearlyFull) {
  Words words(kTileElements);
  for (size_t index = 0; index < words.size(); ++index) {
    // The median is alone, so nearly every offset reaches the second level, and half of them the third.
    const int exponent = index % kSegmentElements == 0 ? 120 : index % 2 == 0 ? 116 : 122;
    words[index] = exponent << 7 | index % 127;
  }
  EXPECT_LE(rowsAfterRoundTrip(words), kMostRows);
}

TEST(Compression, TakesMoreRowsAsEscapesGrowUntilNothingIsGained) {
  Words words = normalWeights(2 * kTileElements);
  int rows = rowsAfterRoundTrip(words);
  for (size_t count = 0; rows <= kMostRows; count += 64) {
    for (size_t index = count; index < count + 64; ++index)
      words[index] = index << 7; // Each of a segment's exponents is another.
    const int more = rowsAfterRoundTrip(words);
    EXPECT_TRUE(more == rows || more == rows + 1 || (rows == kMostRows && more == kRows));
    rows = more;
  }
}

TEST(Compression, LeavesRandomBitsAndLessThanATilePlain) {
  std::mt19937 random;
  Words words(4 * kTileElements);
  for (uint16_t &word : words)
    word = random();
  EXPECT_EQ(rowsAfterRoundTrip(words), kRows);
  EXPECT_EQ(rowsAfterRoundTrip(normalWeights(kTileElements - 1)), kRows);
}

} // namespace
} // namespace memopt::compression
