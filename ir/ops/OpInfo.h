/// \file
/// What mem-opt knows of each ATen operator beyond its schema and tags. OpInfo.cpp has the table. An operator
/// that is not in it still runs, planned or paged, but no pass rewrites it.
#pragma once

#include "ir/Graph.h"

namespace memopt::ir {

/// How the dimensions of a call's operands relate, which says where it can be tiled. See Axes.h.
enum class Family : uint8_t {
  None,
  Pointwise,
  Along,   ///< Works along the dimension that `argument` names, and broadcasts nothing.
  Indexed, ///< The same, with indices.
  Product,
  Sum,       ///< Over the dimensions that argument 1 names, or all.
  Reduction, ///< The same, but parts cannot be added up.
  Loss,      ///< `argument` says how it reduces. So for the next three.
  LossBackward,
  ClassLoss,
  ClassLossBackward,
  Factory, ///< `argument` holds the sizes.
  SliceBackward,
  Pad,  ///< Argument 1 has two numbers for each of the last dimensions.
  Norm, ///< Over the last dimensions, whose sizes `argument` holds. Forward or backward.
};

enum Trait : uint32_t {
  kMovesValues = 1 << 0,       ///< It computes nothing, so every device gives the same bits.
  kCopies = 1 << 1,            ///< A result of its operand's type and shape equals that operand.
  kCopiesForOne = 1 << 2,      ///< The same, if its second argument is 1.
  kUninitialized = 1 << 3,     ///< Its result holds anything.
  kReadsOnlyShape = 1 << 4,    ///< It ignores the values of its first argument.
  kTakesSizes = 1 << 5,        ///< It ignores that argument's shape too.
  kCheap = 1 << 6,             ///< About as fast as memory, although it lacks the `pointwise` tag.
  kMatrixUnits = 1 << 7,       ///< It keeps a GPU's matrix units busy.
  kUpdatesStatistics = 1 << 8, ///< In training it writes `running_mean` and `running_var`.
  kUnmarkedView = 1 << 9,      ///< It touches only metadata, which its schema does not say.
  kResizes = 1 << 10,          ///< It changes metadata in place, and may need a larger storage for that.
  kRestrides = 1 << 11,        ///< Its arguments address the storage, so it sees a tensor's layout.
  kReadsStorage = 1 << 12,     ///< It reads or clones its argument's whole storage.
  kKeepsResult = 1 << 13,      ///< Its library keeps the result for the life of the process, like a handle.
  kChecksRange = 1 << 14,      ///< Its kernel asserts a range of its floating-point operands.
  kMayRejectTrial = 1 << 15,   ///< It may fail on the floating-point values that the profiler tries.
  kAcceptsTrial = 1 << 16,     ///< It accepts the profiler's integers, so a failure is the model's fault.
  kWritesUsedRows = 1 << 17,   ///< It changes the rows of a weight that the batch looks up.
  kSlidesWindow = 1 << 18, ///< Its result's sizes are its operand's, divided by a stride among its arguments.
  /// Its results' sizes are sums of its operands' sizes and its arguments, as in every `Family`. They are
  /// then predicted for a new shape, and the kernel need not run. Its backward formula has no thresholds
  /// either.
  kAffineSizes = 1 << 19,
  kTakesAnyReals = 1 << 20, ///< It draws numbers, but its operands are no parameters of their distribution.
};

/// What the profiler must put in a call's integer and boolean operands. By default: zeros, and full masks.
enum class TrialValues : uint8_t {
  Default,
  Ones,           ///< Divisors, pivots or assertions.
  EmptyMask,      ///< A full mask would run out of its source.
  Rows,           ///< Argument 1 indexes the rows of argument 0.
  CountedRows,    ///< Argument 1 indexes as many rows as argument 2 says.
  AlongDimension, ///< Argument 2 indexes argument 0 along the dimension that argument 1 names.
  IndexList,      ///< Argument 1 has indices or a mask for each dimension of argument 0.
  Repeats,        ///< Counts that add up to the last argument.
  GroupEnds,      ///< Where each group of a grouped product ends.
  Codes,          ///< Bytes are quantized weights. A product draws less power, and is faster, on equal ones.
};

/// What a kernel's workspace grows with, for values other than the profiler's.
enum class WorkspaceGrowth : uint8_t { None, Indices, IndicesAndGradient, AllOperands };

enum class ValueDependence : uint8_t {
  None,
  Number, ///< The call hands a tensor's value to the host.
  Shape,  ///< Values decide the shape of a result.
  Memory, ///< Values decide, without a useful bound, how much the kernel allocates.
};

struct OpInfo {
  Family family = Family::None;
  int argument = -1; ///< See `Family`.
  uint32_t traits = 0;
  /// The overloads whose twin, with an underscore after the name, runs the same kernel in place.
  llvm::SmallVector<llvm::StringRef, 2> inPlace;
  TrialValues trial = TrialValues::Default;
  WorkspaceGrowth workspace = WorkspaceGrowth::None;
  std::optional<ValueDependence> dependence; ///< If PyTorch's tags do not say it, or say it wrongly.
  llvm::StringRef undeclaredWrite;           ///< An argument that it writes to, against its schema.

  bool has(Trait trait) const { return (traits & trait) != 0; }
};

/// `op` is the IR's name, as "aten.add_.Tensor", or a schema's, as "aten::add_".
const OpInfo &opInfo(llvm::StringRef op);

/// For a name in any case and without underscores, as autograd's nodes have it: "NativeLayerNorm".
const OpInfo &opInfoOfSpelling(llvm::StringRef spelling);

/// "add" for "aten.add.Tensor" and for "aten.add_.Tensor". Empty for a call that is not ATen's.
llvm::StringRef atenName(const Node &call);

} // namespace memopt::ir
