#include "engine/planned/Speculation.h"

#include "ir/ValueChecks.h"
#include "runtime/Tensors.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {
namespace {

/// Outside inputs are kept for each plan, and compared in each call.
constexpr size_t kMostOutsideBytes = 4 << 20;

constexpr std::pair<double, double> kEmptyRange{INFINITY, -INFINITY};

/// NaN, which lies in no range, for a type that has no order.
std::pair<double, double> rangeOf(const at::Tensor &tensor) {
  if (!tensor.defined() || tensor.numel() == 0 || tensor.is_meta() || tensor.scalar_type() == c10::kBool)
    return {0, 0};
  if (!runtime::hasDType(tensor.scalar_type()) || runtime::dtypeOf(tensor.scalar_type()) > ir::DType::F64)
    return {NAN, NAN};
  const auto [least, greatest] = tensor.aminmax();
  return {least.item<double>(), greatest.item<double>()};
}

bool canBeGuessed(const compiler::Plan &plan) {
  return plan.written.empty() && !plan.compiled.captured.readsInputStorages &&
         !ir::checksMoreThanRanges(plan.compiled.planned);
}

} // namespace

Speculation::Call Speculation::describe(std::string key, const Inputs &inputs) const {
  const auto history = histories.find(key);
  const bool needsReals = history != histories.end() && history->second.checksReals;
  Call call{std::move(key)};
  const runtime::PlainDispatch plain;
  for (const c10::IValue &input : inputs)
    call.values.push_back(runtime::mapTensors(input, [&](const at::Tensor &tensor) {
      const bool isIntegral =
          tensor.defined() && c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
      at::Tensor value = isIntegral && tensor.is_cuda() ? tensor.cpu() : tensor;
      call.ranges.push_back(isIntegral || needsReals ? rangeOf(value) : kEmptyRange);
      return value;
    }));
  return call;
}

bool Speculation::Guess::isRight(llvm::ArrayRef<at::Tensor> recorded) const {
  return std::ranges::equal(outsideInputs, recorded, runtime::haveSameBytes);
}

std::optional<Speculation::Guess> Speculation::guess(const Call &call) const {
  const auto found = histories.find(call.key);
  if (found == histories.end() || !found->second.hasRepeated)
    return std::nullopt;
  const History &history = found->second;
  const auto contains = [](const auto &outer, const auto &inner) {
    return outer.first <= inner.first && inner.second <= outer.second;
  };
  compiler::PlanPtr plan = history.plan.lock();
  if (!plan || !std::ranges::equal(history.ranges, call.ranges, contains))
    return std::nullopt;
  return Guess{std::move(plan), history.outsideInputs};
}

void Speculation::learn(const Call &call, const compiler::PlanPtr &plan,
                        std::vector<at::Tensor> outsideInputs) {
  std::erase_if(histories, [](const auto &entry) { return entry.second.plan.expired(); });
  History &history = histories[call.key];
  if (history.plan.lock() == plan && Guess{plan, history.outsideInputs}.isRight(outsideInputs)) {
    history.hasRepeated = true;
    for (auto [known, given] : llvm::zip(history.ranges, call.ranges))
      known = {std::min(known.first, given.first), std::max(known.second, given.second)};
    return;
  }
  history = {plan, std::move(outsideInputs), call.ranges, ir::checksReals(plan->compiled.planned)};
  size_t bytes = 0;
  for (const at::Tensor &input : history.outsideInputs)
    bytes += input.nbytes();
  if (bytes > kMostOutsideBytes || !canBeGuessed(*plan))
    histories.erase(call.key);
}

} // namespace memopt::engine
