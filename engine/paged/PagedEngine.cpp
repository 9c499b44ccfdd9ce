#include "engine/paged/PagedEngine.h"

#include "runtime/Tensors.h"
#include "runtime/state/StateValues.h"
#include "support/Failure.h"

#include <ATen/ops/ones_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>

#include <cstring>

namespace memopt::engine {
namespace {

using runtime::Page;
using runtime::Pager;

/// Autograd's graph holds the pages of a forward pass for as long as it has to.
struct PagedPass final : ForwardPass {
  PagedPass(frontend::BackwardPass backward, Purpose purpose, int64_t step)
      : backward(std::move(backward)), purpose(purpose), step(step) {}
  frontend::BackwardPass backward;
  Purpose purpose;
  int64_t step;
  std::vector<at::Tensor> seeds; ///< For `Purpose::Train`.
};

/// Moves all state to the host, and takes the whole budget.
std::byte *emptyArena(runtime::Store &store) {
  store.resizeArena(store.pool.arenaLimit());
  store.arrange({});
  return store.pool.arena();
}

} // namespace

PagedEngine::PagedEngine(ModelContext &model, std::optional<Bytes> spillLimit,
                         const std::vector<int32_t> &accumulated)
    : Engine(model), writtenByModel(model.writtenByModel),
      pager(pool.device(), emptyArena(store), pool.arenaLimit(), spillLimit),
      state(store, pager, wide, accumulated),
      run(pager, pool.device().where(), options.exact, {pool.device(), compiler.rates(), options.recompute}) {
  const c10::InferenceMode tracked(false);
  run.workingCopies.provisional = compiler.hasProvisionalTypes();
  for (const frontend::ModelTensor &tensor : compiler.tensors()) {
    const size_t index = tensors.size();
    at::Tensor &paged = tensors.emplace_back(state.tensorFor(tensor.state));
    indexOfStorage[paged.storage().unsafeGetStorageImpl()] = index;
    if (frontend::WorkingCopies::widens(tensor.state))
      paged = run.workingCopies.add(index, tensor.state, paged);
    paged.set_requires_grad(tensor.state.format.has_value());
    homes.emplace_back(paged.storage(), runtime::viewOf(paged));
    run.layouts.addState(paged, tensor.state.name, {tensor.hadOffset, !tensor.lostStrides.empty()});
  }
  run.beforeStateWrite = [this](const Page &, const at::Tensor &written) { checkWrite(written); };
  if (!control->isFirstBatch())
    beginStep(Purpose::Loop); // The update may be the next thing to run.
}

std::optional<Bytes> PagedEngine::prepare(ModelContext &model, const Inputs &inputs, Purpose purpose) {
  const auto layOut = [&] {
    const std::optional<Bytes> spillLimit = model.compiler.prepareForPaging();
    model.makeControl();
    return spillLimit;
  };
  if (model.compiler.hasProvisionalTypes()) {
    auto trial = std::make_unique<PagedEngine>(model, layOut());
    trial->runAndUndo(inputs, purpose);
    const frontend::WeightUses uses = trial->run.workingCopies.uses;
    trial.reset();
    model.control.reset();
    model.compiler.settleTypes(uses);
  }
  return layOut();
}

void PagedEngine::reloadState(std::optional<Bytes> spillLimit) {
  wide |= options.ownLoop;
  state.reload(wide);
  pager.limitSpill(spillLimit);
}

/// Queued host updates use the state's pages.
PagedEngine::~PagedEngine() { pool.device().drain(); }

void PagedEngine::checkWrite(const at::Tensor &written) {
  if (written.numel() == 0)
    return;
  const size_t index = indexOfStorage.at(written.storage().unsafeGetStorageImpl());
  const frontend::ModelTensor &tensor = compiler.tensors()[index];
  writtenByModel.insert(tensor.state.name);
  if (runtime::isRounded(tensor.state)) // The result of a cast is the working copy itself.
    run.workingCopies.noteWrite(index);
  if (!tensor.lostStrides.empty())
    throw Failure("forward writes to " + tensor.state.name + ", whose gaps paged mode does not keep",
                  "make that parameter contiguous");
}

void PagedEngine::refuseReplacedData(const std::vector<at::Tensor> &leaves) const {
  for (size_t index = 0; index < leaves.size(); ++index)
    if (leaves[index].storage().unsafeGetStorageImpl() != homes[index].first.unsafeGetStorageImpl() ||
        runtime::viewOf(leaves[index]) != homes[index].second)
      throw Failure("forward points " + compiler.tensors()[index].state.name + " at other memory",
                    "in paged mode, change its values with copy_()");
}

void PagedEngine::beginStep(Purpose purpose) {
  if (const std::optional<Purpose> last = std::exchange(wholeStep, std::nullopt))
    orders[*last].endStep();
  run.beginStep(orders[purpose]);
  ++steps;
}

void PagedEngine::collect(size_t index, const at::Tensor &gradient) {
  state.collect(compiler.tensors()[index].state.name,
                Pager::pageOf(gradient) ? gradient.resolve_neg() : gradient.clone(), run.nextKey("collect"));
  run.noteSize(ir::builtin::kCollect.str());
}

PagedEngine::Outcome PagedEngine::runBatch(const Inputs &inputs, Purpose purpose) {
  const c10::InferenceMode tracked(false);
  const frontend::StepOptions how = kindFor(purpose).how;
  beginStep(purpose);
  // A failure leaves copies under way, and the next step writes to host memory that they may use.
  auto drain = llvm::make_scope_exit([this] { pool.device().drain(); });
  const runtime::Stack arguments = run.addInputs(inputs);
  if (!binding)
    binding = compiler.source().bind(run, tensors);
  if (how.train && control->isFirstBatch())
    state.dropGradients();
  if (purpose == Purpose::Loop)
    frontend::requireGradientsLike(arguments, inputs);

  Outcome outcome;
  binding->run([&](frontend::Binding::Forward model, const std::vector<at::Tensor> &leaves) {
    const c10::AutoGradMode gradients(how.train);
    outcome.result = frontend::runForward(run, model, arguments, how);
    refuseReplacedData(leaves);
    if (purpose == Purpose::Train)
      outcome.result = frontend::lossIn(outcome.result);
    const std::vector<at::Tensor> results = runtime::tensorsIn(outcome.result);
    for (const at::Tensor &result : results)
      outcome.isCache.push_back(run.cached.contains(result.unsafeGetTensorImpl()));
    if (how.train) {
      for (const at::Tensor &result : results)
        outcome.differentiable.push_back(result.defined() && result.requires_grad());
      outcome.backward.emplace(results, leaves, runtime::tensorsIn(arguments));
    }
    outcome.assignments = binding->finishAssignments();
    const auto materialize = [this](const at::Tensor &tensor) {
      return run.workingCopies.materialize(tensor);
    };
    outcome.result = runtime::mapTensors(outcome.result, materialize);
    for (frontend::Assignment &assignment : outcome.assignments)
      assignment.value = runtime::mapTensors(assignment.value, materialize);
  });
  const auto read = [this](const at::Tensor &tensor) { return run.read(tensor); };
  outcome.result = runtime::mapTensors(outcome.result, read);
  for (frontend::Assignment &assignment : outcome.assignments)
    assignment.value = runtime::mapTensors(assignment.value, read);
  pager.synchronize();
  drain.release();
  return outcome;
}

void PagedEngine::finishStep(Purpose purpose) {
  orders[purpose].endStep();
  noteStatistics();
}

void PagedEngine::noteStatistics() {
  lastStep = pager.statistics();
  if (lastStep.largestCall > pool.arenaLimit() && !std::exchange(warnedOfHostUse, true))
    options.notice(run.largestOp + " needs " + toString(lastStep.largestCall) +
                   " for this batch, so it works from host memory, which is slow; raise --budget");
}

void PagedEngine::runAndUndo(const Inputs &inputs, Purpose purpose) {
  const std::shared_ptr<void> active = pool.device().activate();
  const c10::Device device = pool.device().where();
  const at::Tensor onDevice = runtime::randomState(device), onHost = runtime::randomState(c10::kCPU);
  const runtime::FlagScope flags;
  std::map<Page *, std::vector<std::byte>> originals;
  const auto watcher = std::exchange(run.beforeStateWrite, [&](Page &page, const at::Tensor &written) {
    checkWrite(written);
    originals.try_emplace(&page, page.host, page.host + page.size.count);
  });
  std::vector<std::pair<at::Tensor, at::Tensor>> outside;
  run.beforeOutsideWrite = [&](const at::Tensor &written) {
    const runtime::PlainDispatch plain;
    outside.emplace_back(written, written.to(c10::kCPU, written.scalar_type(), false, /*copy=*/true));
  };
  const bool hadStorages = run.layouts.needsInputStorages;
  bool wantsStorages = false;
  {
    const auto undo = llvm::make_scope_exit([&] {
      run.beforeStateWrite = watcher;
      run.beforeOutsideWrite = nullptr;
      for (const auto &[written, original] : llvm::reverse(outside)) {
        const runtime::PlainDispatch plain;
        if (!frontend::lacksMemory(written) && written.sizes() == original.sizes())
          runtime::copyInto(written, original);
      }
      runtime::setRandomState(device, onDevice);
      runtime::setRandomState(c10::kCPU, onHost);
      for (const auto &[page, bytes] : originals) {
        pager.forgetDeviceCopy(*page);
        pool.device().drain();
        std::memcpy(page->host, bytes.data(), bytes.size());
      }
      binding.reset(); // The model may have written to its constants.
    });
    try {
      if (const Outcome outcome = runBatch(inputs, purpose); outcome.backward)
        runBackward(*outcome.backward, seedsFor(outcome));
    } catch (const Failure &) {
      wantsStorages = run.layouts.needsInputStorages && !hadStorages;
      if (!wantsStorages)
        throw;
    }
  }
  if (wantsStorages) {
    flags.before.apply();
    runAndUndo(inputs, purpose);
  }
}

void PagedEngine::rehearse(const Inputs &inputs, Purpose purpose) {
  const auto start = std::chrono::steady_clock::now();
  runAndUndo(inputs, purpose);
  const Bytes needed = pager.statistics().largestCall;
  if (needed > pool.arenaLimit())
    compiler.refuseBudget(
        {.minimum = needed, .limitingOp = run.largestOp, .limitingModule = run.largestModule});
  finishStep(purpose);
  rehearsalTime = std::chrono::steady_clock::now() - start;
}

c10::IValue PagedEngine::resultOnDevice(const Outcome &outcome) const {
  std::vector<Bytes> sizes;
  const std::vector<at::Tensor> results = runtime::tensorsIn(outcome.result);
  for (const auto &[tensor, isCache] : llvm::zip(results, outcome.isCache))
    if (isCache)
      sizes.push_back({static_cast<int64_t>(tensor.nbytes())});
  const std::vector<c10::Storage> storages = pool.caches().take(sizes);
  auto storage = storages.begin();
  auto isCache = outcome.isCache.begin();
  runtime::Device &device = pool.device();
  return runtime::mapTensors(outcome.result, [&](const at::Tensor &tensor) {
    if (!*isCache++)
      return tensor.defined() ? tensor.to(device.where()) : tensor;
    device.copy(Lane::Compute, runtime::Direction::ToDevice, storage->mutable_data(), tensor.const_data_ptr(),
                {static_cast<int64_t>(tensor.nbytes())});
    device.synchronize();
    return runtime::tensorOn(*storage++, runtime::viewOf(tensor));
  });
}

ForwardResult PagedEngine::forward(const Inputs &inputs, Purpose purpose, const Inputs *) {
  Outcome outcome;
  try {
    const std::shared_ptr<void> active = pool.device().activate();
    outcome = runBatch(inputs, purpose);
  } catch (...) {
    if (purpose == Purpose::Train)
      control->abandonUpdate();
    throw;
  }
  compiler.source().assign(outcome.assignments);
  auto pass = std::make_unique<PagedPass>(std::move(*outcome.backward), purpose, steps);
  if (purpose == Purpose::Train)
    pass->seeds = seedsFor(outcome);
  pass->differentiable = std::move(outcome.differentiable);
  return {purpose == Purpose::Train ? outcome.result : resultOnDevice(outcome), std::move(pass)};
}

bool PagedEngine::canResume(const ForwardPass &pass, const BackwardStart &) const {
  return dynamic_cast<const PagedPass *>(&pass) != nullptr;
}

/// The inputs' gradients are on the host.
std::vector<at::Tensor> PagedEngine::runBackward(const frontend::BackwardPass &pass,
                                                 const std::vector<at::Tensor> &gradients) {
  const c10::InferenceMode tracked(false);
  const std::shared_ptr<void> active = pool.device().activate();
  auto drain = llvm::make_scope_exit([this] { pool.device().drain(); });
  pager.synchronize();
  std::vector<at::Tensor> seeds, ofInputs;
  seeds.reserve(gradients.size());
  for (const at::Tensor &gradient : gradients)
    seeds.push_back(run.addConstant(gradient));
  std::vector<frontend::KeptTensor> kept;
  state.beginBatch(*control);
  run.phase = ir::Phase::Backward;
  binding->run([&](frontend::Binding::Forward, const std::vector<at::Tensor> &) {
    ofInputs = pass.run(run, std::move(seeds), control->leftOut,
                        [this](size_t index, const at::Tensor &gradient) { collect(index, gradient); });
    if (run.kept)
      kept = run.kept->take();
    for (frontend::KeptTensor &each : kept)
      each.twin = run.workingCopies.materialize(each.twin);
  });
  for (const frontend::KeptTensor &each : kept)
    frontend::giveValue(each.tensor, run.read(each.twin));
  for (at::Tensor &gradient : ofInputs)
    gradient = run.read(gradient);
  pager.synchronize();
  drain.release();
  return ofInputs;
}

/// The gradients that backward starts from if the first differentiable result is the loss.
std::vector<at::Tensor> PagedEngine::seedsFor(const Outcome &outcome) const {
  const std::vector<at::Tensor> results = runtime::tensorsIn(outcome.result);
  std::vector<at::Tensor> gradients(results.size());
  const size_t first = llvm::find(outcome.differentiable, true) - outcome.differentiable.begin();
  if (first < results.size())
    gradients[first] =
        at::ones_like(results[first], c10::kDouble).mul_(control->seed()).to(results[first].scalar_type());
  return gradients;
}

std::vector<at::Tensor> PagedEngine::backward(ForwardPass &pass, const std::vector<at::Tensor> &gradients) {
  const auto &paged = static_cast<const PagedPass &>(pass);
  const bool follows = paged.step == steps;
  if (!follows)
    beginStep(paged.purpose);
  std::vector<at::Tensor> ofInputs;
  try {
    ofInputs = runBackward(paged.backward, paged.purpose == Purpose::Train ? paged.seeds : gradients);
  } catch (...) {
    control->abandonUpdate();
    throw;
  }
  if (follows)
    wholeStep = paged.purpose;
  noteStatistics();
  return ofInputs;
}

double PagedEngine::gradientNorm() {
  const std::shared_ptr<void> active = pool.device().activate();
  pager.synchronize();
  state.writeControls(*control);
  return state.finish().norm;
}

UpdateResult PagedEngine::update() {
  const std::shared_ptr<void> active = pool.device().activate();
  pager.synchronize();
  state.writeControls(*control);
  UpdateResult result{.stats = state.finish()};
  // A tenth is left for what fragmentation wastes.
  const Bytes spare = Bytes{pool.arenaLimit().count / 10 * 9} - pager.statistics().livePeak -
                      store.layout().weightBytes() - store.layout().gradientBytes(wide);
  result.updated = state.update(*control, result.stats, spare);
  noteStatistics();
  return result;
}

ForwardResult PagedEngine::evaluate(const Inputs &inputs, Purpose purpose, bool onDevice) {
  std::shared_ptr<void> active = pool.device().activate();
  const Outcome outcome = runBatch(inputs, purpose);
  active.reset();
  compiler.source().assign(outcome.assignments);
  finishStep(purpose);
  return {onDevice ? resultOnDevice(outcome) : outcome.result, nullptr};
}

Report PagedEngine::report() const {
  const ir::ChunkLayout &layout = store.layout();
  const Bytes stateBytes = layout.weightBytes() + layout.gradientBytes(wide) + layout.optimizerBytes();
  return {.mode = "paged",
          .budgetBytes = pool.arenaLimit().count,
          .arenaBytes = lastStep.peak.count,
          .livePeakBytes = lastStep.peak.count,
          .peakBytes = lastStep.peak.count,
          .residentBytes = (stateBytes + lastStep.livePeak).count,
          .minBudgetBytes = lastStep.largestCall.count,
          .plannedHostBytes = (stateBytes + pager.spillSize()).count,
          .toDeviceBytes = lastStep.toDevice.count,
          .toHostBytes = lastStep.toHost.count,
          .offloadedBytes = lastStep.offloaded.count,
          .recomputedBytes = lastStep.recomputed.count,
          .stateResidentBytes = state.updatedOnDevice().count,
          .stateOnHostBytes = (layout.optimizerBytes() - state.updatedOnDevice()).count,
          .captureSeconds = rehearsalTime.count()};
}

} // namespace memopt::engine
