/// \file
/// Learns how one list of integers follows from another, where each is `a * x + b` for one `x` of the other.
///
/// It answers only where the samples leave no doubt. docs/internals/solver.md has the rules and their
/// reasons.
#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/SmallVector.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace memopt {

class AffineModel {
public:
  /// Two samples fix a formula, and the others confirm it.
  static constexpr size_t kFewestSamples = 4;

  /// A repeated sample counts once. One whose lists have other lengths than the last one's replaces all
  /// earlier samples.
  void learn(llvm::ArrayRef<int64_t> given, llvm::ArrayRef<int64_t> wanted);

  std::optional<std::vector<int64_t>> predict(llvm::ArrayRef<int64_t> given) const;

private:
  /// The values of one place in a list, from the oldest sample on.
  using Column = llvm::SmallVector<int64_t, 8>;

  /// Places that have had the same value in every sample share a column.
  struct Table {
    void add(llvm::ArrayRef<int64_t> row);
    /// The value for each column, unless `row` would split one.
    std::optional<std::vector<int64_t>> byColumn(llvm::ArrayRef<int64_t> row) const;
    bool has(llvm::ArrayRef<int64_t> byColumn, size_t sample) const;

    std::vector<int32_t> columnOf;
    std::vector<Column> columns;
  };

  Table inputs, outputs;
  size_t samples = 0;
};

} // namespace memopt
