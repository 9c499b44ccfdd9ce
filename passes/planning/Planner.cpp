#include "passes/planning/Planner.h"

#include "ir/verify/Verifier.h"
#include "passes/planning/PlanTranslation.h"
#include "passes/planning/Scheduling.h"
#include "solver/Solver.h"
#include "solver/bound/Bound.h"
#include "support/Failure.h"
#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/FormatVariadic.h>

#include <set>

namespace memopt::passes {
namespace {

using namespace ir;

bool isLogical(const Node &node) {
  return node.kind == NodeKind::Call && node.lane == Lane::Compute && !node.deferred && !node.replays;
}

std::set<int32_t> setOf(const std::vector<int32_t> &tags) { return {tags.begin(), tags.end()}; }

llvm::Error checkMinimum(const Graph &logical, const solver::Problem &problem, Bytes budget) {
  const solver::LargestCall largest = problem.largestCall();
  if (budget >= largest.room)
    return llvm::Error::success();
  std::string culprit = "the step";
  if (largest.call >= 0) {
    const Node &node = logical.nodes[largest.call];
    culprit = node.op + (node.module.empty() ? "" : " in " + node.module);
  }
  return errorWith(llvm::formatv("{0} cannot run within {1}\n"
                                 "note: {2} alone needs {3} for its operands, results and workspace\n"
                                 "hint: raise the budget to at least {4} bytes",
                                 logical.name, toString(budget), culprit, toString(largest.room),
                                 std::to_string(largest.room.count)));
}

} // namespace

std::vector<NodeId> deferredUpdates(const Graph &planned) {
  std::vector<NodeId> labels;
  for (const Node &node : planned.nodes)
    if (node.deferred)
      labels.push_back(node.id);
  llvm::sort(labels);
  return labels;
}

std::vector<int32_t> collectiveOrder(const Graph &planned) {
  std::vector<int32_t> tags;
  for (const Node &node : planned.nodes)
    if (const std::optional<int32_t> tag = tagOf(node))
      tags.push_back(*tag);
  return tags;
}

Footprint footprint(const Graph &logical) {
  const solver::Problem problem = makeProblem(logical, {});
  const auto [call, minimum] = problem.largestCall();
  const Bytes resident = solver::residentBudget(problem);
  return call < 0 ? Footprint{resident, minimum}
                  : Footprint{resident, minimum, logical.nodes[call].op, logical.nodes[call].module};
}

llvm::Expected<Graph> plan(const Graph &logical, const PlanRequest &request) {
  if (!llvm::all_of(logical.nodes, isLogical))
    return errorWith(logical.name + " is already scheduled\nhint: plan a graph that has only its own calls");
  if (const auto &order = request.constraints.collectiveOrder;
      order && setOf(*order) != setOf(collectiveOrder(logical)))
    return errorWith("its step uses other parameters than that of the rank with the most rows\n"
                     "hint: run the same model in the same mode on every rank");
  solver::Problem problem = makeProblem(logical, request);
  problem.checkInterrupt = request.checkInterrupt;
  if (llvm::Error error = checkMinimum(logical, problem, request.budget))
    return error;
  const auto graphOf = [&](const solver::Plan &solved) {
    Graph planned = applyPlan(logical, request, solved);
    insertWaits(planned);
    return planned;
  };
  const auto timeOf = [&](const solver::Plan &finalist, const Machine &machine) {
    PlanRequest onMachine = request;
    onMachine.machine = machine;
    return summarize(graphOf(finalist), onMachine).time;
  };
  llvm::Expected<solver::Plan> solved = solver::solve(problem, timeOf);
  if (!solved)
    return solved.takeError();
  Graph planned = graphOf(*solved);
  if (llvm::Error error = verify(planned, Stage::Planned))
    return error;
  return planned;
}

LowerBound lowerBound(const Graph &logical, const PlanRequest &request) {
  solver::Bound bound = solver::lowerBound(makeProblem(logical, request));
  return {bound.time, std::move(bound.resource)};
}

std::vector<SweepPoint> sweep(const Graph &logical, PlanRequest request, llvm::ArrayRef<Bytes> budgets) {
  std::vector<Bytes> rising(budgets.begin(), budgets.end());
  sortUnique(rising);
  std::vector<SweepPoint> points;
  for (Bytes budget : rising) {
    request.budget = budget;
    // A plan for a smaller budget is a plan for this one too.
    Seconds time = points.empty() ? Seconds::max() : points.back().time;
    if (llvm::Expected<Graph> planned = plan(logical, request))
      time = std::min(time, summarize(*planned, request).time);
    else
      llvm::consumeError(planned.takeError());
    if (time < Seconds::max())
      points.push_back({budget, time, lowerBound(logical, request)});
  }
  return points;
}

} // namespace memopt::passes
