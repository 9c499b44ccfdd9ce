#include "solver/PackCsv.h"
#include "tests/packer/MiniMalloc.h"
#include "tests/packer/TrainingStep.h"

#include <benchmark/benchmark.h>

namespace memopt::solver::testing {
namespace {

void packMiniMallocProblem(benchmark::State &state) {
  const auto letter = static_cast<char>('A' + state.range(0));
  const std::optional<std::string> text = readMiniMallocProblem(letter);
  if (!text)
    return state.SkipWithError(kMiniMallocMissing);
  for ([[maybe_unused]] auto iteration : state) {
    llvm::Expected<PackedCsv> packed = packCsv(*text, "problem.csv", kMiniMallocCapacity);
    if (!packed)
      return state.SkipWithError(llvm::toString(packed.takeError()).c_str());
    if (!packed->fits)
      return state.SkipWithError("found no fit");
    state.counters["blocks"] = static_cast<double>(packed->blocks);
  }
  state.SetLabel(std::string(1, letter));
}
BENCHMARK(packMiniMallocProblem)->DenseRange(0, 'K' - 'A')->Unit(benchmark::kMillisecond);

void packTrainingStep(benchmark::State &state) {
  const auto argument = [&](size_t index) { return static_cast<int>(state.range(index)); };
  const std::vector<Block> blocks =
      TrainingStep({.layers = argument(0), .keptPercent = argument(1), .window = argument(2), .seed = 3})
          .blocks;
  Bytes height;
  for ([[maybe_unused]] auto iteration : state)
    height = packQuickly(blocks).height;
  state.counters["blocks"] = static_cast<double>(blocks.size());
  state.counters["waste%"] =
      100 * (static_cast<double>(height.count) / static_cast<double>(livePeak(blocks).count) - 1);
}
BENCHMARK(packTrainingStep)
    ->ArgNames({"layers", "kept", "window"})
    ->ArgsProduct({{20, 200, 2000}, {50}, {20}})
    ->ArgsProduct({{20, 200, 2000}, {10, 0}, {100}})
    ->Unit(benchmark::kMillisecond);

} // namespace
} // namespace memopt::solver::testing

BENCHMARK_MAIN();
