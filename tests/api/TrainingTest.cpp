/// \file
/// Whatever is done with a model, in whatever order, it follows eager PyTorch and keeps its budget.

#include "tests/api/Harness.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <fstream>
#include <future>

namespace memopt::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Training : public OnTarget {
protected:
  static void train(Model &model, Eager &eager, int steps, int64_t rows = 16) {
    for (int step = 0; step < steps; ++step)
      ASSERT_TRUE(stepAlike(model, eager, Net::batch(step, rows))) << "in step " << step;
  }
};
INSTANTIATE_TEST_SUITE_P(On, Training, testing::ValuesIn(kPlannedAndPaged),
                         testing::PrintToStringParamName());

TEST_P(Training, AScriptedModuleFollowsEagerAndIsLeftUnchanged) {
  tighten();
  const torch::jit::Module module = net.script();
  Eager eager(net.tensors, options);
  Model model = optimize(module, Net::batch(0), options);

  train(model, eager, 4);

  EXPECT_TRUE(near(model.state(), eager.state));
  EXPECT_TRUE(near(tensorsOf(module), Net().tensors, 0));
  const Report report = model.report();
  EXPECT_EQ(report.mode, options.mode == Mode::Paged ? "paged" : "planned");
  EXPECT_GT(report.peakBytes, 0);
  EXPECT_LE(report.peakBytes, *options.budget);
  EXPECT_GT(report.toHostBytes, 0);
}

TEST_P(Training, ACallableFollowsEagerAndItsTensorsAreLeftUnchanged) {
  tighten();
  Eager eager(net.tensors, options);
  const auto function = [this](const Inputs &inputs) { return Net::loss(net.tensors, inputs); };
  Model model = optimize(function, net.tensors, Net::batch(0), options);

  train(model, eager, 4);

  EXPECT_TRUE(near(model.state(), eager.state));
  EXPECT_TRUE(near(net.tensors, Net().tensors, 0));
  for (const auto &[name, tensor] : net.tensors)
    EXPECT_TRUE(tensor.is_cpu() && !tensor.grad().defined()) << name;
}

TEST_P(Training, TheModelKeepsItsOwnCopyOfTheWeights) {
  Eager eager(net.tensors, options);
  Model model = optimizeNet();

  for (const auto &[name, tensor] : net.tensors)
    tensor.detach().zero_();

  train(model, eager, 2);
}

TEST_P(Training, ALossCallableTakesTheLastInputs) {
  tighten();
  options.loss = [](const c10::IValue &logits, const Inputs &targets) {
    return at::cross_entropy_loss(logits.toTensor(), targets.at(0).toTensor());
  };
  const auto function = [this](const Inputs &inputs) {
    EXPECT_EQ(inputs.size(), 1);
    return Net::logits(net.tensors, inputs);
  };
  Eager eager(net.tensors, options);
  Model model = optimize(function, net.tensors, Net::batch(0), options);

  train(model, eager, 3);

  const Inputs batch = Net::batch(9);
  EXPECT_TRUE(near(model.forward(batch).toTensor(), eager.forward(batch)));
  EXPECT_TRUE(near(model.forward({batch[0]}).toTensor(), Net::logits(copyOf(eager.state), batch), 1e-3));
}

TEST_P(Training, EachUpdateUsesTheLearningRateOfItsOwnStep) {
  // A slow link and a slow host make it pay to put updates off until the next step.
  options.machineFile = scratchPath("machine.json");
  std::ofstream(options.machineFile) << R"({"version": 1, "name": "slow", "bytes_per_second": {
      "to_device": 1e9, "to_host": 1e9, "to_device_duplex": 1e9, "to_host_duplex": 1e9, "to_device_busy": 1e9,
      "to_host_busy": 1e9, "host_update": 1e9, "host_update_busy": 1e9, "device_update": 1e11},
      "copy_latency_seconds": 1e-6, "kernel_latency_seconds": 1e-6})";
  options.clip = 0.5;
  bool deferred = false;
  for (double share : {0.1, 0.3, 0.5, 1.0}) {
    tighten(share);
    Eager eager(net.tensors, options);
    Model model = optimizeNet();
    deferred =
        deferred || (options.mode == Mode::Planned && model.ir().find(" deferred") != std::string::npos);

    // CUDA graphs are recorded in the second step and replayed from then on.
    for (double rate : {1e-2, 0.0, 3e-2, 1e-4, 2e-2, 5e-3}) {
      model.setLearningRate(eager.options.learningRate = rate);
      ASSERT_TRUE(stepAlike(model, eager, Net::batch(1))) << share << ", " << rate;
    }
    model.setLearningRate(1); // Too late for the update that is still pending.
    EXPECT_TRUE(near(model.state(), eager.state)) << share;
  }
  EXPECT_EQ(deferred, options.mode == Mode::Planned);
}

TEST_P(Training, ForwardSeesEveryUpdateAndDisturbsNoAccumulation) {
  options.clip = 0.5;
  for (int accumulate : {1, 3}) {
    options.accumulate = accumulate;
    tighten();
    Eager eager(net.tensors, options);
    Model model = optimizeNet();

    for (int step = 0; step < 6; ++step) {
      ASSERT_TRUE(stepAlike(model, eager, Net::batch(step))) << accumulate << ", " << step;
      const Inputs batch = Net::batch(100 + step, step % 2 ? 16 : 5);
      ASSERT_TRUE(near(model.forward(batch).toTensor(), eager.forward(batch))) << accumulate << ", " << step;
    }
    EXPECT_TRUE(near(model.state(), eager.state));
  }
}

TEST_P(Training, ShapesMayChangeAndComeBackAfterTheirPlansAreDropped) {
  constexpr int64_t kShapes = 20, kMostRows = 3 * kShapes; // The cache holds 16 plans.
  options.accumulate = 2;
  options.clip = 0.5;
  net = Net(2);
  tighten(0.2, kMostRows);
  Eager eager(net.tensors, options);
  Model model = optimizeNet();

  for (int64_t step = 0; step < kShapes + 4; ++step)
    ASSERT_TRUE(stepAlike(model, eager, Net::batch(step, 3 * (1 + step % kShapes)))) << step;
  train(model, eager, 2);

  EXPECT_TRUE(near(model.state(), eager.state));
  EXPECT_LE(model.report().peakBytes, *options.budget);
}

TEST_P(Training, ALargerBatchThanTheExampleMayUseTheRestOfTheBudget) {
  Eager eager(net.tensors, options);
  Model model = optimizeNet();

  for (int64_t rows : {16, 2048, 16})
    train(model, eager, 2, rows);

  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Training, AStaticModuleIsAnIndependentCopyWithTheSameNamesAndTies) {
  options.clip = 0.5;
  tighten();
  Eager eager(net.tensors, options);
  Model model = optimizeNet();
  train(model, eager, 2);

  torch::jit::Module plain = model.staticModule();

  const NamedTensors tensors = tensorsOf(plain), snapshot = copyOf(tensors);
  EXPECT_TRUE(near(tensors, eager.state));
  EXPECT_TRUE(named(tensors, "table").is_same(named(tensors, "head")));
  for (const auto &[name, tensor] : tensors)
    EXPECT_TRUE(tensor.is_cpu() && tensor.requires_grad() == (name != "calls")) << name;
  train(model, eager, 2);
  EXPECT_TRUE(near(tensors, snapshot, 0));
  EXPECT_TRUE(near(plain.forward(Net::batch(7)).toTensor(), Net::loss(snapshot, Net::batch(7))));
  for (const auto &[name, tensor] : tensors)
    tensor.detach().zero_();
  train(model, eager, 2);
}

TEST_P(Training, TakingTheStaticModuleEndsTheModel) {
  options.clip = 0.5;
  tighten();
  Eager eager(net.tensors, options);
  Model model = optimizeNet();
  train(model, eager, 3);

  const auto take = [&] { return std::move(model).staticModule(); };

  EXPECT_TRUE(near(tensorsOf(take()), eager.state));
  EXPECT_THAT(take, ThrowsMessage<Error>(HasSubstr("ended")));
  EXPECT_THAT([&] { model.step(Net::batch(0)); }, ThrowsMessage<Error>(HasSubstr("ended")));
}

TEST_P(Training, AModelThatFitsMovesOnlyItsInputsAndResults) {
  Eager eager(net.tensors, options);
  Model model = optimizeNet();
  train(model, eager, 3);

  const Report report = model.report();

  EXPECT_LT(report.toDeviceBytes + report.toHostBytes, kib(4)); // One weight has 16 KiB.
  EXPECT_EQ(report.recomputedBytes, 0);
  EXPECT_EQ(report.stateStreamedBytes + report.stateOnHostBytes, 0);
}

TEST_P(Training, TheMinimumInABudgetErrorWorksAndOneByteLessDoesNot) {
  const auto minimumGiven = [this](int64_t budget) -> int64_t {
    options.budget = budget;
    try {
      optimizeNet();
    } catch (const BudgetError &error) {
      EXPECT_THAT(error.what(), HasSubstr("\nhint: "));
      return error.minimumBytes;
    }
    return -1;
  };
  const int64_t minimum = minimumGiven(1);
  ASSERT_GT(minimum, 1);
  EXPECT_EQ(minimumGiven(minimum - 1), minimum);

  options.budget = minimum;
  Eager eager(net.tensors, options);
  Model model = optimizeNet();
  train(model, eager, 3);
  EXPECT_LE(model.report().peakBytes, minimum);
}

TEST_P(Training, ABadBatchLeavesTheModelWhole) {
  options.clip = 0.5;
  tighten();
  Eager eager(net.tensors, options);
  Model model = optimizeNet();
  const Inputs good = Net::batch(0);
  std::vector<Inputs> batches{{},
                              {good[0]},
                              {good[0], "labels"},
                              {good[0], Net::batch(0, 5)[1]},
                              {good[0].toTensor().to(at::kFloat), good[1]}};
  // Paged mode runs a batch that is too large from host memory.
  if (options.mode == Mode::Planned)
    batches.push_back(Net::batch(0, 20'000));
  // On a GPU, an index out of range ends the CUDA context, as it does in eager PyTorch.
  if (options.device == Backend::Cpu) {
    batches.push_back({good[0].toTensor().add(Net::kWords), good[1]});
    batches.push_back({good[0], good[1].toTensor().add(Net::kWords)});
  }

  for (const Inputs &bad : batches) {
    train(model, eager, 1);
    EXPECT_THROW(model.step(bad), Error) << "batch " << &bad - batches.data();
  }

  train(model, eager, 2);
  // As in eager PyTorch, a forward pass that fails may already have changed a buffer.
  const NamedTensors state = model.state();
  named(eager.state, "calls").copy_(named(state, "calls"));
  EXPECT_TRUE(near(state, eager.state));
}

TEST_P(Training, AModelForInferenceRunsButTakesNoStep) {
  options.infer = true;
  tighten();
  Eager eager(net.tensors, options);
  Model model = optimizeNet();

  EXPECT_THAT([&] { model.step(Net::batch(0)); }, ThrowsMessage<Error>(HasSubstr("inference")));
  for (int run = 0; run < 3; ++run)
    EXPECT_TRUE(near(model.forward(Net::batch(run)).toTensor(), eager.forward(Net::batch(run))));
  EXPECT_TRUE(near(model.state(), eager.state, 0));
}

TEST_P(Training, TwoModelsTakeTurnsInOneProcess) {
  options.clip = 0.5;
  tighten();
  const Net other(3, 48, 50);
  Eager eager(net.tensors, options), otherEager(other.tensors, options);
  Model model = optimizeNet();
  {
    Model second = optimize(other.script(), Net::batch(0), options);
    for (int step = 0; step < 4; ++step) {
      ASSERT_TRUE(stepAlike(model, eager, Net::batch(step)));
      ASSERT_TRUE(stepAlike(second, otherEager, Net::batch(step)));
    }
  }
  train(model, eager, 2);
}

TEST_P(Training, AModelMayPassFromThreadToThread) {
  options.clip = 0.5;
  tighten();
  Eager eager(net.tensors, options);
  Model model = std::async(std::launch::async, [this] { return optimizeNet(); }).get();

  for (int64_t rows : {16, 7}) {
    std::async(std::launch::async, [&] { train(model, eager, 2, rows); }).get();
    train(model, eager, 1, rows);
  }

  EXPECT_TRUE(near(model.state(), eager.state));
}

TEST_P(Training, OtherTensorsOfTheProcessStayOutOfTheArena) {
  tighten();
  Eager eager(net.tensors, options);
  const auto filled = [&](int value) { return eager.state[0].second.new_full({256}, value); };
  std::vector<at::Tensor> kept;
  {
    Model model = optimizeNet();
    for (int step = 0; step < 4; ++step) {
      auto stepping = std::async(std::launch::async, [&] { train(model, eager, 1); });
      do
        kept.push_back(filled(static_cast<int>(kept.size())));
      while (stepping.wait_for(std::chrono::microseconds(200)) != std::future_status::ready);
    }
    train(model, eager, 1);
    kept.push_back(filled(static_cast<int>(kept.size())));
  }

  for (size_t index = 0; index < kept.size(); ++index)
    ASSERT_TRUE(kept[index].eq(static_cast<int64_t>(index)).all().item<bool>()) << index;
}

class OnGpu : public Training {};
INSTANTIATE_TEST_SUITE_P(On, OnGpu,
                         testing::Values(Target{Backend::Cuda, Mode::Planned},
                                         Target{Backend::Cuda, Mode::Paged}),
                         testing::PrintToStringParamName());

TEST_P(OnGpu, StepsTakeNoTensorFromPyTorchsAllocator) {
  net = Net(4, 512);
  options.amp = Amp::Bf16;
  tighten(0.2, 256);
  Model model = optimize(net.script(), Net::batch(0, 256), options);
  c10::DeviceAllocator *allocator = c10::getDeviceAllocator(c10::kCUDA);
  const auto requested = [&] { return allocator->getDeviceStats(0).requested_bytes[0]; };
  allocator->resetPeakStats(0);
  const int64_t before = requested().current;

  for (int step = 0; step < 3; ++step)
    model.step(Net::batch(step, 256));
  // Recording a CUDA graph gives the generator a seed and an offset on the device.
  EXPECT_LE(requested().peak - before, 64);

  const int64_t warm = requested().allocated;
  for (int step = 0; step < 10; ++step)
    model.step(Net::batch(step, 256));
  EXPECT_EQ(requested().allocated, warm);
}

} // namespace
} // namespace memopt::test
