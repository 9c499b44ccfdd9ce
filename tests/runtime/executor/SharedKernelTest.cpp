#include "runtime/executor/SharedKernel.h"

#include <gtest/gtest.h>

namespace memopt::runtime {
namespace {

class SharedKernelTest : public testing::Test {
protected:
  /// A call between two places in the arena, which count in units of its size.
  bool add(int source, int target, const OptimizerWork &work = optimizer::Collect{.count = kCount}) {
    ir::Node call;
    call.operands = {ir::flatView(0, ir::Access::Read, ir::DType::U8, kCount),
                     ir::flatView(1, ir::Access::Write, ir::DType::U8, kCount)};
    call.operands[1].offset = target * kCount;
    return kernel.tryAdd(work, call, {&arena.at(source * kCount), arena.data()});
  }

  static constexpr int64_t kCount = 8;
  std::array<std::byte, 64 * kCount> arena{};
  SharedKernel kernel;
};

TEST_F(SharedKernelTest, TakesNeighboursThatOnlyShareWhatTheyRead) {
  EXPECT_TRUE(add(0, 1));
  EXPECT_TRUE(add(0, 2));
  EXPECT_TRUE(add(3, 3));
  EXPECT_EQ(kernel.works().size(), 3U);
}

TEST_F(SharedKernelTest, RefusesACallThatDependsOnAnEarlierOne) {
  ASSERT_TRUE(add(0, 1));
  EXPECT_FALSE(add(2, 1)) << "both add to one gradient";
  EXPECT_FALSE(add(1, 2)) << "it reads a result";
  EXPECT_FALSE(add(2, 0)) << "its chunk has taken the place of the first one's source";
  EXPECT_EQ(kernel.works().size(), 1U);
}

TEST_F(SharedKernelTest, RefusesACallThatIsLargeOrNeedsAnotherKernel) {
  ASSERT_TRUE(add(0, 0));
  EXPECT_FALSE(add(1, 1, optimizer::Collect{.count = kMostElementsToShareKernel + 1}));
  EXPECT_FALSE(add(1, 1, optimizer::Collect{.accumulate = true, .count = kCount}));
  EXPECT_FALSE(add(1, 1, optimizer::Collect{.format = WeightFormat::SplitBF16, .count = kCount}));
  EXPECT_FALSE(add(1, 1, optimizer::Update{.count = kCount}));
}

TEST_F(SharedKernelTest, TakesUpdatesOfOtherWeightsWithTheSameKindOfState) {
  const optimizer::Update update{.count = kCount};
  ASSERT_TRUE(add(0, 1, update));
  EXPECT_FALSE(add(2, 1, update));
  EXPECT_FALSE(add(2, 3, optimizer::Update{.count = kCount, .encodesSlots = true}));
  EXPECT_TRUE(add(2, 3, update));
}

TEST_F(SharedKernelTest, HoldsNoMoreThanAKernelTakes) {
  const int most = kMostInKernel;
  for (int place = 0; place < most; ++place)
    ASSERT_TRUE(add(place, place));
  EXPECT_FALSE(add(most, most));
}

} // namespace
} // namespace memopt::runtime
