/// \file
/// Evicts a page for free where a few quick calls can compute it again from pages that are kept anyway.

#include "runtime/paged/Pager.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::runtime {
namespace {

/// Whether `page`'s recipe can still be run. Adds to `extra` the dead pages that would have to be kept for
/// it.
bool canRebuild(const Page &page, std::unordered_set<const Page *> &seen, Bytes &extra) {
  if (!page.recipe)
    return false;
  return llvm::all_of(page.recipe->inputs, [&](const Recipe::Input &input) {
    const Page &source = *input.page;
    if (source.version != input.version)
      return false;
    if (!seen.insert(&source).second || source.dropped || source.size == Bytes{})
      return true;
    if (!source.hasData())
      return canRebuild(source, seen, extra);
    if (source.dead && source.holders == 0)
      extra += source.size;
    return true;
  });
}

} // namespace

bool Pager::tryDrop(Page &page) {
  std::unordered_set<const Page *> seen;
  Bytes extra;
  if (!canRebuild(page, seen, extra) || extra > page.size)
    return false;
  holdInputs(page);
  return true;
}

void Pager::holdInputs(Page &page) {
  page.dropped = true;
  const int64_t neededAt = distance(page);
  for (const Recipe::Input &input : page.recipe->inputs) {
    Page &source = *input.page;
    source.neededAt = source.holders++ > 0 ? std::min(*source.neededAt, neededAt) : neededAt;
    if (!source.hasData() && !source.dropped && source.size > Bytes{})
      holdInputs(source);
  }
}

void Pager::releaseInputs(Page &page) {
  if (!std::exchange(page.dropped, false))
    return;
  for (const Recipe::Input &input : page.recipe->inputs) {
    --input.page->holders;
    settle(*input.page);
  }
}

/// Frees a page that nothing needs any more. While memory is short, one that cannot be computed again stays
/// for as long as recipes refer to it, in case it can stand in for several larger ones.
void Pager::settle(Page &page) {
  if (!page.dead || page.holders > 0 || page.pins > 0)
    return;
  releaseInputs(page);
  if (page.recipe || !crowded || page.hostIsCurrent)
    discard(page);
}

void Pager::rebuild(Page &page) {
  {
    Call call(*this);
    std::vector<std::byte *> addresses;
    for (const Recipe::Input &input : page.recipe->inputs) {
      assert(input.page->version == input.version);
      addresses.push_back(call.use(input.page, ir::Access::Read));
    }
    c10::Storage result;
    call.run([&] { result = page.recipe->run(addresses); });
    // The page takes over the memory that the kernel has just filled.
    const PagePtr made = call.takeAllocation(result.data_ptr().get());
    assert(made && made->size == page.size);
    page.offset = std::exchange(made->offset, std::nullopt);
    page.host = std::exchange(made->host, nullptr);
    page.pinnedCopy = std::exchange(made->pinnedCopy, nullptr);
    page.hostIsCurrent = page.usedFromHost = made->hostIsCurrent;
    page.onDevice = made->onDevice;
    page.onHost = made->onHost;
    if (page.offset)
      resident[*page.offset] = &page;
  }
  releaseInputs(page);
  stats.recomputed += page.size;
}

void Pager::prepareForWrite(Page &page) {
  while (page.holders > 0) {
    const auto relies = [&page](const Page *other) {
      return other->dropped && llvm::any_of(other->recipe->inputs, [&page](const Recipe::Input &input) {
               return input.page.get() == &page;
             });
    };
    const PagePtr dependant = (*llvm::find_if(pages, relies))->shared_from_this();
    Call call(*this);
    call.use(dependant, ir::Access::Read);
    dependant->recipe.reset();
  }
  ++page.version;
}

} // namespace memopt::runtime
