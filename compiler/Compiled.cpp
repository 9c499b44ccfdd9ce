#include "compiler/Compiled.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::compiler {

frontend::Captured withoutGraph(frontend::Captured &captured) {
  ir::Graph graph = std::exchange(captured.graph, {});
  frontend::Captured rest = captured;
  captured.graph = std::move(graph);
  rest.constants.clear();
  rest.forwardOutline = rest.backwardOutline = nullptr;
  return rest;
}

std::vector<passes::SweepPoint> sweep(const Compiled &compiled, llvm::ArrayRef<Bytes> budgets) {
  std::vector<passes::SweepPoint> all = passes::sweep(compiled.captured.graph, compiled.request, budgets);
  for (const ir::Graph &graph : compiled.alternatives)
    llvm::append_range(all, passes::sweep(graph, compiled.request, budgets));
  std::ranges::stable_sort(all, {}, &passes::SweepPoint::budget);
  std::vector<passes::SweepPoint> best;
  for (passes::SweepPoint &point : all) {
    if (!best.empty())
      point.time = std::min(point.time, best.back().time);
    if (best.empty() || best.back().budget < point.budget)
      best.push_back(point);
    best.back().time = point.time;
    if (point.bound.time < best.back().bound.time)
      best.back().bound = point.bound;
  }
  return best;
}

} // namespace memopt::compiler
