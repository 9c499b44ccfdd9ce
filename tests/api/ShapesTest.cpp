/// \file
/// One plan serves every smaller batch, with eager's results and no further search.

#include "tests/api/Harness.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/dropout.h>

#include <regex>

namespace memopt::test {
namespace {

class Shapes : public OnTarget {
protected:
  Model optimizeFor(int64_t rows) const { return optimize(net.script(), Net::batch(0, rows), options); }

  void trainAlike(Model &model, Eager &eager, const std::vector<int64_t> &rowCounts) const {
    for (int64_t rows : rowCounts)
      ASSERT_TRUE(stepAlike(model, eager, Net::batch(rows, rows))) << rows << " rows";
    EXPECT_LE(model.report().peakBytes, *options.budget);
  }
};
INSTANTIATE_TEST_SUITE_P(On, Shapes, testing::ValuesIn(kPlanned), testing::PrintToStringParamName());

TEST_P(Shapes, ThatAreSmallerThanTheExampleNeedNoSearch) {
  options.clip = 0.5;
  tighten(0.3, 200);
  Model model = optimizeFor(200);
  Eager eager(net.tensors, options);
  const int64_t searches = model.report().solverRuns;
  ASSERT_GT(model.report().toHostBytes, 0);

  trainAlike(model, eager, {199, 131, 200, 160, 131, 177});

  EXPECT_EQ(model.report().solverRuns, searches);
  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Shapes, ThatAreAnnouncedArePlannedDuringTheStepBefore) {
  options.clip = 0.5;
  tighten(0.3, 200);
  Model model = optimizeFor(200);
  Eager eager(net.tensors, options);
  trainAlike(model, eager, {199, 190, 181, 174, 168, 163});
  const int64_t earlier = model.report().plansFromTemplates;

  for (int64_t rows = 163; rows > 153; --rows) {
    const Inputs batch = Net::batch(rows, rows);
    EXPECT_NEAR(model.step(batch, Net::batch(rows - 1, rows - 1)).loss, eager.step(batch).loss, kTolerance);
    EXPECT_EQ(model.report().plansFromTemplates, earlier + 164 - rows);
  }

  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Shapes, ThatAreAnnouncedLeaveDropoutAsItIsAndMayBePaddedToBlocks) {
  torch::jit::Module module("Padded");
  const NamedTensors tensors{{"weight", randomFloats({64, 64}, 0, 0.15).requires_grad_()}};
  module.register_parameter("weight", tensors[0].second, false);
  module.define(R"(def forward(self, x):
  x = torch.constant_pad_nd(x, [0, 0, 0, 8 - x.size(0) % 8])
  for _ in range(30):
    x = torch.dropout(torch.linear(x, self.weight), 0.2, True).tanh()
  return x.square().mean()
)");
  const Formula formula = [](const NamedTensors &own, const Inputs &inputs) {
    at::Tensor x = at::constant_pad_nd(inputs[0].toTensor(), {0, 0, 0, 8 - inputs[0].toTensor().size(0) % 8});
    for (int layer = 0; layer < 30; ++layer)
      x = at::dropout(at::linear(x, own[0].second), 0.2, true).tanh();
    return x.square().mean();
  };
  const auto batch = [](int64_t rows) { return Inputs{randomFloats({rows, 64}, rows)}; };
  options.recompute = Recompute::Always;
  Model model = optimize(module, batch(200), options);
  Eager eager(tensors, options, formula);
  int64_t earlier = 0;

  for (int64_t rows = 199; rows > 100; rows -= 7) {
    earlier = model.report().plansFromTemplates;
    at::manual_seed(rows);
    const double loss = model.step(batch(rows), batch(rows - 7)).loss;
    at::manual_seed(rows);
    ASSERT_NEAR(loss, eager.step(batch(rows)).loss, kTolerance);
  }

  const int64_t last = model.report().plansFromTemplates;
  model.step(batch(101 - 7));
  EXPECT_EQ(last, earlier + 1);
  EXPECT_EQ(model.report().plansFromTemplates, last);
}

TEST_P(Shapes, ThatAreAnnouncedRunNoKernelEvenIfTheirCaptureStartsAgain) {
  const Formula formula = [](const NamedTensors &tensors, const Inputs &inputs) {
    // A write to an input with gaps has the capture start again, and the sort has to be tried for each shape.
    at::Tensor x = inputs[0].toTensor().clamp_(-2, 2).msort();
    for (int layer = 0; layer < 30; ++layer)
      x = x.add(at::linear(x, tensors[0].second).tanh(), 0.3);
    return x.square().mean();
  };
  const NamedTensors tensors{{"weight", randomFloats({64, 64}, 0, 0.05).requires_grad_()}};
  const auto batch = [](int64_t rows) { return Inputs{randomFloats({rows, 65}, rows).narrow(1, 0, 64)}; };
  Model model =
      optimize([&](const Inputs &inputs) { return formula(tensors, inputs); }, tensors, batch(200), options);
  Eager eager(tensors, options, formula);

  for (int64_t rows = 199; rows > 100; rows -= 7)
    ASSERT_NEAR(model.step(batch(rows), batch(rows - 7)).loss, eager.step(batch(rows)).loss, 10 * kTolerance);
}

TEST_P(Shapes, ThatAreAnnouncedNeedNotComeOrBeValid) {
  options.exact = true;
  tighten(0.3, 200);
  Model model = optimizeFor(200);
  Eager eager(net.tensors, options);
  trainAlike(model, eager, {199, 190, 181, 174, 168, 163});
  const Inputs batch = Net::batch(0, 170), mismatched{batch[0], Net::batch(0, 150)[1]};

  for (const Inputs &next : {Net::batch(0, 20'000), Net::batch(0, 1), mismatched, Inputs{}, Inputs{1, "a"}})
    EXPECT_NEAR(model.step(batch, next).loss, eager.step(batch).loss, kTolerance);

  EXPECT_THROW(model.step(mismatched), Error);
  trainAlike(model, eager, {150, 1, 200});
  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Shapes, MayDifferWithinOneUpdate) {
  options.accumulate = 3;
  tighten(0.3, 200);
  Model model = optimizeFor(200);
  Eager eager(net.tensors, options);

  trainAlike(model, eager, {150, 200, 20, 33, 190, 21, 22, 23, 199, 24, 25, 26});

  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Shapes, ThatKeepGrowingNeedFewSearches) {
  tighten(0.5, 200);
  Model model = optimizeFor(64);
  Eager eager(net.tensors, options);
  std::vector<int64_t> rising;
  for (int64_t rows = 66; rows <= 128; rows += 2)
    rising.push_back(rows);

  trainAlike(model, eager, rising);

  EXPECT_LE(model.report().solverRuns, 5);
  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Shapes, ThatAreShortGetAPlanThatMovesLess) {
  tighten(0.2, 2000);
  Model model = optimizeFor(2000);
  Eager eager(net.tensors, options);
  const auto activationCopiesFor = [&](int64_t rows) {
    model.traceNextStep();
    trainAlike(model, eager, {rows});
    const std::string timeline = model.timeline();
    const std::regex name("\"activation\"");
    return std::distance(std::sregex_iterator(timeline.begin(), timeline.end(), name), {});
  };
  const size_t inTheLargePlan = activationCopiesFor(60);

  trainAlike(model, eager, {59, 58, 57, 56, 55, 54, 52, 51, 50, 49, 48, 47});

  EXPECT_LT(activationCopiesFor(53), inTheLargePlan / 2);
  trainAlike(model, eager, {2000, 46, 1500, 45});
  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Shapes, OneThatIsTooLargeLeavesTheModelUsable) {
  options.exact = true;
  tighten(0.2, 100);
  Model model = optimizeFor(100);
  Eager eager(net.tensors, options);
  trainAlike(model, eager, {90});

  EXPECT_THROW(model.step(Net::batch(0, 20'000)), BudgetError);

  trainAlike(model, eager, {80, 100, 90});
  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Shapes, EachHaveTheirOwnConstants) {
  const Formula positional = [](const NamedTensors &tensors, const Inputs &inputs) {
    const at::Tensor logits = Net::logits(tensors, inputs);
    const at::Tensor places = at::arange(logits.size(0), logits.options().dtype(at::kLong)).flip(0);
    return at::cross_entropy_loss(logits, inputs[1].toTensor().add(places).remainder(Net::kWords));
  };
  Model model = optimize([&](const Inputs &inputs) { return positional(net.tensors, inputs); }, net.tensors,
                         Net::batch(0, 40), options);
  Eager eager(net.tensors, options, positional);

  trainAlike(model, eager, {40, 30, 40, 30, 30, 25, 40, 40});

  EXPECT_EQ(model.report().solverRuns, 1);
}

} // namespace
} // namespace memopt::test
