/// \file
/// The instruction sets that the host kernels come in. An update gives the same numbers in all of them.
#pragma once

#include "runtime/optimizer/Kernels.h"

namespace memopt::optimizer {

/// Each needs all that the ones before it need.
enum class Isa : uint8_t { Portable, Avx2, Avx512 };

/// As `MEMOPT_CPU_ISA` spells it.
const char *nameOf(Isa isa);

/// The best that this processor has.
Isa supportedIsa();

/// What `runOnHost` uses unless told: the best, or `MEMOPT_CPU_ISA` if that is lower.
Isa defaultIsa();

/// `isa` must be supported.
void runOnHost(const Collect &work, Isa isa);
void runOnHost(const Update &work, Isa isa);

/// One instruction set's code for the elements [begin, end), on the calling thread.
struct BlockKernels {
  void (*update)(const Update &work, int64_t begin, int64_t end);
  double (*collect)(const Collect &work, int64_t begin, int64_t end); ///< Returns the sum of squares.
};

/// These exist only on x86-64.
extern const BlockKernels kAvx2Kernels, kAvx512Kernels;

} // namespace memopt::optimizer
