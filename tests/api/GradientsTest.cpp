/// \file
/// A caller's own loop can read and change the gradients, and change which parameters get them.

#include "memopt/callable.h"
#include "tests/api/Harness.h"

namespace memopt::test {
namespace {

class OwnGradients : public OnTarget {
protected:
  void SetUp() override {
    OnTarget::SetUp();
    options.ownLoop = true;
    options.optimizer = Optimizer::Sgd;
  }

  static void backward(Model &model, Eager &eager, uint64_t seed) {
    torch::autograd::backward({model(Net::batch(seed)).toTensor()});
    torch::autograd::backward({eager.forward(Net::batch(seed))});
  }

  /// A step of SGD for one of eager's tensors.
  void update(const Eager &eager, const std::string &name) const {
    const at::Tensor weight = named(eager.state, name);
    weight.detach().sub_(weight.grad(), options.learningRate);
  }
};
INSTANTIATE_TEST_SUITE_P(On, OwnGradients, testing::ValuesIn(kPlannedAndPaged),
                         testing::PrintToStringParamName());

TEST_P(OwnGradients, AreEagersAndFollowAFactor) {
  Model model = optimize(net.script(), Net::batch(0), options);
  Eager eager(net.tensors, options);
  EXPECT_FALSE(model.gradient("table").defined());
  backward(model, eager, 0);
  const double norm = model.gradientNorm();

  model.scaleGradients(0.25);

  EXPECT_TRUE(near(model.gradient("head"), named(eager.state, "table").grad().mul(0.25)));
  EXPECT_NEAR(model.gradientNorm(), norm / 4, 1e-9);
  EXPECT_NEAR(model.update().gradientNorm, norm / 4, 1e-6);
}

TEST_P(OwnGradients, CanBeSetClearedAndAppliedOneByOne) {
  Model model = optimize(net.script(), Net::batch(0), options);
  Eager eager(net.tensors, options);
  backward(model, eager, 0);
  const at::Tensor bias = named(eager.state, "layer1.bias");

  model.setGradient("layer1.bias", bias.mutable_grad().fill_(1));
  model.clearGradients({"table"});
  named(eager.state, "table").mutable_grad().reset();
  backward(model, eager, 1);
  model.updateSome({"table", "layer1.bias"});

  update(eager, "table");
  update(eager, "layer1.bias");
  EXPECT_TRUE(near(model.state(), eager.state));
  EXPECT_TRUE(near(model.gradient("layer2.bias"), named(eager.state, "layer2.bias").grad()));
}

TEST_P(OwnGradients, ReachAParameterOnceItIsUnfrozen) {
  options.optimizer = Optimizer::AdamW;
  options.ownLoop = false;
  Eager eager(net.tensors, options);
  named(net.tensors, "layer0.weight").set_requires_grad(false);
  Model model = optimize(net.script(), Net::batch(0), options);

  model.unfreeze({"layer0.weight"});

  for (uint64_t seed : {0, 1})
    EXPECT_TRUE(stepAlike(model, eager, Net::batch(seed)));
  EXPECT_TRUE(near(model.tensor("layer0.weight"), named(eager.state, "layer0.weight")));
}

TEST_P(OwnGradients, NeedNoExample) {
  Model model = optimize(net.script(), std::nullopt, options);
  Eager eager(net.tensors, options);
  EXPECT_THAT([&] { model.report(); }, testing::ThrowsMessage<Error>(testing::HasSubstr("first call")));

  model.setLearningRate(eager.options.learningRate = 0.5);

  for (uint64_t seed : {0, 1})
    EXPECT_TRUE(stepAlike(model, eager, Net::batch(seed)));
}

TEST_P(OwnGradients, FollowTheVariablesOfACallableThatRunsInEveryCall) {
  double factor = 1;
  const at::Tensor weight = randomFloats({4}, 0, 1).requires_grad_();
  const auto scaled = [&](const Inputs &inputs) {
    return weight.mul(inputs[0].toTensor()).sum().mul(factor);
  };
  const at::Tensor input = randomFloats({4}, 1, 1);
  Model model =
      optimize(Callable{.function = scaled, .parameters = {{"weight", weight}}, .runsInEveryCall = true},
               {input}, options);

  for (const double value : {2.0, 3.0}) {
    factor = value;
    model.zeroGrad();
    torch::autograd::backward({model({input}).toTensor()});
    EXPECT_TRUE(near(model.gradient("weight"), input.mul(value)));
  }
}

TEST_P(OwnGradients, TheModelNamesWhatItsCodeHasWrittenToOnce) {
  const at::Tensor weight = randomFloats({4}, 1, 2), count = randomFloats({1}, 1, 3),
                   fixed = randomFloats({1}, 1, 4);
  const auto counting = [&](const Inputs &inputs) -> c10::IValue {
    return inputs[0].toTensor().mul(weight).add(count.add_(fixed));
  };
  options.infer = true;
  const at::Tensor example = randomFloats({2, 4}, 1, 1);
  Model model = optimize(Callable{.function = counting,
                                  .parameters = {{"weight", weight}},
                                  .buffers = {{"count", count}, {"fixed", fixed}}},
                         {example}, options);

  model({example});

  EXPECT_EQ(takeWrittenNames(model), std::vector<std::string>{"count"});
  EXPECT_TRUE(takeWrittenNames(model).empty());
}

TEST_P(OwnGradients, ADirectCallRunsOnTheRealWeightsUntilItsInputsAreTooLarge) {
  const at::Tensor weight = randomFloats({4}, 1, 2), expected = weight.clone();
  const auto scaled = [&](const Inputs &inputs) -> c10::IValue { return inputs[0].toTensor().mul(weight); };
  options.infer = true;
  const at::Tensor example = randomFloats({2, 4}, 1, 1);
  Model model =
      optimize(Callable{.function = scaled, .parameters = {{"weight", weight}}, .runsInEveryCall = true},
               {example}, options);
  model({example});
  DirectCaller caller(model, {example});

  const at::Tensor input = randomFloats({3, 4}, 1, 3).to(model.device());
  at::Tensor result;
  const auto work = [&] {
    result = scaled({input}).toTensor();
    EXPECT_TRUE(running::endDirectCall({}, {result}));
  };
  const bool isPlanned = model.report().pagedBecause.empty();
  ASSERT_EQ(caller.call(model, {input}, {}, work), isPlanned);
  if (!isPlanned)
    return;
  EXPECT_FALSE(caller.call(model, {input.new_empty({1 << 20, 4})}, {}, work));
  model({example});

  EXPECT_TRUE(near(result.cpu(), input.cpu().mul(expected)));
  EXPECT_EQ(model.report().directCalls, 1);
}

} // namespace
} // namespace memopt::test
