#include "frontend/capture/Recorder.h"

#include "frontend/Dispatch.h"
#include "frontend/Schemas.h"
#include "frontend/capture/ConstantFolding.h"
#include "frontend/capture/IndexCounts.h"
#include "frontend/capture/LayerDrop.h"
#include "frontend/capture/ValueDependence.h"
#include "ir/Editing.h"
#include "runtime/DataAccess.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/SaveAndRestore.h>
#include <llvm/Support/xxhash.h>

namespace memopt::frontend {
namespace {

using ir::Access;
using Kind = ir::Argument::Kind;
using runtime::Stack;

constexpr const char *kFixedSequenceHint =
    "mem-opt needs the same operators and shapes in every step; use torch.where or a mask instead";

/// Does the first half of `set_`, whose kernel would compare two different storages by their memory.
void shareStorage(const at::Tensor &tensor, const c10::IValue &source) {
  const c10::Storage storage = source.isStorage() ? source.toStorage() : source.toTensor().storage();
  if (storage.device_type() == tensor.device().type())
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
}

/// A tensor with the same values and no lazy conjugation or negation, which the IR cannot express.
at::Tensor resolved(const at::Tensor &tensor) {
  const at::Tensor stored = runtime::tensorOn(tensor.storage(), runtime::viewOf(tensor));
  const at::Tensor conjugated = tensor.is_conj() ? stored.conj_physical() : stored;
  return tensor.is_neg() ? conjugated.neg() : conjugated;
}

} // namespace

struct Recorder::PendingCall {
  ir::Node node;
  bool hostNumbers = true;                  ///< Real 0-dim tensors stay on the host.
  bool isOut = false;                       ///< The argument being described is an `out=` one.
  llvm::SmallVector<at::Tensor, 4> tensors; ///< For each operand that is an argument.
  std::vector<at::Tensor> toResize;         ///< The empty `out=` arguments, in order.
  std::map<int32_t, at::Tensor> resultOfRequest;
  runtime::BackendFlags flags = runtime::BackendFlags::current();
};

Recorder::Recorder(Profiler &profiler, bool exact)
    : Interceptor(profiler.where(), exact), profiler(profiler) {}

void Recorder::watch(llvm::function_ref<void()> work) {
  const runtime::FlagScope scope;
  OutsideEffects watched(device(), watchesGenerator);
  const llvm::SaveAndRestore<OutsideEffects *> watching(effects, &watched);
  work();
  watched.checkGenerator();
  watched.checkWrites();
  madeForReal.clear(); // To a later pass, they are the model's own.
}

void Recorder::moveToCopy(ir::BufferId buffer) {
  const ir::Operand bytes =
      ir::flatView(buffer, Access::Read, ir::DType::U8, graph.buffers[buffer].size.count);
  const ir::BufferId copy = operandOf(standIn(bytes).clone()).buffer;
  for (auto &[key, known] : storages)
    if (known.buffer == buffer)
      known.buffer = copy;
}

void Recorder::rewind(size_t calls, const std::vector<ir::Buffer> &buffers) {
  const auto isNew = [&](ir::BufferId id) { return id >= std::ssize(buffers); };
  writes.resize(buffers.size());
  for (auto &writers : writes)
    llvm::erase_if(writers, [&](size_t call) { return call >= calls; });
  for (auto known = storages.begin(); known != storages.end();)
    known = isNew(known->second.buffer) ? storages.erase(known) : std::next(known);
  std::erase_if(restrided, isNew);
  std::erase_if(inputs->outside, [&](const InputValues::Outside &each) { return isNew(each.view.buffer); });
  masks.clear();
  draws -= static_cast<int32_t>(llvm::count_if(llvm::drop_begin(graph.nodes, calls),
                                               [](const ir::Node &node) { return node.draw >= 0; }));
  graph.nodes.resize(calls);
  graph.nextId = static_cast<ir::NodeId>(calls);
  graph.buffers = buffers;
}

void Recorder::refuse(const std::string &what, const std::string &hint) const {
  throw NotPlannable(what + (module.empty() ? "" : " (in " + module + ")"), hint);
}

void Recorder::refuseRawPointer(const std::string &cause) const {
  throw NotPlannable(cause, "use tensor operators instead");
}

void Recorder::dispatch(const c10::OperatorHandle &op, Stack &stack) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
  const std::string &name = op.schema().name();
  const ir::OpInfo &info = ir::opInfo(name);
  if (name == "aten::_efficientzerotensor")
    return c10::Dispatcher::singleton().findSchemaOrThrow("aten::zeros", "").callBoxed(stack);
  if (info.has(ir::kRestrides) && isStandIn(arguments[0].toTensor()))
    restrided.insert(operandOf(arguments[0].toTensor()).buffer);
  // `torch.tensor` fills its result unseen. Unlike that of `from_numpy`, nothing else has its memory.
  if (inputs && name == "aten::lift_fresh")
    if (const at::Tensor &made = arguments[0].toTensor(); !isStandIn(made) && made.storage().resizable())
      madeForReal.emplace(made.storage().unsafeGetStorageImpl(), made.storage());
  if (name == "aten::_to_copy")
    readIntegersOnHost(op, stack);
  if (runsForReal(op, arguments))
    return runForReal(op, stack);
  if (isComposite(op, device()) && !info.has(ir::kUnmarkedView))
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  if (onlyMovesMetadata(op)) {
    if (name == "aten::resize_" || name == "aten::resize_as_")
      grow(arguments[0].toTensor(), arguments[1].isTensor()
                                        ? arguments[1].toTensor().numel()
                                        : c10::multiply_integers(arguments[1].toIntVector()));
    if (name == "aten::set_" && arguments.size() > 1)
      shareStorage(arguments[0].toTensor(), arguments[1]);
    const c10::impl::ExcludeDispatchKeyGuard below(kRecordKey);
    return op.callBoxed(stack);
  }
  if (info.has(ir::kReadsStorage)) // A plan does not keep a whole storage as it was.
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
  if (settleLayerDrop(*this, op, stack))
    return;
  replaceKnownMasks(op, stack);
  const ValueDependence dependence = valueDependenceOf(op, arguments);
  if (dependence == ValueDependence::None)
    return recordCall(op, stack);
  if (countBoundedIndices(*this, op, stack) || fold(op, stack))
    return;
  if (dependence == ValueDependence::Number)
    refuse("the model reads a tensor's value with " + runtime::nameOf(op) +
               ", as item() or a branch on a tensor does",
           kFixedSequenceHint);
  refuse((dependence == ValueDependence::Shape ? "the shape that " + runtime::nameOf(op) + " returns"
                                               : "the memory that " + runtime::nameOf(op) + " needs") +
             " depends on tensor values",
         kFixedSequenceHint);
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
  if (tensors.empty())
    return mayHoldLiteral(op, arguments);
  return !ir::opInfo(op.schema().name()).has(ir::kTakesSizes) &&
         llvm::all_of(tensors, [](const at::Tensor &tensor) { return tensor.dim() == 0; });
}

/// `cpu()` of known integers, such as lengths or a grid's sizes, gives a real tensor.
void Recorder::readIntegersOnHost(const c10::OperatorHandle &op, Stack &stack) const {
  const size_t count = op.schema().arguments().size();
  const c10::IValue &target = *argumentNamed(op.schema(), torch::jit::last(stack, count), "device");
  c10::IValue &source = torch::jit::peek(stack, 0, count);
  if (source.toTensor().is_cpu() || !target.isDevice() || !target.toDevice().is_cpu() ||
      !c10::isIntegralType(source.toTensor().scalar_type(), /*includeBool=*/true))
    return;
  if (std::optional<at::Tensor> value = knownValue(source.toTensor()))
    source = std::move(*value);
}

void Recorder::runForReal(const c10::OperatorHandle &op, Stack &stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRecordKey);
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
  for (size_t index = 0; index < arguments.size(); ++index)
    if (accessOf(op.schema(), arguments, index) != Access::Read)
      for (const at::Tensor &tensor : runtime::tensorsIn(arguments[index]))
        if (tensor.defined() && !madeForReal.contains(tensor.storage().unsafeGetStorageImpl()))
          effects->noteWrite(tensor.storage());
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

/// Moves a stand-in's storage, with all of its views, to a buffer that has room for `count` elements.
void Recorder::grow(const at::Tensor &tensor, int64_t count) {
  const c10::Storage &storage = tensor.storage();
  const auto had = static_cast<int64_t>(storage.nbytes());
  const int64_t needed = (tensor.storage_offset() + count) * tensor.element_size();
  if (!isStandIn(tensor) || count == 0 || needed <= had)
    return;
  const at::Tensor bytes = runtime::tensorOn(storage, ir::flatView(0, Access::Read, ir::DType::U8, had));
  const at::Tensor room = bytes.new_empty({needed});
  if (had > 0)
    room.narrow(0, 0, had).copy_(bytes);
  bind(storage, operandOf(room).buffer);
  storage.set_nbytes(needed);
}

/// A mask whose value is known becomes the indices of the places that it selects.
void Recorder::replaceKnownMasks(const c10::OperatorHandle &op, Stack &stack) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
  const std::optional<int> place = op.schema().argumentIndexWithName("indices");
  const c10::IValue *values = argumentNamed(op.schema(), arguments, "values");
  if (!place || !arguments[*place].isList() || llvm::none_of(runtime::tensorsIn(arguments[*place]), isMask) ||
      (values && values->isTensor() && values->toTensor().numel() == 1))
    return;
  c10::List<std::optional<at::Tensor>> indices;
  for (const c10::IValue &index : arguments[*place].toListRef()) {
    const bool masks = index.isTensor() && isMask(index.toTensor()) && index.toTensor().dim() > 0;
    const std::optional<at::Tensor> mask = masks ? knownValue(index.toTensor()) : std::nullopt;
    if (!mask) {
      indices.push_back(index.toOptional<at::Tensor>());
      continue;
    }
    const runtime::PlainDispatch plain;
    for (const at::Tensor &column : mask->nonzero().unbind(1))
      indices.push_back(addConstant(column));
  }
  torch::jit::peek(stack, *place, arguments.size()) = indices;
}

/// Runs a call on the host if the values of all of its tensors are known. Returns whether they were.
bool Recorder::fold(const c10::OperatorHandle &op, Stack &stack) {
  bool known = !op.schema().is_mutable() && op.schema().name().starts_with("aten::");
  Stack folded;
  for (const c10::IValue &argument : torch::jit::last(stack, op.schema().arguments().size()))
    folded.push_back(runtime::mapTensors(argument, [&](const at::Tensor &tensor) {
      const std::optional<at::Tensor> value = known && tensor.defined() ? knownValue(tensor) : tensor;
      known = known && value;
      return value.value_or(tensor);
    }));
  if (!known)
    return false;
  {
    const runtime::PlainDispatch plain;
    op.callBoxed(folded);
  }
  torch::jit::drop(stack, op.schema().arguments().size());
  for (const c10::IValue &result : folded)
    stack.push_back(runtime::mapTensors(result, [this](const at::Tensor &tensor) {
      return tensor.defined() ? addConstant(tensor).clone() : tensor;
    }));
  return true;
}

const Profile &Recorder::profileCall(const c10::OperatorHandle &op, const Stack &arguments,
                                     PendingCall &call) {
  const auto lookUp = [&]() -> const Profile & {
    return profiler.guesses ? profiler.expect(graph, call.node, call.flags)
                            : profiler.profile(graph, call.node);
  };
  try {
    return lookUp();
  } catch (const c10::Error &) {
    // Not every device kernel takes a 0-dim tensor from the host.
    call = describeCall(op, arguments, /*hostNumbers=*/false);
  }
  try {
    return lookUp();
  } catch (const c10::Error &error) {
    if (mayRejectTrialValues(call.node) ||
        llvm::any_of(op.schema().arguments(), std::mem_fn(&c10::Argument::is_out)))
      refuse(call.node.op + " fails on trial values: " + runtime::causeOf(error),
             "check the inputs' shapes and types against the model");
    throw;
  }
}

void Recorder::recordCall(const c10::OperatorHandle &op, Stack &stack) {
  const Stack arguments = torch::jit::pop(stack, op.schema().arguments().size());
  PendingCall call = describeCall(op, arguments, /*hostNumbers=*/true);
  const Profile *profile = &profileCall(op, arguments, call);
  for (size_t first : profile->undeclaredWrites)
    for (ir::Operand &operand : call.node.operands)
      if (operand.buffer == call.node.operands[first].buffer)
        setAccess(call, operand, Access::Write);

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
  if (profile->workspace > Bytes{} && !profiler.guesses)
    ir::addWorkspace(graph, node, profile->workspace);
  node.time = profile->time;
  node.syncs = profile->syncs;
  if (profile->draws || drawsNumbers(op, arguments))
    node.draw = nextDraw();
  if (node.op == "aten.native_dropout" && device().is_cuda())
    restrided.insert(node.operands.front().buffer);
  append(std::move(node));
}

int32_t Recorder::nextDraw() {
  effects->checkGenerator();
  return draws++;
}

Recorder::PendingCall Recorder::describeCall(const c10::OperatorHandle &op, const Stack &arguments,
                                             bool hostNumbers) {
  PendingCall call{{.op = runtime::nameOf(op), .module = module, .gradMode = c10::GradMode::is_enabled()},
                   hostNumbers};
  if (call.flags != flags)
    call.node.flags = call.flags.changesFrom(flags);
  if (!call.node.flags.empty())
    ++runtime::flagChangesSeen;
  // Some backward formulas turn TF32 off for their thread alone.
  if (at::NoTF32Guard::should_disable_tf32() && device().is_cuda())
    call.node.flags[runtime::kMatmulPrecisionFlag] = static_cast<int64_t>(at::Float32Precision::IEEE);
  call.node.arguments.reserve(arguments.size());
  call.node.operands.reserve(3);
  for (size_t index = 0; index < arguments.size(); ++index) {
    call.isOut = op.schema().arguments()[index].is_out();
    call.node.arguments.push_back(
        describeValue(call, arguments[index], accessOf(op.schema(), arguments, index)));
  }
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
  if (tensor._is_zerotensor() || ((tensor.is_conj() || tensor.is_neg()) && access != Access::Read))
    refuse(call.node.op + " is given a lazy view that cannot be recorded", "clone() the tensor first");
  if (tensor.is_conj() || tensor.is_neg())
    tensor = resolved(tensor);
  if (call.isOut && tensor.numel() == 0) {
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
  setAccess(call, call.node.operands.emplace_back(operandOf(tensor)), access);
  call.tensors.push_back(std::move(tensor));
  return {.kind = Kind::Operand, .integer = static_cast<int64_t>(call.tensors.size() - 1)};
}

void Recorder::setAccess(const PendingCall &call, ir::Operand &operand, Access access) const {
  operand.access = access;
  if (operand.changes() && (graph.buffers[operand.buffer].role == ir::Role::Constant ||
                            (inputs && inputs->isOutside(operand.buffer))))
    refuse(call.node.op + " writes to a constant of the model",
           "register that tensor as a buffer, or clone it");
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
      call.resultOfRequest.try_emplace(view.request, tensor);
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
  const bool isOurs = madeForReal.contains(storage.unsafeGetStorageImpl());
  if (isOurs ? real.device() != device() : storage.use_count() > 1 || !device().is_cpu())
    refuse("the model writes to a tensor that is not among its parameters and buffers, or is on the host",
           "register it as a buffer, or create it on the model's device");
  const int64_t count = static_cast<int64_t>(storage.nbytes()) / real.element_size();
  const ir::Operand whole = ir::flatView(0, Access::Read, runtime::dtypeOf(real.scalar_type()), count);
  const at::Tensor filled = addConstant(runtime::tensorOn(storage, whole)).clone();
  if (isOurs)
    bind(storage, operandOf(filled).buffer);
  else
    effects->replaceStorage(real,
                            filled.storage()); // TorchScript makes 0-dim tensors without the dispatcher.
}

void Recorder::bind(const c10::Storage &storage, ir::BufferId buffer) {
  runtime::closeStorage(*storage.unsafeGetStorageImpl());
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
  if (inputs)
    return standIn(inputs->addOutside(value, graph));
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
  return tensor.has_storage() && storages.count(tensor.storage().unsafeGetStorageImpl()) > 0;
}

ir::Operand Recorder::operandOf(const at::Tensor &tensor) const {
  ir::Operand operand = runtime::viewOf(tensor, storages.at(tensor.storage().unsafeGetStorageImpl()).buffer);
  operand.version = static_cast<int32_t>(writersOf(operand.buffer).size());
  return operand;
}

const ir::Node *Recorder::lastWriter(ir::BufferId buffer) const {
  const llvm::ArrayRef<size_t> writers = writersOf(buffer);
  return writers.empty() ? nullptr : &graph.nodes[writers.back()];
}

llvm::ArrayRef<size_t> Recorder::writersOf(ir::BufferId buffer) const {
  return buffer < std::ssize(writes) ? writes[buffer] : llvm::ArrayRef<size_t>();
}

std::optional<at::Tensor> Recorder::foldStandIn(const at::Tensor &tensor, const InputValues *known) const {
  if (tensor.is_conj() || tensor.is_neg())
    return std::nullopt;
  const auto values = foldConstants(
      graph, [this](ir::BufferId buffer) { return writersOf(buffer); }, constants, operandOf(tensor), known);
  return values ? std::optional(values->front()) : std::nullopt;
}

std::optional<at::Tensor> Recorder::constantValue(const at::Tensor &tensor) const {
  return foldStandIn(tensor, nullptr);
}

std::optional<at::Tensor> Recorder::knownValue(const at::Tensor &tensor) const {
  ++valueReads;
  if (WorkingCopies::weightOf(tensor))
    return std::nullopt;
  if (isStandIn(tensor))
    return foldStandIn(tensor, inputs ? &*inputs : nullptr);
  const runtime::PlainDispatch plain;
  return tensor.cpu();
}

bool Recorder::isKnown(const at::Tensor &tensor) const {
  if (!isStandIn(tensor))
    return !lacksMemory(tensor);
  return !tensor.is_conj() && !tensor.is_neg() &&
         isFoldable(
             graph, [this](ir::BufferId buffer) { return writersOf(buffer); }, operandOf(tensor),
             inputs ? &*inputs : nullptr);
}

at::Tensor Recorder::valueOf(const at::Tensor &tensor) {
  std::optional<at::Tensor> value = knownValue(tensor);
  if (!value)
    refuse("the model reads a tensor's memory outside any operator, as tolist() does", kFixedSequenceHint);
  return *value;
}

void Recorder::append(ir::Node node) {
  node.phase = phase;
  node.sequence = sequence;
  if (node.module.empty())
    node.module = module;
  writes.resize(graph.buffers.size());
  for (ir::Operand &operand : node.operands) {
    if (!operand.changes())
      continue;
    auto &writers = writes[operand.buffer];
    if (writers.empty() || writers.back() != graph.nodes.size())
      writers.push_back(graph.nodes.size());
    operand.version = static_cast<int32_t>(writers.size());
  }
  graph.append(std::move(node));
}

} // namespace memopt::frontend
