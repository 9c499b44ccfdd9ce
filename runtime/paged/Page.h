/// \file
/// One storage in paged mode. Its data is on the device, on the host, in both places, or dropped until its
/// recipe is run again.
#pragma once

#include "ir/Graph.h"
#include "runtime/paged/AccessOrder.h"
#include "runtime/paged/Fences.h"

#include <ATen/core/Tensor.h>

namespace memopt::runtime {

class Pager;
struct Page;
using PagePtr = std::shared_ptr<Page>;

/// How to compute a page again: a quick call with no side effect.
struct Recipe {
  struct Input {
    PagePtr page;
    int32_t version;
  };
  std::vector<Input> inputs;
  /// Takes the address of each input's data, and returns the storage that the call makes.
  std::function<c10::Storage(llvm::ArrayRef<std::byte *>)> run;
  int depth = 1; ///< The longest chain of recipes that ends in this one. A product starts a new chain.
  bool hasProduct = false; ///< It is a matrix product, or follows from the recipe of one.
};

struct Page : std::enable_shared_from_this<Page> {
  Page(Pager &pager, Bytes size, ir::Role role) : pager(&pager), size(size), role(role) {}
  Page(const Page &) = delete;
  Page &operator=(const Page &) = delete;
  ~Page();

  bool hasData() const { return offset || hostIsCurrent; }

  Pager *pager; ///< Null once a tensor has outlived it.
  Bytes size;
  ir::Role role;
  AccessOrder::Key key = 0;
  int32_t version = 0;

  std::optional<Bytes> offset; ///< In the arena.
  Fences onDevice;
  std::byte *host = nullptr;
  Memory home; ///< Set for state, whose host copy is the store's. Otherwise `host` is from the spill pool.
  bool hostIsCurrent = false;
  Fences onHost;

  bool dead = false;              ///< The model has let go of it. Only recipes can still need it.
  int pins = 0;                   ///< Running calls that use it, and so keep it where it is.
  bool usedFromHost = false;      ///< They found no room for it on the device.
  Memory pinnedCopy;              ///< What they use instead of `host`, if that is pageable.
  int64_t born = 0, lastUse = 0;  ///< Counted in calls.
  std::optional<int64_t> nextUse; ///< A position in the access order.

  std::optional<Recipe> recipe;
  bool dropped = false;            ///< It relies on its recipe, and so holds the recipe's inputs.
  int holders = 0;                 ///< Dropped pages that rely on it.
  std::optional<int64_t> neededAt; ///< The earliest next use of one of those.
};

} // namespace memopt::runtime
