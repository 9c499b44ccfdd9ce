/// \file
/// Captures one step of a model as a logical graph, without allocating any of its tensors.
#pragma once

#include "frontend/Profiler.h"
#include "frontend/State.h"
#include "frontend/Step.h"
#include "support/Failure.h"

namespace memopt::frontend {

/// A view of one of the graph's input or output buffers.
struct Port {
  std::string buffer;
  ir::Operand view;
};

/// The input that holds, as one double, the gradient that backward starts from.
inline constexpr llvm::StringLiteral kSeedName = "seed";

struct Captured {
  ir::Graph graph; ///< Not yet chunked: each gradient ends in a `memopt.gradient`.
  std::vector<runtime::StateTensor> constants;
  std::vector<Port> inputs;            ///< For each defined tensor in the inputs.
  std::vector<Port> outputs;           ///< The same for `result`. In training, the loss as a double.
  c10::IValue result;                  ///< What the step returns, with stand-ins for its tensors.
  std::vector<Assignment> assignments; ///< To make after the step. They hold no tensors.

  // The rest is for a caller who computes the loss.
  std::vector<bool> differentiable; ///< For each tensor in `result`.
  Places seeded;
  std::vector<Port> seeds;                         ///< The gradient of each of `seeded`.
  std::vector<std::optional<Port>> inputGradients; ///< For each tensor in the inputs.
};

/// The step can be captured once the model's tensors with these indices keep their own precision.
class WritesRoundedCopies : public Failure {
public:
  WritesRoundedCopies(const std::string &name, std::vector<size_t> tensors)
      : Failure("forward writes to " + name + ", which under mixed precision is only a rounded copy",
                "use --amp off"),
        tensors(std::move(tensors)) {}
  std::vector<size_t> tensors;
};

/// Only the layouts of `inputs` are used. Throws `Failure` where a replay could differ from eager.
Captured capture(Source &source, const std::vector<ModelTensor> &state, const runtime::Stack &inputs,
                 const StepOptions &options, Profiler &profiler);

} // namespace memopt::frontend
