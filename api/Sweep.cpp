/// \file
/// The public functions of memopt/sweep.h, and the table that people read.

#include "memopt/sweep.h"

#include "api/Impl.h"
#include "compiler/Sweep.h"
#include "support/Cards.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FormatVariadic.h>

namespace memopt {
namespace {

Sweep sweepSource(llvm::function_ref<std::unique_ptr<frontend::Source>()> makeSource, const Inputs &example,
                  const Options &options, int points) {
  const compiler::BudgetSweep found =
      guarded([&] { return compiler::sweepBudgets(makeSource(), example, options, points); });
  Sweep result{.machine = found.machine,
               .isEstimate = found.isEstimate,
               .amp = compiler::nameOf(found.amp),
               .parameterCount = found.parameterCount,
               .minBudgetBytes = found.footprint.minimum.count,
               .residentBytes = found.footprint.resident.count,
               .shortage = found.shortage};
  for (const compiler::BudgetSweep::Point &point : found.points)
    result.rows.push_back(
        {{point.budget.count, point.time.count(), point.bound.time.count(), point.bound.resource},
         point.device.count,
         point.host.count,
         point.fromDisk.count});
  return result;
}

} // namespace

std::string Sweep::table() const {
  const auto size = [](int64_t bytes) { return toString(Bytes{bytes}); };
  std::vector<std::string> lines{
      llvm::formatv("{0} on {1} (amp {2}).", fits() ? "Fits" : "Does not fit", machine, amp)};
  const char *format = "  {0,9}  {1,10}  {2,11}  {3,8}  {4}";
  if (fits())
    lines.push_back(llvm::formatv(format, "budget", "GPU memory", "host memory", "step", "bound by"));
  for (const SweepRow &row : rows)
    lines.push_back(llvm::formatv(format, size(row.budgetBytes), size(row.deviceBytes), size(row.hostBytes),
                                  toString(Seconds(row.predictedStepSeconds)),
                                  row.boundBy + (row.fromDiskBytes > 0
                                                     ? "; reads " + size(row.fromDiskBytes) + " from the disk"
                                                     : "")));
  if (!shortage.empty())
    lines.push_back(fits() ? "In smaller budgets, " + shortage.substr(0, shortage.find('\n')) + "."
                           : shortage);
  lines.push_back(llvm::formatv("The smallest budget is {0}. With no budget, the step takes {1}.",
                                size(minBudgetBytes), size(residentBytes)));
  if (fits())
    lines.emplace_back("A plan takes as much host memory as makes it faster, up to --host-budget.");
  if (isEstimate)
    lines.emplace_back("These are estimates from the card's specifications, not measurements.");
  return llvm::join(lines, "\n");
}

Sweep sweep(const torch::jit::Module &module, const Inputs &example, const Options &options, int points) {
  return sweepSource([&] { return frontend::makeScriptSource(module); }, example, options, points);
}

Sweep sweep(Function function, const NamedTensors &tensors, const Inputs &example, const Options &options,
            int points) {
  return sweepSource([&] { return frontend::makeCallableSource(std::move(function), tensors); }, example,
                     options, points);
}

Sweep sweep(Callable callable, const Inputs &example, const Options &options, int points) {
  Options planned = options;
  planned.ownLoop |= callable.runsInEveryCall;
  return sweepSource([&] { return sourceOf(std::move(callable)); }, example, planned, points);
}

std::vector<std::string> knownCards() { return cardNames(); }

std::string describeMachine(const std::string &card) {
  return guarded([&] { return toJsonText(findMachine(card)); });
}

} // namespace memopt
