#include "api/Impl.h"
#include "report/Report.h"

namespace memopt {
namespace {

report::Facts factsOf(const Report &given, const std::string &title, bool trains) {
  return {.title = title,
          .device = given.device,
          .amp = given.amp,
          .trains = trains,
          .parameterCount = given.parameterCount,
          .budget = {given.budgetBytes},
          .peak = {given.arenaBytes},
          .resident = {given.residentBytes},
          .minimum = {given.minBudgetBytes},
          .host = {given.plannedHostBytes},
          .toDevice = {given.toDeviceBytes},
          .toHost = {given.toHostBytes},
          .withDisk = {given.fromDiskBytes + given.toDiskBytes},
          .offloaded = {given.offloadedBytes},
          .recomputed = {given.recomputedBytes},
          .stateResident = {given.stateResidentBytes},
          .stateStreamed = {given.stateStreamedBytes},
          .stateOnHost = {given.stateOnHostBytes}};
}

/// Each point is a whole solve, so a large graph gets fewer.
int sweepPoints(const ir::Graph &logical) {
  return static_cast<int>(std::clamp<size_t>(60000 / (logical.nodes.size() + 1), 4, 12));
}

} // namespace

std::string Model::htmlReport(const std::string &title) const {
  return guarded([&] {
    const Report figures = report();
    const report::Facts facts = factsOf(figures, title, !impl->options.infer);
    if (impl->isPaged())
      return report::pagedPage(facts, figures.pagedBecause);
    const compiler::Compiled &compiled = impl->plans().examplePlan();
    report::Plan plan{compiled.planned,     compiled.request,
                      compiled.summary,     compiled.footprint,
                      impl->store.layout(), {Seconds(figures.lowerBoundSeconds), figures.boundBy}};
    for (const SweepPoint &point : sweep(sweepPoints(compiled.captured.graph)))
      plan.sweep.push_back({{point.budgetBytes},
                            Seconds(point.predictedStepSeconds),
                            {Seconds(point.lowerBoundSeconds), point.boundBy}});
    return report::plannedPage(facts, plan);
  });
}

} // namespace memopt
