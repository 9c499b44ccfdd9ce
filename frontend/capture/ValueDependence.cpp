#include "frontend/capture/ValueDependence.h"

#include "frontend/Schemas.h"
#include "ir/ExternalLaunch.h"
#include "ir/ops/Experts.h"
#include "runtime/Tensors.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::frontend {
namespace {

using ir::TrialValues;

bool holdsTensors(const c10::TypePtr &type) {
  return type->kind() == c10::TypeKind::TensorType || llvm::any_of(type->containedTypes(), holdsTensors);
}

/// PyTorch's tag is on some calls whose arguments settle the shape.
bool shapeIsSettled(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema &schema = op.schema();
  const c10::IValue *size = argumentNamed(schema, arguments, "output_size");
  if (ir::opInfo(schema.name()).trial == TrialValues::IndexList)
    return llvm::none_of(runtime::tensorsIn(*argumentNamed(schema, arguments, "indices")), isMask);
  return size && size->isInt();
}

bool holdsIntegers(const ir::Operand &operand) { return ir::isIntegral(operand.dtype); }

const ir::Operand *operandOf(const ir::Node &call, const ir::Argument &argument) {
  return argument.kind == ir::Argument::Kind::Operand ? &call.operands[argument.integer] : nullptr;
}

/// How many values the indices in `buffer` can take; 1 if they are not known to be indices.
int64_t indexRange(const ir::Node &call, ir::BufferId buffer) {
  const TrialValues kind = ir::opInfo(call.op).trial;
  const auto holds = [&](const ir::Argument &argument) {
    return operandOf(call, argument) && operandOf(call, argument)->buffer == buffer;
  };
  const ir::Operand *indexed = call.arguments.size() > 1 ? operandOf(call, call.arguments[0]) : nullptr;
  if (!indexed || indexed->sizes.empty())
    return 1;
  const ir::Shape &sizes = indexed->sizes;
  if (kind == TrialValues::Rows && holds(call.arguments[1]))
    return sizes.front();
  if (kind == TrialValues::CountedRows && holds(call.arguments[1]))
    return call.arguments[2].integer;
  if (kind == TrialValues::AlongDimension && holds(call.arguments[2]))
    return sizes[c10::maybe_wrap_dim(call.arguments[1].integer, std::ssize(sizes))];
  // A mask stands for several dimensions, so the indices after it are of others than their places say.
  const auto isByte = [](const ir::Operand &view) { return ir::elementSize(view.dtype) == 1; };
  if (kind != TrialValues::IndexList || llvm::any_of(call.operands, isByte))
    return 1;
  std::optional<int64_t> range;
  for (const auto &[index, size] : llvm::zip(call.arguments[1].items, sizes))
    if (holds(index))
      range = std::min(range.value_or(size), size);
  return range.value_or(1);
}

bool hasGroups(const ir::Node &call) { return ir::opInfo(call.op).trial == TrialValues::GroupEnds; }

/// Fills the ends of a grouped product's groups, which are the last of `values`.
void fillGroupEnds(const at::Tensor &values, const ir::Node &call, ir::BufferId buffer, bool balanced) {
  const ir::Shape &left = call.operands[0].sizes, &right = call.operands[1].sizes;
  if (left.size() < 2 || right.size() < 2)
    return; // The kernel says what is wrong.
  const int64_t total = left.size() != 2 ? right.back() : right.size() == 2 ? left.back() : left.front();
  const auto view =
      llvm::find_if(call.operands, [&](const ir::Operand &each) { return each.buffer == buffer; });
  const int64_t count = std::min(ir::elementCount(*view), values.numel());
  const bool isPart = call.op == ir::kMultiplyGroups; // It has only some groups, and starts with a 0.
  const int64_t groups = isPart ? call.arguments[3].integer : count;
  const int64_t step = isPart ? 1 : 16; // Some of LibTorch's kernels need aligned groups.
  std::vector<int32_t> ends(count);
  for (int64_t index = isPart ? 1 : 0, group = 1; index < count; ++index, ++group)
    ends[index] = static_cast<int32_t>((balanced ? divideUp(total * group, groups) : total) / step * step);
  values.narrow(0, values.numel() - count, count)
      .copy_(runtime::tensorAt(ends.data(), ir::flatView(0, ir::Access::Read, ir::DType::I32, count),
                               c10::kCPU));
}

/// The CPU draws numbers more slowly than most kernels read them, so there a short run of them is repeated.
void fillUniformly(const at::Tensor &values, double least, double most) {
  constexpr int64_t kRun = 4099; // A prime, so that rows differ.
  if (!values.is_cpu() || values.numel() <= kRun) {
    values.uniform_(least, most);
    return;
  }
  const at::Tensor run = values.narrow(0, 0, kRun).uniform_(least, most);
  const int64_t copies = values.numel() / kRun - 1, rest = values.numel() % kRun;
  values.narrow(0, kRun, copies * kRun).view({copies, kRun}).copy_(run);
  values.narrow(0, values.numel() - rest, rest).copy_(run.narrow(0, 0, rest));
}

/// LibTorch has no random kernels for these types.
bool isStorageOnly(const at::Tensor &values) {
  return runtime::dtypeOf(values.scalar_type()) > ir::DType::C128;
}

} // namespace

bool isMask(const at::Tensor &index) {
  return index.defined() && (index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte);
}

ValueDependence valueDependenceOf(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema &schema = op.schema();
  const std::string name = runtime::nameOf(op);
  const bool returnsPlainValue = llvm::any_of(
      schema.returns(), [](const c10::Argument &result) { return !holdsTensors(result.type()); });
  ValueDependence tagged = ValueDependence::None;
  if (op.hasTag(at::Tag::data_dependent_output) || (returnsPlainValue && !name.starts_with("aten.")))
    tagged = ValueDependence::Number;
  else if (op.hasTag(at::Tag::dynamic_output_shape))
    tagged = ValueDependence::Shape;
  const ValueDependence found = ir::opInfo(name).dependence.value_or(tagged);
  return found == ValueDependence::Shape && shapeIsSettled(op, arguments) ? ValueDependence::None : found;
}

void fillForTrial(const at::Tensor &values, const ir::Node &call, ir::BufferId buffer) {
  const ir::OpInfo &info = ir::opInfo(call.op);
  if (isStorageOnly(values)) {
    constexpr int kFiniteInEveryFloat = 0x38;
    values.view(c10::kByte).fill_(c10::isIntegralType(values.scalar_type(), false) ? 0 : kFiniteInEveryFloat);
  } else if (values.is_floating_point() || values.is_complex()) {
    // A matrix unit draws less power on numbers of one sign, while other kernels may want probabilities.
    const bool product = info.has(ir::kMatrixUnits);
    fillUniformly(values, product ? -1.0 : 0.05, product ? 1.0 : 0.95);
  } else if (info.trial == TrialValues::Codes && values.scalar_type() == c10::kByte) {
    values.random_();
  } else if (isMask(values) && (values.scalar_type() == c10::kBool || info.trial == TrialValues::IndexList)) {
    values.fill_(info.trial != TrialValues::EmptyMask); // A full mask selects the most.
  } else if (const int64_t range = values.element_size() >= 4 ? indexRange(call, buffer) : 1; range > 1) {
    values.random_(0, range);
  } else {
    values.fill_(info.trial == TrialValues::Ones ? 1 : 0);
    if (info.trial == TrialValues::Repeats)
      values.select(0, -1).fill_(call.arguments.back().integer);
    if (hasGroups(call))
      fillGroupEnds(values, call, buffer, /*balanced=*/true);
  }
}

bool needsSecondTrial(const ir::Node &call) {
  return (!call.op.starts_with("aten.") && call.op != ir::kExternalLaunch) || hasGroups(call);
}

void fillForSecondTrial(const at::Tensor &values, const ir::Node &call, ir::BufferId buffer) {
  if (isStorageOnly(values))
    return;
  if (hasGroups(call) && values.scalar_type() == c10::kInt)
    fillGroupEnds(values, call, buffer, /*balanced=*/false);
  else if (values.is_floating_point())
    values.uniform_(-2, 2).clamp_(-1, 1);
  else if (values.scalar_type() == c10::kBool)
    values.bernoulli_(0.5);
}

bool mayRejectTrialValues(const ir::Node &call) {
  const ir::OpInfo &info = ir::opInfo(call.op);
  return !call.op.starts_with("aten.") || info.has(ir::kMayRejectTrial) ||
         (llvm::any_of(call.operands, holdsIntegers) && !info.has(ir::kAcceptsTrial));
}

Bytes workspaceMargin(const ir::Node &call) {
  const ir::WorkspaceGrowth growth = ir::opInfo(call.op).workspace;
  if (growth == ir::WorkspaceGrowth::None)
    return {};
  // These sort or select by their indices, which takes a few words for each, and rows of the gradient.
  constexpr int64_t kBytesPerIndex = 64, kSmallRequests = 16;
  Bytes margin = kAlignment * kSmallRequests;
  for (const ir::Operand &operand : call.operands)
    if (holdsIntegers(operand) || growth == ir::WorkspaceGrowth::AllOperands)
      margin += Bytes{ir::elementCount(operand) * kBytesPerIndex};
  if (const ir::Operand &gradient = call.operands.front(); growth == ir::WorkspaceGrowth::IndicesAndGradient)
    margin += Bytes{2 * ir::elementCount(gradient) * ir::elementSize(gradient.dtype)};
  return aligned(margin);
}

} // namespace memopt::frontend
