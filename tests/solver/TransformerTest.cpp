#include "tests/solver/graphs/Transformer.h"
#include "tests/solver/Planning.h"

#include <gmock/gmock.h>

namespace memopt::testing {
namespace {

using namespace ir;
using passes::PlanRequest;

/// 0.44 G parameters: 6 GB of state and gradients, and as much again of activations.
constexpr TransformerShape kShape{8, 2048, 5504, 8000, 4, 2048};

const Graph &clipped() {
  static const Graph graph = transformerTraining(kShape, {.needsStats = true});
  return graph;
}

double timeOverBound(const Graph &graph, const PlanRequest &request) {
  return planSummary(graph, request).time / passes::lowerBound(graph, request).time;
}

auto isWithin15Percent() { return ::testing::AllOf(::testing::Ge(1.0), ::testing::Le(1.15)); }

TEST(Transformer, Trains7bIn24GiBCloseToTheBound) {
  const Graph graph = transformerTraining(k7b, {.needsStats = true});
  const PlanRequest request{.budget = gib(24), .hostBudget = gib(110)};

  const passes::Summary summary = planSummary(graph, request);

  EXPECT_THAT(summary.time / passes::lowerBound(graph, request).time, isWithin15Percent());
  EXPECT_LE(summary.arena.count, summary.livePeak.count * 102 / 100);
  for (Bytes used : {summary.stateResident, summary.stateStreamed, summary.stateOnHost, summary.recomputed})
    EXPECT_GT(used, gib(1));
}

TEST(Transformer, LeavesRoomForThePageTablesOfWhatIsPinned) {
  const passes::Summary large =
      planSummary(transformerTraining(k7b, {.needsStats = true}), {.budget = gib(24)});
  ASSERT_GT(large.host, gib(64));
  EXPECT_LE(large.arena + Bytes{large.host.count / 512}, gib(24) + mib(96));

  // Another plan of the same model has pinned 304 GiB, whose tables take 608 MiB.
  EXPECT_LE(planSummary(clipped(), {.budget = gib(4), .pinnedBefore = gib(304)}).arena, gib(4) - mib(512));
}

TEST(Transformer, PageTablesDoNotRaiseTheSmallestBudget) {
  const Bytes smallest = passes::footprint(clipped()).minimum;
  EXPECT_LE(planSummary(clipped(), {.budget = smallest, .pinnedBefore = gib(304)}).arena, smallest);
}

TEST(Transformer, StreamsWeightsForInferenceWithoutStallingOrWritingThemBack) {
  const Graph graph = transformerInference(k7b);
  const PlanRequest request{.budget = gib(8)};

  const passes::Summary summary = planSummary(graph, request);

  EXPECT_LT(summary.time / planSummary(graph, {.budget = gib(80)}).time, 1.02);
  EXPECT_EQ(summary.toHost, Bytes{4});
}

TEST(Transformer, IsCloseToTheBoundUnderAccumulation) {
  const Graph graph = transformerTraining(kShape, {.needsStats = true, .accumulate = true});

  EXPECT_THAT(timeOverBound(graph, {.budget = gib(8), .accumulate = 4}), isWithin15Percent());
}

TEST(Transformer, UpdatesDuringBackwardOnlyWhenNoNormIsNeeded) {
  const auto updatesDuringBackward = [](const Graph &logical) {
    const Graph planned = mustPlan(logical, {.budget = gib(3)});
    const auto finish =
        llvm::find_if(planned.nodes, [](const Node &node) { return node.op == builtin::kFinish; });
    return std::any_of(planned.nodes.begin(), finish,
                       [](const Node &node) { return node.op == builtin::kUpdate && !node.deferred; });
  };

  EXPECT_TRUE(updatesDuringBackward(transformerTraining(kShape, {.needsStats = false})));
  EXPECT_FALSE(updatesDuringBackward(clipped()));
}

TEST(Transformer, RecomputesWholeBlocksWhenTheHostHasNoRoom) {
  const passes::Summary summary = planSummary(clipped(), {.budget = mib(6656), .hostBudget = mib(1)});

  EXPECT_LE(summary.host, mib(1));
  EXPECT_GT(summary.recomputed, gib(5));
}

TEST(Transformer, DoesOneThingAtATimeWithoutOverlap) {
  const passes::Summary summary = planSummary(clipped(), {.budget = gib(3), .overlap = false});

  Seconds busy{0};
  for (const ir::Span &span : summary.spans)
    busy += span.end - span.start;
  EXPECT_GT(summary.stateOnHost, Bytes{});
  EXPECT_NEAR(busy / summary.time, 1, 1e-9);
}

TEST(Transformer, SummaryAccountsForEveryByte) {
  const passes::Summary summary = planSummary(clipped(), {.budget = gib(3)});

  Bytes atPeak, state;
  for (const auto &[role, size] : summary.atPeak)
    atPeak += size;
  for (const Buffer &buffer : clipped().buffers)
    if (buffer.role == Role::OptimizerState)
      state += buffer.size;
  EXPECT_EQ(atPeak, summary.livePeak);
  EXPECT_EQ(summary.stateResident + summary.stateStreamed + summary.stateOnHost, state);
}

TEST(Transformer, SweepSkipsImpossibleBudgetsAndNeverRises) {
  const std::vector points = passes::sweep(clipped(), {}, {gib(8), mib(1), gib(2), gib(64), gib(4), gib(16)});

  ASSERT_EQ(points.size(), 5U);
  EXPECT_TRUE(std::ranges::is_sorted(points, {}, &passes::SweepPoint::budget));
  EXPECT_TRUE(std::ranges::is_sorted(points, std::greater<>(), &passes::SweepPoint::time));
  EXPECT_THAT(points.front().bound.resource, ::testing::HasSubstr("link"));
  EXPECT_EQ(points.back().bound.resource, "compute");
  for (const passes::SweepPoint &point : points)
    EXPECT_LE(point.bound.time, point.time);
}

} // namespace
} // namespace memopt::testing
