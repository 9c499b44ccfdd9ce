#include "ir/text/Text.h"
#include "tests/solver/Planning.h"
#include "tests/solver/graphs/RandomGraph.h"

#include <gmock/gmock.h>

namespace memopt::testing {
namespace {

using namespace ir;

/// Sixteen frozen layers of 64 MiB, each of which saves as much for backward, unless there is none.
Graph frozenChain(bool trains = true) {
  constexpr Seconds kCall{1e-3};
  Builder builder;
  std::vector<BufferId> weights, saved{builder.buffer(mib(1), Role::Input)};
  for (int layer = 0; layer < 16; ++layer) {
    weights.push_back(builder.parameter(mib(64), std::nullopt));
    saved.push_back(builder.make("forward", kCall, mib(trains ? 64 : 1), {saved.back(), weights.back()}));
  }
  builder.call("output", {}, {saved.back(), {builder.buffer({4}, Role::Output), Access::Define}});
  builder.beginBackward();
  BufferId gradient = saved.back();
  for (size_t layer = 16; trains && layer-- > 0;)
    gradient = builder.make("backward", kCall, mib(1), {gradient, weights[layer], saved[layer + 1]});
  return builder.finish();
}

TEST(Carry, SavesThePrefetchesOfTheFirstLayers) {
  const Graph logical = frozenChain();
  const passes::PlanRequest request{.budget = mib(1024), .recomputation = Recompute::Never};
  const Graph planned = mustPlan(logical, request);

  passes::PlanRequest fixed = request;
  fixed.constraints.offloadedWeightsShare = 0.5; // Such shares leave nothing to carry.

  EXPECT_GE(findCarried(planned).size(), 8U);
  EXPECT_LT(passes::summarize(planned, request).time, planSummary(logical, fixed).time);
  EXPECT_LE(passes::lowerBound(logical, request).time, passes::summarize(planned, request).time);
}

TEST(Carry, AnotherPlanTakesOverTheSameOffsets) {
  passes::PlanRequest request{.budget = mib(768), .recomputation = Recompute::Never};
  const Graph first = mustPlan(frozenChain(), request);
  request.residents = residentsOf(first);
  request.carryOffsets = carryOffsetsOf(first);

  const CarryOffsets later = carryOffsetsOf(mustPlan(frozenChain(/*trains=*/false), request));

  EXPECT_GE(later.size(), 4U);
  EXPECT_THAT(later, ::testing::IsSubsetOf(request.carryOffsets));
}

TEST(Carry, NeedsTheSameOffsetAtBothEndsAndNoWrite) {
  const auto count = [](const std::string &lastOffset, const std::string &lastUse) {
    const std::string text = "mir 1\ngraph @step budget=1024 {\n  %w = parameter 256\n"
                             "  #0 alloc %w offset=0\n  #1 prefetch %w\n  #2 use(%w@0)\n  #3 free %w\n"
                             "  #4 alloc %w offset=" +
                             lastOffset + "\n  #5 prefetch %w\n  #6 use(" + lastUse + ")\n  #7 free %w\n}\n";
    return findCarried(llvm::cantFail(parse(text, "plan.mir"))).size();
  };
  EXPECT_EQ(count("0", "%w@0"), 1U);
  EXPECT_EQ(count("256", "%w@0"), 0U);
  EXPECT_EQ(count("0", "write %w@1"), 0U);
}

TEST(Carry, RandomStepsWithFrozenWeightsKeepToTheBudgetAndTheBound) {
  size_t carried = 0;
  for (uint32_t seed = 0; seed < 60; ++seed) {
    const Graph logical = randomGraph(seed, {.forwardCalls = 40, .mostlyFrozen = true});
    const passes::Footprint footprint = passes::footprint(logical);
    for (int eighths : {0, 1, 3, 6}) {
      SCOPED_TRACE(seed * 10 + eighths);
      const passes::PlanRequest request{
          .budget = footprint.minimum + Bytes{(footprint.resident - footprint.minimum).count * eighths / 8},
          .machine = {"slow", {4e8}, {5e8}, {3e8}, {3e8}, {2e8}, {2e8}, {9e8}, {7e8}}};
      const Graph planned = mustPlan(logical, request);
      const passes::Summary summary = passes::summarize(planned, request);
      EXPECT_LE(summary.arena, request.budget);
      EXPECT_LE(passes::lowerBound(logical, request).time.count(), summary.time.count() * (1 + 1e-9));
      carried += findCarried(planned).size();
    }
  }
  EXPECT_GT(carried, 60U);
}

} // namespace
} // namespace memopt::testing
