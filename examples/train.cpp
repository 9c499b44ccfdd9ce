// Trains a saved module from C++, with a learning rate that warms up and then decays.
//
// Usage: train_example MODEL.pt BATCHES.pt BUDGET_MIB STEPS TRAINED.pt

#include <memopt/memopt.h>

#include <cmath>
#include <iostream>
#include <numbers>

namespace {

double learningRateAt(int step, int steps) {
  constexpr double kPeak = 1e-3;
  int warmUp = steps / 10 + 1;
  if (step < warmUp)
    return kPeak * (step + 1) / warmUp;
  return kPeak * (1 + std::cos(std::numbers::pi * (step - warmUp) / (steps - warmUp))) / 2;
}

} // namespace

int main(int argc, char **argv) try {
  int steps = argc == 6 ? std::atoi(argv[4]) : 0;
  if (steps <= 0) {
    std::cerr << "usage: train_example MODEL.pt BATCHES.pt BUDGET_MIB STEPS TRAINED.pt\n";
    return 2;
  }

  // Unlike torch::jit::load, this maps the weights, so the host never holds them twice.
  torch::jit::Module module = memopt::loadModel(argv[1]).module;
  std::vector<memopt::Inputs> batches = memopt::loadBatches(argv[2], module);

  memopt::Model model =
      memopt::optimize(module, batches.front(), {.budget = memopt::mib(std::atof(argv[3])), .clip = 1.0});
  for (int step = 0; step < steps; ++step) {
    model.setLearningRate(learningRateAt(step, steps));
    std::cout << "step " << step + 1 << ": loss " << model.step(batches[step % batches.size()]).loss << '\n';
  }

  memopt::Report report = model.report();
  std::cout << "used " << report.peakBytes << " bytes in place of " << report.residentBytes << '\n';
  memopt::saveModel(std::move(model).staticModule(), argv[5]);
  return 0;
} catch (const memopt::BudgetError &error) {
  std::cerr << "error: this model needs at least " << error.minimumBytes / memopt::mib(1) + 1 << " MiB\n";
  return 3;
} catch (const memopt::Error &error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
