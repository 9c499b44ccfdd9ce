/// \file
/// Trains random models at random budgets and settings, and holds each against eager PyTorch.
///
/// MEMOPT_MODELS is the number of models, and MEMOPT_FIRST_SEED the seed of the first.

#include "memopt/memopt.h"
#include "tests/api/random_models/RandomProgram.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros_like.h>
#include <gtest/gtest.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <filesystem>

namespace memopt::testing {
namespace {

namespace jit = torch::jit;

constexpr int kUpdates = 4;
constexpr int kMostRows = 4, kLongest = 70;

enum class Frontend : uint8_t { Scripted, Traced, Callable };
enum class BatchLayout : uint8_t { Separate, OneTensor, Overlapping, Strided };

/// One random program as a module, with its batches.
class Subject {
public:
  Subject(uint64_t seed, c10::Device device)
      : seed(seed), dice(seed), frontend(static_cast<Frontend>(dice.below(3))),
        layout(dice.chance(60) ? BatchLayout::Separate : static_cast<BatchLayout>(dice.below(4))),
        program(randomProgram(dice, frontend == Frontend::Traced)),
        type(at::TensorOptions(device).dtype(program.isDouble ? at::kDouble : at::kFloat)) {
    at::manual_seed(seed);
    const int64_t n = program.width;
    for (int storage = 0; storage < program.storages; ++storage) {
      initial.push_back(at::randn({2 * n * n}, type) / std::sqrt(n));
      storages.push_back(initial.back().clone());
    }
    module.register_attribute("training", c10::BoolType::get(), true);
    for (const Member &member : program.members) {
      at::Tensor tensor =
          storages[member.storage].as_strided(member.sizes, member.strides, member.offset).variable_data();
      tensor.set_requires_grad(member.kind == Member::Kind::Trained);
      module.register_parameter(member.name, tensor, member.kind == Member::Kind::Buffer);
      tensors.emplace_back(member.name, tensor);
    }
    for (int batch = 0; batch < 4; ++batch)
      data.emplace_back(at::randn({2 * n, n}, type), at::randint(n, {n}, type.dtype(at::kLong)));
    sequences.push_back(at::randn({kMostRows, kLongest, n}, type));
    for (int batch = 0; batch < 24; ++batch)
      sequences.push_back(at::randn(
          {dice.chance(70) ? kMostRows : 1 + dice.below(kMostRows), 2 + dice.below(kLongest - 1), n}, type));
    const bool traced = frontend == Frontend::Traced;
    module.define((traced ? "def source" : "def forward") +
                  ("(self, x, y, ids, sequences):\n" + program.body));
    if (traced)
      trace();
  }

  /// A fresh copy each time, since the program may write to it. The first is the largest.
  Inputs batch(size_t index) const {
    Inputs inputs = matrices(index);
    inputs.emplace_back(sequences[index % sequences.size()]);
    return inputs;
  }

  Inputs matrices(size_t index) const {
    const auto &[numbers, ids] = data[index % data.size()];
    const at::Tensor both = numbers.clone();
    const int64_t n = program.width;
    if (layout == BatchLayout::Strided)
      return {both.slice(0, 0, 2 * n, 2).t(), both.slice(0, 1, 2 * n, 2), ids};
    const at::Tensor x = both.narrow(0, 0, n);
    if (layout == BatchLayout::OneTensor)
      return {x, x.variable_data(), ids};
    return {x, both.narrow(0, layout == BatchLayout::Overlapping ? 1 : n, n).variable_data(), ids};
  }

  void reset() {
    for (size_t index = 0; index < storages.size(); ++index)
      storages[index].copy_(initial[index]);
  }

  Model optimize(const Options &options, size_t example = 0) {
    if (frontend != Frontend::Callable)
      return memopt::optimize(module, batch(example), options);
    return memopt::optimize([this](const Inputs &inputs) { return call("forward", inputs); }, tensors,
                            batch(example), options);
  }

  /// Interprets a method as it is written.
  c10::IValue call(const std::string &method, Inputs stack) const {
    stack.insert(stack.begin(), module._ivalue());
    jit::InterpreterState(jit::Code(module.get_method(method).graph(), method)).run(stack);
    return stack.front();
  }

  const uint64_t seed;
  Dice dice;
  const Frontend frontend;
  const BatchLayout layout;
  const Program program;
  NamedTensors tensors;

private:
  void trace() {
    const auto run = [this](const jit::Stack &inputs) { return jit::Stack{call("source", inputs)}; };
    const auto unnamed = [](const at::Tensor &) { return std::string(); };
    const auto graph = jit::tracer::trace(batch(0), run, unnamed, false, false, &module).first->graph;
    module.type()->addMethod(module._ivalue()->compilation_unit()->create_function(
        c10::QualifiedName(module.type()->name().value(), "forward"), graph));
    reset();
  }

  at::TensorOptions type;
  jit::Module module{"__torch__.Random"};
  std::vector<at::Tensor> storages, initial, sequences;
  std::vector<std::pair<at::Tensor, at::Tensor>> data;
};

/// `torch.optim`, one parameter after the other.
class EagerOptimizer {
public:
  explicit EagerOptimizer(const Options &options) : options(options) {}

  /// Returns the norm of the gradients, and clears them.
  double step(const NamedTensors &tensors) {
    const at::NoGradGuard untracked;
    double squares = 0;
    for (const auto &[name, weight] : tensors)
      if (weight.grad().defined())
        squares += weight.grad().to(at::kDouble).square().sum().item<double>();
    const double norm = std::sqrt(squares);
    const double scale = options.clip > 0 ? std::min(1.0, options.clip / (norm + 1e-6)) : 1;
    for (const auto &[name, weight] : tensors)
      if (const at::Tensor gradient = std::exchange(weight.mutable_grad(), {}); gradient.defined())
        update(weight, gradient * scale, states[name]);
    return norm;
  }

private:
  struct State {
    at::Tensor first, second;
    int steps = 0;
  };

  void update(const at::Tensor &weight, at::Tensor gradient, State &state) const {
    const double rate = options.learningRate, decay = options.weightDecay.value_or(0);
    if (state.steps++ == 0)
      state = {at::zeros_like(weight), at::zeros_like(weight), 1};
    if (options.optimizer == Optimizer::AdamW)
      weight.mul_(1 - rate * decay);
    else
      gradient = gradient + weight * decay;
    if (options.optimizer == Optimizer::Sgd) {
      weight.sub_(state.first.mul_(options.momentum).add_(gradient), rate);
      return;
    }
    state.first.lerp_(gradient, 1 - options.beta1);
    state.second.lerp_(gradient.square(), 1 - options.beta2);
    const at::Tensor spread = (state.second / (1 - std::pow(options.beta2, state.steps))).sqrt();
    weight.sub_(state.first / (spread + options.epsilon), rate / (1 - std::pow(options.beta1, state.steps)));
  }

  const Options &options;
  std::map<std::string, State> states;
};

struct Training {
  std::vector<double> losses, norms;
  std::map<std::string, at::Tensor> state;
};

/// Every fourth model meets enough shapes for templates.
int batchCount(const Subject &subject, const Options &options) {
  return (subject.seed % 4 == 0 ? 18 / options.accumulate : kUpdates) * options.accumulate;
}

Training trainEagerly(Subject &subject, const Options &options) {
  Training training;
  EagerOptimizer optimizer(options);
  at::manual_seed(subject.seed);
  for (int batch = 0; batch < batchCount(subject, options); ++batch) {
    const at::Tensor loss = subject.call("forward", subject.batch(batch + 1)).toTensor();
    (loss / options.accumulate).backward();
    training.losses.push_back(loss.item<double>());
    if ((batch + 1) % options.accumulate == 0)
      training.norms.push_back(optimizer.step(subject.tensors));
  }
  for (const auto &[name, tensor] : subject.tensors)
    training.state[name] = tensor.detach().cpu().clone();
  subject.reset();
  return training;
}

Training train(Subject &subject, Model &model, const Options &options) {
  Training training;
  at::manual_seed(subject.seed);
  for (int batch = 0; batch < batchCount(subject, options); ++batch) {
    const Inputs inputs = subject.batch(batch + 1);
    const StepResult result =
        subject.seed % 8 == 4 ? model.step(inputs) : model.step(inputs, subject.batch(batch + 2));
    training.losses.push_back(result.loss);
    if (result.finished)
      training.norms.push_back(result.gradientNorm);
  }
  for (const auto &[name, tensor] : model.state())
    training.state[name] = tensor.detach();
  return training;
}

Options randomOptions(Dice &dice, Backend backend) {
  // The large epsilon keeps Adam from turning a gradient that is only rounding noise into a full step.
  return {.budget = mib(backend == Backend::Cuda ? 512 : 16),
          .device = backend,
          .amp = Amp::Off,
          .solver = dice.chance(75) ? Solver::Async : Solver::Sync,
          .recompute = dice.among<Recompute>({Recompute::Auto, Recompute::Always, Recompute::Never}),
          .mode = dice.chance(20) ? Mode::Paged : Mode::Auto,
          .optimizer = dice.among<Optimizer>({Optimizer::AdamW, Optimizer::Adam, Optimizer::Sgd}),
          .learningRate = 0.02,
          .epsilon = 1e-3,
          .momentum = dice.among<double>({0, 0.9}),
          .weightDecay = 0.3,
          .clip = dice.among<double>({0, 0, 0.05}),
          .accumulate = dice.among<int>({1, 1, 2, 3}),
          .notice = [](const std::string &) {}};
}

/// From the smallest budget that works to one that moves nothing, favouring tight ones.
int64_t randomBudget(Subject &subject, Options options) {
  options.planOnly = true;
  const Report report = subject.optimize(options).report();
  const double share = subject.dice.chance(25) ? 0 : std::pow(subject.dice.below(105) / 100.0, 2);
  return report.minBudgetBytes +
         std::llround(share * static_cast<double>(report.residentBytes - report.minBudgetBytes));
}

void expectSame(const Training &ours, const Training &eager, double tolerance) {
  for (size_t index = 0; index < eager.losses.size(); ++index)
    ASSERT_NEAR(ours.losses.at(index), eager.losses[index], tolerance * (1 + eager.losses[index]))
        << "batch " << index;
  for (size_t index = 0; index < eager.norms.size(); ++index)
    ASSERT_NEAR(ours.norms.at(index), eager.norms[index], tolerance * (1 + eager.norms[index]))
        << "update " << index;
  for (const auto &[name, value] : eager.state)
    ASSERT_LE((ours.state.at(name) - value).abs().max().item<double>(),
              tolerance * (1 + value.abs().max().item<double>()))
        << name;
}

void checkModel(uint64_t seed, Backend backend, int64_t &fromTemplates) {
  Subject subject(seed, backend == Backend::Cuda ? at::kCUDA : at::kCPU);
  SCOPED_TRACE("MEMOPT_FIRST_SEED=" + std::to_string(seed) + " MEMOPT_MODELS=1\n" + subject.program.body);
  try {
    Options options = randomOptions(subject.dice, backend);
    if (subject.program.writesStridedWeight)
      options.mode = Mode::Auto;
    const Training eager = trainEagerly(subject, options);
    options.budget = randomBudget(subject, options);
    const size_t example = subject.dice.chance(70) ? 0 : 1;
    Training ours;
    Report report;
    // At the very smallest budget, a smaller batch can need more: its kernels may take more workspace.
    for (int tries = 0; report.mode.empty(); ++tries) {
      try {
        Model model = subject.optimize(options, example);
        ours = train(subject, model, options);
        report = model.report();
      } catch (const BudgetError &error) {
        ASSERT_LT(tries, 3) << error.what();
        ASSERT_GT(error.minimumBytes, options.budget);
        options.budget = error.minimumBytes;
      }
    }
    SCOPED_TRACE(report.mode + " " + report.pagedBecause);
    expectSame(ours, eager, subject.program.isDouble ? 1e-8 : 2e-4);
    EXPECT_LE(report.peakBytes, options.budget);
    fromTemplates += report.plansFromTemplates;
    // The compiler may remove a statement that depends on values, so only the other two cases are certain.
    if (options.mode == Mode::Paged || !subject.program.dependsOnValues) {
      EXPECT_EQ(report.mode, options.mode == Mode::Paged ? "paged" : "planned");
    }
  } catch (const std::exception &error) {
    ADD_FAILURE() << std::string(error.what()).substr(0, 1000);
  }
}

uint64_t setting(const char *name, uint64_t otherwise) {
  const char *text = std::getenv(name);
  return text ? std::stoull(text) : otherwise;
}

void checkModels(Backend backend) {
  // A calibration made while other tests run must not end up in the user's cache.
  std::string cache = ::testing::TempDir() + "memopt-random-XXXXXX";
  ASSERT_NE(::mkdtemp(cache.data()), nullptr);
  ::setenv("XDG_CACHE_HOME", cache.c_str(), 1);
  ::setenv("MEMOPT_STRESS", "1", 1);
  at::set_num_threads(1);
  const jit::GraphOptimizerEnabledGuard asWritten(false);
  const uint64_t first = setting("MEMOPT_FIRST_SEED", 0), count = setting("MEMOPT_MODELS", 100);
  int64_t fromTemplates = 0;
  for (uint64_t seed = first; seed < first + count; ++seed)
    checkModel(seed, backend, fromTemplates);
  EXPECT_GE(fromTemplates, count / 50);
  std::cout << fromTemplates << " plans came from templates\n";
  std::filesystem::remove_all(cache);
}

TEST(RandomModels, TrainAsEagerDoesOnTheCpu) { checkModels(Backend::Cpu); }

TEST(RandomModels, TrainAsEagerDoesOnCuda) {
  if (!at::hasCUDA())
    GTEST_SKIP() << "needs a CUDA device";
  checkModels(Backend::Cuda);
}

} // namespace
} // namespace memopt::testing
