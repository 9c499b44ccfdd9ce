#include "api/PagedEngine.h"

#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <llvm/ADT/ScopeExit.h>

#include <cstring>

namespace memopt::api {
namespace {

using runtime::Page;
using runtime::Pager;

/// Moves all state to the host, and takes the whole budget.
std::byte *emptyArena(runtime::Store &store, Bytes size) {
  store.resizeArena(size);
  store.arrange({});
  return store.arena();
}

} // namespace

PagedEngine::PagedEngine(const EngineParts &parts, std::optional<Bytes> spillLimit)
    : Engine(parts),
      pager(store.device(), emptyArena(store, planner.arenaLimit()), planner.arenaLimit(), spillLimit),
      state(store, pager, wide),
      run(pager, store.device().where(), options.exact, options.recompute != Recompute::Never) {
  const c10::InferenceMode tracked(false);
  for (const frontend::ModelTensor &tensor : planner.tensors()) {
    const at::Tensor &paged = tensors.emplace_back(state.tensorFor(tensor.state));
    paged.set_requires_grad(tensor.state.format.has_value());
    homes.emplace_back(Pager::pageOf(paged), runtime::viewOf(paged));
  }
  run.beforeStateWrite = [this](const Page &page, const at::Tensor &written) { checkWrite(page, written); };
}

/// Queued host updates use the state's pages.
PagedEngine::~PagedEngine() { store.device().drain(); }

/// A plan would keep such a weight in its own type and layout, but here the store is already laid out.
void PagedEngine::checkWrite(const Page &page, const at::Tensor &written) const {
  const Bytes start{written.storage_offset() * written.element_size()};
  for (size_t index = 0; index < homes.size() && written.numel() > 0; ++index) {
    const auto &[home, view] = homes[index];
    if (home.get() != &page || start >= runtime::extent(view) ||
        start < Bytes{view.offset * ir::elementSize(view.dtype)})
      continue;
    const frontend::ModelTensor &tensor = planner.tensors()[index];
    if (runtime::scalarType(view.dtype) != tensor.state.originalType)
      throw Failure("forward writes to " + tensor.state.name + ", which in paged mode is only a rounded copy",
                    "use --amp off");
    if (!tensor.lostStrides.empty())
      throw Failure("forward writes to " + tensor.state.name + ", whose gaps paged mode does not keep",
                    "make that parameter contiguous");
  }
}

void PagedEngine::refuseReplacedData(const std::vector<at::Tensor> &leaves) const {
  for (size_t index = 0; index < leaves.size(); ++index)
    if (std::pair(Pager::pageOf(leaves[index]), runtime::viewOf(leaves[index])) != homes[index])
      throw Failure("forward points " + planner.tensors()[index].state.name + " at other memory",
                    "in paged mode, change its values with copy_()");
}

void PagedEngine::takeOverGradients(const std::vector<int32_t> &rules) {
  state.takeOverGradients(rules);
  beginStep(Purpose::Loop); // The update may be the next thing to run.
}

void PagedEngine::beginStep(Purpose purpose) {
  if (std::exchange(loopIsWhole, false))
    orders[Purpose::Loop].endStep();
  run.beginStep(orders[purpose]);
  ++steps;
}

void PagedEngine::collect(size_t index, const at::Tensor &gradient) {
  state.collect(planner.tensors()[index].state.name,
                Pager::pageOf(gradient) ? gradient.resolve_neg() : gradient.clone(), run.nextKey("collect"));
  run.noteSize(ir::builtin::kCollect.str());
}

PagedEngine::Outcome PagedEngine::runBatch(const Inputs &inputs, Purpose purpose) {
  const c10::InferenceMode tracked(false);
  const frontend::StepOptions how = kindFor(purpose).how;
  beginStep(purpose);
  // A failure leaves copies under way, and the next step writes to host memory that they may use.
  auto drain = llvm::make_scope_exit([this] { store.device().drain(); });
  const runtime::Stack arguments = run.addInputs(inputs);
  const at::Tensor seed = run.addConstant(at::scalar_tensor(control->seed(), c10::kDouble));
  if (!binding)
    binding = planner.source().bind(run, tensors);
  if (purpose == Purpose::Train)
    state.beginBatch(*control);
  else if (purpose == Purpose::Loop)
    frontend::requireGradientsLike(arguments, inputs);

  Outcome outcome;
  binding->run([&](frontend::Binding::Forward model, const std::vector<at::Tensor> &leaves) {
    const c10::AutoGradMode gradients(how.train);
    outcome.result = frontend::runForward(run, model, arguments, how);
    refuseReplacedData(leaves);
    if (purpose == Purpose::Loop) {
      const std::vector<at::Tensor> results = runtime::tensorsIn(outcome.result);
      for (const at::Tensor &result : results)
        outcome.differentiable.push_back(result.defined() && result.requires_grad());
      outcome.backward.emplace(results, leaves, runtime::tensorsIn(arguments));
    } else if (purpose == Purpose::Train) {
      const at::Tensor loss = frontend::lossIn(std::exchange(outcome.result, {}));
      outcome.result = loss.detach().to(c10::kDouble, false, /*copy=*/true);
      frontend::runBackward(run, loss, seed, leaves, how.leftOut,
                            [this](size_t index, const at::Tensor &gradient) { collect(index, gradient); });
    }
    outcome.assignments = binding->finishAssignments();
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
  if (lastStep.largestCall > planner.arenaLimit() && !std::exchange(warnedOfHostUse, true))
    options.notice(run.largestOp + " needs " + toString(lastStep.largestCall) +
                   " for this batch, so it works from host memory, which is slow; raise --budget");
}

void PagedEngine::rehearse(const Inputs &inputs, Purpose purpose) {
  const auto start = std::chrono::steady_clock::now();
  const std::shared_ptr<void> active = store.device().activate();
  const c10::Device device = store.device().where();
  const at::Tensor onDevice = runtime::randomState(device), onHost = runtime::randomState(c10::kCPU);
  std::map<Page *, std::vector<std::byte>> originals;
  run.beforeStateWrite = [&](Page &page, const at::Tensor &written) {
    checkWrite(page, written);
    originals.try_emplace(&page, page.host, page.host + page.size.count);
  };
  const auto undo = llvm::make_scope_exit([&] {
    run.beforeStateWrite = [this](const Page &page, const at::Tensor &written) { checkWrite(page, written); };
    runtime::setRandomState(device, onDevice);
    runtime::setRandomState(c10::kCPU, onHost);
  });
  if (const Outcome outcome = runBatch(inputs, purpose); outcome.backward)
    rehearseBackward(outcome);
  for (const auto &[page, bytes] : originals) {
    pager.forgetDeviceCopy(*page);
    std::memcpy(page->host, bytes.data(), bytes.size());
  }
  binding.reset(); // The model may have written to its constants.
  const Bytes needed = pager.statistics().largestCall;
  if (needed > planner.arenaLimit())
    planner.refuseBudget(
        {.minimum = needed, .limitingOp = run.largestOp, .limitingModule = run.largestModule});
  finishStep(purpose);
  rehearsalTime = std::chrono::steady_clock::now() - start;
}

BatchResult PagedEngine::finishUpdate() {
  BatchResult result{.verdict = state.finish()};
  // A tenth is left for what fragmentation wastes.
  const Bytes spare = Bytes{planner.arenaLimit().count / 10 * 9} - pager.statistics().livePeak -
                      state.weightAndGradientBytes();
  result.updated = state.update(*control, result.verdict, spare);
  return result;
}

BatchResult PagedEngine::train(const Inputs &inputs) {
  const std::shared_ptr<void> active = store.device().activate();
  Outcome outcome;
  try {
    outcome = runBatch(inputs, Purpose::Train);
  } catch (...) {
    control->abandonUpdate();
    throw;
  }
  planner.source().assign(outcome.assignments);
  BatchResult result = control->isLastBatch() ? finishUpdate() : BatchResult{};
  result.loss = outcome.result.toTensor().item<double>();
  finishStep(Purpose::Train);
  return result;
}

c10::IValue PagedEngine::evaluate(const Inputs &inputs, Purpose purpose, bool onDevice) {
  std::shared_ptr<void> active = store.device().activate();
  const Outcome outcome = runBatch(inputs, purpose);
  active.reset();
  planner.source().assign(outcome.assignments);
  finishStep(purpose);
  return onDevice ? toDevice(outcome.result) : outcome.result;
}

Report PagedEngine::report() const {
  const Bytes stateBytes = state.weightAndGradientBytes() + state.optimizerBytes();
  return {.mode = "paged",
          .budgetBytes = planner.arenaLimit().count,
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
          .stateOnHostBytes = (state.optimizerBytes() - state.updatedOnDevice()).count,
          .captureSeconds = rehearsalTime.count()};
}

} // namespace memopt::api
