#include "solver/Simulator.h"

#include <gtest/gtest.h>

namespace memopt::solver {
namespace {

using namespace std::chrono_literals;

/// The other direction halves a copy's speed, and the host's update halves it again.
const Machine kMachine{"round", {40}, {40}, {20}, {20}, {10}, {10}, {100}, {50}};

Task task(Lane lane, Seconds alone, Runs runs = Runs::Every) { return {lane, runs, alone}; }

double length(std::vector<Task> tasks) { return simulate(tasks, kMachine).length.count(); }

TEST(Simulator, RunsOneLaneInOrder) {
  EXPECT_EQ(length({task(Lane::Compute, 1s), task(Lane::Compute, 2s)}), 3);
}

TEST(Simulator, HidesACopyBehindCompute) {
  EXPECT_EQ(length({task(Lane::ToDevice, 2s), task(Lane::Compute, 3s)}), 3);
}

TEST(Simulator, HoldsALaneBehindATaskThatWaits) {
  std::vector tasks{task(Lane::Compute, 5s), task(Lane::ToHost, 1s), task(Lane::ToHost, 1s)};
  tasks[1].waitFor(Lane::Compute, 0);

  EXPECT_EQ(simulate(tasks, kMachine).start[2].count(), 6);
}

TEST(Simulator, SlowsOpposedCopiesOnlyWhileBothRun) {
  EXPECT_EQ(length({task(Lane::ToDevice, 1s), task(Lane::ToHost, 3s)}), 2 + 2);
}

TEST(Simulator, SlowsAllThreeWhenTheHostUpdatesToo) {
  EXPECT_EQ(length({task(Lane::ToDevice, 1s), task(Lane::ToHost, 1s), task(Lane::Host, 2s)}), 4);
}

TEST(Simulator, InterpolatesForTheHostAndOneDirection) {
  EXPECT_EQ(length({task(Lane::ToDevice, 2s), task(Lane::Host, 3s)}), 4);
}

TEST(Simulator, CountsAnUpdateOnceInManyRuns) {
  const std::vector tasks{task(Lane::Compute, 100s, Runs::First), task(Lane::Compute, 1s),
                          task(Lane::Compute, 10s, Runs::Last)};

  EXPECT_EQ(simulateUpdate(tasks, kMachine, 1).count(), 111);
  EXPECT_EQ(simulateUpdate(tasks, kMachine, 5).count(), 115);
}

} // namespace
} // namespace memopt::solver
