/// \file
/// The optimizer's three kernels, each for the host and for CUDA, on plain pointers.
///
/// Arrays are dense. They are usually 256-byte aligned, but need only their element's alignment. For a
/// CUDA kernel every pointer, those to scalars included, is a device pointer.
#pragma once

#include "support/OptimizerData.h"

#include <cstddef>
#include <cstdint>

namespace memopt::optimizer {

/// Moves one gradient into its chunk, and writes partial sums of the squares of what it stored.
struct Collect {
  WeightFormat format;
  bool accumulate; ///< `target` is wide, and is added to unless `controls->firstBatch`.
  int64_t count;
  const void *source; ///< Of the weight's type.
  void *target;
  double *partials; ///< All `partialCount(count)` of them are written.
  const Controls *controls;
};

/// Turns all the partial sums into the step's statistics. Clipping follows `clip_grad_norm_`.
struct Finish {
  int64_t count;
  const double *partials;
  const Controls *controls;
  GradientStats *stats;
};

/// Applies an optimizer to a run of one parameter's elements.
struct Update {
  WeightFormat format;
  bool wideGradient;
  int64_t count;
  void *weight;
  const void *gradient;
  void *slots[kMostSlots]; ///< As many as its `UpdateRule` has.
  void *master;            ///< Null where the format has none.
  const UpdateSettings *settings;
  const GradientStats *stats; ///< Null means that the gradients are used as they are.
  bool encodesSlots = false;  ///< The slots are 8-bit blocks. Not for F64.
};

/// These use the optimizer's own threads, and may be called from any thread, several at once.
void runOnHost(const Collect &work);
void runOnHost(const Finish &work);
void runOnHost(const Update &work);

/// Whether one kernel can make both, provided that neither writes what the other uses.
inline bool canShareKernel(const Collect &a, const Collect &b) {
  return a.format == b.format && a.accumulate == b.accumulate;
}
inline bool canShareKernel(const Update &a, const Update &b) {
  return a.format == b.format && a.wideGradient == b.wideGradient && a.encodesSlots == b.encodesSlots;
}

/// Each queues one kernel on `stream`, a `cudaStream_t`. They exist only in a build with CUDA. `works` must
/// be able to share a kernel, and then give the same bits as they would one by one.
void launch(const Collect *works, size_t count, void *stream);
void launch(const Finish &work, void *stream);
void launch(const Update *works, size_t count, void *stream);

/// Converts fp32 values to a SplitBF16 or MasterF16 weight and master, on the host. Either may be null.
void narrow(WeightFormat format, int64_t count, const float *values, void *weight, void *master);

/// The exact inverse of `narrow`, except that a NaN may become another NaN.
void widen(WeightFormat format, int64_t count, const void *weight, const void *master, float *values);

/// Between elements [first, first + count) of an 8-bit slot and values of the format's slot type, on the
/// host.
void decodeSlot(WeightFormat format, const void *blocks, int64_t first, int64_t count, void *values);
void encodeSlot(WeightFormat format, void *blocks, int64_t first, int64_t count, const void *values);

} // namespace memopt::optimizer
