/// \file
/// The names under which the command's JSON and the Python package give the fields of a report or a sweep.
#pragma once

#include "memopt/sweep.h"

namespace memopt {

/// Sets each field that both have in `fields`, which is indexed by name.
template <class Fields> void addReportFields(Fields &fields, const Report &report) {
  fields["mode"] = report.mode;
  fields["paged_because"] = report.pagedBecause;
  fields["device"] = report.device;
  fields["amp"] = report.amp;
  fields["budget_bytes"] = report.budgetBytes;
  fields["peak_bytes"] = report.peakBytes;
  fields["arena_bytes"] = report.arenaBytes;
  fields["live_peak_bytes"] = report.livePeakBytes;
  fields["resident_bytes"] = report.residentBytes;
  fields["min_budget_bytes"] = report.minBudgetBytes;
  fields["context_bytes"] = report.contextBytes;
  fields["host_bytes"] = report.hostBytes;
  fields["planned_host_bytes"] = report.plannedHostBytes;
  fields["parameter_bytes"] = report.parameterBytes;
  fields["parameter_count"] = report.parameterCount;
  fields["to_device_bytes"] = report.toDeviceBytes;
  fields["to_host_bytes"] = report.toHostBytes;
  fields["from_disk_bytes"] = report.fromDiskBytes;
  fields["to_disk_bytes"] = report.toDiskBytes;
  fields["compressed_weight_bytes"] = report.compressedWeightBytes;
  fields["compressed_bytes"] = report.compressedBytes;
  fields["offloaded_bytes"] = report.offloadedBytes;
  fields["recomputed_bytes"] = report.recomputedBytes;
  fields["world_size"] = report.worldSize;
  fields["gathered_bytes"] = report.gatheredBytes;
  fields["reduced_bytes"] = report.reducedBytes;
  fields["categories"] = report.categories;
  fields["solver_runs"] = report.solverRuns;
  fields["plans_from_templates"] = report.plansFromTemplates;
  fields["direct_calls"] = report.directCalls;
  fields["capture_seconds"] = report.captureSeconds;
  fields["plan_seconds"] = report.planSeconds;
  fields["predicted_step_seconds"] = report.predictedStepSeconds;
  fields["lower_bound_seconds"] = report.lowerBoundSeconds;
  fields["bound_by"] = report.boundBy;
}

template <class Fields> void addPointFields(Fields &fields, const SweepPoint &point) {
  fields["budget_bytes"] = point.budgetBytes;
  fields["predicted_step_seconds"] = point.predictedStepSeconds;
  fields["lower_bound_seconds"] = point.lowerBoundSeconds;
  fields["bound_by"] = point.boundBy;
}

template <class Fields> void addRowFields(Fields &fields, const SweepRow &row) {
  addPointFields(fields, row);
  fields["device_bytes"] = row.deviceBytes;
  fields["host_bytes"] = row.hostBytes;
  fields["from_disk_bytes"] = row.fromDiskBytes;
}

/// All but the rows.
template <class Fields> void addSweepFields(Fields &fields, const Sweep &sweep) {
  fields["machine"] = sweep.machine;
  fields["is_estimate"] = sweep.isEstimate;
  fields["amp"] = sweep.amp;
  fields["parameter_count"] = sweep.parameterCount;
  fields["min_budget_bytes"] = sweep.minBudgetBytes;
  fields["resident_bytes"] = sweep.residentBytes;
  fields["shortage"] = sweep.shortage;
}

} // namespace memopt
