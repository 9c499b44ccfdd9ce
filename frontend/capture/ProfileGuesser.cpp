#include "frontend/capture/ProfileGuesser.h"

#include "frontend/capture/Outline.h"
#include "ir/Editing.h"
#include "runtime/BackendFlags.h"

#include <llvm/ADT/STLExtras.h>

#include <numeric>
#include <set>

namespace memopt::frontend {
namespace {

constexpr size_t kMostSites = 8192, kMostDimensions = 6;
constexpr int64_t kWidestWindow = 64;

/// Adds each size divided by `divisor`, with every remainder that can tip it over.
void addQuotients(Outliner &out, const ir::Node &call, int64_t divisor, llvm::ArrayRef<int64_t> addends) {
  for (const ir::Operand &view : call.operands)
    for (int64_t size : view.sizes)
      for (int64_t addend : addends)
        out.addNumber((size + addend) / divisor);
}

/// Empty if one is too wide to try each of its remainders.
std::optional<std::set<int64_t>> possibleStrides(const ir::Node &call) {
  std::set<int64_t> found;
  for (const ir::Argument &list : call.arguments)
    for (const ir::Argument &item : list.items)
      if (item.kind == ir::Argument::Kind::Int && item.integer > 1)
        found.insert(item.integer);
  return found.empty() || *found.rbegin() <= kWidestWindow ? std::optional(found) : std::nullopt;
}

/// The call's site, and numbers that each size of its results is known to be an affine function of. Empty if
/// that is not known: a quotient that is missing here would pass for a constant over a few samples.
std::optional<Outline> outlineOfSite(const ir::Node &call, size_t place) {
  const ir::OpInfo &info = ir::opInfo(call.op);
  Outliner out;
  out.addStructure(static_cast<int64_t>(place));
  out.addText(runtime::BackendFlags::current().key());
  out.add(call);
  if (info.has(ir::kSlidesWindow)) {
    const std::optional<std::set<int64_t>> strides = possibleStrides(call);
    if (!strides)
      return std::nullopt;
    for (int64_t stride : *strides) {
      std::vector<int64_t> addends(stride);
      std::iota(addends.begin(), addends.end(), 0);
      out.addStructure(stride);
      addQuotients(out, call, stride, addends);
    }
  } else if (llvm::StringRef(call.op).startswith("aten._scaled_dot_product")) { // It pads its rows.
    addQuotients(out, call, 8, {7});
    addQuotients(out, call, 32, {31});
  } else if (call.op == "aten.constant_pad_nd" &&
             !call.operands.empty()) { // The padding may follow the size too.
    const std::vector<ir::Argument> &pads = call.arguments[1].items;
    const ir::Shape &sizes = call.operands.front().sizes;
    for (size_t dim = 0; dim < std::min(sizes.size(), pads.size() / 2); ++dim)
      out.addNumber(sizes[sizes.size() - 1 - dim] + pads[2 * dim].integer + pads[2 * dim + 1].integer);
  } else if (call.op == "aten.arange.start_step") {
    if (ir::integerArgument(call, 2) != 1)
      return std::nullopt;
  } else if (info.family == ir::Family::None && !info.has(ir::kAffineSizes) &&
             !info.has(ir::kReadsOnlyShape)) {
    return std::nullopt;
  }
  return out.finish();
}

/// Attention returns its lengths beside its tensors.
Outline outlineOfSizes(const Profile &profile) {
  Outliner out;
  out.addStructure({profile.syncs, profile.draws, std::ssize(profile.undeclaredWrites)});
  for (const ProfiledResult &result : profile.results) {
    out.addStructure({static_cast<int64_t>(result.kind), static_cast<int64_t>(result.view.dtype),
                      result.view.request, static_cast<int64_t>(result.operand), result.view.offset,
                      std::ssize(result.view.sizes)});
    for (int64_t size : result.view.sizes)
      out.addNumber(size);
  }
  for (const c10::IValue &value : profile.returned)
    if (value.isInt())
      out.addNumber(value.toInt());
  return out.finish();
}

bool isFresh(const ProfiledResult &result) { return result.kind != ProfiledResult::Kind::Argument; }

/// Of every choice of a result's sizes.
std::vector<int64_t> productsOfSizes(const Profile &profile) {
  std::vector<int64_t> products;
  for (const ProfiledResult &result : llvm::make_filter_range(profile.results, isFresh)) {
    const size_t first = products.size();
    products.push_back(1);
    for (int64_t size : result.view.sizes)
      for (size_t index = first, end = products.size(); index < end; ++index)
        products.push_back(products[index] * size);
  }
  return products;
}

bool canBeGuessed(const Profile &profile) {
  const auto isTensorsOrCount = [](const c10::IValue &value) {
    return value.isTensor() || value.isTensorList() || value.isInt();
  };
  const auto isPlain = [](const ProfiledResult &result) {
    return result.kind != ProfiledResult::Kind::View && result.view.sizes.size() <= kMostDimensions;
  };
  return profile.hasRun && llvm::all_of(profile.returned, isTensorsOrCount) &&
         llvm::all_of(profile.results, isPlain);
}

} // namespace

void ProfileGuesser::learn(const ir::Node &call, size_t place, const Profile &profile) {
  const std::optional<Outline> given = outlineOfSite(call, place);
  if (!given)
    return;
  if (!canBeGuessed(profile)) {
    sites.erase(given->structure);
    return;
  }
  if (sites.size() == kMostSites)
    sites.clear();
  const Outline sizes = outlineOfSizes(profile);
  Site &site = sites[given->structure];
  if (site.structure != sizes.structure)
    site = {.structure = sizes.structure};
  site.last = Profile(profile);
  site.sizes.learn(given->numbers, sizes.numbers);
  std::vector<int64_t> layouts;
  for (const ProfiledResult &result : llvm::make_filter_range(profile.results, isFresh)) {
    llvm::append_range(layouts, result.view.strides);
    layouts.push_back(result.size.count);
  }
  site.layouts.learn(productsOfSizes(profile), layouts);
}

std::optional<Profile> ProfileGuesser::guess(const ir::Node &call, size_t place) const {
  const std::optional<Outline> given = outlineOfSite(call, place);
  const auto site = given ? sites.find(given->structure) : sites.end();
  const auto sizes = site == sites.end() ? std::nullopt : site->second.sizes.predict(given->numbers);
  if (!sizes)
    return std::nullopt;
  Profile profile = site->second.last;
  profile.workspace = {};
  profile.hasRun = false;
  Filler fromSizes(*sizes);
  for (ProfiledResult &result : profile.results)
    for (int64_t &size : result.view.sizes)
      size = fromSizes.take();
  for (c10::IValue &value : profile.returned)
    if (value.isInt())
      value = fromSizes.take();

  const auto layouts = site->second.layouts.predict(productsOfSizes(profile));
  if (!layouts)
    return std::nullopt;
  Filler fromLayouts(*layouts);
  for (ProfiledResult &result : llvm::make_filter_range(profile.results, isFresh)) {
    for (int64_t &stride : result.view.strides)
      stride = fromLayouts.take();
    result.size = {fromLayouts.take()};
  }
  return profile;
}

} // namespace memopt::frontend
