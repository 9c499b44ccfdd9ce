/// \file
/// The memory layouts that the chunking pass and the optimizer kernels agree on. CUDA code includes this.
#pragma once

#include "memopt/basics.h"

namespace memopt {

/// How a trainable parameter and its optimizer state are stored.
enum class WeightFormat : uint8_t {
  F32,       ///< The weight is its own master. So are the next three, with state slots of the same type.
  F64,       ///< Updated in double precision.
  BF16,      ///< Rounded after each operation, as `torch.optim` does with such a parameter.
  F16,       ///< Likewise.
  SplitBF16, ///< An fp32 master, held as a bf16 weight (ties away from zero) and its low 16 bits.
  MasterF16, ///< An fp16 working copy of a separate fp32 master.
};

/// Bytes per element of each array of one parameter.
struct ElementSizes {
  int weight;       ///< Also the gradient, unless it is accumulated.
  int slot;         ///< Each state slot of the optimizer, such as one of Adam's moments.
  int master;       ///< What the master needs beyond the weight, or 0.
  int wideGradient; ///< A gradient summed over several batches: fp32, or fp64 for an fp64 weight.
};

constexpr ElementSizes elementSizes(WeightFormat format) {
  switch (format) {
  case WeightFormat::F32:
    return {4, 4, 0, 4};
  case WeightFormat::F64:
    return {8, 8, 0, 8};
  case WeightFormat::BF16:
  case WeightFormat::F16:
    return {2, 2, 0, 4};
  case WeightFormat::SplitBF16:
    return {2, 4, 2, 4};
  case WeightFormat::MasterF16:
    return {2, 4, 4, 4};
  }
  return {};
}

/// The most state slots that an optimizer can have.
inline constexpr int kMostSlots = 4;

/// An 8-bit slot is a row of blocks, each with a scale and this many codes. See
/// runtime/optimizer/SlotBlocks.h.
inline constexpr int kSlotBlockElements = 64, kSlotBlockBytes = 68;

/// The size of a slot of `count` elements.
constexpr int64_t slotBytes(WeightFormat format, bool isEncoded, int64_t count) {
  return isEncoded ? (count + kSlotBlockElements - 1) / kSlotBlockElements * kSlotBlockBytes
                   : count * elementSizes(format).slot;
}

/// One parameter's hyperparameters for one update. Kernels read it from memory, so that a CUDA graph
/// survives a change.
struct UpdateSettings {
  double learningRate = 0;
  double beta1 = 0; ///< For SGD, the momentum.
  double beta2 = 0;
  double epsilon = 0;
  double weightDecay = 0;
  double biasCorrection1 = 1; ///< 1 - beta1^t.
  double biasCorrection2 = 1; ///< 1 - beta2^t.
  uint32_t step = 0;          ///< t, which seeds the rounding of 8-bit slots.
  Optimizer kind = Optimizer::AdamW;
};

/// What the host tells the kernels about one batch.
struct Controls {
  double lossScale = 1;      ///< The gradients are this many times too large.
  double clip = 0;           ///< The largest gradient norm, or 0 for no clipping.
  int32_t firstBatch = 1;    ///< Accumulators are overwritten instead of added to.
  int32_t skipNonFinite = 0; ///< A non-finite norm skips the update.
};

/// What the gradients of a whole step turned out to be.
struct GradientStats {
  double norm = 0;          ///< Global L2 norm, unscaled, before clipping.
  double gradientScale = 1; ///< Unscaling and clipping, as one factor.
  int32_t skip = 0;         ///< An fp16 gradient has overflowed, so the update does nothing.
};

/// Up to this size, a collect or an update takes less time than its launch, and neighbours share a kernel.
inline constexpr int64_t kMostElementsToShareKernel = 1 << 19;
/// How many collects, or how many updates, one kernel can make.
inline constexpr size_t kMostInKernel = 16;

/// How many partial sums of squares (doubles) the collection of `elements` gradients writes.
constexpr int64_t partialCount(int64_t elements) {
  const int64_t blocks = (elements + 8191) / 8192;
  return blocks < 1 ? 1 : blocks > 1024 ? 1024 : blocks;
}

} // namespace memopt
