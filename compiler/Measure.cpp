#include "compiler/Measure.h"

#include "ir/Editing.h"
#include "ir/fusion/Program.h"
#include "ir/ops/Experts.h"
#include "runtime/Tensors.h"
#include "runtime/fusion/FusedOperator.h"

#include <llvm/ADT/STLExtras.h>

#include <atomic>

namespace memopt::compiler {
namespace {

/// Any time above zero marks a call as measured.
constexpr Seconds kUntimed{1e-6};

/// Gives an unmeasured call its allocations, workspace and time. Returns whether its kernel makes the
/// results that the rewrite expected.
bool measureCall(ir::Graph &graph, ir::Node &call, frontend::Profiler &profiler) {
  std::erase_if(call.operands, [](const ir::Operand &view) { return view.access == ir::Access::Workspace; });
  const bool isFused = call.op == fusion::kOperator; // It is given its results, and does not allocate them.
  if (isFused && profiler.absentGpu) {
    call.time = profiler.timeOnAbsentGpu(call);
    call.syncs = false;
    return true;
  }
  const auto bare = [&] {
    ir::Node copy = call;
    std::erase_if(copy.operands,
                  [&](const ir::Operand &view) { return isFused ? view.changes() : view.result >= 0; });
    return copy;
  };
  const bool canRun = llvm::none_of(call.operands, [&](const ir::Operand &view) {
    return profiler.isOversized({ir::elementCount(view) * ir::elementSize(view.dtype)});
  });
  const frontend::Profile &profile =
      isFused && (profiler.timing == frontend::Timing::None || !canRun)
          ? frontend::Profile{.workspace = fusion::workspaceOf(call, profiler.where()), .time = kUntimed}
          : profiler.profile(graph, bare());
  for (ir::Operand &view : call.operands) {
    if (isFused || view.result < 0)
      continue;
    const frontend::ProfiledResult &made = profile.results.at(view.result);
    using Kind = frontend::ProfiledResult::Kind;
    ir::Role &role = graph.buffers[view.buffer].role;
    if (role == ir::Role::HostValue && profiler.where().is_cpu()) // There it is a result like any other.
      role = call.phase == ir::Phase::Forward ? ir::Role::Activation : ir::Role::Temporary;
    const Kind expected = role == ir::Role::HostValue ? Kind::OnHost : Kind::Fresh;
    if (made.kind != expected || made.view.dtype != view.dtype || !ir::sameLayout(made.view, view))
      return false;
    view.request = made.view.request;
    graph.buffers[view.buffer].size = made.size;
  }
  if (profile.workspace > Bytes{})
    ir::addWorkspace(graph, call, profile.workspace);
  call.time = profile.time;
  call.syncs = !isFused && profile.syncs;
  return true;
}

bool isMeasurable(const ir::Node &call) {
  return !ir::atenName(call).empty() || call.op == fusion::kOperator || call.op == ir::kReadBounds ||
         call.op == ir::kMultiplyGroups;
}

/// If no kernel can be generated, the user hears of it once.
bool prepareFusedKernels(const ir::Graph &graph, c10::Device device, const Notice &notice) {
  try {
    fusion::prepareKernels(graph, device);
    return true;
  } catch (const std::exception &error) {
    static std::atomic_flag told;
    if (!told.test_and_set())
      notice("operators run unfused, because " +
             llvm::StringRef(runtime::causeOf(error)).split('\n').first.str());
    return false;
  }
}

} // namespace

bool measureCalls(ir::Graph &graph, frontend::Profiler &profiler, const Notice &notice) {
  const auto isNewlyFused = [](const ir::Node &call) {
    return call.op == fusion::kOperator && ir::isUnmeasured(call);
  };
  if (llvm::any_of(graph.nodes, isNewlyFused) && !prepareFusedKernels(graph, profiler.where(), notice))
    return false;
  try {
    for (ir::Node &call : graph.nodes)
      if (ir::isUnmeasured(call) && isMeasurable(call) && !measureCall(graph, call, profiler))
        return false;
  } catch (const c10::Error &) {
    return false;
  }
  ir::dropUnusedBuffers(graph);
  ir::numberVersions(graph);
  return true;
}

} // namespace memopt::compiler
