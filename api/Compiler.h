/// \file
/// From a model and a batch to a verified plan: capture, clean up, chunk, solve. Throws `Failure`, or
/// `BudgetError` where the device budget is at fault.
#pragma once

#include "api/StepKind.h"
#include "frontend/Capture.h"

namespace memopt::api {

struct Compiled {
  frontend::Captured captured; ///< Its graph is the chunked logical graph.
  ir::Graph planned;
  passes::PlanRequest request;
  passes::Footprint footprint;
  passes::Summary summary;
  bool wasStored = false;
  Seconds captureTime{0}, planTime{0};
};

class Compiler {
public:
  /// `options` are resolved. They and `store` must outlive the compiler. Registers the model's state.
  Compiler(std::unique_ptr<frontend::Source> source, const Options &options, runtime::Store &store);

  /// The first call lays out the chunks. Later plans keep the store's residents where they are if they can.
  /// Profiles in the part of the arena that no resident holds, so the lanes must be idle.
  Compiled compile(const Inputs &inputs, const StepKind &kind);

  /// Captures again, after attributes of the model have changed. If only scalar arguments differ, the plan
  /// is `old`'s with those replaced.
  Compiled refresh(const Compiled &old, const Inputs &inputs, const StepKind &kind);

  /// Gives the store a layout if no capture has, and returns the host memory left once it holds all state.
  std::optional<Bytes> prepareForPaging();

  [[noreturn]] void refuseBudget(const passes::Footprint &footprint) const;

  /// The budget, or less if the device does not have that much.
  Bytes arenaLimit() const { return limit; }

  frontend::Source &source() const { return *model; }
  const std::vector<frontend::ModelTensor> &tensors() const { return state; }

private:
  frontend::Captured capture(const Inputs &inputs, const frontend::StepOptions &how);
  frontend::Captured captureLogical(const Inputs &inputs, const StepKind &kind);
  passes::PlanRequest requestFor(const Compiled &compiled, const StepKind &kind);
  bool restore(Compiled &compiled) const;
  ir::Graph solve(Compiled &compiled) const;
  Compiled planCaptured(frontend::Captured captured, const StepKind &kind);
  void measureHostRoom();
  [[noreturn]] void refuseHost(Bytes shortfall) const;

  std::unique_ptr<frontend::Source> model;
  const Options &options;
  runtime::Store &store;
  std::vector<frontend::ModelTensor> state;
  Bytes limit, planningBudget;
  std::optional<Bytes> hostRoom; ///< What the process could still take before it held any state.
  solver::Machine machine;
  std::optional<frontend::Profiler> profiler;
  int64_t captures = 0;
  bool isFirst = true;
};

} // namespace memopt::api
