#include "compiler/Search.h"

#include "compiler/StoredPlan.h"
#include "runtime/executor/Executor.h"
#include "solver/Solver.h"
#include "support/Size.h"

#include <future>

namespace memopt::compiler {
namespace {

/// The simulator does not see what launching more kernels costs.
constexpr double kGainForMoreTiles = 0.01;

/// How often the caller's thread looks for an interrupt while it waits for other threads' plans.
constexpr std::chrono::milliseconds kInterruptInterval{20};

/// Which state a fixed share keeps resident depends on the budget, so larger ones are tried until one works.
[[noreturn]] void refusePlacement(const ir::Graph &logical, passes::PlanRequest request, Bytes shortfall) {
  const Bytes given = request.budget;
  request.hostBudget.reset();
  while (shortfall > Bytes{}) {
    const Bytes next = request.budget + std::max(std::exchange(shortfall, {}), {request.budget.count / 200});
    request.budget = roundedBudget(next);
    llvm::consumeError(
        llvm::handleErrors(passes::plan(logical, request).takeError(),
                           [&](const solver::ShortOfRoom &room) { shortfall = room.shortfall; }));
  }
  throw BudgetError("the model cannot run within " + toString(given) +
                        "\nnote: the fixed shares of offloading keep too much state on the device"
                        "\nhint: raise --budget to " +
                        asBudget(request.budget) + ", or raise --offload-param-frac or --offload-optim-frac",
                    request.budget.count);
}

/// A plan that took longer than this to find is kept on disk.
constexpr std::chrono::milliseconds kWorthKeepingPlan{500};

llvm::Expected<ir::Graph> findOrSolve(const ir::Graph &logical, const passes::PlanRequest &request,
                                      std::atomic<int64_t> &runs) {
  if (std::optional<ir::Graph> kept = findKeptPlan(logical, request))
    return std::move(*kept);
  ++runs;
  const auto start = std::chrono::steady_clock::now();
  llvm::Expected<ir::Graph> planned = passes::plan(logical, request);
  if (planned && std::chrono::steady_clock::now() - start > kWorthKeepingPlan)
    keepPlan(logical, request, *planned);
  return planned;
}

} // namespace

ir::Graph Search::solve(const Compiled &candidate) const {
  const ir::Graph &logical = candidate.captured.graph;
  if (residents) {
    passes::PlanRequest beside = candidate.request;
    beside.residents = residents;
    llvm::Expected<ir::Graph> planned = findOrSolve(logical, beside, runs);
    if (planned)
      return std::move(*planned);
    if (const std::string cause = llvm::toString(planned.takeError()); mustKeepResidents)
      throw Failure(cause);
  }
  llvm::Expected<ir::Graph> planned = findOrSolve(logical, candidate.request, runs);
  if (planned)
    return std::move(*planned);
  Bytes onDevice, onHost, resident;
  const std::string cause = llvm::toString(llvm::handleErrors(
      planned.takeError(), [&](const solver::ShortOfRoom &room) { onDevice = room.shortfall; },
      [&](const solver::OverHostBudget &over) {
        onHost = over.needed - over.budget;
        resident = over.resident;
      }));
  if (onDevice > Bytes{})
    refusePlacement(logical, candidate.request, onDevice);
  if (onHost > Bytes{})
    pool.refuseHost(onHost, {resident.count / 2}); // A fast plan has fewer residents than the most frugal.
  throw Failure(cause, "raise --budget or --host-budget, or free host memory");
}

Compiled Search::fastest(std::vector<Compiled> candidates) const {
  const std::function<void()> checkInterrupt = candidates.front().request.checkInterrupt;
  std::vector<std::future<void>> solved;
  for (Compiled &candidate : candidates)
    solved.push_back(std::async(solved.empty() ? std::launch::deferred : std::launch::async, [&] {
      candidate.planned = solve(candidate);
      candidate.summary = passes::summarize(candidate.planned, candidate.request);
    }));
  Compiled *best = nullptr;
  for (size_t index = 0; index < candidates.size(); ++index) {
    while (checkInterrupt && solved[index].wait_for(kInterruptInterval) == std::future_status::timeout)
      checkInterrupt();
    try {
      solved[index].get();
      if (!best || candidates[index].summary.time < best->summary.time * (1 - kGainForMoreTiles))
        best = &candidates[index];
    } catch (const Failure &) {
      if (!best && index + 1 == candidates.size())
        throw;
    }
  }
  best->spill = runtime::Executor::spillSize(best->planned);
  return std::move(*best);
}

} // namespace memopt::compiler
