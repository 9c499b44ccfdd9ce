/// \file
/// The step of a Llama-shaped model in bf16, with times from a roofline that resembles an H100's.
#pragma once

#include "tests/solver/graphs/Builder.h"

namespace memopt::testing {

struct TransformerShape {
  int64_t layers, width, hidden, vocabulary, batch, length;
};

/// These have about the parameter counts and the batches of the benchmark suite's models.
inline constexpr TransformerShape kMedium{24, 1024, 2736, 25128, 64, 8};
inline constexpr TransformerShape kXl{48, 1600, 4272, 50257, 8, 1024};
inline constexpr TransformerShape k3b{28, 3072, 6144, 128256, 4, 2048};
inline constexpr TransformerShape k7b{32, 4096, 11008, 32000, 4, 4096};

ir::Graph transformerTraining(const TransformerShape &shape, const passes::UpdateOptions &options,
                              const Seat &seat = {});
ir::Graph transformerInference(const TransformerShape &shape);

} // namespace memopt::testing
