/// \file
/// What a GPU's data sheet says. It is enough to estimate kernel times on a machine that lacks the GPU.
#pragma once

#include "support/Units.h"

namespace memopt {

struct FlopRate {
  double perSecond = 0;
};

/// The rates are peaks, for dense products that are summed in fp32.
struct GpuSpec {
  Bytes memory;
  Bandwidth bandwidth;
  FlopRate fp64, fp32, fp16;
  FlopRate tf32, bf16; ///< Zero if the matrix units lack the type.

  bool hasBf16() const { return bf16.perSecond > 0; }
};

} // namespace memopt
