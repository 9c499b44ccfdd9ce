/// \file
/// Splits calls into the numbers that may change with a batch's shape, and the structure that does not.
#pragma once

#include "ir/Graph.h"

#include <llvm/ADT/ArrayRef.h>

namespace memopt::frontend {

struct Outline {
  uint64_t structure = 0; ///< A hash.
  std::vector<int64_t> numbers;

  /// Equal for equal outlines.
  std::string key() const;
};

/// Sizes, strides, offsets and whole-numbered arguments are numbers. Whether a size is 0 or 1 is structure,
/// and so are the dimensions that a call names, since they decide which sizes matter to it.
/// Workspaces, times and the names of modules and constants are left out.
class Outliner {
public:
  void addStructure(llvm::ArrayRef<int64_t> values) {
    structure.insert(structure.end(), values.begin(), values.end());
  }
  void addText(llvm::StringRef text);
  void addNumber(int64_t value) { numbers.push_back(value); }

  void add(const ir::Operand &view);
  void add(const ir::Node &call);
  void add(const ir::Graph &graph, size_t firstBuffer = 0, size_t firstCall = 0);

  Outline finish();

private:
  std::vector<int64_t> structure, numbers;
};

/// Puts other numbers in, in the order in which an `Outliner` has taken them out.
class Filler {
public:
  explicit Filler(llvm::ArrayRef<int64_t> numbers) : rest(numbers) {}

  int64_t take();
  void fill(ir::Operand &view);
  void fill(ir::Graph &graph);

  llvm::ArrayRef<int64_t> rest;
};

} // namespace memopt::frontend
