#include "engine/Session.h"

#include "engine/UnplannedEngine.h"
#include "engine/paged/PagedEngine.h"
#include "engine/sharded/Consistency.h"
#include "engine/state/CopySpill.h"
#include "runtime/Tensors.h"
#include "runtime/optimizer/UpdateRule.h"
#include "runtime/state/Gradients.h"
#include "runtime/state/Quantized.h"
#include "runtime/state/StateValues.h"
#include "support/Failure.h"
#include "support/Resources.h"

namespace memopt::engine {

Session::Session(std::unique_ptr<frontend::Source> source, const std::optional<Inputs> &example,
                 const Options &given)
    : ModelContext(std::move(source), given) {
  if (options.ranks)
    requireSameModel(*this);
  for (const frontend::ModelTensor &tensor : compiler.tensors())
    if (tensor.state.isEmpty)
      empty.insert(tensor.state.name);
  if (example) {
    exampleSize = example->size();
    plan(*example, compiler::purposeOf(options));
    return;
  }
  compiler.expectLargerBatches();
  // The caller may change the original's weights, or want their memory back.
  for (frontend::ModelTensor &tensor : unplanned.emplace(compiler.tensors()))
    runtime::copySource(tensor.state);
  awaitFirstCall();
}

void Session::requireValues(const char *what) const {
  if (!empty.empty())
    throw Failure(
        c10::str("cannot ", what, ": ", *empty.begin(),
                 empty.size() > 1 ? c10::str(" and ", empty.size() - 1, " more have") : " has", " no data"),
        "load the model's weights first; a buffer that no file holds must be built off the meta device");
}

void Session::plan(const Inputs &example, Purpose purpose) {
  if (options.mode == Mode::Paged)
    startPaging("paged mode was asked for", example, purpose);
  withFallback(example, purpose, [&] {
    if (isPaged())
      return;
    current = std::make_unique<PlannedEngine>(*this, example, purpose);
    current->beforeWrites = [this](llvm::ArrayRef<ir::Buffer> buffers) {
      for (const ir::Buffer &buffer : buffers)
        writtenByModel.insert(buffer.name);
      loop().beforeWrites(buffers);
    };
    current->beforeOtherParameters = [this] { loop().gradients.moveToHost(); };
    makeControl();
  });
  tensorNames.emplace(compiler.tensors(), store.layout());
}

void Session::withFallback(const Inputs &inputs, Purpose purpose, llvm::function_ref<void()> work) {
  try {
    return work();
  } catch (const NotPlannable &obstacle) {
    if (isPaged() || options.mode == Mode::Planned)
      throw Failure(obstacle.cause(), isPaged() ? "change that part of the model" : "use --mode paged");
    options.notice("running in paged mode, because " + obstacle.cause());
    startPaging(obstacle.cause(), inputs, purpose);
  }
  work();
}

void Session::startPaging(const std::string &reason, const Inputs &inputs, Purpose purpose) {
  if (options.ranks)
    throw Failure("a sharded model cannot run in paged mode, which it needs because " + reason,
                  "train it in one process");
  const std::optional<Bytes> spillLimit = PagedEngine::prepare(*this, inputs, purpose);
  const std::vector<int32_t> accumulated =
      control->isFirstBatch() ? std::vector<int32_t>{} : current->parametersWithGradients();
  if (current) {
    current->settle();
    // Paged mode does not announce its writes before a run.
    std::vector<ir::Buffer> buffers;
    for (const frontend::ModelTensor &tensor : compiler.tensors())
      if (tensor.state.role == ir::Role::ModuleBuffer)
        buffers.push_back({runtime::extent(tensor.state.view), tensor.state.role, tensor.state.name});
    loop().beforeWrites(buffers);
    if (options.ownLoop && !current->hasWideGradients())
      runtime::widenGradients(store, accumulated);
  }
  // A rehearsal would add to the gradients of an update that is under way, or run the caller's code once
  // more.
  const bool rehearses = control->isFirstBatch() && !(current && compiler.source().runsInEveryCall());
  current = std::make_unique<PagedEngine>(*this, spillLimit, accumulated);
  pagedBecause = reason;
  if (rehearses)
    static_cast<PagedEngine &>(*current).rehearse(inputs, purpose);
}

void Session::prepareForOwnLoop() {
  reserveMomentum();
  options.ownLoop = true;
  if (!isPaged() || current->hasWideGradients())
    return;
  const std::optional<Bytes> spillLimit = compiler.prepareForPaging();
  runtime::widenGradients(settledStore(), {});
  static_cast<PagedEngine &>(*current).reloadState(spillLimit);
}

void Session::reserveMomentum() {
  const int slotCount = updateRule(options.optimizer).slotCount();
  if (store.layout().slotCount == slotCount || store.layout().trainedCount == 0)
    return;
  if (unplanned)
    return settledStore().addSlots(slotCount);
  if (!isPaged()) {
    plans().dropPlans();
    return store.addSlots(slotCount);
  }
  ir::ChunkLayout grown = store.layout();
  ir::setSlotCount(grown, slotCount);
  const std::optional<Bytes> spillLimit =
      compiler.prepareForPaging(grown.optimizerBytes() - store.layout().optimizerBytes());
  settledStore().addSlots(slotCount);
  static_cast<PagedEngine &>(*current).reloadState(spillLimit);
}

c10::IValue Session::evaluate(const Inputs &inputs) {
  const Purpose purpose = options.loss && inputs.size() == exampleSize ? Purpose::Loss : Purpose::Forward;
  beginCall(inputs, purpose);
  c10::IValue result;
  withFallback(inputs, purpose,
               [&] { result = current->evaluate(inputs, purpose, /*onDevice=*/false).value; });
  return result;
}

std::set<std::string> Session::takeWrittenNames() {
  std::set<std::string> names = std::exchange(writtenByModel, {});
  for (const ir::Chunk &chunk : store.layout().chunks)
    if (names.erase(chunk.name))
      for (const ir::ChunkMember &member : chunk.members)
        names.insert(member.name);
  return names;
}

runtime::Store &Session::settledStore() {
  current->settle();
  return store;
}

std::vector<at::Tensor> Session::readState(bool consume, const Gather &gather) {
  requireValues("copy the model's state");
  current->settle();
  if (consume)
    current.reset(); // It shares the store's host memory.
  CopySpill spill(*this);
  const auto keep = [&](const at::Tensor &copy) { spill.keep(copy); };
  std::map<std::string, at::Tensor> byName =
      store.read(consume, gather.onlyRank0, gather.dtype, nullptr, keep);
  std::vector<at::Tensor> values;
  for (const frontend::ModelTensor &tensor : compiler.tensors())
    keep(values.emplace_back(
        runtime::modelValue(tensor.state, byName.extract(tensor.state.name).mapped(), gather.dtype)
            .set_requires_grad(tensor.requiresGrad)));
  return values;
}

PlannedEngine &Session::plans() const {
  if (unplanned)
    UnplannedEngine::refuse();
  if (isPaged())
    throw Failure("the model runs in paged mode, which has no plan, because " + pagedBecause,
                  "leave out what asks for its IR, sweep or timeline");
  return static_cast<PlannedEngine &>(*current);
}

Report Session::report() const {
  Report report = current->report();
  report.pagedBecause = pagedBecause;
  report.device = compiler::nameOf(options.device);
  report.amp = compiler::nameOf(options.amp);
  report.contextBytes = pool.device().contextMemory().count;
  report.hostBytes = processPeakMemory().count;
  for (const compression::Layout &layout : store.compressedLayouts()) {
    report.compressedWeightBytes += layout.size;
    report.compressedBytes += layout.storedBytes();
  }
  for (const frontend::ModelTensor &tensor : compiler.tensors()) {
    const runtime::StateTensor &state = tensor.state;
    if (state.role != ir::Role::Parameter)
      continue;
    report.parameterCount += ir::elementCount(state.modelView());
    report.parameterBytes +=
        ir::elementCount(state.view) * static_cast<int64_t>(c10::elementSize(state.originalType));
  }
  return report;
}

} // namespace memopt::engine
