#include "memopt/sweep.h"
#include "tests/api/Harness.h"

#include <ATen/ops/empty.h>

namespace memopt::test {
namespace {

TEST(Sweep, PricesAProductByTheCardsRate) {
  constexpr int64_t kSide = 16384;
  const at::Tensor weight = placeholder(at::empty({kSide, kSide}, c10::kMeta));
  const Function square = [&](const Inputs &) { return weight.mm(weight).sum(); };
  const Options options{.amp = Amp::Off, .infer = true, .machineFile = "a100"};

  const Sweep found = sweep(square, {{"weight", weight}}, {}, options, 1);

  ASSERT_TRUE(found.fits());
  EXPECT_THAT(found.table(), testing::HasSubstr("estimates"));
  // That is 8.8 TFLOP, and the peak is 19.5 TFLOP/s.
  EXPECT_GT(found.rows[0].predictedStepSeconds, 8.8 / 19.5);
  EXPECT_LT(found.rows[0].predictedStepSeconds, 8.8 / 19.5 * 2);
}

} // namespace
} // namespace memopt::test
