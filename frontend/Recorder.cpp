#include "frontend/Recorder.h"

#include "frontend/ConstantFolding.h"
#include "frontend/Dispatch.h"
#include "frontend/Schemas.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>

namespace memopt::frontend {
namespace {

using ir::Access;
using Kind = ir::Argument::Kind;
using runtime::Stack;

constexpr const char *kFixedSequenceHint =
    "mem-opt needs the same operators and shapes in every step; use torch.where or a mask instead";

void forbidDataAccess(const c10::Storage &storage) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(kNoDataMessage.str());
}

} // namespace

struct Recorder::PendingCall {
  ir::Node node;
  bool hostNumbers = true;          ///< Real 0-dim tensors stay on the host.
  std::vector<at::Tensor> tensors;  ///< For each operand that is an argument.
  std::vector<at::Tensor> toResize; ///< The empty `out=` arguments, in order.
  std::map<int32_t, at::Tensor> resultOfRequest;
};

Recorder::Recorder(Profiler &profiler, bool exact)
    : Interceptor(profiler.where(), exact), profiler(profiler) {}

void Recorder::refuse(const std::string &what, const std::string &hint) const {
  throw NotReplayable(what + (module.empty() ? "" : " (in " + module + ")"), hint);
}

void Recorder::dispatch(const c10::OperatorHandle &op, Stack &stack) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
  const std::string &name = op.schema().name();
  if (runsForReal(op, arguments))
    return runForReal(op, stack);
  if (isComposite(op, device()) && name != "aten::_has_compatible_shallow_copy_type")
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  if (onlyMovesMetadata(op)) {
    if (name == "aten::resize_")
      growEmptyTensor(arguments);
    const c10::impl::ExcludeDispatchKeyGuard below(kRecordKey);
    return op.callBoxed(stack);
  }
  if (name == "aten::_local_scalar_dense") {
    if (const std::optional<at::Tensor> value = knownValue(arguments[0].toTensor())) {
      stack.back() = *value;
      return runForReal(op, stack);
    }
  }
  refuseValueDependence(op, arguments);
  recordCall(op, stack);
}

/// A trace does its size arithmetic on 0-dim tensors and reads them back, and `torch.tensor` fills an empty
/// tensor through its pointer. Neither depends on the batch, so both simply run.
bool Recorder::runsForReal(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) const {
  std::vector<at::Tensor> tensors = runtime::tensorsIn(arguments);
  std::erase_if(tensors, [](const at::Tensor &tensor) { return !tensor.defined(); });
  if (op.hasTag(at::Tag::nondeterministic_seeded) || llvm::any_of(tensors, [this](const at::Tensor &tensor) {
        return isStandIn(tensor) || !tensor.is_cpu();
      }))
    return false;
  if (!device().is_cpu())
    return llvm::none_of(
        arguments, [](const c10::IValue &value) { return value.isDevice() && !value.toDevice().is_cpu(); });
  constexpr int64_t kLargestLiteral = 1 << 16;
  if (op.schema().name() == "aten::empty" && tensors.empty())
    return c10::multiply_integers(arguments[0].toIntVector()) <= kLargestLiteral;
  return !tensors.empty() && !op.schema().name().starts_with("aten::new_") &&
         llvm::all_of(tensors, [](const at::Tensor &tensor) { return tensor.dim() == 0; });
}

void Recorder::runForReal(const c10::OperatorHandle &op, Stack &stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRecordKey);
  op.callBoxed(stack);
  if (onlyMovesMetadata(op) || op.schema().is_mutable())
    return;
  for (const at::Tensor &result : runtime::tensorsIn(torch::jit::last(stack, op.schema().returns().size()))) {
    if (!result.defined() || !result.has_storage())
      continue;
    madeForReal.emplace(result.storage().unsafeGetStorageImpl(), result.storage());
    // Constants are named by their contents, which must not differ from one capture to the next.
    if (op.schema().name() == "aten::empty" && result.numel() > 0)
      std::memset(result.mutable_data_ptr(), 0, result.storage().nbytes());
  }
}

void Recorder::growEmptyTensor(c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor &tensor = arguments[0].toTensor();
  if (!isStandIn(tensor) || tensor.storage().nbytes() > 0)
    return;
  const at::Tensor room = tensor.new_empty({c10::multiply_integers(arguments[1].toIntVector())});
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(room.storage());
}

void Recorder::refuseValueDependence(const c10::OperatorHandle &op,
                                     c10::ArrayRef<c10::IValue> arguments) const {
  const c10::FunctionSchema &schema = op.schema();
  const bool returnsPlainValue = llvm::any_of(schema.returns(), [](const c10::Argument &result) {
    return result.type()->isSubtypeOf(*c10::NumberType::get()) || result.type() == c10::BoolType::get();
  });
  if (op.hasTag(at::Tag::data_dependent_output) ||
      (returnsPlainValue && !schema.name().starts_with("aten::")))
    refuse("the model reads a tensor's value with " + runtime::nameOf(op) +
               ", as item() or a branch on a tensor does",
           kFixedSequenceHint);
  if (!op.hasTag(at::Tag::dynamic_output_shape))
    return;
  const c10::IValue *indices = argumentNamed(schema, arguments, "indices");
  const c10::IValue *size = argumentNamed(schema, arguments, "output_size");
  const auto isMask = [](const at::Tensor &index) {
    return index.defined() && (index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte);
  };
  if ((schema.name() == "aten::index" && llvm::none_of(runtime::tensorsIn(*indices), isMask)) ||
      (size && size->isInt()))
    return;
  refuse("the shape that " + runtime::nameOf(op) + " returns depends on tensor values", kFixedSequenceHint);
}

void Recorder::recordCall(const c10::OperatorHandle &op, Stack &stack) {
  const Stack arguments = torch::jit::pop(stack, op.schema().arguments().size());
  PendingCall call = describeCall(op, arguments, /*hostNumbers=*/true);
  const Profile *profile = nullptr;
  try {
    profile = &profiler.profile(graph, call.node);
  } catch (const c10::Error &) {
    // Not every device kernel takes a 0-dim tensor from the host.
    call = describeCall(op, arguments, /*hostNumbers=*/false);
    profile = &profiler.profile(graph, call.node);
  }

  int32_t index = 0;
  for (const c10::IValue &value : profile->returned)
    stack.push_back(runtime::mapTensors(value, [&](const at::Tensor &) {
      const int32_t at = index++;
      return addResult(call, profile->results[at], at);
    }));
  if (!call.toResize.empty())
    refuse(call.node.op + " resizes an argument that it does not return", "pass a tensor of the right size");
  ir::Node &node = call.node;
  if (!op.schema().returns().empty() && llvm::none_of(node.operands, std::mem_fn(&ir::Operand::changes)))
    return; // It only looked at shapes, or made a view without saying so.
  if (profile->workspace > Bytes{})
    node.operands.push_back(ir::flatView(graph.addBuffer({profile->workspace, ir::Role::Temporary}),
                                         Access::Workspace, ir::DType::U8, profile->workspace.count));
  node.time = profile->time;
  node.syncs = profile->syncs;
  if (drawsNumbers(op, arguments))
    node.draw = draws++;
  append(std::move(node));
}

Recorder::PendingCall Recorder::describeCall(const c10::OperatorHandle &op, const Stack &arguments,
                                             bool hostNumbers) {
  PendingCall call{{.op = runtime::nameOf(op), .gradMode = c10::GradMode::is_enabled()}, hostNumbers};
  for (size_t index = 0; index < arguments.size(); ++index)
    call.node.arguments.push_back(
        describeValue(call, arguments[index], accessOf(op.schema(), arguments, index)));
  const auto onDevice = [](const ir::Argument &argument) { return argument.kind == Kind::Device; };
  if (!device().is_cpu() && call.tensors.empty() && llvm::none_of(call.node.arguments, onDevice))
    refuse(call.node.op + " draws random numbers on the host", "create the tensor on the model's device");
  return call;
}

ir::Argument Recorder::describeValue(PendingCall &call, const c10::IValue &value, Access access) {
  if (value.isTensor())
    return describeTensor(call, value.toTensor(), access);
  if (value.isNone())
    return {};
  if (value.isBool())
    return {.kind = Kind::Bool, .integer = value.toBool()};
  if (value.isInt())
    return {.kind = Kind::Int, .integer = value.toInt()};
  if (value.isDouble())
    return {.kind = Kind::Float, .real = value.toDouble()};
  if (value.isString())
    return {.kind = Kind::String, .text = value.toStringRef()};
  if (value.isDevice()) {
    const c10::Device named = value.toDevice();
    if (named.type() != device().type() || (named.is_cuda() && named.has_index() && named != device()))
      refuse(call.node.op + " puts a tensor on " + named.str() + " while the model runs on " + device().str(),
             "take the device from an input tensor");
    return {.kind = Kind::Device};
  }
  if (!value.isList())
    refuse(call.node.op + " has an argument of type " + value.tagKind() + ", which mem-opt cannot record",
           "use the default random generator and real numbers");
  ir::Argument list{.kind = Kind::List};
  for (const c10::IValue &item : value.toListRef())
    list.items.push_back(describeValue(call, item, access));
  return list;
}

ir::Argument Recorder::describeTensor(PendingCall &call, at::Tensor tensor, Access access) {
  if (!tensor.defined())
    return {.kind = Kind::Undefined};
  const ir::DType dtype = runtime::viewOf(tensor).dtype;
  if (tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor())
    refuse(call.node.op + " is given a lazily conjugated or negated tensor",
           "call resolve_conj() on it first");
  if (access == Access::Write && tensor.storage().nbytes() == 0) {
    call.toResize.push_back(tensor);
    return {.kind = Kind::Empty, .dtype = dtype};
  }
  if (!isStandIn(tensor) && access != Access::Read)
    adopt(tensor);
  if (!isStandIn(tensor)) {
    const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    if (tensor.dim() == 0 && tensor.is_cpu() && !tensor.is_complex() && (wrapped || call.hostNumbers)) {
      const runtime::PlainDispatch plain;
      ir::Argument number{.kind = wrapped ? Kind::Wrapped : Kind::Number, .dtype = dtype};
      if (tensor.is_floating_point())
        number.real = tensor.item<double>();
      else
        number.integer = tensor.item<int64_t>();
      return number;
    }
    tensor = addConstant(tensor);
  }
  ir::Operand operand = operandOf(tensor);
  operand.access = access;
  const ir::Buffer &buffer = graph.buffers[operand.buffer];
  if (operand.changes() && buffer.role == ir::Role::Constant)
    refuse(call.node.op + " writes to a constant of the model",
           "register that tensor as a buffer, or clone it");
  call.node.operands.push_back(std::move(operand));
  call.tensors.push_back(std::move(tensor));
  return {.kind = Kind::Operand, .integer = static_cast<int64_t>(call.tensors.size() - 1)};
}

at::Tensor Recorder::addResult(PendingCall &call, const ProfiledResult &result, int32_t index) {
  using Result = ProfiledResult::Kind;
  if (result.kind == Result::Undefined)
    return {};
  ir::Operand view = result.view;
  if (result.kind == Result::Argument || result.kind == Result::View) {
    const at::Tensor &source = call.tensors[result.operand];
    view.offset += source.storage_offset();
    if (result.kind == Result::View)
      return runtime::tensorOn(source.storage(), view);
    if (view.sizes != call.node.operands[result.operand].sizes)
      refuse(call.node.op + " resizes its out= argument", "pass an empty tensor or one of the right size");
    return source;
  }
  at::Tensor tensor;
  if (const auto sibling = call.resultOfRequest.find(view.request); sibling != call.resultOfRequest.end()) {
    view.buffer = operandOf(sibling->second).buffer;
    tensor = runtime::tensorOn(sibling->second.storage(), view);
  } else {
    view.buffer =
        graph.addBuffer({result.size, result.kind == Result::OnHost ? ir::Role::HostValue : freshRole()});
    tensor = standIn(view);
    if (view.request >= 0)
      call.resultOfRequest.emplace(view.request, tensor);
  }
  view.access = Access::Define;
  view.result = index;
  call.node.operands.push_back(view);
  if (call.toResize.empty() || call.toResize.front().scalar_type() != tensor.scalar_type())
    return tensor;
  at::Tensor out = call.toResize.front();
  call.toResize.erase(call.toResize.begin());
  out.unsafeGetTensorImpl()->set_storage_keep_dtype(tensor.storage());
  out.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return out;
}

/// A real tensor is about to be written by a recorded call, so from here on it is a stand-in for a buffer
/// that each step fills with its present value.
void Recorder::adopt(const at::Tensor &real) {
  const c10::Storage &storage = real.storage();
  if (!madeForReal.contains(storage.unsafeGetStorageImpl()) || !device().is_cpu())
    refuse("the model writes to a tensor that is not among its parameters and buffers, or is on the host",
           "register it as a buffer, or create it on the model's device");
  const int64_t count = static_cast<int64_t>(storage.nbytes()) / real.element_size();
  const at::Tensor whole =
      runtime::tensorOn(storage, ir::flatView(0, Access::Read, runtime::dtypeOf(real.scalar_type()), count));
  bind(storage, operandOf(addConstant(whole).clone()).buffer);
}

void Recorder::bind(const c10::Storage &storage, ir::BufferId buffer) {
  forbidDataAccess(storage);
  storages.insert_or_assign(storage.unsafeGetStorageImpl(),
                            KnownStorage{storage.getWeakStorageImpl(), buffer});
}

at::Tensor Recorder::standIn(const ir::Operand &view) {
  const ir::Buffer &buffer = graph.buffers[view.buffer];
  const bool onHost = buffer.role == ir::Role::HostValue;
  const c10::Storage storage = runtime::borrowStorage(nullptr, onHost ? runtime::extent(view) : buffer.size,
                                                      onHost ? c10::Device(c10::kCPU) : device());
  at::Tensor tensor = runtime::tensorOn(storage, view);
  bind(storage, view.buffer);
  return tensor;
}

at::Tensor Recorder::addBuffer(ir::Role role, std::string name, ir::Operand view,
                               std::optional<WeightFormat> format) {
  view.buffer = graph.addBuffer({runtime::extent(view), role, std::move(name), format});
  return standIn(view);
}

at::Tensor Recorder::addConstant(const at::Tensor &value) {
  const runtime::PlainDispatch plain;
  const at::Tensor copy = value.to(c10::kCPU, value.scalar_type(), false, /*copy=*/true);
  ir::Operand view = runtime::denseViewOf(copy);
  const llvm::StringRef bytes(static_cast<const char *>(copy.const_data_ptr()), runtime::extent(view).count);
  const std::string name =
      "constant-" + llvm::utohexstr(llvm::xxHash64(bytes)) + "-" + std::to_string(bytes.size());
  const auto [known, isNew] = constantViews.try_emplace(name, view);
  if (isNew) {
    known->second.buffer = graph.addBuffer({runtime::extent(view), ir::Role::Constant, name});
    constants.push_back({name, ir::Role::Constant, std::nullopt, known->second, copy.scalar_type(), copy});
  }
  view.buffer = known->second.buffer;
  return standIn(view);
}

bool Recorder::isStandIn(const at::Tensor &tensor) const {
  return tensor.has_storage() && storages.contains(tensor.storage().unsafeGetStorageImpl());
}

ir::Operand Recorder::operandOf(const at::Tensor &tensor) const {
  ir::Operand operand = runtime::viewOf(tensor, storages.at(tensor.storage().unsafeGetStorageImpl()).buffer);
  if (const auto found = writes.find(operand.buffer); found != writes.end())
    operand.version = found->second.first;
  return operand;
}

const ir::Node *Recorder::lastWriter(ir::BufferId buffer) const {
  const auto found = writes.find(buffer);
  return found == writes.end() ? nullptr : &graph.nodes[found->second.second];
}

std::optional<at::Tensor> Recorder::knownValue(const at::Tensor &tensor) const {
  if (isStandIn(tensor))
    return foldConstant(graph, constants, operandOf(tensor));
  const runtime::PlainDispatch plain;
  return tensor.cpu();
}

void Recorder::append(ir::Node node) {
  node.phase = phase;
  node.sequence = sequence;
  node.module = module;
  for (ir::Operand &operand : node.operands) {
    if (!operand.changes())
      continue;
    auto &[version, writer] = writes.try_emplace(operand.buffer, 0, SIZE_MAX).first->second;
    version += writer != graph.nodes.size();
    writer = graph.nodes.size();
    operand.version = version;
  }
  graph.append(std::move(node));
}

} // namespace memopt::frontend
