#include "engine/planned/EarlyBackward.h"

#include <ATen/ops/scalar_tensor.h>
#include <gtest/gtest.h>

namespace memopt::engine {
namespace {

/// The first of up to 200 backward passes from `seed` that repeats the last, counted from 1; or 0.
int passesToLearn(EarlyBackward &guesser, double seed, const Controls &controls = {}) {
  for (int pass = 1; pass <= 200; ++pass)
    if (guesser.confirm(at::scalar_tensor(seed), controls, /*isInUse=*/false))
      return pass;
  return 0;
}

TEST(EarlyBackward, LearnsAgainOnceTheLossScaleHasChanged) {
  EarlyBackward guesser;
  EXPECT_EQ(passesToLearn(guesser, 1, {.lossScale = 1024}), 2);
  EXPECT_EQ(passesToLearn(guesser, 1, {.lossScale = 2048}), 2);
}

TEST(EarlyBackward, PausesAfterManyMissesButNotForGood) {
  EarlyBackward guesser;
  for (int seed = 1; seed < 10; ++seed)
    EXPECT_FALSE(guesser.confirm(at::scalar_tensor(seed), {}, /*isInUse=*/false));
  EXPECT_GT(passesToLearn(guesser, 1), 10);
}

} // namespace
} // namespace memopt::engine
