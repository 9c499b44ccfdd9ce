#include "engine/paged/Recipes.h"

#include "frontend/Schemas.h"
#include "ir/ops/OpInfo.h"
#include "runtime/BackendFlags.h"
#include "runtime/Tensors.h"
#include "runtime/WarningFilter.h"

#include <llvm/ADT/STLExtras.h>

#include <bit>

namespace memopt::engine {
namespace {

using runtime::PagePtr;
using runtime::Pager;
using runtime::Stack;

/// Longer chains of cheap calls cost more to run again than to copy.
constexpr int kDeepestRecipe = 12;

/// Copies overlap with kernels, and a recipe does not. So a product has to be this many times faster than
/// one copy of its result.
constexpr int kLeastGain = 2;

/// About as fast as memory, which is many times faster than a copy to the host and back.
bool isCheap(const c10::OperatorHandle &op) {
  return op.hasTag(at::Tag::pointwise) || ir::opInfo(op.schema().name()).has(ir::kCheap);
}

} // namespace

void callKernel(const c10::OperatorHandle &op, Stack &stack) {
  const runtime::PlainDispatch plain;
  const runtime::WarningFilter warnings;
  op.callBoxed(stack);
}

/// The operands are kept or fetched in the result's place, so each must be smaller than it.
bool Recipes::paysToRecompute(const c10::OperatorHandle &product, const Stack &arguments, Pager::Call &call) {
  const std::vector<at::Tensor> operands = runtime::tensorsIn(arguments);
  const at::Tensor &left = operands.end()[-2], &right = operands.back();
  if (left.dim() < 2 || right.dim() < 2 || left.numel() == 0)
    return false;
  const int64_t inner = left.size(-1), elements = left.numel() / inner * right.size(-1);
  const auto isInTheWay = [&](const at::Tensor &operand) {
    const PagePtr page = Pager::pageOf(operand);
    return !page || operand.numel() >= elements || (page->recipe && page->recipe->hasProduct);
  };
  if (llvm::any_of(operands, isInTheWay))
    return false;
  if (policy == Recompute::Always)
    return true;
  const std::tuple key{left.scalar_type(), left.dim(), std::bit_width<uint64_t>(inner),
                       std::bit_width<uint64_t>(elements)};
  if (!isFasterThanCopy.contains(key))
    call.run([&] {
      const auto runOnce = [&] {
        Stack stack = arguments;
        callKernel(product, stack);
      };
      runOnce(); // The first call loads its kernel.
      isFasterThanCopy[key] =
          device.measure(runOnce) * kLeastGain < Bytes{elements * left.element_size()} / link;
    });
  return isFasterThanCopy[key];
}

std::optional<runtime::Recipe> Recipes::recipeFor(const c10::OperatorHandle &op, const Stack &arguments,
                                                  Pager::Call &call) {
  if (policy == Recompute::Never || op.schema().is_mutable() || frontend::drawsNumbers(op, arguments))
    return std::nullopt;
  const bool isProduct = ir::opInfo(op.schema().name()).family == ir::Family::Product;
  if (isProduct ? !paysToRecompute(op, arguments, call) : !isCheap(op))
    return std::nullopt;
  // The recipe holds pages, not tensors, so that the model can still let go of them.
  runtime::Recipe recipe{.hasProduct = isProduct};
  std::vector<std::optional<std::pair<Bytes, ir::Operand>>>
      views; // Each with its storage's start in the page.
  bool possible = true;
  const auto detach = [&](const at::Tensor &tensor) -> at::Tensor {
    const PagePtr page = Pager::pageOf(tensor);
    if (page && !runtime::hasDType(tensor.scalar_type())) {
      possible = false;
      return {};
    }
    views.push_back(page ? std::optional(std::pair(Pager::startOf(tensor.storage()), runtime::viewOf(tensor)))
                         : std::nullopt);
    if (!page) {
      // Nothing else can change the value of a wrapped number.
      const bool isNumber = tensor.defined() && tensor.dim() == 0 && tensor.is_cpu();
      possible &= isNumber || !tensor.defined();
      const runtime::PlainDispatch plain;
      return isNumber && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone() : tensor;
    }
    possible &= !tensor.is_conj() && !tensor.is_neg();
    recipe.inputs.push_back({page, page->version});
    if (page->recipe && !isProduct) {
      recipe.depth = std::max(recipe.depth, page->recipe->depth + 1);
      recipe.hasProduct |= page->recipe->hasProduct;
    }
    return {};
  };
  Stack rest;
  for (const c10::IValue &argument : arguments)
    rest.push_back(runtime::mapTensors(argument, detach));
  if (!possible || recipe.depth > kDeepestRecipe)
    return std::nullopt;

  // A product's precision follows flags that the model may have set only for its forward pass.
  std::optional<runtime::BackendFlags> flags;
  if (isProduct)
    flags = runtime::BackendFlags::current();
  recipe.run = [op, rest = std::move(rest), views = std::move(views), flags = std::move(flags),
                where = device.where()](llvm::ArrayRef<std::byte *> addresses) {
    auto view = views.begin();
    const auto *address = addresses.begin();
    Stack stack;
    for (const c10::IValue &argument : rest)
      stack.push_back(runtime::mapTensors(argument, [&](const at::Tensor &kept) {
        const auto &paged = *view++;
        return paged ? runtime::tensorAt(*address++ + paged->first.count, paged->second, where) : kept;
      }));
    std::optional<runtime::FlagScope> scope;
    if (flags)
      scope.emplace(*flags);
    callKernel(op, stack);
    return stack.front().toTensor().storage();
  };
  return recipe;
}

} // namespace memopt::engine
