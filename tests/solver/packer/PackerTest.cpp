#include "solver/packer/Packer.h"

#include "solver/packer/FirstFit.h"
#include "solver/packer/Search.h"
#include "solver/packer/Skyline.h"
#include "tests/solver/packer/Checks.h"
#include "tests/solver/packer/TrainingStep.h"

#include <gtest/gtest.h>

namespace memopt::solver::testing {
namespace {

constexpr int64_t kAmpleWork = 1'000'000'000;

/// Includes negative times, empty lifetimes and empty blocks.
std::vector<Block> randomBlocks(uint32_t seed) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random()) % limit; };
  std::vector<Block> blocks(below(60));
  for (Block &block : blocks) {
    block.lower = below(40) - 20;
    block.upper = block.lower + below(1 + below(40));
    block.size = kAlignment * (below(8) << below(14));
  }
  return blocks;
}

Packing toPacking(const std::vector<Block> &blocks, const packing::Problem &problem,
                  const packing::Layout &layout) {
  Packing result{std::vector<Bytes>(blocks.size()), {layout.height}};
  for (size_t i = 0; i < layout.offsets.size(); ++i)
    result.offsets[problem.origins[i]] = {layout.offsets[i]};
  return result;
}

TEST(PackingCheck, RejectsACollisionAndAWrongHeight) {
  const std::vector<Block> blocks{{0, 2, {4}}, {1, 3, {4}}};
  EXPECT_EQ(findFault(blocks, {{{0}, {3}}, {7}}), "blocks 0 and 1 collide");
  EXPECT_EQ(findFault(blocks, {{{0}, {4}}, {7}}), "wrong height");
  EXPECT_EQ(findFault(blocks, {{{0}, {4}}, {8}}), "");
}

TEST(Packer, ReusesRoomAtTheStepWhereALifetimeEnds) {
  const std::vector<Block> blocks{{0, 2, {4}}, {2, 4, {3}}, {1, 3, {1}}};
  EXPECT_EQ(livePeak(blocks).count, 5);
  EXPECT_EQ(packQuickly(blocks).height.count, 5);
}

TEST(Packer, GivesNoRoomToEmptyBlocksOrLifetimes) {
  const std::vector<Block> blocks{{0, 9, {0}}, {3, 3, {100}}};
  EXPECT_EQ(livePeak(blocks).count, 0);
  EXPECT_EQ(pack(blocks, {0}, 1).offsets, std::vector<Bytes>(2));
  EXPECT_EQ(packQuickly({}).height.count, 0);
}

TEST(Packer, LivePeakIsTheLargestSumAtAnyStep) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    const std::vector<Block> blocks = randomBlocks(seed);
    Bytes peak;
    for (const Block &starting : blocks) {
      Bytes live;
      for (const Block &block : blocks)
        live += liveTogether(block, {starting.lower, starting.lower + 1}) ? block.size : Bytes{};
      peak = std::max(peak, live);
    }
    EXPECT_EQ(livePeak(blocks), peak) << "seed " << seed;
  }
}

TEST(Packer, RandomBlocksGetValidAlignedOffsets) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    const std::vector<Block> blocks = randomBlocks(seed);
    const Packing quick = packQuickly(blocks), squeezed = pack(blocks, livePeak(blocks), 0.002);
    EXPECT_EQ(findFault(blocks, quick), "") << "seed " << seed;
    EXPECT_EQ(findFault(blocks, squeezed), "") << "seed " << seed;
    EXPECT_LE(squeezed.height, quick.height) << "seed " << seed;
    for (const Bytes offset : squeezed.offsets)
      EXPECT_EQ(offset, aligned(offset)) << "seed " << seed;
  }
}

TEST(Packer, EachMethodAloneIsValid) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    const std::vector<Block> blocks = seed % 2 ? randomBlocks(seed) : saturatedBlocks(seed, 30, 100, 30);
    const packing::Problem problem = packing::makeProblem(blocks);
    if (problem.items.empty())
      continue;
    packing::Order order = packing::orderByScore(std::vector<double>(problem.items.size()));
    std::shuffle(order.begin(), order.end(), std::mt19937(seed));
    const auto rough = packing::LayoutSearch(problem).fitRoughly(problem.peak, 10 * problem.peak, kAmpleWork);
    ASSERT_TRUE(rough) << "seed " << seed;
    for (const packing::Layout &layout : {fillSkyline(problem, order), fitFirst(problem, order), *rough})
      EXPECT_EQ(findFault(blocks, toPacking(blocks, problem, layout)), "") << "seed " << seed;
  }
}

TEST(Packer, EachMethodKeepsGivenOffsets) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    std::vector<Block> blocks = saturatedBlocks(seed, 30, 100, 30);
    const size_t given = blocks.size();
    for (int64_t level = 0; level < 4; ++level) { // They need not be nested, nor touch.
      const Bytes offset{level * (20 + seed % 2)};
      blocks.push_back({0, 1 + (seed + 5 * level) % 14, {20}, offset});
      blocks.push_back({15 + (seed / 3 + 4 * level) % 14, 34, {20}, offset});
    }
    const packing::Problem problem = packing::makeProblem(blocks);
    const packing::Order order = packing::orderByScore(std::vector<double>(problem.items.size()));
    const auto rough = packing::LayoutSearch(problem).fitRoughly(problem.peak, 10 * problem.peak, kAmpleWork);
    ASSERT_TRUE(rough) << "seed " << seed;
    std::vector<Packing> packings{pack(blocks, livePeak(blocks), 0.002)};
    for (const packing::Layout &layout : {fillSkyline(problem, order), fitFirst(problem, order), *rough})
      packings.push_back(toPacking(blocks, problem, layout));
    for (const Packing &packing : packings) {
      EXPECT_EQ(findFault(blocks, packing), "") << "seed " << seed;
      for (size_t index = given; index < blocks.size(); ++index)
        EXPECT_EQ(packing.offsets[index], blocks[index].offset) << "seed " << seed;
    }
  }
}

TEST(Packer, FitsExactlyWhenBruteForceDoes) {
  constexpr Bytes kLoad{7};
  int impossible = 0;
  for (uint32_t seed = 0; seed < 5000; ++seed) {
    const std::vector<Block> blocks = saturatedBlocks(seed, 10, kLoad.count, 4);
    const bool possible = fitsByBruteForce(blocks, kLoad);
    impossible += !possible;
    const Packing packing = pack(blocks, kLoad, 1);
    EXPECT_EQ(findFault(blocks, packing), "") << "seed " << seed;
    EXPECT_EQ(packing.height <= kLoad, possible) << "seed " << seed;

    // The heuristics settle most of these first, so the exact search is also asked on its own.
    const packing::Problem problem = packing::makeProblem(blocks);
    EXPECT_EQ(packing::LayoutSearch(problem).fit(kLoad.count, kAmpleWork).has_value(), possible)
        << "seed " << seed;
  }
  EXPECT_GE(impossible, 10);
}

TEST(Packer, FallsBackOnTheQuickPackingWhenTheCapacityIsBelowThePeak) {
  const std::vector<Block> blocks = saturatedBlocks(1, 50, 1000, 200);
  EXPECT_EQ(pack(blocks, {999}, 1e6).offsets, packQuickly(blocks).offsets);
}

TEST(Packer, RunningOutOfEffortGivesTheSameValidPackingEachTime) {
  const std::vector<Block> blocks = TrainingStep({.layers = 5, .keptPercent = 0, .seed = 1}).blocks;
  const Packing packing = pack(blocks, livePeak(blocks), 0.05);
  EXPECT_GT(packing.height, livePeak(blocks));
  EXPECT_EQ(findFault(blocks, packing), "");
  EXPECT_EQ(pack(blocks, livePeak(blocks), 0.05).offsets, packing.offsets);
}

TEST(Packer, WastesUnderOnePercentOfAStepWithShortTransfers) {
  const std::vector<Block> blocks =
      TrainingStep({.layers = 30, .keptPercent = 50, .window = 20, .seed = 9}).blocks;
  const Packing packing = packQuickly(blocks);
  EXPECT_EQ(findFault(blocks, packing), "");
  EXPECT_LE(packing.height * 100, livePeak(blocks) * 101);
}

} // namespace
} // namespace memopt::solver::testing
