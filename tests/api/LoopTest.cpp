/// \file
/// A loop that computes the loss itself follows eager PyTorch, whatever it does between its calls.

#include "tests/api/Harness.h"

#include <ATen/Context.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <random>

namespace memopt::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Results = std::vector<at::Tensor>;
using Body = std::function<Results(const NamedTensors &, const Inputs &)>;

/// One side of a comparison: mem-opt or eager PyTorch.
struct Trainer {
  virtual ~Trainer() = default;
  virtual Results operator()(const Inputs &inputs) = 0;
  virtual double update() = 0; ///< Returns the norm.
  virtual void zeroGrad() = 0;
  virtual void setClip(double clip) = 0;
  virtual void tune(const std::string &name, const Hyperparameters &values) = 0;
  virtual void updateOnly(const std::vector<std::string> &names) = 0;
  virtual NamedTensors state() = 0;

  void see(const at::Tensor &value) { seen.push_back(value.detach().to(at::kFloat).cpu().clone()); }
  void backward(const at::Tensor &loss) {
    see(loss);
    torch::autograd::backward({loss});
  }
  void finish() {
    see(at::scalar_tensor(update()));
    zeroGrad();
  }
  void evaluate(const Inputs &inputs) {
    const c10::NoGradGuard untracked;
    see((*this)(inputs).front());
  }

  std::vector<at::Tensor> seen;
};

class Reference final : public Trainer {
public:
  Reference(const NamedTensors &given, const Options &options, Body body)
      : device(options.device == Backend::Cuda ? c10::kCUDA : c10::kCPU), tensors(copyOf(given, device)),
        body(std::move(body)), clip(options.clip) {
    for (const auto &[name, tensor] : tensors)
      if (tensor.requires_grad() && name != "head")
        parameters[name] = {tensor,
                            at::zeros_like(tensor),
                            at::zeros_like(tensor),
                            {.learningRate = options.learningRate, .epsilon = options.epsilon}};
  }

  Results operator()(const Inputs &inputs) override {
    Inputs moved;
    for (const c10::IValue &input : inputs)
      moved.emplace_back(input.isTensor() ? input.toTensor().to(device) : input);
    return body(tensors, moved);
  }

  double update() override {
    const c10::NoGradGuard untracked;
    double squares = 0;
    for (const auto &[name, each] : parameters)
      if (each.weight.grad().defined())
        squares += each.weight.grad().to(at::kDouble).square().sum().item<double>();
    const double norm = std::sqrt(squares), scale = clip > 0 ? std::min(1.0, clip / (norm + 1e-6)) : 1;
    for (auto &[name, each] : parameters) {
      if (!each.weight.grad().defined())
        continue;
      const Hyperparameters &rule = each.rule;
      const at::Tensor gradient = each.weight.grad().mul(scale);
      each.first.lerp_(gradient, 1 - rule.beta1);
      each.second.lerp_(gradient.square(), 1 - rule.beta2);
      const at::Tensor spread = each.second.div(1 - std::pow(rule.beta2, ++each.steps)).sqrt();
      each.weight.mul_(1 - rule.learningRate * rule.weightDecay)
          .addcdiv_(each.first, spread.add(rule.epsilon),
                    -rule.learningRate / (1 - std::pow(rule.beta1, each.steps)));
    }
    return norm;
  }

  void zeroGrad() override {
    for (auto &[name, each] : parameters)
      each.weight.mutable_grad().reset();
  }
  void setClip(double value) override { clip = value; }
  void tune(const std::string &name, const Hyperparameters &values) override {
    parameters.at(name).rule = values;
  }
  void updateOnly(const std::vector<std::string> &names) override {
    std::erase_if(parameters, [&](const auto &entry) { return std::ranges::count(names, entry.first) == 0; });
  }
  NamedTensors state() override { return tensors; }

  struct Parameter {
    at::Tensor weight, first, second;
    Hyperparameters rule;
    int steps = 0;
  };
  std::map<std::string, Parameter> parameters;

private:
  c10::Device device;
  NamedTensors tensors;
  Body body;
  double clip;
};

class Subject final : public Trainer {
public:
  Subject(const NamedTensors &given, const Options &options, const Body &body, const Inputs &example)
      : tensors(copyOf(given)),
        model(optimize([this, body](const Inputs &inputs) { return c10::IValue(body(tensors, inputs)); },
                       tensors, example, options)) {}

  Results operator()(const Inputs &inputs) override { return model(inputs).toTensorVector(); }
  double update() override { return model.update().gradientNorm; }
  void zeroGrad() override { model.zeroGrad(); }
  void setClip(double clip) override { model.setClip(clip); }
  void tune(const std::string &name, const Hyperparameters &values) override {
    model.setHyperparameters({name}, values);
  }
  void updateOnly(const std::vector<std::string> &names) override { model.updateOnly(names); }
  NamedTensors state() override { return model.state(); }

  NamedTensors tensors;
  Model model;
};

/// The loss and the logits of `Net`, with dropout, and with a buffer that both changes and matters.
Results lossAndLogits(const NamedTensors &tensors, const Inputs &inputs) {
  const at::Tensor plain = Net::logits(tensors, inputs);
  const at::Tensor logits = at::dropout(plain, 0.25, true).mul(tensors[2].second.mul(0.01).add(1));
  return {at::cross_entropy_loss(logits, inputs[1].toTensor()), logits};
}

Results logitsAlone(const NamedTensors &tensors, const Inputs &inputs) {
  return {Net::logits(tensors, inputs)};
}

at::Tensor criterion(const at::Tensor &logits, const Inputs &batch) {
  return at::cross_entropy_loss(logits, batch[1].toTensor().to(logits.device()));
}

class Loop : public OnTarget {
protected:
  Loop() {
    options.ownLoop = true;
    options.clip = 0.5;
  }

  /// Runs `script` on both sides, from the same seed, and compares all that it saw and the state.
  void compare(const std::function<void(Trainer &)> &script, const Body &body = lossAndLogits,
               const Inputs &example = Net::batch(0), double tolerance = kTolerance) {
    subject.reset();
    subject.emplace(net.tensors, options, body, example);
    reference.emplace(net.tensors, options, body);
    for (Trainer *trainer : std::initializer_list<Trainer *>{&*subject, &*reference}) {
      at::manual_seed(7);
      script(*trainer);
    }
    ASSERT_EQ(subject->seen.size(), reference->seen.size());
    for (size_t index = 0; index < subject->seen.size(); ++index)
      ASSERT_TRUE(near(subject->seen[index], reference->seen[index], tolerance)) << "in value " << index;
    EXPECT_TRUE(near(subject->state(), reference->state(), tolerance));
    EXPECT_LE(subject->model.report().peakBytes, *options.budget);
  }

  std::optional<Subject> subject;
  std::optional<Reference> reference;
};
INSTANTIATE_TEST_SUITE_P(On, Loop, testing::ValuesIn(kPlannedAndPaged), testing::PrintToStringParamName());

TEST_P(Loop, FollowsEagerWithALossComputedOutside) {
  for (double share : {0.1, 0.6, 2.0}) {
    tighten(share);
    compare(
        [](Trainer &model) {
          for (int step = 0; step < 4; ++step) {
            const Inputs batch = Net::batch(step);
            const at::Tensor loss = criterion(model(batch).front(), batch);
            model.zeroGrad();
            model.backward(loss);
            model.see(at::scalar_tensor(model.update()));
          }
        },
        logitsAlone);
    EXPECT_EQ(subject->model.position().steps, 4);
  }
}

TEST_P(Loop, RunsEachPassOnceAndCapturesNothingAgain) {
  tighten();
  int calls = 0;
  const Body counted = [&](const NamedTensors &tensors, const Inputs &inputs) {
    ++calls;
    return lossAndLogits(tensors, inputs);
  };
  Subject model(net.tensors, options, counted, Net::batch(0));
  const int before = calls;
  for (int step = 0; step < 3; ++step) {
    model.backward(model(Net::batch(step)).front());
    model.finish();
  }
  EXPECT_EQ(calls - before, options.mode == Mode::Paged ? 3 : 0);
  EXPECT_EQ(named(model.state(), "calls").item<float>(), 3);
}

TEST_P(Loop, SumsAnyNumberOfBatches) {
  for (double share : {0.2, 2.0}) {
    tighten(share);
    compare([](Trainer &model) {
      int seed = 0;
      for (int batches : {1, 3, 3, 2, 1, 4}) {
        for (int batch = 0; batch < batches; ++batch)
          model.backward(model(Net::batch(++seed, batch == 2 ? 8 : 16)).front().div(batches));
        model.finish();
      }
    });
    EXPECT_EQ(subject->model.position().batches, 14);
  }
}

TEST_P(Loop, EvaluatesAtEveryPoint) {
  for (double share : {0.2, 0.7}) {
    tighten(share);
    compare([](Trainer &model) {
      for (int batches : {1, 1, 2}) {
        for (int batch = 0; batch < batches; ++batch) {
          model.evaluate(Net::batch(10));
          const at::Tensor loss = model(Net::batch(batch)).front();
          model.evaluate(Net::batch(11));
          model.backward(loss);
          model.evaluate(Net::batch(12));
        }
        model.finish();
      }
    });
  }
}

TEST_P(Loop, GivesGradientsToWhicheverResultsTheLossUses) {
  tighten();
  compare([](Trainer &model) {
    for (int uses : {2, 2, 3, 1, 2}) {
      const Results results = model(Net::batch(uses));
      const at::Tensor spread = results[1].square().mean();
      model.backward(uses == 1 ? results[0] : uses == 2 ? spread : spread.add(results[0]));
      model.finish();
    }
  });
}

TEST_P(Loop, TakesAnyOrderOfCalls) {
  for (unsigned seed = 0; seed < 3; ++seed) {
    tighten(0.1 + 0.35 * seed);
    compare([seed](Trainer &model) {
      std::minstd_rand random(seed + 1);
      std::vector<Results> open;
      for (int turn = 0; turn < 40; ++turn) {
        const auto action = random() % 12;
        if (action < 4) {
          open.push_back(model(Net::batch(turn)));
        } else if (action < 8 && !open.empty()) {
          std::swap(open[random() % open.size()], open.back());
          model.backward(action == 4 ? open.back()[1].mean() : open.back()[0]);
          open.pop_back();
        } else if (action == 8) {
          model.evaluate(Net::batch(turn));
        } else if (action == 9) {
          model.zeroGrad();
        } else if (action == 10) {
          model.finish();
          open.clear();
        } else {
          model.see(named(model.state(), "table"));
        }
      }
      model.finish();
    });
  }
}

TEST_P(Loop, TakesOneBackwardThroughTwoCallsWithRunningStatistics) {
  net.tensors.emplace_back("mean", at::zeros({Net::kWords}));
  net.tensors.emplace_back("variance", at::zeros({Net::kWords}).add(1));
  const Body normalised = [](const NamedTensors &tensors, const Inputs &inputs) -> Results {
    const at::Tensor logits = lossAndLogits({tensors.begin(), tensors.end() - 2}, inputs)[1];
    return {at::batch_norm(logits, {}, {}, named(tensors, "mean"), named(tensors, "variance"), true, 0.1,
                           1e-5, false)};
  };
  compare(
      [](Trainer &model) {
        for (int step = 0; step < 2; ++step) {
          const at::Tensor first = model(Net::batch(step)).front(),
                           second = model(Net::batch(step + 5)).front();
          model.backward(first.mul(second).mean());
          model.finish();
        }
      },
      normalised);
}

TEST_P(Loop, ReachesInputsThatRequireAGradient) {
  tighten();
  const Body layer = [](const NamedTensors &tensors, const Inputs &inputs) -> Results {
    const at::Tensor hidden = at::linear(inputs[0].toTensor(), tensors[3].second, tensors[4].second).tanh();
    return {hidden, hidden.t(), inputs[0].toTensor(), hidden.argmax()};
  };
  compare(
      [](Trainer &model) {
        for (int step = 0; step < 2; ++step) {
          const at::Tensor source = randomFloats({8, 64}, step).requires_grad_();
          const Results results = model({source.mul(2)});
          EXPECT_FALSE(results[3].requires_grad());
          model.backward(results[0].sum().add(results[1].square().mean()).add(results[2].mean()));
          model.see(source.grad());
          model.finish();
        }
      },
      layer, {randomFloats({8, 64}, 0)}, 1e-3);
}

TEST_P(Loop, TakesSettingsThatAreMadeJustBeforeTheUpdate) {
  for (double share : {0.2, 2.0}) {
    tighten(share);
    compare([](Trainer &model) {
      model.updateOnly({"table", "layer1.weight", "layer3.bias"});
      for (int step = 0; step < 4; ++step) {
        model.backward(model(Net::batch(step)).front());
        model.setClip(0.1 * step);
        model.tune("table", {0.01 * (step + 1), 0.8 - 0.1 * step, 0.9, 1e-3, 0.1 * step});
        model.finish();
      }
    });
  }
}

TEST_P(Loop, AccumulatesBatchesThatReachDifferentParameters) {
  options.mode = options.mode == Mode::Planned ? Mode::Auto : options.mode;
  options.notice = [](const std::string &) {};
  options.ownLoop = false;
  const Body twoHeads = [](const NamedTensors &tensors, const Inputs &inputs) -> Results {
    return {lossAndLogits(tensors, inputs)[0], tensors[3].second.square().mean()};
  };
  compare(
      [](Trainer &model) {
        for (int step = 0; step < 2; ++step) {
          model.backward(model(Net::batch(0))[1]);
          model.backward(model(Net::batch(1))[0]);
          model.finish();
        }
      },
      twoHeads);
}

TEST_P(Loop, MatchesStepUnderMixedPrecision) {
  options.lossScale = 1024;
  options.optimizer = Optimizer::Sgd;
  options.learningRate = 0.5;
  for (Amp amp : {Amp::Bf16, Amp::Fp16}) {
    options.amp = amp;
    options.accumulate = 1;
    options.ownLoop = true;
    tighten(0.5);
    Model looped = optimizeNet();
    options.accumulate = 2;
    options.ownLoop = false;
    Model stepped = optimizeNet();
    for (int batch = 0; batch < 4; ++batch) {
      torch::autograd::backward({looped(Net::batch(batch)).toTensor().div(2)});
      const StepResult expected = stepped.step(Net::batch(batch));
      if (!expected.finished)
        continue;
      const StepResult actual = looped.update();
      looped.zeroGrad();
      EXPECT_NEAR(actual.gradientNorm, expected.gradientNorm, 1e-5);
      EXPECT_EQ(actual.lossScale, expected.lossScale);
    }
    EXPECT_TRUE(near(looped.state(), stepped.state()));
  }
}

TEST_P(Loop, SwitchesAScriptedModulesModeAndKeepsWhatADroppedCallAssigned) {
  torch::jit::Module module("__torch__.Gate");
  module.register_attribute("training", c10::BoolType::get(), true);
  module.register_attribute("count", c10::IntType::get(), 0);
  module.register_parameter("weight", at::zeros({2}).add(1).requires_grad_(), false);
  module.register_buffer("level", at::zeros({2}).add(1));
  // Paged mode replaces a buffer in place, so there backward must not need the old one.
  const std::string level = options.mode == Mode::Paged ? "self.level.clone()" : "self.level";
  module.define("def forward(self, x):\n"
                "  y = x * self.weight * " +
                level +
                "\n"
                "  if self.training:\n"
                "    self.count += 1\n"
                "    self.level = self.level * 2\n"
                "    y = y * self.count\n"
                "  return y.sum(), y\n");
  const Inputs ones{at::zeros({2}).add(1)};
  Model model = optimize(module, ones, options);
  const auto call = [&] { return model(ones).toTupleRef().elements()[1].toTensor(); };

  EXPECT_EQ(call()[0].item<float>(), 1);
  const at::Tensor second = call();
  EXPECT_EQ(second[0].item<float>(), 2 * 2);
  model.train(false);
  torch::autograd::backward({second[0]});
  EXPECT_EQ(call()[0].item<float>(), 4);
  model.train();
  EXPECT_EQ(call()[0].item<float>(), 4 * 3);
  EXPECT_NEAR(model.update().gradientNorm, 2 * 2, kTolerance);
}

TEST_P(Loop, GoesOnFromNamedWeightsAndOptimizerState) {
  tighten();
  const auto train = [](Trainer &model) {
    for (int step = 0; step < 2; ++step) {
      model.backward(criterion(model(Net::batch(step)).front(), Net::batch(step)));
      model.finish();
    }
  };
  compare(train, logitsAlone);
  EXPECT_EQ(subject->model.updatedNames().size(), reference->parameters.size());
  const NamedTensors moments = subject->model.optimizerState();
  EXPECT_EQ(moments.size(), 3 * reference->parameters.size());
  EXPECT_EQ(named(moments, "table.step").item<int64_t>(), 2);
  EXPECT_TRUE(near(named(moments, "layer2.weight.exp_avg"), reference->parameters.at("layer2.weight").first));

  Subject other(Net(4, 64, 99).tensors, options, logitsAlone, Net::batch(0));
  EXPECT_TRUE(other.model.optimizerState().empty());
  EXPECT_TRUE(other.model.updatedNames().empty());
  other.model.loadState(subject->state());
  other.model.loadOptimizerState(moments);
  EXPECT_THAT(
      [&] {
        other.model.loadState({{"calls", at::zeros({1})}, {"table", at::zeros({3})}});
      },
      ThrowsMessage<Error>(HasSubstr("table has the shape [32, 64]")));
  EXPECT_THAT(
      [&] {
        other.model.loadOptimizerState({{"nothing.step", at::zeros({})}});
      },
      ThrowsMessage<Error>(HasSubstr("no parameter or buffer named 'nothing'")));
  train(other);
  train(*reference);
  EXPECT_TRUE(near(other.state(), reference->state()));
}

TEST_P(Loop, RefusesMisuseAndGoesOn) {
  Model model = optimizeNet();
  Eager eager(net.tensors, options);
  const auto call = [&] { return model(Net::batch(0)).toTensor(); };
  const auto refuses = [](const std::function<void()> &misuse, const char *words) {
    EXPECT_THAT(misuse, ThrowsMessage<Error>(HasSubstr(words)));
  };

  EXPECT_FALSE(model.update().finished);
  const at::Tensor older = call(), loss = call();
  refuses([&] { torch::autograd::backward({loss}, {}, true, /*create_graph=*/true); }, "create_graph");
  torch::autograd::backward({loss}, {}, /*retain_graph=*/true);
  refuses([&] { torch::autograd::backward({loss}); }, "already run");
  refuses([&] { model.step(Net::batch(0)); }, "update or zeroGrad first");
  refuses([&] { model.setHyperparameters({"table"}, {.beta1 = 1}); }, "each beta");
  EXPECT_NEAR(model.update().gradientNorm, eager.step(Net::batch(0)).gradientNorm, kTolerance);
  refuses([&] { model.update(); }, "zero_grad");
  torch::autograd::backward({call()});
  refuses([&] { model.update(); }, "zero_grad");
  refuses([&] { model.gradient("table"); }, "zero_grad");
  model.zeroGrad();
  refuses([&] { torch::autograd::backward({older}); }, "weights have changed");
  EXPECT_TRUE(stepAlike(model, eager, Net::batch(1)));

  const at::Tensor orphan = call();
  std::move(model).staticModule();
  refuses([&] { torch::autograd::backward({orphan}); }, "no longer exists");
}

TEST_P(Loop, FollowsTheCallersStream) {
  if (options.device != Backend::Cuda)
    GTEST_SKIP() << "only a GPU has streams";
  tighten(0.2, 1024);
  const c10::impl::VirtualGuardImpl streams(c10::kCUDA);
  const c10::StreamGuard onSide(streams.getStreamFromGlobalPool(streams.getDevice()));
  compare(
      [](Trainer &model) {
        const at::Tensor large = randomFloats({2048, 2048}, 0).to(c10::kCUDA);
        for (int step = 0; step < 4; ++step) {
          const Inputs batch = Net::batch(step, 1024);
          const at::Tensor logits = model(batch).front(), copy = logits.detach().clone();
          // Slow work holds the gradient up, which a backward pass on another stream would not wait for.
          const at::Tensor one = large.mm(large).mm(large).mean().mul(0).add(1);
          torch::autograd::backward({logits.square().mean().mul(one)});
          model.see(copy);
          model.finish();
        }
      },
      logitsAlone, Net::batch(0, 1024), 1e-3);
}

} // namespace
} // namespace memopt::test
