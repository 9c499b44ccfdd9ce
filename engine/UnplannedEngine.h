/// \file
/// Stands in for an engine until the first call of a model that was given no example.
#pragma once

#include "engine/Engine.h"
#include "support/Failure.h"

namespace memopt::engine {

/// The state can be read and written meanwhile. What is written gets its home on the host or the disk.
class UnplannedEngine final : public Engine {
public:
  using Engine::Engine;

  [[noreturn]] static void refuse() {
    throw Failure("the model has no plan until its first call",
                  "call it first, or optimize it with an example");
  }

  ForwardResult evaluate(const Inputs &, Purpose, bool) override { refuse(); }
  ForwardResult forward(const Inputs &, Purpose, const Inputs *) override { refuse(); }
  bool canResume(const ForwardPass &, const BackwardStart &) const override { return false; }
  std::vector<at::Tensor> backward(ForwardPass &, const std::vector<at::Tensor> &) override { refuse(); }
  UpdateResult update() override { refuse(); }
  double gradientNorm() override { refuse(); }
  std::vector<int32_t> parametersWithGradients() const override { return {}; }
  bool hasWideGradients() const override { return false; }
  Report report() const override { refuse(); }

  void settle() override {}
};

} // namespace memopt::engine
