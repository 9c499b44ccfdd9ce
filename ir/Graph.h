/// \file
/// One step of a model, as a straight line of nodes over buffers.
///
/// A *logical* graph has only calls, all on the compute lane, in the order of eager PyTorch: forward,
/// backward, update. A *planned* graph adds the nodes that place and move buffers, and the runtime only
/// obeys it. All lanes are idle when a step starts, and the step ends when all are idle again.
///
/// Between steps a buffer's data is at its *home*: in the arena if the buffer is resident, otherwise on
/// the host. A buffer whose data is read before the step defines it must find it there. Parameters,
/// optimizer state, module buffers and outputs, and every other such buffer except an input, must leave
/// their last version there.
#pragma once

#include "support/Lane.h"
#include "support/OptimizerData.h"
#include "support/Units.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace memopt::ir {

using BufferId = int32_t; ///< An index into `Graph::buffers`.
using NodeId = int32_t;   ///< A node's label, which stays when nodes move.
using Shape = llvm::SmallVector<int64_t, 4>;

// clang-format off
enum class DType : uint8_t {
  Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, C64, C128,
  // LibTorch can store and convert the rest, but has few other kernels for them.
  U16, U32, U64, C32, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F4E2M1x2,
};
// clang-format on

enum class Role : uint8_t {
  Parameter,
  Gradient,
  OptimizerState,
  Activation, ///< Made by the forward pass.
  Temporary,  ///< Made by the backward pass, or a workspace.
  ModuleBuffer,
  Input,  ///< Written at its home before each step, so never resident.
  Output, ///< Read at its home after each step, so never resident.
  Constant,
  HostValue, ///< A small result that a device kernel returns on the host. Has size 0.
};

/// A range of a chunk's weights or gradients that is a buffer of its own, under the name of the whole. The
/// parts of one whole follow each other in a graph. They share its home, so either none is resident, or all
/// are, side by side.
struct Part {
  Bytes offset, wholeSize;

  bool operator==(const Part &) const = default;
};

struct Buffer {
  Bytes size; ///< Takes `aligned(size)` in the arena. A buffer of size 0 is never placed, moved or freed.
  Role role = Role::Temporary;
  std::string name;                   ///< Any text. The runtime finds a buffer's home by role and name.
  std::optional<WeightFormat> format; ///< Set on a trainable parameter or a chunk of them.
  std::optional<Bytes> resident;      ///< Its arena offset, if it stays there through and between steps.
  std::optional<BufferId> copyOf;     ///< Version n of this recomputed buffer equals version n of that one.
  /// How many times larger it is in the plan that its step is meant to run in. Passes that choose by size go
  /// by `nominalSize`, so that all steps of one plan are rewritten alike. It is not printed.
  std::optional<double> growth;
  /// Its home off the device is a file. Its copies go at the disk's rate, and the host lane cannot reach it.
  bool onDisk = false;
  std::optional<Part> part;

  Bytes offsetInWhole() const { return part ? part->offset : Bytes{}; }
  /// The buffer that it is a part of, or else itself.
  Buffer whole() const;
  Bytes nominalSize() const {
    return growth ? Bytes{std::llround(static_cast<double>(size.count) * *growth)} : size;
  }
  bool operator==(const Buffer &) const = default;
};

enum class Access : uint8_t {
  Read,
  Write,     ///< In place: the old contents matter.
  Define,    ///< The old contents of the whole buffer do not matter.
  Effect,    ///< A write that nothing else the node makes depends on, such as running statistics.
  Workspace, ///< The kernel's own allocations. Nothing else uses the buffer.
};

/// A view of a buffer. Strides and offset count elements.
struct Operand {
  BufferId buffer = 0;
  Access access = Access::Read;
  /// The version that is read or, for any other access, made. A step starts from version 0, and each
  /// node that changes the buffer adds one, however many of its operands do so.
  int32_t version = 0;
  DType dtype = DType::U8;
  Shape sizes, strides;
  int64_t offset = 0;
  int32_t result = -1;  ///< If the kernel returns this view: its place among the returned tensors.
  int32_t request = -1; ///< If the kernel allocates this buffer: its place among the kernel's allocations.

  bool changes() const { return access != Access::Read; }
  bool needsData() const { return access != Access::Define && access != Access::Workspace; }
  bool operator==(const Operand &) const = default;
};

/// One argument of a call.
struct Argument {
  enum class Kind : uint8_t {
    None,
    Bool,      ///< `integer`
    Int,       ///< `integer`; also a dtype, layout or memory format, by LibTorch's number.
    Float,     ///< `real`, which may be infinite or NaN.
    String,    ///< `text`
    Device,    ///< The device that the plan runs on.
    List,      ///< `items`
    Operand,   ///< `integer` indexes `Node::operands`.
    Undefined, ///< An undefined tensor.
    Empty,     ///< A tensor of `dtype` with no elements, which the kernel resizes and returns.
    Number,    ///< A 0-dim host tensor of `dtype`: `real` if that is a floating type, else `integer`.
    Wrapped,   ///< The same, but promoting types as a Python number does.
  };
  Kind kind = Kind::None;
  DType dtype = DType::U8;
  int64_t integer = 0;
  double real = 0;
  std::string text;
  std::vector<Argument> items;
};

enum class NodeKind : uint8_t {
  Call,     ///< Runs `op`. On the host lane its operands are the host copies, elsewhere the device's.
  Alloc,    ///< `buffer` takes the arena range at `offset`. Takes no time and orders nothing.
  Free,     ///< `buffer` gives its range up. Takes no time and orders nothing.
  Prefetch, ///< Copies `buffer` to the device, on the to-device or the compute lane.
  Offload,  ///< Copies `buffer` to the host, on the to-host or the compute lane.
  Wait,     ///< Later work on `lane` starts after the earlier node `target` has finished.
};

enum class Phase : uint8_t { Forward, Backward, Update };

/// Where a node stands in a `.mir` file; zeros if it came from none.
struct Location {
  int32_t line = 0, column = 0;
};

struct Node {
  NodeKind kind = NodeKind::Call;
  NodeId id = -1; ///< Unique in the graph.
  Lane lane = Lane::Compute;
  Location location;

  BufferId buffer = -1;        ///< Alloc, Free, Prefetch, Offload.
  std::optional<Bytes> offset; ///< Alloc, once the arena is assigned.
  NodeId target = -1;          ///< Wait.

  // The rest is for calls.
  std::string op; ///< "aten.add.Tensor" (namespace, name, overload if any), or one of `builtin`.
  std::vector<Operand> operands;
  std::vector<Argument> arguments;
  Phase phase = Phase::Forward;
  std::string module;    ///< The path of the module that made the call.
  Seconds time{0};       ///< On the device.
  int64_t sequence = -1; ///< Autograd's number, shared by a forward call and its backward calls.
  int32_t draw = -1;     ///< A random call's place among the step's random calls: its generator state.
  bool gradMode = false; ///< Gradient mode was on, which makes a few kernels keep more.
  bool syncs = false;    ///< The kernel talks to the host, so it cannot join a CUDA graph.
  /// The backend flags, such as TF32's, that differ in this call from those that the step starts with.
  std::map<std::string, int64_t> flags;
  /// This call repeats that earlier one, from the same generator state, into buffers that are `copyOf`
  /// the ones it wrote. Each Effect operand becomes a Define of a fresh temporary.
  std::optional<NodeId> replays;
  /// This update belongs to the previous step, and runs here to overlap the forward pass. Its versions are
  /// still the logical graph's, so each is too high by the number of versions that a step makes.
  bool deferred = false;
  std::map<std::string, int64_t> notes; ///< What analysis passes print. Nothing reads it.
};

struct Graph {
  std::string name = "step";
  std::vector<Buffer> buffers;
  std::vector<Node> nodes;
  std::optional<Bytes> budget; ///< Set on a planned graph.
  NodeId nextId = 0;

  BufferId addBuffer(Buffer buffer);

  /// Appends `node` under a new label, which it returns.
  NodeId append(Node node);
};

/// When a node runs, from the start of its step.
struct Span {
  NodeId node;
  Seconds start, end;
};

/// The calls that the runtime implements itself.
namespace builtin {
/// Before chunking: operand 1 is the gradient of the parameter that operand 0 views. Both are read.
inline constexpr llvm::StringLiteral kGradient = "memopt.gradient";
/// Moves a gradient into its chunk. Backward phase.
inline constexpr llvm::StringLiteral kCollect = "memopt.collect";
/// Computes the `GradientStats`: the norm, the clipping factor, and whether to skip. Ends the backward phase.
inline constexpr llvm::StringLiteral kFinish = "memopt.finish";
/// Updates part of a chunk, which operand 0 views. Updates of one chunk share a lane and are all deferred or
/// none. Update phase, and the only call that may run on the host lane.
inline constexpr llvm::StringLiteral kUpdate = "memopt.update";
/// Fills operand 1 with operand 0 of every rank, in the order of the ranks. May be replayed.
inline constexpr llvm::StringLiteral kAllGather = "memopt.all_gather";
/// Sums operand 0 over the ranks, in place. Only this rank's share, which operand 1 views, holds the sum.
inline constexpr llvm::StringLiteral kReduceScatter = "memopt.reduce_scatter";
/// Turns each rank's gradient norm, the one double of operand 0, into the square of the norm over all ranks.
inline constexpr llvm::StringLiteral kReduceNorm = "memopt.reduce_norm";
} // namespace builtin

/// Expands part of a quantized weight. It is an ordinary operator, and has no effect but its result.
inline constexpr llvm::StringLiteral kDecodeWeights = "weights.decode";

/// One of the three calls that all ranks make together, and the only ones that may run on the collective
/// lane.
bool isCollective(const Node &node);

int64_t elementSize(DType dtype);
bool isFloating(DType dtype); ///< Complex types are not.
bool isIntegral(DType dtype); ///< `Bool` is.
int64_t elementCount(const Operand &operand);

/// A dense, one-dimensional view of `count` elements.
Operand flatView(BufferId buffer, Access access, DType dtype, int64_t count, int64_t offset = 0);

/// The bytes that a call reads plus those that it writes; an operand written in place counts twice.
Bytes traffic(const Node &node);

/// Sets every operand's version from the order of a logical graph's nodes.
void numberVersions(Graph &graph);

/// Drops the buffers that no node uses and renumbers the rest, in order.
void dropUnusedBuffers(Graph &graph);

} // namespace memopt::ir
