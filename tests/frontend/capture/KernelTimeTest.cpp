#include "frontend/capture/KernelTime.h"

#include <gtest/gtest.h>

namespace memopt::frontend {
namespace {

using namespace std::chrono_literals;

/// Runs a kernel in `fast` until it has been busy for 50 ms, and a fifth slower from then on.
struct ThrottlingGpu {
  Seconds operator()(int runs) {
    const Seconds start = busy;
    for (int run = 0; run < runs; ++run)
      busy += busy < 50ms ? fast : fast * 1.2;
    return busy - start;
  }
  Seconds fast, busy{0};
};

TEST(KernelTime, ALargeProductIsTimedAfterTheClockHasDropped) {
  for (const Seconds fast : {Seconds(200us), Seconds(2ms), Seconds(45ms)})
    EXPECT_NEAR(timeInStep(fast, /*isProduct=*/true, ThrottlingGpu{fast}) / fast, 1.2, 1e-9);
}

TEST(KernelTime, OtherKernelsRunForTwoMillisecondsAtMost) {
  for (const auto &[fast, isProduct] : {std::pair(10us, true), {10us, false}, {300us, false}, {5ms, false}}) {
    ThrottlingGpu gpu{fast};
    EXPECT_NEAR(timeInStep(fast, isProduct, gpu) / fast, 1, 1e-9);
    EXPECT_LE(gpu.busy, 2ms);
  }
}

TEST(KernelTime, ACallThatLaunchesNothingTakesNoTime) {
  EXPECT_EQ(timeInStep(Seconds(0), /*isProduct=*/true, ThrottlingGpu{0s}), 0s);
}

} // namespace
} // namespace memopt::frontend
