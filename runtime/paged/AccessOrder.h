/// \file
/// The order in which the last step used its pages, as a guess at this step's.
///
/// Calls and pages are known by keys that stay the same from step to step. A step that takes another branch
/// finds its place again at the first call that both have.
#pragma once

#include <llvm/ADT/ArrayRef.h>

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <vector>

namespace memopt::runtime {

class AccessOrder {
public:
  using Key = uint64_t;

  void beginStep() {
    present = {};
    cursor = -1;
  }

  void endStep() { past = std::exchange(present, {}); }

  void enterCall(Key call) {
    present.positionOfCall[call] = static_cast<int64_t>(present.pagesAt.size());
    present.pagesAt.emplace_back();
    if (const auto found = past.positionOfCall.find(call); found != past.positionOfCall.end())
      cursor = found->second;
  }

  void notePage(Key page) {
    present.pagesAt.back().push_back(page);
    present.usesOf[page].push_back(static_cast<int64_t>(present.pagesAt.size()) - 1);
  }

  /// Positions are the last step's.
  int64_t position() const { return cursor; }
  int64_t length() const { return static_cast<int64_t>(past.pagesAt.size()); }
  llvm::ArrayRef<Key> pagesAt(int64_t position) const { return past.pagesAt[position]; }

  std::optional<int64_t> nextUse(Key page) const {
    const auto found = past.usesOf.find(page);
    if (found == past.usesOf.end())
      return std::nullopt;
    const auto next = std::upper_bound(found->second.begin(), found->second.end(), cursor);
    return next == found->second.end() ? std::nullopt : std::optional(*next);
  }

private:
  struct Step {
    std::unordered_map<Key, int64_t> positionOfCall;
    std::unordered_map<Key, std::vector<int64_t>> usesOf;
    std::vector<std::vector<Key>> pagesAt;
  };

  Step past, present;
  int64_t cursor = -1;
};

} // namespace memopt::runtime
