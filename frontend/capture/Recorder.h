/// \file
/// Builds a graph from the calls that reach the dispatcher below autograd and autocast.
///
/// The model runs on *stand-ins*: tensors with a shape and a storage but no data. Each storage is one buffer
/// of the graph, so a view needs no node and aliasing is exact.
#pragma once

#include "frontend/Interceptor.h"
#include "frontend/capture/InputValues.h"
#include "frontend/capture/OutsideEffects.h"
#include "frontend/capture/Profiler.h"
#include "runtime/BackendFlags.h"
#include "runtime/state/Store.h"

#include <c10/util/flat_hash_map.h>

#include <unordered_set>

namespace memopt::frontend {

enum class MaskKind : uint8_t { Other, HidesNothing, Causal };

class Recorder final : public Interceptor {
public:
  Recorder(Profiler &profiler, bool exact);

  /// A stand-in for a new buffer that `view` fills.
  at::Tensor addBuffer(ir::Role role, std::string name, ir::Operand view, std::optional<WeightFormat> = {});

  /// A stand-in on the device for the present value of a real tensor. With `inputs` it is one of those.
  at::Tensor addConstant(const at::Tensor &value) override;

  /// Another stand-in for the buffer of `view`, unknown to autograd.
  at::Tensor standIn(const ir::Operand &view);

  bool isStandIn(const at::Tensor &tensor) const;

  /// A read of the present version of a stand-in.
  ir::Operand operandOf(const at::Tensor &tensor) const;

  /// The last call that changed `buffer`, or null.
  const ir::Node *lastWriter(ir::BufferId buffer) const;

  /// Whether the model could notice another layout of `buffer`: it has written to it, named strides for it or
  /// drawn a random number for each of its elements on a GPU.
  bool dependsOnLayout(ir::BufferId buffer) const {
    return !writersOf(buffer).empty() || restrided.contains(buffer);
  }

  /// The value of a tensor that follows from constants and `inputs` alone.
  std::optional<at::Tensor> knownValue(const at::Tensor &tensor) const;
  bool isKnown(const at::Tensor &tensor) const;

  /// The value of a stand-in that follows from constants alone.
  std::optional<at::Tensor> constantValue(const at::Tensor &tensor) const;

  at::Tensor valueOf(const at::Tensor &tensor) override;

  /// Stamps `node` with the present phase, module and sequence number, and appends it.
  void append(ir::Node node);

  /// The number of a random call that is about to be appended.
  int32_t nextDraw();

  /// All recording happens inside this. It leaves the generator and the flags as it found them, and throws
  /// `NotPlannable` if the model has changed something that the graph does not hold.
  void watch(llvm::function_ref<void()> work);

  /// Copies `buffer`, and has all of its present stand-ins stand for the copy.
  void moveToCopy(ir::BufferId buffer);

  /// Forgets the calls after the first `calls`, and goes back to `buffers`, as they were then.
  void rewind(size_t calls, const std::vector<ir::Buffer> &buffers);

  AttentionShapes &attentionShapes() const { return profiler.attentionShapes; }

  /// Whether the stand-ins are on the CPU only for want of the GPU that the step is planned for.
  bool imitatesGpu() const { return profiler.absentGpu.has_value(); }

  /// Each recorded call has the flags that differ from these.
  const runtime::BackendFlags flags = runtime::BackendFlags::current();
  std::optional<InputValues> inputs;                    ///< Set if the graph is for this call alone.
  mutable int64_t valueReads = 0;                       ///< The calls of `knownValue` so far.
  std::unordered_set<const c10::TensorImpl *> deferred; ///< Results that need not be outputs.
  bool watchesGenerator = true;
  ir::Graph graph;
  std::vector<runtime::StateTensor> constants;
  std::vector<std::pair<ir::Operand, MaskKind>> masks; ///< The attention masks that have been looked at.

private:
  struct PendingCall;
  struct KnownStorage {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage; ///< Weak, so that autograd can still work in place.
    ir::BufferId buffer;
  };

  void dispatch(const c10::OperatorHandle &op, runtime::Stack &stack) override;
  [[noreturn]] void refuseRawPointer(const std::string &cause) const override;
  bool runsForReal(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) const;
  void readIntegersOnHost(const c10::OperatorHandle &op, runtime::Stack &stack) const;
  void runForReal(const c10::OperatorHandle &op, runtime::Stack &stack);
  void grow(const at::Tensor &tensor, int64_t count);
  void replaceKnownMasks(const c10::OperatorHandle &op, runtime::Stack &stack);
  bool fold(const c10::OperatorHandle &op, runtime::Stack &stack);
  const Profile &profileCall(const c10::OperatorHandle &op, const runtime::Stack &arguments,
                             PendingCall &call);
  void recordCall(const c10::OperatorHandle &op, runtime::Stack &stack);
  PendingCall describeCall(const c10::OperatorHandle &op, const runtime::Stack &arguments, bool hostNumbers);
  ir::Argument describeValue(PendingCall &call, const c10::IValue &value, ir::Access access);
  ir::Argument describeTensor(PendingCall &call, at::Tensor tensor, ir::Access access);
  void setAccess(const PendingCall &call, ir::Operand &operand, ir::Access access) const;
  at::Tensor addResult(PendingCall &call, const ProfiledResult &result, int32_t index);
  void adopt(const at::Tensor &real);
  llvm::ArrayRef<size_t> writersOf(ir::BufferId buffer) const;
  std::optional<at::Tensor> foldStandIn(const at::Tensor &tensor, const InputValues *known) const;
  void bind(const c10::Storage &storage, ir::BufferId buffer);
  ir::Role freshRole() const {
    return phase == ir::Phase::Forward ? ir::Role::Activation : ir::Role::Temporary;
  }
  [[noreturn]] void refuse(const std::string &what, const std::string &hint) const;

  Profiler &profiler;
  OutsideEffects *effects = nullptr; ///< Set inside `watch`.
  ska::flat_hash_map<const c10::StorageImpl *, KnownStorage> storages;
  std::unordered_map<const c10::StorageImpl *, c10::Storage> madeForReal; ///< By calls that were folded.
  std::unordered_map<std::string, ir::Operand> constantViews;
  std::vector<llvm::SmallVector<size_t, 1>> writes; ///< By buffer, the call that made each version.
  std::unordered_set<ir::BufferId> restrided;
  int32_t draws = 0;
};

} // namespace memopt::frontend
