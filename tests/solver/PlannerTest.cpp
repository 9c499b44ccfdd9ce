#include "passes/planning/PlanTranslation.h"
#include "passes/planning/Scheduling.h"
#include "solver/Solver.h"
#include "tests/solver/Planning.h"
#include "tests/solver/graphs/Builder.h"

#include <gmock/gmock.h>

namespace memopt::testing {
namespace {

using namespace ir;
using namespace std::chrono_literals;
using passes::PlanRequest;
using ::testing::HasSubstr;

/// Copies 1 MiB per millisecond, with no contention.
PlanRequest within(Bytes budget) {
  const Bandwidth link{1000 << 20};
  return {.budget = budget, .machine = {"round", link, link, link, link, link, link, link, link}};
}

/// `kept` takes 4 MiB from the first call to the last, and has to leave for a call that needs 8 MiB.
struct OneEviction {
  Seconds making = 1ms;
  Seconds pause = 0ms; ///< Of the calls just before and after the large one.
  std::optional<Access> onStatistics;
  bool overwritesSource = false;

  static constexpr Bytes kBudget = mib(9);

  Graph build() const {
    Builder builder;
    const BufferId input = builder.buffer({256}, Role::Input);
    std::vector<Mention> operands{input};
    if (onStatistics)
      operands.emplace_back(builder.buffer({256}, Role::ModuleBuffer), *onStatistics);
    const BufferId kept = builder.make("make", making, mib(4), operands);
    builder.call("pause", pause, {{input, overwritesSource ? Access::Write : Access::Read}});
    builder.call("large", 1ms, {{builder.buffer(mib(8), Role::Temporary), Access::Workspace}}).module =
        "wide";
    builder.beginBackward();
    builder.call("pause", pause, {});
    builder.call("use", 1ms, {kept, {builder.buffer({256}, Role::Output), Access::Define}});
    return builder.finish();
  }

  passes::Summary summary() const { return planSummary(build(), within(kBudget)); }
};

/// The copies take 96 ms, as the layers do. A link at 85% of its rate would begin the head's 11 ms later.
std::pair<Graph, PlanRequest> layersAndLargeHead() {
  Builder builder;
  for (int layer = 0; layer < 64; ++layer)
    builder.call("layer", 1.5ms, {builder.parameter(mib(1), std::nullopt)});
  builder.call("head", 1ms, {builder.parameter(mib(32), std::nullopt)});
  PlanRequest request = within(mib(72));
  request.machine.copyLatency = request.machine.kernelLatency = 0ms;
  request.residents.emplace();
  return {builder.finish({}, mib(1)), request};
}

TEST(Planner, PrefetchesRunAheadOnALinkThatKeepsItsMeasuredRate) {
  const auto [graph, request] = layersAndLargeHead();
  EXPECT_LT(planSummary(graph, request).time, 98.5ms);
}

/// What the solver gives if no other finalist is faster than the plan for a link at 85% of its rate.
passes::Summary cautiousPlan(const Graph &graph, const PlanRequest &request) {
  const solver::Plan plan = llvm::cantFail(solver::solve(
      passes::makeProblem(graph, request), [](const solver::Plan &, const Machine &) { return Seconds(1); }));
  Graph planned = passes::applyPlan(graph, request, plan);
  passes::insertWaits(planned);
  return passes::summarize(planned, request);
}

TEST(Planner, EarlierPrefetchesLoseIfTheirFinishedPlanIsNoFaster) {
  const auto [graph, request] = layersAndLargeHead();
  EXPECT_GT(cautiousPlan(graph, request).time, 98.5ms);
}

/// Frozen layers whose weights keep the link busy. Each activation that is kept pushes weights out.
TEST(Planner, ReplaysLessWhereThatGainsMoreThanASaggingLinkWouldLose) {
  Builder builder;
  std::vector<BufferId> weights, wide, narrow{builder.buffer(mib(1), Role::Input)};
  for (int layer = 0; layer < 48; ++layer) {
    weights.push_back(builder.parameter(mib(8), std::nullopt));
    wide.push_back(builder.make("up", 3ms, mib(4), {narrow.back(), weights.back()}));
    narrow.push_back(builder.make("down", 4ms, mib(1), {wide.back(), weights.back()}));
  }
  builder.call("output", {}, {narrow.back(), {builder.buffer({4}, Role::Output), Access::Define}});
  builder.beginBackward();
  BufferId gradient = narrow.back();
  for (size_t layer = weights.size(); layer-- > 0;)
    gradient = builder.make("backward", 8ms, mib(1), {gradient, weights[layer], wide[layer]});
  const Graph graph = builder.finish();
  const PlanRequest request = within(mib(240));

  const passes::Summary chosen = planSummary(graph, request), cautious = cautiousPlan(graph, request);

  EXPECT_LT(chosen.recomputeTime, cautious.recomputeTime);
  EXPECT_LT(chosen.time, cautious.time * 0.99);
}

TEST(Planner, PricesTheSmallerCopyOfACompressedChunkAndItsExpansion) {
  Builder builder;
  const BufferId first = builder.parameter(mib(8), std::nullopt),
                 second = builder.parameter(mib(8), std::nullopt);
  builder.call("read", 1ms, {first});
  builder.call("read", 1ms, {second});
  const Graph logical = builder.finish({}, mib(8));
  PlanRequest request = within(mib(8));
  request.machine.copyLatency = request.machine.kernelLatency = 0ms;
  request.machine.deviceUpdate = {14e3 * mib(1).count};
  request.savings = {{"chunk0", mib(2)}, {"chunk1", mib(2)}};

  const passes::Summary summary = planSummary(logical, request);

  // Each is copied for 6 ms, expanded for 1 and read for 1.
  EXPECT_EQ(summary.toDevice, mib(12));
  EXPECT_NEAR(summary.time.count(), 16e-3, 1e-9);
}

TEST(Planner, RecomputesWhenCheaperThanTheRoundTripToTheHost) {
  const passes::Summary summary = OneEviction{.making = 1ms}.summary();

  EXPECT_EQ(summary.recomputed, mib(4));
  EXPECT_EQ(summary.offloaded, Bytes{});
  EXPECT_NEAR(summary.time / 1ms, 4, 0.1);
}

TEST(Planner, OffloadsWhenTheRoundTripIsCheaper) {
  const passes::Summary summary = OneEviction{.making = 20ms}.summary();

  EXPECT_EQ(summary.recomputed, Bytes{});
  EXPECT_EQ(summary.offloaded, mib(4));
  EXPECT_NEAR(summary.time / 1ms, 22 + 8, 0.1);
}

TEST(Planner, HidesCopiesBehindCallsUnlessOverlapIsOff) {
  const Graph graph = OneEviction{.making = 20ms, .pause = 10ms}.build();
  PlanRequest request = within(OneEviction::kBudget);

  EXPECT_NEAR(planSummary(graph, request).time / 1ms, 42, 0.1);
  request.overlap = false;
  EXPECT_NEAR(planSummary(graph, request).time / 1ms, 42 + 8, 0.1);
}

TEST(Planner, ReusesTheHostMemoryOfAnActivationThatIsDead) {
  Builder builder;
  const BufferId input = builder.buffer({256}, Role::Input), output = builder.buffer({256}, Role::Output);
  for (int layer = 0; layer < 3; ++layer) {
    const BufferId kept = builder.make("make", 1ms, mib(4), {input});
    builder.call("large", 1ms, {{builder.buffer(mib(8), Role::Temporary), Access::Workspace}});
    builder.call("use", 1ms, {kept, {output, layer == 0 ? Access::Define : Access::Write}});
  }
  PlanRequest request = within(mib(9));
  request.hostBudget = mib(5);

  const passes::Summary summary = planSummary(builder.finish(), request);

  EXPECT_EQ(summary.offloaded, mib(12));
  EXPECT_LT(summary.host, mib(5));
}

TEST(Planner, ReplaysMoreThanTheBudgetAtOnceIfTheHostHasNoRoomOtherwise) {
  constexpr int kLayers = 12, kCallsPerLayer = 16;
  Builder builder;
  std::vector<BufferId> made{builder.buffer({256}, Role::Input)};
  for (int call = 0; call < kLayers * kCallsPerLayer; ++call)
    made.push_back(builder.make("make", 1ms, mib(1), {made.back()}));
  builder.beginBackward();
  const BufferId output = builder.buffer({256}, Role::Output);
  for (BufferId saved : llvm::reverse(made))
    builder.call("use", 1ms, {saved, {output, saved == made.back() ? Access::Define : Access::Write}});
  PlanRequest request = within(mib(4));
  request.hostBudget = mib(kLayers + kCallsPerLayer + 2);

  EXPECT_LE(planSummary(builder.finish(), request).host, *request.hostBudget);
}

TEST(Planner, ReplaysAnEffectIntoScratchMemory) {
  const Graph planned = mustPlan(OneEviction{.onStatistics = Access::Effect}.build(), within(mib(9)));

  const auto replay = llvm::find_if(planned.nodes, [](const Node &node) { return node.replays.has_value(); });
  ASSERT_NE(replay, planned.nodes.end());
  EXPECT_EQ(replay->phase, Phase::Backward);
  EXPECT_EQ(replay->operands[1].access, Access::Define);
  EXPECT_EQ(planned.buffers[replay->operands[1].buffer].role, Role::Temporary);
}

TEST(Planner, NeverRepeatsAWriteToState) {
  EXPECT_EQ(OneEviction{.onStatistics = Access::Write}.summary().recomputed, Bytes{});
}

TEST(Planner, NeverReplaysFromAnOverwrittenOperand) {
  EXPECT_EQ(OneEviction{.overwritesSource = true}.summary().recomputed, Bytes{});
}

TEST(Planner, ObeysNeverAndAlways) {
  PlanRequest never = within(OneEviction::kBudget), always = within(gib(1));
  never.recomputation = Recompute::Never;
  always.recomputation = Recompute::Always;

  EXPECT_EQ(planSummary(OneEviction{.making = 1ms}.build(), never).recomputed, Bytes{});
  EXPECT_EQ(planSummary(OneEviction{.making = 20ms}.build(), always).recomputed, mib(4));
}

TEST(Planner, RecomputesRatherThanExceedTheHostBudget) {
  PlanRequest request = within(OneEviction::kBudget);
  request.hostBudget = mib(1);

  EXPECT_EQ(planSummary(OneEviction{.making = 20ms}.build(), request).recomputed, mib(4));
}

TEST(Planner, SaysWhenTheHostBudgetLeavesNoPlan) {
  PlanRequest request = within(OneEviction::kBudget);
  request.hostBudget = mib(1);

  EXPECT_THAT(planError(OneEviction{.overwritesSource = true}.build(), request), HasSubstr("needs 4.00 MiB"));
}

TEST(Planner, NamesTheCallThatSetsTheMinimum) {
  const Graph graph = OneEviction{}.build();
  const passes::Footprint footprint = passes::footprint(graph);

  EXPECT_EQ(footprint.minimum, mib(8));
  EXPECT_EQ(footprint.resident, mib(12));
  EXPECT_EQ(footprint.limitingOp, "large");
  EXPECT_EQ(planError(graph, within(mib(8))), "");
  EXPECT_THAT(planError(graph, within(mib(8) - Bytes{1})), HasSubstr("large in wide alone needs 8.00 MiB"));
}

TEST(Planner, SaysWhenTheResidentsLeaveNoPlan) {
  PlanRequest request = within(mib(9));
  request.residents = {{{mib(2), Role::Parameter, "foreign", {}, Bytes{0}}}};

  EXPECT_THAT(planError(OneEviction{}.build(), request), HasSubstr("at least 10.0 MiB"));
}

TEST(Planner, RefusesAGraphThatIsAlreadyPlanned) {
  EXPECT_THAT(planError(mustPlan(OneEviction{}.build(), within(gib(1))), within(gib(1))),
              HasSubstr("already scheduled"));
}

TEST(Planner, PlansAnEmptyGraph) {
  EXPECT_TRUE(mustPlan({}, within({0})).nodes.empty());
  EXPECT_EQ(passes::lowerBound({}, within({0})).time.count(), 0);
}

TEST(Planner, FetchesAnInputOfTheBackwardPassOnlyAfterTheForwardPass) {
  Builder builder;
  builder.call("forward", 10ms, {{builder.buffer({256}, Role::Output), Access::Define}});
  builder.beginBackward();
  builder.call("backward", 10ms, {builder.buffer(mib(1), Role::Input)});

  std::vector<NodeKind> order;
  for (const Node &node : mustPlan(builder.finish(), within(gib(1))).nodes)
    if (node.kind == NodeKind::Call || isCopy(node))
      order.push_back(node.kind);

  EXPECT_EQ(order, (std::vector{NodeKind::Call, NodeKind::Offload, NodeKind::Prefetch, NodeKind::Call}));
}

} // namespace
} // namespace memopt::testing
