/// \file
/// A small language model, eager PyTorch as its reference, and the backends and modes that tests run on.
#pragma once

#include <memopt/memopt.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>

#include <unistd.h>

#include <cmath>
#include <filesystem>

namespace memopt::test {

inline at::Tensor randomFloats(at::IntArrayRef sizes, uint64_t seed, double scale = 1) {
  return at::randn(sizes, at::detail::createCPUGenerator(seed)).mul_(scale);
}

inline at::Tensor named(const NamedTensors &tensors, const std::string &name) {
  for (const auto &[key, tensor] : tensors)
    if (key == name)
      return tensor;
  throw std::out_of_range("no tensor is named " + name);
}

/// Keeps ties and gradient flags.
inline NamedTensors copyOf(const NamedTensors &tensors, c10::Device device = c10::kCPU) {
  std::map<const void *, at::Tensor> copies;
  NamedTensors result;
  for (const auto &[name, tensor] : tensors) {
    at::Tensor copy = tensor.detach().clone().to(device).requires_grad_(tensor.requires_grad());
    result.emplace_back(name, copies.try_emplace(tensor.unsafeGetTensorImpl(), copy).first->second);
  }
  return result;
}

inline NamedTensors tensorsOf(const torch::jit::Module &module) {
  NamedTensors tensors;
  for (const auto &attribute : module.named_attributes())
    if (attribute.value.isTensor())
      tensors.emplace_back(attribute.name, attribute.value.toTensor());
  return tensors;
}

inline constexpr double kTolerance = 5e-5;

inline testing::AssertionResult near(const at::Tensor &actual, const at::Tensor &expected,
                                     double tolerance = kTolerance) {
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype())
    return testing::AssertionFailure() << "the shape or type differs: " << c10::str(actual.sizes());
  const auto gap = actual.detach().cpu().sub(expected.detach().cpu()).abs().max().item<double>();
  return gap <= tolerance ? testing::AssertionSuccess() : testing::AssertionFailure() << "off by " << gap;
}

inline testing::AssertionResult near(const NamedTensors &actual, const NamedTensors &expected,
                                     double tolerance = kTolerance) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << actual.size() << " tensors in place of " << expected.size();
  for (const auto &[name, tensor] : expected)
    if (testing::AssertionResult result = near(named(actual, name), tensor, tolerance); !result)
      return result << " in " << name;
  return testing::AssertionSuccess();
}

/// Predicts a label from a token. Its head is tied to its embedding, and a buffer counts its calls.
struct Net {
  static constexpr int64_t kWords = 32;

  explicit Net(int layers = 4, int64_t width = 64, uint64_t seed = 0) {
    const at::Tensor table = randomFloats({kWords, width}, seed, 0.3).requires_grad_();
    tensors = {{"table", table}, {"head", table}, {"calls", table.new_zeros({1})}};
    for (int layer = 0; layer < layers; ++layer) {
      const std::string name = "layer" + std::to_string(layer);
      tensors.emplace_back(name + ".weight", randomFloats({width, width}, ++seed, 0.15).requires_grad_());
      tensors.emplace_back(name + ".bias", randomFloats({width}, ++seed, 0.1).requires_grad_());
    }
  }

  static Inputs batch(uint64_t seed, int64_t rows = 16) {
    const at::Tensor words = at::randint(kWords, {2, rows}, at::detail::createCPUGenerator(seed), at::kLong);
    return {words[0].clone(), words[1].clone()};
  }

  static at::Tensor logits(const NamedTensors &tensors, const Inputs &inputs) {
    tensors[2].second.add_(1);
    at::Tensor hidden = at::embedding(tensors[0].second, inputs[0].toTensor());
    for (size_t index = 3; index < tensors.size(); index += 2)
      hidden = at::linear(hidden, tensors[index].second, tensors[index + 1].second).tanh();
    return at::linear(hidden, tensors[1].second);
  }

  static at::Tensor loss(const NamedTensors &tensors, const Inputs &inputs) {
    return at::cross_entropy_loss(logits(tensors, inputs), inputs[1].toTensor());
  }

  /// The same model in TorchScript, over the same tensors.
  torch::jit::Module script() const {
    const auto unit = std::make_shared<torch::jit::CompilationUnit>();
    const auto makeModule = [&](const char *type) {
      torch::jit::Module module(type, unit, /*shouldMangle=*/true);
      module.register_attribute("training", c10::BoolType::get(), true);
      return module;
    };
    torch::jit::Module root = makeModule("__torch__.Net");
    for (const auto &[name, tensor] : c10::ArrayRef(tensors).slice(0, 3))
      root.register_parameter(name, tensor, /*is_buffer=*/!tensor.requires_grad());
    std::string body = "  self.calls.add_(1)\n  x = torch.embedding(self.table, tokens)\n";
    for (size_t index = 3; index < tensors.size(); index += 2) {
      torch::jit::Module layer = makeModule("__torch__.Layer");
      layer.register_parameter("weight", tensors[index].second, false);
      layer.register_parameter("bias", tensors[index + 1].second, false);
      layer.define("def forward(self, x):\n  return torch.tanh(torch.linear(x, self.weight, self.bias))\n");
      const std::string name = "layer" + std::to_string(index / 2 - 1);
      root.register_module(name, layer);
      body += "  x = self." + name + ".forward(x)\n";
    }
    root.define("def forward(self, tokens, labels):\n" + body +
                "  return torch.cross_entropy_loss(torch.linear(x, self.head), labels)\n");
    return root;
  }

  NamedTensors tensors;
};

using Formula = std::function<at::Tensor(const NamedTensors &, const Inputs &)>;

/// Trains a copy of some tensors with autograd, and with AdamW or plain SGD written out in ATen.
class Eager {
public:
  Eager(const NamedTensors &tensors, const Options &options, Formula formula = Net::loss)
      : options(options), device(options.device == Backend::Cuda ? c10::kCUDA : c10::kCPU),
        state(copyOf(tensors, device)), formula(std::move(formula)) {
    for (const auto &[name, tensor] : state)
      if (tensor.requires_grad())
        moments.try_emplace(tensor.unsafeGetTensorImpl(), Moments{tensor, tensor.new_zeros(tensor.sizes()),
                                                                  tensor.new_zeros(tensor.sizes())});
  }

  at::Tensor forward(const Inputs &inputs) {
    Inputs moved;
    for (const c10::IValue &input : inputs)
      moved.emplace_back(input.toTensor().to(device));
    return formula(state, moved);
  }

  StepResult step(const Inputs &inputs) {
    const at::Tensor loss = forward(inputs);
    torch::autograd::backward({loss.div(options.accumulate)});
    StepResult result{.loss = loss.item<double>(), .finished = ++batches % options.accumulate == 0};
    if (result.finished)
      result.gradientNorm = update(batches / options.accumulate);
    return result;
  }

  Options options;
  c10::Device device;
  NamedTensors state;

private:
  struct Moments {
    at::Tensor weight, first, second;
  };

  double update(int step) {
    const c10::NoGradGuard untracked;
    double squares = 0;
    for (const auto &[key, each] : moments)
      squares += each.weight.grad().to(at::kDouble).square().sum().item<double>();
    const double norm = std::sqrt(squares), rate = options.learningRate;
    const double scale = options.clip > 0 ? std::min(1.0, options.clip / (norm + 1e-6)) : 1;
    for (const auto &[key, each] : moments) {
      const at::Tensor gradient = std::exchange(each.weight.mutable_grad(), {}).mul(scale);
      if (options.optimizer == Optimizer::Sgd) {
        each.weight.sub_(gradient, rate);
        continue;
      }
      each.first.lerp_(gradient, 1 - options.beta1);
      each.second.lerp_(gradient.square(), 1 - options.beta2);
      const at::Tensor spread = each.second.div(1 - std::pow(options.beta2, step)).sqrt();
      each.weight.mul_(1 - rate * options.weightDecay.value_or(0.01))
          .addcdiv_(each.first, spread.add(options.epsilon), -rate / (1 - std::pow(options.beta1, step)));
    }
    return norm;
  }

  Formula formula;
  std::map<const void *, Moments> moments;
  int batches = 0;
};

inline testing::AssertionResult stepAlike(Model &model, Eager &eager, const Inputs &batch) {
  const StepResult actual = model.step(batch), expected = eager.step(batch);
  const auto close = [](double a, double b) { return std::abs(a - b) <= kTolerance * (1 + std::abs(b)); };
  if (close(actual.loss, expected.loss) && close(actual.gradientNorm, expected.gradientNorm) &&
      actual.finished == expected.finished)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "loss " << actual.loss << " and norm " << actual.gradientNorm
                                     << ", but eager has " << expected.loss << " and "
                                     << expected.gradientNorm;
}

/// A larger epsilon than usual keeps Adam from magnifying the rounding of a gradient near zero.
inline Options baseOptions(Backend device, Mode mode) {
  return {.budget = mib(128),
          .device = device,
          .amp = Amp::Off,
          .mode = mode,
          .learningRate = 1e-2,
          .epsilon = 1e-4};
}

struct Target {
  Backend device;
  Mode mode;

  friend std::ostream &operator<<(std::ostream &out, const Target &target) {
    return out << (target.device == Backend::Cuda ? "Cuda" : "Cpu")
               << (target.mode == Mode::Paged ? "Paged" : "Planned");
  }
};

inline const std::vector<Target> kPlanned{{Backend::Cpu, Mode::Planned}, {Backend::Cuda, Mode::Planned}};
inline const std::vector<Target> kPlannedAndPaged{
    kPlanned[0], kPlanned[1], {Backend::Cpu, Mode::Paged}, {Backend::Cuda, Mode::Paged}};

/// A path in a folder that lasts as long as this process.
inline std::string scratchPath(const std::string &name) {
  static const struct Folder {
    Folder() { std::filesystem::create_directories(path); }
    ~Folder() { std::filesystem::remove_all(path); }
    std::filesystem::path path = testing::TempDir() + "memopt-api-" + std::to_string(::getpid());
  } folder;
  return folder.path / name;
}

class OnTarget : public testing::TestWithParam<Target> {
protected:
  void SetUp() override {
    ::setenv("MEMOPT_STRESS", "1", /*overwrite=*/1);
    // A calibration made under stress must not end up in the user's cache.
    ::setenv("XDG_CACHE_HOME", scratchPath("cache").c_str(), /*overwrite=*/1);
    try {
      totalMemory(options.device);
    } catch (const Error &error) {
      ASSERT_EQ(options.device, Backend::Cuda) << error.what();
      GTEST_SKIP() << "needs a GPU";
    }
  }

  /// Sets a budget that lies this far between the smallest that works and one that moves nothing.
  void tighten(double share = 0.2, int64_t rows = 16) {
    Options roomy = options;
    roomy.mode = Mode::Planned;
    roomy.planOnly = true;
    roomy.exact |= options.mode == Mode::Paged; // Which has no fusion or tiling to lower its smallest budget.
    roomy.budget = mib(128);
    const Report report = optimize(net.script(), Net::batch(0, rows), roomy).report();
    const auto range = static_cast<double>(report.residentBytes - report.minBudgetBytes);
    options.budget = report.minBudgetBytes + std::llround(share * range);
  }

  Model optimizeNet() const { return optimize(net.script(), Net::batch(0), options); }

  Options options = baseOptions(GetParam().device, GetParam().mode);
  Net net;
};

} // namespace memopt::test
