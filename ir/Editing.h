/// \file
/// Helpers for passes that inspect calls and make new ones.
///
/// A rewrite cannot know what a new or changed call allocates or costs. It leaves such a call *unmeasured*,
/// with the results that it expects, for the profiler to complete.
#pragma once

#include "ir/ops/OpInfo.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/Support/raw_ostream.h>

namespace memopt::ir {

inline void markUnmeasured(Node &call) { call.time = {}; }
inline bool isUnmeasured(const Node &call) { return call.time == Seconds{}; }

/// Argument `index`, if it is an integer or a boolean.
std::optional<int64_t> integerArgument(const Node &call, size_t index);

/// The value of a Python number, or of a 0-dim tensor on the host.
std::optional<double> numberOf(const Argument &argument);

Argument integer(int64_t value);
Argument integers(llvm::ArrayRef<int64_t> values);
Argument operandAt(size_t index);
Argument dtypeArgument(DType dtype);

/// The arguments of an `aten._to_copy` of operand 0.
std::vector<Argument> castArguments(DType dtype);

/// These append bytes that are equal only for equal values.
void appendKey(std::string &key, const std::vector<Argument> &arguments);
void appendKey(std::string &key, llvm::ArrayRef<int64_t> numbers);

/// LibTorch's number for the row-major memory format.
inline constexpr int64_t kContiguousFormat = 0;

/// A call with no operands yet, that stands where `origin` does.
Node callLike(const Node &origin, std::string op, std::vector<Argument> arguments);

/// The same view, as an operand that the kernel is given.
Operand asArgument(Operand view, Access access = Access::Read);

/// A view of a new buffer, with no gaps and the order of dimensions that `like` has.
Operand freshLike(Graph &graph, Operand like, DType dtype, Phase phase);

/// These append a call that stands where `origin` does. The first returns a read of its result.
Operand appendCall(Graph &graph, const Node &origin, std::string op, llvm::ArrayRef<Operand> reads,
                   std::vector<Argument> arguments, const Operand &result);
void appendInPlace(Graph &graph, const Node &origin, std::string op, const Operand &target,
                   llvm::ArrayRef<Operand> reads, std::vector<Argument> arguments);
/// Defines a result that copies then fill part by part.
void appendEmpty(Graph &graph, const Node &origin, const Operand &result);
void appendCopy(Graph &graph, const Node &origin, const Operand &to, const Operand &from);

bool is16Bit(DType dtype);

/// Whether the buffer lives within one step, where only the graph's calls look at it.
bool isTransient(const Buffer &buffer);

/// Adds an activation for a call of the forward pass, or else a temporary.
inline BufferId addTransient(Graph &graph, Bytes size, Phase phase) {
  return graph.addBuffer({size, phase == Phase::Forward ? Role::Activation : Role::Temporary});
}

void addWorkspace(Graph &graph, Node &call, Bytes size);
Bytes workspaceOf(const Graph &graph, const Node &call);

inline bool isBuiltin(const Node &call) { return llvm::StringRef(call.op).split('.').first == "memopt"; }
/// ATen's or mem-opt's own. Any other operator may be written in Python, and may do what its schema omits.
bool isNative(const Node &call);
inline bool isResult(const Operand &view) { return view.changes() && view.access != Access::Workspace; }

/// The same elements at the same places, whatever the type and the buffer.
bool sameLayout(const Operand &a, const Operand &b);

/// As PyTorch's `is_contiguous`.
bool isRowMajor(const Operand &view);

/// Each element of the buffer is in the view once.
bool coversBuffer(const Graph &graph, const Operand &view);

/// The call's one result, if it makes just that, from operands that it only reads, and draws no numbers.
const Operand *soleResult(const Node &call);

/// The arena bytes that the call's buffers take together, at their nominal sizes.
Bytes roomOf(const Graph &graph, const Node &call);

/// The positions of the calls that use a buffer, in order.
struct Users {
  llvm::SmallVector<size_t, 4> all;
  llvm::SmallVector<size_t, 1> writers;
};

/// Per buffer.
std::vector<Users> findUsers(const Graph &graph);

/// Makes every user of `from` use `to`, and keeps `users` up to date. Versions need numbering afterwards.
void replaceBuffer(Graph &graph, std::vector<Users> &users, BufferId from, BufferId to);

} // namespace memopt::ir
