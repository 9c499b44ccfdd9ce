/// \file
/// What only the C++ interface can do with checkpoints: save mid-update, or go on after a refusal.

#include "tests/api/Harness.h"

namespace memopt::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Checkpoints : public OnTarget {
protected:
  void TearDown() override { std::filesystem::remove_all(folder); }

  std::string folder = testing::TempDir() + "memopt-api-checkpoint-" + std::to_string(::getpid());
};
INSTANTIATE_TEST_SUITE_P(On, Checkpoints, testing::ValuesIn(kPlannedAndPaged),
                         testing::PrintToStringParamName());

TEST_P(Checkpoints, AModelGoesBackToOneButNotFromTheMiddleOfAnUpdate) {
  options.accumulate = 2;
  Model model = optimize(net.script(), Net::batch(0), options);
  const auto update = [&] {
    model.step(Net::batch(2));
    model.step(Net::batch(3));
  };
  const auto refusal = ThrowsMessage<Error>(HasSubstr("in the middle of an accumulated step"));
  model.step(Net::batch(0));
  EXPECT_THAT([&] { model.saveCheckpoint(folder); }, refusal);
  EXPECT_THAT([&] { model.loadCheckpoint(folder); }, refusal);
  EXPECT_FALSE(hasCheckpoint(folder));
  model.step(Net::batch(1));
  model.saveCheckpoint(folder);
  update();
  const NamedTensors expected = model.state();
  update();

  model.loadCheckpoint(folder);

  EXPECT_EQ(model.position().steps, 1);
  EXPECT_EQ(model.position().batches, 2);
  update();
  EXPECT_TRUE(near(model.state(), expected, 0));
}

TEST_P(Checkpoints, KeepACountOfUpdatesThatTheCallerHasSet) {
  Model model = optimize(net.script(), Net::batch(0), options);
  model.setSteps(7);
  model.step(Net::batch(0));
  model.saveCheckpoint(folder);
  EXPECT_THAT([&] { model.setSteps(-1); }, ThrowsMessage<Error>(HasSubstr("0 or more")));

  Model other = optimize(net.script(), Net::batch(0), options);
  other.loadCheckpoint(folder);

  EXPECT_EQ(other.position().steps, 8);
}

TEST_P(Checkpoints, AreSavedBesideGradientsThatHaveMovedToTheHost) {
  Model model = optimize(net.script(), Net::batch(0), options);
  model(Net::batch(0)).toTensor().sum().backward();
  const at::Tensor gradient = model.gradient("table");
  EXPECT_THAT([&] { model.saveCheckpoint(folder); }, ThrowsMessage<Error>(HasSubstr("clear the gradients")));

  model.moveGradientsToHost();
  model.saveCheckpoint(folder);

  EXPECT_TRUE(hasCheckpoint(folder));
  EXPECT_TRUE(model.gradient("table").equal(gradient));
}

TEST_P(Checkpoints, KeepMomentumThatTheOptionsDoNotAskFor) {
  options.optimizer = Optimizer::Sgd;
  const std::vector<std::string> names{"table", "layer0.weight"};
  const Hyperparameters withMomentum{.learningRate = 0.1, .beta1 = 0.9};
  Model model = optimizeNet(), resumed = optimizeNet();
  model.setHyperparameters(names, withMomentum);
  model.step(Net::batch(0));
  model.saveCheckpoint(folder);
  model.step(Net::batch(1));

  resumed.loadCheckpoint(folder);
  resumed.setHyperparameters(names, withMomentum);
  resumed.step(Net::batch(1));

  EXPECT_TRUE(near(resumed.state(), model.state()));
}

TEST_P(Checkpoints, GiveBackTheRunsSettingsIfAsked) {
  Model resumed = optimizeNet();
  options.groups = {{.pattern = "bias", .weightDecay = 0.5, .learningRateFactor = 3}};
  options.clip = 0.01;
  options.beta1 = 0.5;
  Model model = optimizeNet();
  model.setLearningRate(0.02);
  model.step(Net::batch(0));
  model.saveCheckpoint(folder, "my schedule");

  resumed.loadCheckpoint(folder, Restore::StateAndSettings);

  EXPECT_EQ(checkpointSettings(folder).extra, "my schedule");
  EXPECT_EQ(checkpointSettings(folder).parameters.at("layer0.bias").weightDecay, 0.5);
  for (Model *each : {&model, &resumed}) {
    each->step(Net::batch(1));
    each->setLearningRate(0.01);
    each->step(Net::batch(2));
  }
  EXPECT_TRUE(near(resumed.state(), model.state()));
}

TEST_P(Checkpoints, KeepAnAttachmentUntilTheNextSave) {
  const std::string bytes("a\0\xff", 3);
  Model model = optimizeNet();

  model.saveCheckpoint(folder, "", bytes);
  model.loadCheckpoint(folder);
  EXPECT_EQ(checkpointAttachment(folder), bytes);

  model.saveCheckpoint(folder);
  EXPECT_EQ(checkpointAttachment(folder), "");
}

TEST_P(Checkpoints, OneOfAnotherModelChangesNothing) {
  optimize(Net(/*layers=*/5, /*width=*/64, /*seed=*/9).script(), Net::batch(0), options)
      .saveCheckpoint(folder);
  Model model = optimize(net.script(), Net::batch(0), options);

  EXPECT_THAT([&] { model.loadCheckpoint(folder); }, ThrowsMessage<Error>(HasSubstr("it has layer4.bias")));

  EXPECT_TRUE(near(model.state(), net.tensors, 0));
}

} // namespace
} // namespace memopt::test
