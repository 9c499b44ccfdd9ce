#include "ir/ValueChecks.h"

#include "ir/Editing.h"
#include "ir/ExternalLaunch.h"
#include "ir/fusion/Program.h"

#include <llvm/ADT/SmallSet.h>

namespace memopt::ir {
namespace {

/// How the integers or booleans of a buffer follow from those of the inputs.
enum class Origin : uint8_t { Elsewhere, OneElement, SeveralElements };

bool checksCount(const Node &call) {
  const TrialValues trial = opInfo(call.op).trial;
  return trial == TrialValues::EmptyMask || trial == TrialValues::Repeats;
}

/// Its indices are among the operands after the first.
bool takesIndices(const Node &call) {
  const TrialValues trial = opInfo(call.op).trial;
  return trial == TrialValues::Rows || trial == TrialValues::CountedRows ||
         trial == TrialValues::AlongDimension || trial == TrialValues::IndexList;
}

Origin originOfResults(const Node &call, const std::vector<Origin> &origins) {
  const OpInfo &info = opInfo(call.op);
  Origin origin = Origin::Elsewhere;
  llvm::SmallSet<BufferId, 4> sources;
  for (const Operand &view : call.operands) {
    if (!view.needsData() || origins[view.buffer] == Origin::Elsewhere)
      continue;
    origin = std::max(origin, origins[view.buffer]);
    sources.insert(view.buffer);
  }
  const bool addsUp = info.family == Family::Sum || atenName(call) == "cumsum";
  const bool combines = info.family == Family::Pointwise && !info.has(kMovesValues);
  return sources.size() >= (addsUp ? 1 : 2) && (addsUp || combines) ? Origin::SeveralElements : origin;
}

} // namespace

bool checksMoreThanRanges(const Graph &graph) {
  std::vector<Origin> origins(graph.buffers.size());
  for (const Node &call : graph.nodes) {
    if (call.op.starts_with("aten._assert") || followsUncheckedIndices(call) || checksCount(call))
      return true;
    for (const Operand &view : call.operands)
      if (isIntegral(view.dtype) && graph.buffers[view.buffer].role == Role::Input)
        origins[view.buffer] = std::max(origins[view.buffer], Origin::OneElement);
    const auto isUnbounded = [&](const Operand &view) {
      return view.needsData() && origins[view.buffer] == Origin::SeveralElements;
    };
    if (takesIndices(call) && llvm::any_of(llvm::drop_begin(call.operands), isUnbounded))
      return true;
    const Origin origin = originOfResults(call, origins);
    for (const Operand &view : call.operands)
      if (isResult(view) && isIntegral(view.dtype))
        origins[view.buffer] = view.dtype == DType::Bool ? std::min(origin, Origin::OneElement) : origin;
  }
  return false;
}

bool checksReals(const Graph &graph) {
  std::vector<bool> follows(graph.buffers.size());
  for (const Node &call : graph.nodes) {
    bool readsReal = false, readsIndex = false;
    for (const Operand &view : call.operands) {
      const bool isReal = !isIntegral(view.dtype);
      if (view.needsData() &&
          (follows[view.buffer] || (isReal && graph.buffers[view.buffer].role == Role::Input)))
        (isReal || view.dtype == DType::Bool ? readsReal : readsIndex) = true;
    }
    if (!readsReal && !readsIndex)
      continue;
    const OpInfo &info = opInfo(call.op);
    const bool takesAnything = call.op == fusion::kOperator || isBuiltin(call) ||
                               (info.has(kMatrixUnits) && info.trial == TrialValues::Default) ||
                               info.family == Family::Pointwise || info.has(kTakesAnyReals);
    if (!takesAnything && (readsIndex || call.draw >= 0 || info.has(kChecksRange) || atenName(call).empty()))
      return true;
    for (const Operand &view : call.operands)
      if (view.changes())
        follows[view.buffer] = true;
  }
  return false;
}

} // namespace memopt::ir
