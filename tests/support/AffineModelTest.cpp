#include "support/AffineModel.h"

#include <gmock/gmock.h>

namespace memopt {
namespace {

using Numbers = std::vector<int64_t>;
using Function = std::function<Numbers(int64_t)>;

Numbers itself(int64_t n) { return {n}; }

std::optional<Numbers> predict(const Function &given, const Function &wanted, const Numbers &samples,
                               int64_t n) {
  AffineModel model;
  for (int64_t sample : samples)
    model.learn(given(sample), wanted(sample));
  return model.predict(given(n));
}

TEST(AffineModel, FollowsWhicheverGivenNumberExplainsEachWantedOne) {
  const auto given = [](int64_t n) { return Numbers{7, n, n * n}; };
  const auto wanted = [](int64_t n) { return Numbers{3 * n - 1, 5, 4 * n * n + 2, 1000 - n, 3 * n - 1}; };
  EXPECT_EQ(predict(given, wanted, {10, 13, 21, 12}, 100), wanted(100));
}

TEST(AffineModel, NeedsFourDistinctSamples) {
  EXPECT_EQ(predict(itself, itself, {10, 13, 21}, 15), std::nullopt);
  EXPECT_EQ(predict(itself, itself, {10, 13, 21, 13, 10}, 15), std::nullopt);
  EXPECT_EQ(predict(itself, itself, {10, 13, 21}, 13), itself(13));
}

TEST(AffineModel, RefusesANumberThatNothingExplains) {
  const auto square = [](int64_t n) { return Numbers{n * n}; };
  EXPECT_EQ(predict(itself, square, {10, 13, 21, 12}, 15), std::nullopt);
}

TEST(AffineModel, RefusesWhereNumbersThatMovedTogetherPart) {
  const auto window = [](int64_t n) { return Numbers{n, std::min<int64_t>(n, 50)}; };
  const auto scaled = [](int64_t n) { return Numbers{n, 3 * std::min<int64_t>(n, 50)}; };
  EXPECT_EQ(predict(window, itself, {10, 13, 21, 12}, 60), std::nullopt);
  EXPECT_EQ(predict(scaled, itself, {10, 13, 21, 12}, 60), std::nullopt);
  EXPECT_EQ(predict(window, window, {10, 13, 21, 12, 60}, 70), window(70));
}

TEST(AffineModel, RefusesWhereAConstantChanges) {
  const auto blocks = [](int64_t n) { return Numbers{n, 2 + n / 32}; };
  EXPECT_EQ(predict(blocks, itself, {10, 13, 21, 12}, 40), std::nullopt);
}

TEST(AffineModel, RefusesARemainderThatNoSampleHad) {
  const auto padded = [](int64_t n) { return Numbers{(n + 7) / 8 * 8}; };
  EXPECT_EQ(predict(itself, padded, {16, 24, 64, 40}, 32), padded(32));
  EXPECT_EQ(predict(itself, padded, {16, 24, 64, 40}, 33), std::nullopt);
}

TEST(AffineModel, RefusesToGoBeyondANumberThatHadTwoValues) {
  const auto given = [](int64_t n) { return Numbers{n, 2 + n / 20}; };
  const auto wanted = [](int64_t n) { return Numbers{int64_t{4} << n / 20}; };
  EXPECT_EQ(predict(given, wanted, {10, 13, 21, 12}, 25), wanted(25));
  EXPECT_EQ(predict(given, wanted, {10, 13, 21, 12}, 45), std::nullopt);
}

TEST(AffineModel, RefusesAFirstOneOrZero) {
  const auto shorter = [](int64_t n) { return Numbers{n - 2}; };
  EXPECT_EQ(predict(itself, itself, {10, 13, 21, 12}, 1), std::nullopt);
  EXPECT_EQ(predict(itself, shorter, {10, 13, 21, 12}, 2), std::nullopt);
}

TEST(AffineModel, KeepsHugeConstantsAndRefusesAnOverflow) {
  const auto wanted = [](int64_t n) { return Numbers{INT64_MAX, n << 50}; };
  EXPECT_EQ(predict(itself, wanted, {10, 13, 21, 12}, 15), wanted(15));
  EXPECT_EQ(predict(itself, wanted, {10, 13, 21, 12}, 1 << 20), std::nullopt);
}

TEST(AffineModel, ForgetsAnOldSampleThatBrokeAFormula) {
  const auto wanted = [](int64_t n) { return Numbers{n == 5 ? 99 : n}; };
  Numbers samples{5, 6, 7, 8, 9};
  EXPECT_EQ(predict(itself, wanted, samples, 100), std::nullopt);
  for (int64_t n = 10; n < 50; ++n)
    samples.push_back(n);
  EXPECT_EQ(predict(itself, wanted, samples, 100), wanted(100));
}

} // namespace
} // namespace memopt
