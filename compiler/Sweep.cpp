#include "compiler/Sweep.h"

#include "compiler/Compiler.h"
#include "compiler/Rewriter.h"
#include "compiler/Settings.h"
#include "support/EvenShare.h"
#include "support/MachineFile.h"
#include "support/Ranges.h"
#include "support/Resources.h"
#include "support/Size.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::compiler {
namespace {

/// What the CUDA context and the libraries' handles take of a GPU, outside the budget.
constexpr Bytes kCudaContext{gib(0.85)};

/// The budget that a process which has the GPU to itself can count on.
Bytes largestBudgetOn(const GpuSpec &gpu) {
  constexpr Bytes kReserved{gib(1.25)}, kStep{gib(0.5)};
  const Bytes left = gpu.memory - kReserved;
  return left < kStep ? Bytes{gpu.memory.count / 2} : kStep * (left.count / kStep.count);
}

/// Keeps the three leading bits, so that it reads as 6, 7, 8, 10, 12, 14, 16 or 20 of some unit.
Bytes roundNumberNear(double bytes) {
  const double unit = std::exp2(std::floor(std::log2(bytes)) - 2);
  return aligned({std::llround(std::round(bytes / unit) * unit)});
}

/// From the largest down, in equal ratios. They stop short of the minimum, where a plan has no room to
/// overlap anything and takes long to find.
std::vector<Bytes> budgetsToTry(const passes::Footprint &footprint, Bytes limit, int points) {
  constexpr double kWidestRatio = 0.5;
  const Bytes largest = std::min(limit, std::max(roundedBudget(footprint.resident), footprint.minimum));
  const auto top = static_cast<double>(largest.count);
  const double range = static_cast<double>(footprint.minimum.count) / std::max(top, 1.0);
  const double ratio = std::max(std::pow(range, 1.0 / points), kWidestRatio);
  std::vector<Bytes> budgets{largest};
  for (int point = 1; point < points && top * std::pow(ratio, point) >= 1; ++point)
    if (const Bytes next = roundNumberNear(top * std::pow(ratio, point));
        next < budgets.back() && next >= footprint.minimum)
      budgets.push_back(next);
  return budgets;
}

/// Sets `flag` on chunks of about `wanted` in all, spread over the step. Returns what they fall short of
/// that.
Bytes markEvenly(std::vector<ir::Chunk> &chunks, bool ir::Chunk::*flag, Bytes wanted,
                 llvm::function_ref<Bytes(const ir::Chunk &)> sizeOf) {
  const Bytes total = sumOf(chunks, sizeOf);
  EvenShare share(wanted, total, EvenShare::Rounding::Up);
  for (ir::Chunk &chunk : chunks)
    chunk.*flag = share.picks(sizeOf(chunk), sizeOf(chunk) > Bytes{});
  return wanted - total;
}

} // namespace

/// No file is needed to price a read, so this takes it that all frozen weights have one. As in the store,
/// those go first, and then optimizer state if there is a folder for it.
ir::ChunkLayout Compiler::withExcessOnDisk(ir::ChunkLayout layout, const ir::Graph &step) {
  // The host reads through a block of the largest chunk's size, and one chunk more or less must not matter.
  const Bytes held = layout.weightBytes() + layout.optimizerBytes() +
                     layout.gradientBytes(options.accumulate > 1) +
                     largestOf(layout.chunks, &ir::Chunk::size) * 2;
  const Bytes left = markEvenly(layout.chunks, &ir::Chunk::weightsOnDisk, excessOnHost(step, held),
                                [](const ir::Chunk &chunk) { return chunk.format ? Bytes{} : chunk.size; });
  if (!options.offloadDir.empty())
    markEvenly(layout.chunks, &ir::Chunk::stateOnDisk, left, std::mem_fn(&ir::Chunk::optimizerBytes));
  return layout;
}

BudgetSweep Compiler::sweep(const Inputs &inputs, const StepKind &kind, int points) {
  const std::shared_ptr<void> active = pool.device().activate();
  const std::shared_ptr<void> preparing = progress.begin();
  const bool isEstimate = profiler->absentGpu.has_value();
  const Bytes process = isEstimate ? kProcessWithCuda : processMemory();
  // The real run will have the weights in files, and so will not keep a copy of those that it rounds.
  for (frontend::ModelTensor &tensor : state)
    tensor.state.isEmpty = false;
  restart(state);
  lendScratch();
  profiler->largestUsable = isEstimate ? Bytes{INT64_MAX} : wholeRoom();
  profiler->guesses = model->runsInEveryCall();
  const frontend::Captured captured = captureStep(inputs, kind);

  std::optional<Rewriter> rewriter;
  const auto rewrite = [&] {
    rewriter.emplace(captured, Rewriter::Context{*profiler, store, options, machine, kind});
  };
  rewrite();
  BudgetSweep found{.footprint = rewriter->smallest().footprint,
                    .machine = machine.name,
                    .amp = options.amp,
                    .isEstimate = isEstimate};
  found.footprint.resident = rewriter->variant({}).footprint.resident;
  for (const frontend::ModelTensor &tensor : state)
    if (tensor.state.role == ir::Role::Parameter)
      found.parameterCount += ir::elementCount(tensor.state.modelView());
  if (found.footprint.minimum > planningBudget) {
    found.shortage = describeShortage(found.footprint);
    if (isEstimate && found.footprint.minimum + kCudaContext > profiler->absentGpu->memory)
      found.shortage += "\nnote: that budget needs a larger GPU";
    return found;
  }

  const Rung rung{.kind = kind};
  const Search search{pool, searches};
  for (const Bytes budget : budgetsToTry(found.footprint, planningBudget, points)) {
    planningBudget = budget;
    const size_t tables = store.layout().tablesAtHome.size();
    chooseTablesAtHome(captured.graph);
    if (store.layout().tablesAtHome.size() != tables)
      rewrite();
    const std::vector<const Variant *> variants = rewriter->candidates(budget);
    if (variants.empty())
      break;
    try {
      const Compiled plan = search.fastest(candidatesFor(rung, *rewriter, variants));
      const ir::Graph &logical = plan.captured.graph;
      const passes::Summary &summary = plan.summary;
      found.points.push_back({.budget = budget,
                              .device = summary.arena + pageTablesFor(summary.host) +
                                        (isEstimate ? kCudaContext : pool.device().contextMemory()),
                              .host = process + arenaOnHost(summary.arena) + store.hostBytesBeside(logical) +
                                      roomForPlans + summary.host + summary.staging,
                              .fromDisk = summary.fromDisk,
                              .time = summary.time,
                              .bound = passes::lowerBound(logical, plan.request)});
    } catch (const runtime::ShortOfHost &lack) {
      found.shortage = lack.what();
      break;
    } catch (const BudgetError &lack) { // A fixed placement keeps too much on the device.
      found.shortage = lack.what();
      break;
    }
  }
  std::ranges::reverse(found.points);
  // A plan for a smaller budget is a plan for a larger one too.
  for (size_t index = 1; index < found.points.size(); ++index) {
    BudgetSweep::Point &point = found.points[index];
    if (const BudgetSweep::Point &smaller = found.points[index - 1]; smaller.time < point.time)
      point = {point.budget, smaller.device, smaller.host, smaller.fromDisk, smaller.time, smaller.bound};
  }
  return found;
}

BudgetSweep sweepBudgets(std::unique_ptr<frontend::Source> source, const Inputs &example, Options options,
                         int points) {
  if (points < 1)
    throw Failure("the number of points must be 1 or more");
  if (options.mode == Mode::Paged)
    throw Failure("paged mode has no plan to predict from", "leave out --mode paged");
  options.planOnly = true;
  const std::optional<GpuSpec> gpu =
      options.machineFile.empty() ? std::nullopt : findMachine(options.machineFile).gpu;
  const std::optional<int64_t> asked = options.budget;
  if (gpu) {
    options.device = Backend::Cpu;
    options.budget =
        asked && Bytes{*asked} + kCudaContext <= gpu->memory ? *asked : largestBudgetOn(*gpu).count;
    if (options.amp == Amp::Auto)
      options.amp = gpu->hasBf16() ? Amp::Bf16 : Amp::Fp16;
  }
  runtime::MemoryPool pool = openPool(options);
  runtime::Store store(pool, options.ranks);
  const std::string folder = options.offloadDir;
  if (gpu) // The folder is on the other machine, so it cannot be checked.
    options.offloadDir.clear();
  options = resolve(options, pool);
  options.offloadDir = folder;
  if (asked && asked != options.budget)
    options.notice("the GPU has room for only " + toString(pool.budget()) + ", so that is the budget");
  Compiler compiler(std::move(source), options, store, gpu);
  try {
    return compiler.sweep(example, kindOf(purposeOf(options), options), points);
  } catch (const NotPlannable &obstacle) {
    throw Failure("the model would run in paged mode, which has no prediction, because " + obstacle.cause(),
                  "measure a step on the GPU itself, or change that part of the model");
  }
}

} // namespace memopt::compiler
