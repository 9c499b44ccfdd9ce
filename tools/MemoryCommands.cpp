#include "tools/MemoryCommands.h"

#include "tools/Console.h"

#include <llvm/Support/FormatVariadic.h>
#include <nlohmann/json.hpp>

#include <set>

namespace memopt::tool {
namespace {

void printSnapshot(const MemorySnapshot &peak) {
  printLine(styled("Peak with nothing offloaded: " + toString(Bytes{peak.totalBytes}), Style::Bold));
  std::multimap<int64_t, std::string, std::greater<>> bySize;
  for (const auto &[category, bytes] : peak.categories)
    if (bytes > 0)
      bySize.emplace(bytes, category);
  for (auto [bytes, category] : bySize) {
    std::replace(category.begin(), category.end(), '_', ' ');
    printLine(llvm::formatv("  {0,-16} {1,10}  {2}", category, toString(Bytes{bytes}),
                            bar(static_cast<double>(bytes) / static_cast<double>(peak.totalBytes), 24)));
  }
}

/// One operator for each module, since neighbours hold nearly the same.
void printFullest(std::vector<TracedOperator> operators) {
  constexpr size_t kShown = 5;
  printLine(
      styled(llvm::formatv("\nMost non-model memory, of {0} operators", operators.size()), Style::Bold));
  std::ranges::stable_sort(operators, std::greater<>(), &TracedOperator::nonModelBytes);
  std::set<std::string> modules;
  for (const TracedOperator &op : operators) {
    if (modules.size() == kShown || !modules.insert(op.module).second)
      continue;
    printLine(llvm::formatv("  {0,10}  {1,-9} {2}{3}{4}", toString(Bytes{op.nonModelBytes}), op.phase,
                            op.name, op.module.empty() ? "" : " in " + op.module,
                            op.workspaceBytes > 0 ? " (workspace " + toString(Bytes{op.workspaceBytes}) + ")"
                                                  : ""));
  }
}

void printChunks(const ChunkConfiguration &found) {
  printLine(llvm::formatv("Chunk size: {0:N} elements{1}", found.chunkSize,
                          found.keepGathered ? ", one chunk that is kept gathered" : ""));
  printLine(llvm::formatv("Padding on {0:N} elements", found.totalElements));
  printLine(llvm::formatv("  as ColossalAI reports it  {0,14:N}", found.wasted));
  printLine(llvm::formatv("  with every parameter      {0,14:N}", found.trueWasted));
  printLine(llvm::formatv("  in mem-opt's own layout   {0,14:N}", found.layoutWasted));
}

} // namespace

Json describeTrace(const MemoryTrace &trace) {
  printSnapshot(trace.peak);
  printFullest(trace.operators);
  Json operators = Json::array(), nonModel = Json::array();
  for (const TracedOperator &op : trace.operators) {
    nonModel.push_back(op.nonModelBytes);
    operators.push_back({{"name", op.name},
                         {"module", op.module},
                         {"phase", op.phase},
                         {"non_model_bytes", op.nonModelBytes},
                         {"workspace_bytes", op.workspaceBytes}});
  }
  return {{"device", trace.device},
          {"amp", trace.amp},
          {"peak_bytes", trace.peak.totalBytes},
          {"categories", trace.peak.categories},
          {"non_model_bytes", nonModel},
          {"operators", operators},
          {"parameter_order", trace.parameterOrder}};
}

Json runChunks(const Arguments &arguments) {
  if (arguments.file.empty() == arguments.sizes.empty())
    throw UsageError("chunks takes either a model or --sizes", "see mem-opt chunks --help");
  ChunkSearchOptions options;
  options.searchRangeM = arguments.searchRangeM.value_or(options.searchRangeM);
  options.searchInterval = arguments.searchInterval.value_or(options.searchInterval);
  options.minChunkSizeM = arguments.minChunkSizeM.value_or(options.minChunkSizeM);
  options.filterExlargeParams = arguments.filterExlargeParams;
  options.worldSize = arguments.worldSize.value_or(options.worldSize);
  const ChunkConfiguration found = arguments.file.empty()
                                       ? searchChunks(arguments.sizes, options)
                                       : searchChunks(loadModel(arguments.file).module, options);
  printChunks(found);
  return {{"chunk_size", found.chunkSize},       {"wasted", found.wasted},
          {"keep_gathered", found.keepGathered}, {"total_numel", found.totalElements},
          {"true_wasted", found.trueWasted},     {"layout_wasted", found.layoutWasted}};
}

} // namespace memopt::tool
