#include "frontend/capture/Profiler.h"

#include "frontend/capture/GpuCosts.h"
#include "frontend/capture/KernelTime.h"
#include "frontend/capture/MetaCall.h"
#include "frontend/capture/ResultShapes.h"
#include "frontend/capture/ShortAttention.h"
#include "frontend/capture/ValueDependence.h"
#include "ir/Editing.h"
#include "ir/ExternalLaunch.h"
#include "ir/ops/Attention.h"
#include "ir/ops/Axes.h"
#include "ir/ops/Experts.h"
#include "runtime/BackendFlags.h"
#include "runtime/Tensors.h"
#include "runtime/device/AllocatorHook.h"
#include "support/DiskCache.h"
#include "support/Failure.h"
#include "support/Resources.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FormatVariadic.h>
#include <llvm/Support/SaveAndRestore.h>
#include <llvm/Support/xxhash.h>
#include <torch/version.h>

namespace memopt::frontend {
namespace {

using runtime::Stack;

bool isOnHost(const ir::Graph &graph, const ir::Operand &operand) {
  return graph.buffers[operand.buffer].role == ir::Role::HostValue;
}

size_t firstOperandOf(const ir::Node &call, ir::BufferId buffer) {
  return llvm::find_if(call.operands, [&](const ir::Operand &other) { return other.buffer == buffer; }) -
         call.operands.begin();
}

/// Everything that a kernel's choices can depend on, short of tensor values: alignment and aliasing too.
std::string signatureOf(const ir::Graph &graph, const ir::Node &call, const runtime::BackendFlags &flags) {
  std::string text;
  text.reserve(1024);
  text.append(call.op)
      .append(call.gradMode ? "+" : "-")
      .append((call.flags.empty() ? flags : flags.with(call.flags)).key());
  ir::appendKey(text, call.arguments);
  llvm::SmallVector<int64_t, 64> numbers;
  for (const ir::Operand &operand : call.operands) {
    const size_t first = firstOperandOf(call, operand.buffer);
    numbers.append({isOnHost(graph, operand), static_cast<int64_t>(operand.dtype),
                    static_cast<int64_t>(first), operand.offset - call.operands[first].offset,
                    operand.offset * ir::elementSize(operand.dtype) % kAlignment.count,
                    std::ssize(operand.sizes)});
    numbers.append(operand.sizes);
    numbers.append(operand.strides);
  }
  ir::appendKey(text, numbers);
  return text;
}

/// The largest operands of ATen's kernels that are checked for writes that a schema does not declare.
constexpr Bytes kCheckedOnHost{16 << 20}, kCheckedOnDevice{256 << 10};

/// A time that took longer than this to measure is kept on disk.
constexpr std::chrono::milliseconds kWorthKeeping{20};

/// Raise it when calls are timed in another way, so that the times on disk are measured again.
constexpr const char *kTimingVersion = "2";

bool isSameResult(const ProfiledResult &a, const ProfiledResult &b) {
  return a.kind == b.kind && a.view == b.view && a.size == b.size;
}

bool hasOversizedOperand(const ir::Node &call, Bytes room) {
  return llvm::any_of(call.operands, [&](const ir::Operand &view) {
    return isOversized(runtime::extent(view) - Bytes{view.offset * ir::elementSize(view.dtype)}, room);
  });
}

[[noreturn]] void refuse(const ir::Node &call, const std::string &what) {
  throw NotPlannable(call.op + " " + what, "use another operator");
}

} // namespace

bool hasOversizedCall(const ir::Graph &graph, Bytes room) {
  return llvm::any_of(graph.nodes, [&](const ir::Node &call) {
    return ir::attentionOf(call) ? isOversized(ir::roomOf(graph, call), room)
                                 : !ir::isBuiltin(call) && hasOversizedOperand(call, room);
  });
}

/// Serves a kernel's allocations from the scratch range, then from the host, and logs them. Host memory is
/// slow, so where values do not matter, large tensors that do not fit side by side overlap instead.
class Profiler::Observer final : public runtime::AllocationScope {
public:
  struct Request {
    std::byte *address;
    Bytes size;
    bool live = true;
    runtime::Memory onHost;
    bool overlaps = false;
  };

  Observer(Profiler &profiler, const ir::Node &call)
      : AllocationScope(profiler.where()), profiler(profiler),
        mayOverlap(ir::toleratesAnyValues(call) || call.op == "fused.run" || call.op == ir::kMultiplyGroups) {
  }

  void *allocate(Bytes size) override { return allocate(size, /*holdsIndices=*/false); }

  void *allocate(Bytes size, bool holdsIndices) {
    const Bytes offset = ranges.take(size);
    Request request{profiler.scratch + offset.count, size};
    const bool expendable = mayOverlap && !holdsIndices && size > kCheckedOnHost;
    // Each starts somewhere else, because requests are told apart by their addresses.
    const Bytes atTop{(profiler.scratchSize - size).count / kAlignment.count * kAlignment.count -
                      kAlignment.count * static_cast<int64_t>(requests.size() % 1024)};
    if (offset + size <= profiler.scratchSize) {
      if (!expendable)
        keptEnd = std::max(keptEnd, offset + size);
    } else if (expendable && atTop >= keptEnd && !liveRequestAt(profiler.scratch + atTop.count)) {
      ranges.give(offset);
      request.address = profiler.scratch + atTop.count;
      request.overlaps = true;
    } else {
      ranges.give(offset);
      if (size > availableHostMemory())
        throw Failure("one operator needs a tensor of " + toString(size) +
                          ", which fits neither the budget nor the host's memory",
                      "use a smaller batch");
      request.onHost = profiler.device.allocatePinned(size);
      request.address = request.onHost.get();
      overflowed = true;
    }
    log.push_back(requests.size());
    return requests.emplace_back(std::move(request)).address;
  }

  bool release(void *address) override {
    const std::optional<size_t> index = liveRequestAt(address);
    if (!index)
      return false;
    Request &request = requests[*index];
    request.live = false;
    if (!request.onHost && !request.overlaps)
      ranges.give({request.address - profiler.scratch});
    log.push_back(*index);
    return true;
  }

  /// Half of what the operands leave, so that the plan has room for more than this call.
  Bytes roomForTrials() const override {
    Bytes operands;
    for (const auto &[buffer, values] : contents)
      operands += Bytes{static_cast<int64_t>(values.nbytes())};
    return std::max(Bytes{(profiler.scratchSize - operands).count / 2}, operands);
  }

  std::optional<size_t> liveRequestAt(const void *address) const {
    for (size_t index = requests.size(); index-- > 0;)
      if (requests[index].live && requests[index].address == address)
        return index;
    return std::nullopt;
  }

  /// The room for the requests in [first, last) other than `results`, placed as the executor will place them.
  Bytes workspace(size_t first, size_t last, const std::vector<ProfiledResult> &results) const {
    runtime::FirstFit parts;
    std::map<size_t, Bytes> placed;
    for (size_t index : log) {
      const auto isResult = [&](const ProfiledResult &result) {
        return result.view.request == static_cast<int32_t>(index - first);
      };
      if (index < first || index >= last || llvm::any_of(results, isResult))
        continue;
      if (const auto found = placed.find(index); found != placed.end())
        parts.give(found->second);
      else
        placed[index] = parts.take(requests[index].size);
    }
    return parts.highWater();
  }

  /// A tensor for each operand. Operands of one buffer share a range that covers just them.
  std::vector<at::Tensor> makeOperands(const ir::Node &call) {
    std::vector<at::Tensor> tensors;
    std::map<ir::BufferId, c10::Storage> storages;
    // What nothing may overlap comes first, and so lies lowest.
    for (const ir::Operand &operand : call.operands)
      if (mayOverlap && !storages.contains(operand.buffer) &&
          (!ir::isFloating(operand.dtype) ||
           Bytes{ir::elementCount(operand) * ir::elementSize(operand.dtype)} <= kCheckedOnHost))
        storages[operand.buffer] = cover(call, operand.buffer);
    for (const ir::Operand &operand : call.operands) {
      if (!storages.contains(operand.buffer))
        storages[operand.buffer] = cover(call, operand.buffer);
      tensors.push_back(runtime::tensorOn(storages[operand.buffer], operand));
    }
    return tensors;
  }

  /// Where a tensor that `call` returned lives. The call's first allocation was `firstRequest`.
  ProfiledResult classify(const at::Tensor &tensor, const ir::Node &call,
                          const std::vector<at::Tensor> &operands, size_t firstRequest) const {
    using Kind = ProfiledResult::Kind;
    if (!tensor.defined())
      return {};
    if (tensor.is_conj() || tensor.is_neg())
      refuse(call, "returns a lazily conjugated or negated tensor");
    ProfiledResult result{Kind::Fresh, runtime::viewOf(tensor)};
    auto source = llvm::find_if(operands, [&](const at::Tensor &operand) { return operand.is_same(tensor); });
    if (source == operands.end())
      source =
          llvm::find_if(operands, [&](const at::Tensor &operand) { return operand.is_alias_of(tensor); });
    if (source != operands.end()) {
      result.kind = source->is_same(tensor) ? Kind::Argument : Kind::View;
      result.operand = source - operands.begin();
      result.view.offset -= call.operands[result.operand].offset;
    } else if (tensor.device().type() != profiler.where().type()) {
      result.kind = Kind::OnHost;
    } else if (const auto request = liveRequestAt(tensor.storage().data());
               request && *request >= firstRequest) {
      result.view.request = static_cast<int32_t>(*request - firstRequest);
      result.size = requests[*request].size;
    } else if (tensor.storage().nbytes() > 0) {
      refuse(call, "returns memory that does not come from PyTorch's allocator");
    }
    return result;
  }

  /// By the index of its first operand, a hash of each buffer that `call` is said only to read.
  std::map<size_t, uint64_t> hashReadBuffers(const ir::Node &call) const {
    const bool onHost = profiler.where().is_cpu();
    std::map<size_t, uint64_t> hashes;
    if (call.op == ir::kExternalLaunch) // What it might write is declared.
      return hashes;
    for (const auto &[buffer, values] : contents) {
      const auto writes = [id = buffer](const ir::Operand &view) {
        return view.buffer == id && view.changes();
      };
      const bool isLarge =
          Bytes{static_cast<int64_t>(values.nbytes())} > (onHost ? kCheckedOnHost : kCheckedOnDevice);
      if (llvm::any_of(call.operands, writes) ||
          (ir::isNative(call) && (isLarge || (!onHost && operandsOverflowed))))
        continue;
      const at::Tensor copy = values.cpu();
      hashes[firstOperandOf(call, buffer)] =
          llvm::xxHash64(llvm::StringRef(static_cast<const char *>(copy.const_data_ptr()), copy.nbytes()));
    }
    return hashes;
  }

  /// Has `work` turn the arguments on `stack` into results, and notes what it returned and allocated.
  Profile observe(const ir::Node &call, const std::vector<at::Tensor> &operands, Stack stack,
                  llvm::function_ref<void(Stack &)> work) {
    Profile profile;
    const size_t first = requests.size();
    profile.syncs = profiler.device.waitsForDevice([&] { work(stack); });
    const size_t last = requests.size();
    for (const at::Tensor &tensor : runtime::tensorsIn(stack))
      profile.results.push_back(classify(tensor, call, operands, first));
    for (const c10::IValue &value : stack)
      profile.returned.push_back(runtime::mapTensors(value, [](const at::Tensor &) { return at::Tensor(); }));
    stack.clear();
    profile.workspace = workspace(first, last, profile.results);
    return profile;
  }

  std::vector<Request> requests;
  std::map<ir::BufferId, at::Tensor> contents; ///< All the memory of each buffer's operands, as one array.
  bool overflowed = false;

private:
  c10::Storage cover(const ir::Node &call, ir::BufferId buffer) {
    Bytes start{INT64_MAX}, end;
    ir::DType dtype = ir::DType::U8;
    for (const ir::Operand &operand : call.operands) {
      if (operand.buffer != buffer || ir::elementCount(operand) == 0)
        continue;
      dtype = operand.dtype;
      start =
          std::min(start, {operand.offset * ir::elementSize(dtype) / kAlignment.count * kAlignment.count});
      end = std::max(end, runtime::extent(operand));
    }
    if (end == Bytes{})
      return runtime::borrowStorage(nullptr, {}, profiler.where());
    auto *memory = static_cast<std::byte *>(allocate(end - start, !ir::isFloating(dtype)));
    const int64_t count = (end - start).count / ir::elementSize(dtype);
    contents[buffer] =
        runtime::tensorAt(memory, ir::flatView(0, ir::Access::Write, dtype, count), profiler.where());
    fillForTrial(contents[buffer], call, buffer);
    operandsOverflowed = overflowed;
    return runtime::borrowStorage(memory - start.count, end, profiler.where());
  }

  Profiler &profiler;
  bool mayOverlap;
  Bytes keptEnd; ///< Nothing overlaps the scratch range below this.
  runtime::FirstFit ranges;
  bool operandsOverflowed = false;
  std::vector<size_t> log; ///< Each request's index, when it is made and again when it is released.
};

void Profiler::setScratch(std::byte *start, Bytes size) {
  scratch = start;
  scratchSize = size;
}

void Profiler::forgetOldCalls() {
  constexpr int64_t kRemembered = 32;
  ++captures;
  attentionShapes.endStep();
  std::erase_if(profiles,
                [&](const auto &known) { return known.second.lastCapture + kRemembered < captures; });
}

const Profile &Profiler::profile(const ir::Graph &graph, const ir::Node &call) {
  return profileAt(graph, call, signatureOf(graph, call, runtime::BackendFlags::current()), std::nullopt);
}

/// `place` is set for a call of the model itself.
const Profile &Profiler::profileAt(const ir::Graph &graph, const ir::Node &call, const std::string &signature,
                                   std::optional<size_t> place) {
  auto found = profiles.find(signature);
  if (found == profiles.end() || found->second.isGuess || found->second.timing < timing ||
      (!found->second.profile.hasRun && found->second.largestUsable != largestUsable)) {
    Profile made = absentGpu ? estimate(graph, call, signature) : run(graph, call, signature);
    found = profiles.insert_or_assign(signature, Known{std::move(made), timing, largestUsable}).first;
    if (place)
      guesser.learn(call, *place, found->second.profile);
  }
  found->second.lastCapture = captures;
  return found->second.profile;
}

const Profile &Profiler::expect(const ir::Graph &graph, const ir::Node &call,
                                const runtime::BackendFlags &flags) {
  const std::string signature = signatureOf(graph, call, flags);
  auto found = profiles.find(signature);
  if (found == profiles.end()) {
    std::optional<Profile> guess = guesser.guess(call, graph.nodes.size());
    if (!guess)
      return profileAt(graph, call, signature, graph.nodes.size());
    found = profiles.emplace(signature, Known{std::move(*guess), Timing::None, largestUsable, true}).first;
  }
  found->second.lastCapture = captures;
  return found->second.profile;
}

void Profiler::complete(ir::Graph &graph) {
  const runtime::BackendFlags flags = runtime::BackendFlags::current();
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    ir::Node &call = graph.nodes[place];
    if (ir::isBuiltin(call))
      continue;
    // Results and the workspace come after the arguments.
    const auto made = llvm::find_if(call.operands, [](const ir::Operand &view) {
      return view.result >= 0 || view.access == ir::Access::Workspace;
    });
    llvm::SmallVector<ir::Operand, 2> rest(made, call.operands.end());
    call.operands.erase(made, call.operands.end());
    const Profile &found = profileAt(graph, call, signatureOf(graph, call, flags), place);
    for (ir::Operand &view : rest) {
      if (view.result < 0)
        continue;
      const ir::Operand &made = found.results.at(view.result).view;
      if (made.sizes != view.sizes)
        throw Failure(call.op + " returns another shape than was predicted",
                      "this is a fault in mem-opt; please report it");
      view.request = made.request;
    }
    llvm::append_range(call.operands, rest);
    if (found.workspace > Bytes{} && (rest.empty() || rest.back().access != ir::Access::Workspace))
      ir::addWorkspace(graph, call, found.workspace);
    call.time = found.time;
    call.syncs = found.syncs;
  }
}

/// No plan can hold such a call, so only its tiles will run, and those are profiled.
std::optional<Profile> Profiler::predictOversized(const ir::Node &call) const {
  std::optional<Profile> profile = isOversized(boundOnTensors(call)) ? profileOnMeta(call) : std::nullopt;
  if (!profile || (!hasOversizedOperand(call, largestUsable) &&
                   llvm::none_of(profile->results,
                                 [&](const ProfiledResult &result) { return isOversized(result.size); })))
    return std::nullopt;
  profile->time = estimateTime(call, *profile);
  return profile;
}

Profile Profiler::run(const ir::Graph &graph, const ir::Node &call, const std::string &signature) {
  const runtime::PlainDispatch plain;
  if (std::optional<Profile> predicted = predictOversized(call))
    return std::move(*predicted);
  const auto runUntimed = [&](const ir::Node &shorter) {
    const llvm::SaveAndRestore<Timing> untimed(timing, Timing::None);
    return run(graph, shorter, signature);
  };
  if (auto predicted = cutsAttention ? predictLongAttention(call, largestUsable, runUntimed) : std::nullopt) {
    predicted->time = estimateTime(call, *predicted);
    return std::move(*predicted);
  }
  // A launch returns nothing, so only its time is worth a run.
  if (call.op == ir::kExternalLaunch && (timing == Timing::None || ir::followsUncheckedIndices(call) ||
                                         hasOversizedOperand(call, largestUsable)))
    return {.time = estimateTime(call, {}), .hasRun = false};
  if (findScratch)
    findScratch();
  findScratch = nullptr;
  beforeRun(call);
  const std::shared_ptr<void> active = device.activate();
  const runtime::Operator op(call.op);
  const at::Tensor generatorState = runtime::randomState(where());
  const auto restore = llvm::make_scope_exit([&] { runtime::setRandomState(where(), generatorState); });
  Observer observer(*this, call);
  // Host memory must not be unpinned under a running kernel, even when one has thrown.
  const auto drain = llvm::make_scope_exit([this] { device.drain(); });

  const std::vector<at::Tensor> filled = observer.makeOperands(call);
  std::vector<at::Tensor> operands = filled;
  const auto copyHostValues = [&] {
    for (size_t index = 0; index < operands.size(); ++index)
      if (isOnHost(graph, call.operands[index]))
        operands[index] = filled[index].cpu();
  };
  copyHostValues();
  const auto arguments = [&] {
    return op.bind(call, where(), [&](size_t index) { return operands[index]; });
  };
  const auto callOn = [&](Stack &stack) { op.call(stack, call); };
  const auto runOnce = [&] {
    Stack stack = arguments();
    callOn(stack);
  };
  const std::map<size_t, uint64_t> hashes = observer.hashReadBuffers(call);
  runtime::setRandomState(where(), generatorState); // Filling the operands has drawn from it.
  // A library's first call may try several algorithms, and loads its kernels.
  const size_t operandRequests = observer.requests.size();
  const bool warmsUp = timing != Timing::None || at::globalContext().benchmarkCuDNN();
  const Seconds coldTime = warmsUp ? device.measure(runOnce) : Seconds{};

  Profile profile = observer.observe(call, operands, arguments(), callOn);
  if (std::any_of(observer.requests.begin() + static_cast<std::ptrdiff_t>(operandRequests),
                  observer.requests.end(), [](const Observer::Request &request) { return request.live; }))
    refuse(call, "keeps memory between calls");
  profile.draws = !runtime::randomState(where()).equal(generatorState);
  for (const auto &[operand, hash] : observer.hashReadBuffers(call))
    if (const auto before = hashes.find(operand); before != hashes.end() && before->second != hash)
      profile.undeclaredWrites.push_back(operand);
  profile.time = observer.overflowed || timing == Timing::None
                     ? estimateTime(call, profile)
                     : measureTime(call, signature, runOnce, coldTime);

  if (needsSecondTrial(call)) {
    for (const auto &[buffer, values] : observer.contents)
      fillForSecondTrial(values, call, buffer);
    copyHostValues();
    try {
      const Profile other = observer.observe(call, operands, arguments(), callOn);
      // Only of native kernels is it known that the second values are the worst.
      if ((other.workspace != profile.workspace && !ir::isNative(call)) ||
          !std::ranges::equal(other.results, profile.results, isSameResult))
        refuse(call, "allocates memory that depends on tensor values");
      profile.workspace = std::max(profile.workspace, other.workspace);
    } catch (const c10::Error &) { // NOLINT(bugprone-empty-catch): it need not accept such values.
    }
  }
  profile.workspace += workspaceMargin(call);
  return profile;
}

/// A call whose results nothing predicts runs once on the CPU, only to show them.
Profile Profiler::estimate(const ir::Graph &graph, const ir::Node &call, const std::string &signature) {
  std::optional<Profile> profile = predictResults(call);
  if (!profile) {
    const llvm::SaveAndRestore<Timing> untimed(timing, Timing::None);
    profile = run(graph, call, signature);
  }
  ir::Node whole = call;
  for (const ProfiledResult &result : profile->results)
    if (result.kind == ProfiledResult::Kind::Fresh)
      whole.operands.emplace_back(result.view).access = ir::Access::Define;
  profile->workspace = workspaceOnGpu(call);
  profile->time = timeOnAbsentGpu(whole);
  return std::move(*profile);
}

Seconds Profiler::timeOnAbsentGpu(const ir::Node &call) const {
  return machine.kernelLatency + timeOnGpu(call, absentGpu.value());
}

Seconds Profiler::estimateTime(const ir::Node &call, const Profile &profile) const {
  Bytes traffic = ir::traffic(call) + profile.workspace * 2;
  for (const ProfiledResult &result : profile.results)
    traffic += result.size;
  return machine.kernelLatency + traffic / machine.deviceUpdate;
}

/// Only times are kept on disk. What a kernel returns and allocates decides results, so that is always
/// observed.
Seconds Profiler::measureTime(const ir::Node &call, const std::string &signature,
                              llvm::function_ref<void()> runOnce, Seconds coldTime) const {
  const std::string key =
      kTimingVersion + device.name() + TORCH_VERSION + std::to_string(at::get_num_threads()) + signature;
  if (double kept = 0; llvm::to_float(readCached("times", key).value_or("none"), kept) && kept > 0)
    return Seconds(kept);
  const auto start = std::chrono::steady_clock::now();
  const auto timeOf = [&](int runs) {
    return device.measure([&] {
      for (int run = 0; run < runs; ++run)
        runOnce();
    });
  };
  const Seconds single = std::min(coldTime, timeOf(1));
  if (timing == Timing::Rough)
    return single;
  const bool mayMultiply = ir::opInfo(call.op).has(ir::kMatrixUnits) || !ir::isNative(call);
  const Seconds time = where().is_cpu() ? single : timeInStep(single, mayMultiply, timeOf);
  if (std::chrono::steady_clock::now() - start > kWorthKeeping)
    writeCached("times", key, llvm::formatv("{0:e}", time.count()).str());
  return time;
}

} // namespace memopt::frontend
