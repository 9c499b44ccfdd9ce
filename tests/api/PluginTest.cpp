#include "memopt/memopt.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <torch/csrc/jit/serialization/import.h>

#include <filesystem>

#include <unistd.h>

namespace memopt {
namespace {

TEST(Plugin, LoadsWithLibTorchAloneAndCanBePlannedAgain) {
  torch::jit::Module plain("Net");
  for (const char *name : {"a", "b", "c"})
    plain.register_parameter(name, at::randn({64, 64}).requires_grad_(), /*is_buffer=*/false);
  plain.define("def forward(self, x):\n  return x.mm(self.a).tanh().mm(self.b).tanh().mm(self.c).mean()\n");
  const Inputs inputs{at::randn({2, 64})};
  const at::Tensor expected = plain.forward(inputs).toTensor();
  const std::string path = ::testing::TempDir() + "plugin" + std::to_string(::getpid()) + ".pt";
  const Options options{.budget = kib(32), .device = Backend::Cpu, .infer = true};
  const std::string plan = optimize(plain, inputs, options).storedPlan();
  saveModel(plain, path, plan);

  torch::jit::Module loaded = torch::jit::load(path);
  const ModelFile file = loadModel(path);
  std::filesystem::remove(path);

  EXPECT_TRUE(at::allclose(loaded.forward(inputs).toTensor(), expected, 1e-4, 1e-6));
  const c10::IValue report = torch::jit::Object(loaded.attr("memopt").toObject()).run_method("report");
  EXPECT_GT(report.toGenericDict().at("peak_bytes").toInt(), 0);
  EXPECT_LE(report.toGenericDict().at("peak_bytes").toInt(), kib(32));
  EXPECT_EQ(file.plan, plan);
  EXPECT_FALSE(file.module.hasattr("memopt"));
  Model trained = optimize(loaded, inputs, {.budget = mib(1), .device = Backend::Cpu});
  EXPECT_NEAR(trained.step(inputs).loss, expected.item<double>(), 1e-5);
}

} // namespace
} // namespace memopt
