#include "compiler/Template.h"

#include "ir/Editing.h"
#include "ir/fusion/Program.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringSet.h>

namespace memopt::compiler {
namespace {

using frontend::Captured;
using frontend::Port;

constexpr size_t kMostTemplates = 16;

void forEachPort(Captured &step, llvm::function_ref<void(Port &)> visit) {
  for (std::vector<Port> *ports :
       {&step.inputs, &step.outputs, &step.seeds, &step.backwardInputs, &step.backwardOutputs})
    llvm::for_each(*ports, visit);
  for (std::optional<Port> &port : step.inputGradients)
    if (port)
      visit(*port);
}

/// What the passes have measured is for one shape only.
void dropMeasurements(ir::Graph &graph) {
  for (ir::Node &call : graph.nodes) {
    std::erase_if(call.operands,
                  [](const ir::Operand &view) { return view.access == ir::Access::Workspace; });
    if (call.op == fusion::kOperator)
      ir::markUnmeasured(call);
  }
  ir::dropUnusedBuffers(graph);
}

/// A constant of the forward pass is taken from each new one. Any other stays as it is, and so is structure.
void sortOutConstants(Lowered &step, frontend::Outliner &out) {
  const auto isOfForward = [&](const ConstantOrigin &origin) {
    return std::cmp_less(origin.index,
                         origin.isFolded ? step.captured.forwardCalls : step.captured.forwardConstants);
  };
  ConstantOrigins renewed;
  for (const ir::Buffer &buffer : step.captured.graph.buffers) {
    if (buffer.role != ir::Role::Constant)
      continue;
    const std::vector<ConstantOrigin> &origins = step.origins[buffer.name];
    for (const ConstantOrigin &origin : llvm::make_filter_range(origins, isOfForward)) {
      out.addStructure({origin.isFolded, origin.index});
      renewed[buffer.name].push_back(origin);
    }
    if (origins.empty() || !llvm::all_of(origins, isOfForward))
      out.addText(buffer.name);
    else
      step.constants.erase(buffer.name);
  }
  step.origins = std::move(renewed);
}

/// Gives each constant of the forward pass its value in `forward`. Returns false if one has none, or two that
/// were equal are not.
bool renewConstants(Lowered &step, const frontend::StepSoFar &forward) {
  if (step.origins.empty())
    return true;
  const auto bufferOf = [&](const ConstantOrigin &origin) {
    return ir::soleResult(forward.graph.nodes[origin.index])->buffer;
  };
  std::vector<ir::BufferId> ids;
  for (const auto &[name, origins] : step.origins)
    for (const ConstantOrigin &origin : origins)
      if (origin.isFolded)
        ids.push_back(bufferOf(origin));
  std::vector<runtime::StateTensor> &constants = step.captured.constants = forward.constants;
  std::map<ir::BufferId, std::string> folded = foldInto(constants, forward.graph, ids);

  for (ir::Buffer &buffer : step.captured.graph.buffers) {
    const auto origins =
        buffer.role == ir::Role::Constant ? step.origins.find(buffer.name) : step.origins.end();
    if (origins == step.origins.end())
      continue;
    llvm::SmallVector<std::string, 2> names;
    for (const ConstantOrigin &origin : origins->second)
      names.push_back(origin.isFolded ? folded[bufferOf(origin)] : forward.constants[origin.index].name);
    if (step.constants.contains(buffer.name))
      names.push_back(buffer.name);
    if (!llvm::is_splat(names) || names.front().empty())
      return false;
    buffer.name = names.front();
  }
  matchConstants(step.captured.graph, constants);
  return true;
}

/// A row may have grown too long to be reduced in one block.
bool hasSoundPrograms(const ir::Graph &graph) {
  llvm::StringSet<> seen;
  return llvm::all_of(graph.nodes, [&](const ir::Node &call) {
    return call.op != fusion::kOperator || !seen.insert(call.arguments[1].text).second ||
           fusion::parse(call.arguments[1].text);
  });
}

/// Tiles are no affine function of the batch, so their numbers are worked out and given too.
std::vector<int64_t> withTileNumbers(std::vector<int64_t> numbers, llvm::ArrayRef<passes::TileGrid> grids) {
  for (const passes::TileGrid &grid : grids)
    for (const passes::Tile &tile : passes::tilesOf(grid))
      for (int64_t tokens : {grid.tokens, grid.tokens + 1}) // A shift of the labels drops one.
        numbers.insert(numbers.end(),
                       {tile.firstBatch, tile.batches, tile.firstToken, tile.tokensOf(tokens),
                        tile.batches * tile.tokensOf(tokens), tile.firstBatch * tokens + tile.firstToken});
  return numbers;
}

} // namespace

bool Templates::Template::serves(const Captured &step, const StepKind &wanted) const {
  const Captured &known = sample.captured;
  const frontend::StepOptions &how = wanted.how;
  if (forwardStructure != step.forwardOutline->structure || known.flags != step.flags ||
      how.train != kind.how.train || how.seeded.has_value() != kind.how.seeded.has_value())
    return false;
  if (how.seeded && (*how.seeded != known.seeded ||
                     how.backwardFlags.value_or(step.flagsAfterForward) != known.backwardFlags))
    return false;
  return !how.train ||
         (how.leftOut == kind.how.leftOut && wanted.update.accumulate == kind.update.accumulate &&
          wanted.update.needsStats == kind.update.needsStats);
}

void Templates::learn(Lowered step, const StepKind &kind) {
  const auto forward = step.captured.forwardOutline, backward = step.captured.backwardOutline;
  dropMeasurements(step.captured.graph);
  frontend::Outliner out;
  out.add(step.captured.graph);
  forEachPort(step.captured, [&](const Port &port) {
    out.addText(port.buffer);
    out.add(port.view);
  });
  sortOutConstants(step, out);
  std::vector<int64_t> grids;
  for (const passes::TileGrid &grid : step.grids) {
    out.addStructure(grid.count);
    grids.insert(grids.end(), {grid.batches, grid.tokens});
  }
  frontend::Outline outline = out.finish();
  if (backward)
    llvm::append_range(outline.numbers, backward->numbers);

  Template made{forward->structure, backward ? backward->structure : 0, outline.structure, kind};
  if (kind.how.seeded)
    made.kind.how.seeded = step.captured.seeded;
  const auto known = llvm::find_if(templates, [&](const Template &each) {
    return each.structure == made.structure && each.backwardStructure == made.backwardStructure &&
           each.sample.tiles == step.tiles && each.serves(step.captured, made.kind);
  });
  if (known == templates.end())
    templates.push_front(std::move(made));
  else
    templates.splice(templates.begin(), templates, known);
  Template &learning = templates.front();
  learning.toGrids.learn(forward->numbers, grids);
  learning.toStep.learn(withTileNumbers(forward->numbers, step.grids), outline.numbers);
  step.captured.forwardOutline = step.captured.backwardOutline = nullptr;
  learning.sample = std::move(step);
  keepLastUsed(kMostTemplates);
}

std::optional<Lowered> Templates::Template::instantiate(const frontend::StepSoFar &forward) const {
  const std::vector<int64_t> &given = forward.rest.forwardOutline->numbers;
  std::vector<passes::TileGrid> grids = sample.grids;
  if (!grids.empty()) {
    const auto numbers = toGrids.predict(given);
    if (!numbers)
      return std::nullopt;
    frontend::Filler filler(*numbers);
    for (passes::TileGrid &grid : grids)
      grid = {filler.take(), filler.take(), grid.count};
  }
  const auto numbers = toStep.predict(withTileNumbers(given, grids));
  if (!numbers)
    return std::nullopt;

  Lowered step = sample;
  Captured &captured = step.captured;
  frontend::Filler filler(*numbers);
  filler.fill(captured.graph);
  forEachPort(captured, [&](Port &port) { filler.fill(port.view); });
  captured.result = forward.rest.result;
  captured.forwardKey = forward.rest.forwardKey;
  if (!captured.backwardKey.empty())
    captured.backwardKey = frontend::Outline{backwardStructure, filler.rest.vec()}.key();
  return hasSoundPrograms(captured.graph) && renewConstants(step, forward) ? std::optional(std::move(step))
                                                                           : std::nullopt;
}

bool Templates::instantiate(const frontend::StepSoFar &forward, const StepKind &kind,
                            passes::TileCounts tiles, llvm::function_ref<bool(Lowered)> accept) {
  for (auto each = templates.begin(); each != templates.end(); ++each) {
    if (each->sample.tiles != tiles || !each->serves(forward.rest, kind))
      continue;
    if (std::optional<Lowered> step = each->instantiate(forward); step && accept(std::move(*step))) {
      templates.splice(templates.begin(), templates, each);
      return true;
    }
  }
  return false;
}

} // namespace memopt::compiler
