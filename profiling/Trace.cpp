#include "profiling/Trace.h"

#include "engine/paged/PagedEngine.h"
#include "ir/text/Text.h"
#include "passes/planning/Lifetimes.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SetVector.h>

#include <set>

namespace memopt::profiling {
namespace {

using compiler::Purpose;
using engine::PagedEngine;
using engine::PagedRun;
using ir::Role;
using runtime::Pager;

/// What a step holds at one moment besides its state.
struct Holding {
  Bytes inputs, activations, temporaries;

  Bytes &of(Role role) {
    return role == Role::Activation                        ? activations
           : role == Role::Input || role == Role::Constant ? inputs
                                                           : temporaries;
  }
  Bytes total() const { return inputs + activations + temporaries; }
};

/// Gathers the operators, and keeps what the fullest one held.
struct TraceBuilder {
  MemoryTrace trace;
  Holding fullest;

  void add(TracedOperator op, Holding holding) {
    op.nonModelBytes = holding.total().count;
    trace.operators.push_back(std::move(op));
    if (holding.total() > fullest.total())
      fullest = holding;
  }

  MemoryTrace finish(const engine::ModelContext &model) && {
    const ir::ChunkLayout &layout = model.store.layout();
    Bytes buffers;
    for (const frontend::ModelTensor &tensor : model.compiler.tensors())
      if (tensor.state.role != Role::Parameter)
        buffers += aligned(runtime::extent(tensor.state.view));
    for (TracedOperator &op : trace.operators)
      op.nonModelBytes += buffers.count;
    trace.peak.categories = {{"parameters", layout.weightBytes().count},
                             {"gradients", layout.gradientBytes(model.options.accumulate > 1).count},
                             {"optimizer_state", layout.optimizerBytes().count},
                             {"buffers", buffers.count},
                             {"inputs", fullest.inputs.count},
                             {"activations", fullest.activations.count},
                             {"temporaries", fullest.temporaries.count}};
    for (const auto &[category, bytes] : trace.peak.categories)
      trace.peak.totalBytes += bytes;
    trace.device = compiler::nameOf(model.options.device);
    trace.amp = compiler::nameOf(model.options.amp);
    return std::move(trace);
  }
};

/// Where a paged tensor starts: a page, and a byte in it.
std::pair<const runtime::Page *, int64_t> placeOf(const at::Tensor &tensor) {
  return {Pager::pageOf(tensor).get(),
          Pager::startOf(tensor.storage()).count + tensor.storage_offset() * tensor.element_size()};
}

using PageSet = std::set<std::weak_ptr<runtime::Page>, std::owner_less<>>;

/// Adds a call of a paged step, and its results to `made`. A page counts for as long as the model holds it,
/// wherever the pager has put it.
void addPagedCall(TraceBuilder &builder, const PagedRun::Finished &call, PageSet &made) {
  std::erase_if(made, [](const auto &entry) {
    const runtime::PagePtr page = entry.lock();
    return !page || page->dead;
  });
  Bytes results;
  for (const at::Tensor &tensor : call.tensors) {
    const runtime::PagePtr page = Pager::pageOf(tensor);
    if (page && (page->role == Role::Activation || page->role == Role::Temporary) && made.insert(page).second)
      results += aligned(page->size);
  }
  Holding holding;
  for (const auto &entry : made)
    if (const runtime::PagePtr page = entry.lock())
      holding.of(page->role) += aligned(page->size);
  holding.inputs = call.statistics.live - holding.total();
  const Bytes workspace = std::max(call.statistics.lastKernel - results, Bytes{});
  holding.temporaries += workspace;
  builder.add({call.op, call.module, ir::nameOf(call.phase), 0, workspace.count}, holding);
}

void rehearse(TraceBuilder &builder, engine::ModelContext &model, const Inputs &example) {
  PagedEngine engine(model, PagedEngine::prepare(model, example, Purpose::Train));
  const std::vector<frontend::ModelTensor> &tensors = model.compiler.tensors();
  std::map<std::pair<const runtime::Page *, int64_t>, size_t> parameters;
  for (size_t index = 0; index < tensors.size(); ++index)
    if (tensors[index].state.role == Role::Parameter && engine.modelTensors()[index].numel() > 0)
      parameters[placeOf(frontend::WorkingCopies::narrow(engine.modelTensors()[index]))] = index;
  llvm::SetVector<size_t> used;
  PageSet made;
  engine.watch([&](const PagedRun::Finished &call) {
    addPagedCall(builder, call, made);
    for (const at::Tensor &view : call.tensors)
      if (const auto page = Pager::pageOf(view); page && page->role == Role::Parameter && view.numel() > 0)
        if (const auto after = parameters.upper_bound(placeOf(view)); after != parameters.begin())
          used.insert(std::prev(after)->second);
  });
  engine.rehearse(example, Purpose::Train);
  for (size_t index = 0; index < tensors.size(); ++index)
    if (tensors[index].state.role == Role::Parameter)
      used.insert(index);
  for (size_t index : used)
    builder.trace.parameterOrder.push_back(tensors[index].state.name);
}

/// A recomputed tensor is a buffer of its own, so lifetimes show what is dropped, and ignore what is moved.
void readPlan(TraceBuilder &builder, const ir::Graph &plan) {
  const std::vector<passes::Lifetime> lifetimes = passes::findLifetimes(plan);
  std::vector<Holding> change(plan.nodes.size() + 1);
  for (size_t id = 0; id < lifetimes.size(); ++id) {
    const ir::Buffer &buffer = plan.buffers[id];
    const bool whole = buffer.role == Role::Input || buffer.role == Role::Constant;
    if (lifetimes[id].first < 0 ||
        !(whole || buffer.role == Role::Activation || buffer.role == Role::Temporary))
      continue;
    change[whole ? 0 : lifetimes[id].first].of(buffer.role) += aligned(buffer.size);
    change[whole ? plan.nodes.size() : lifetimes[id].last + 1].of(buffer.role) -= aligned(buffer.size);
  }
  Holding holding;
  for (size_t position = 0; position < plan.nodes.size(); ++position) {
    for (Role role : {Role::Input, Role::Activation, Role::Temporary})
      holding.of(role) += change[position].of(role);
    const ir::Node &node = plan.nodes[position];
    if (node.kind != ir::NodeKind::Call || node.op.starts_with("memopt."))
      continue;
    Bytes workspace;
    for (const ir::Operand &operand : node.operands)
      if (operand.access == ir::Access::Workspace)
        workspace += aligned(plan.buffers[operand.buffer].size);
    builder.add({node.op, node.module, ir::shownPhaseOf(node), 0, workspace.count}, holding);
  }
}

/// Each chunk holds one format, so the layout alone does not give the order of first use.
void listParameters(TraceBuilder &builder, const ir::Graph &logical, const ir::ChunkLayout &layout) {
  llvm::SetVector<const ir::ChunkMember *> used;
  for (const ir::Node &node : logical.nodes) {
    for (const ir::Operand &operand : node.operands) {
      const ir::Buffer &buffer = logical.buffers[operand.buffer];
      if (buffer.role != Role::Parameter || node.op.starts_with("memopt."))
        continue;
      const Bytes start{operand.offset * ir::elementSize(operand.dtype)};
      for (const ir::ChunkMember &member :
           std::ranges::find(layout.chunks, buffer.name, &ir::Chunk::name)->members)
        if (member.offset <= start && start < member.offset + member.size)
          used.insert(&member);
    }
  }
  for (const ir::Chunk &chunk : layout.chunks)
    for (const ir::ChunkMember &member : chunk.members)
      used.insert(&member);
  for (const ir::ChunkMember *member : used)
    builder.trace.parameterOrder.push_back(member->name);
}

} // namespace

MemoryTrace trace(std::unique_ptr<frontend::Source> source, const Inputs &example, const Options &given) {
  if (given.infer)
    throw Failure("a trace is of a training step", "leave out `infer`");
  Options options = given;
  options.ranks.reset();
  options.plan.clear();
  if (options.recompute != Recompute::Always)
    options.recompute = Recompute::Never;
  engine::ModelContext model(std::move(source), options);
  TraceBuilder builder;
  if (options.recompute == Recompute::Never) {
    rehearse(builder, model, example);
  } else {
    try {
      const compiler::Compiled compiled =
          model.compiler.compile(example, kindOf(Purpose::Train, model.options), [] {});
      readPlan(builder, compiled.planned);
      listParameters(builder, compiled.captured.graph, model.store.layout());
    } catch (const NotPlannable &obstacle) {
      throw Failure("recomputation is traced from a plan, and there is none because " + obstacle.cause(),
                    "leave out --recompute always");
    }
  }
  return std::move(builder).finish(model);
}

} // namespace memopt::profiling
