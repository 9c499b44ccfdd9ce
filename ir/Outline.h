/// \file
/// Splits calls into the numbers that may change with a batch's shape, and the structure that does not.
#pragma once

#include "ir/Graph.h"

#include <llvm/ADT/ArrayRef.h>

namespace memopt::ir {

struct Outline {
  uint64_t structure = 0; ///< A hash.
  std::vector<int64_t> numbers;

  /// Equal for equal outlines.
  std::string key() const;
};

/// Sizes, strides, offsets and whole-numbered arguments are numbers. Whether a size is 0 or 1 is structure.
/// Workspaces, times and the names of modules and constants are left out.
class Outliner {
public:
  void addStructure(llvm::ArrayRef<int64_t> values) {
    structure.insert(structure.end(), values.begin(), values.end());
  }
  void addText(llvm::StringRef text);
  void addNumber(int64_t value) { numbers.push_back(value); }

  void add(const Operand &view);
  void add(const Node &call);
  void add(const Graph &graph, size_t firstBuffer = 0, size_t firstCall = 0);

  Outline finish();

private:
  std::vector<int64_t> structure, numbers;
};

/// Puts other numbers in, in the order in which an `Outliner` has taken them out.
class Filler {
public:
  explicit Filler(llvm::ArrayRef<int64_t> numbers) : rest(numbers) {}

  int64_t take();
  void fill(Operand &view);
  void fill(Graph &graph);

  llvm::ArrayRef<int64_t> rest;
};

} // namespace memopt::ir
