/// \file
/// Turns `aten._grouped_mm` into the calls of ir/ops/Experts.h. The host then waits once for each router,
/// instead of once for each product, and a GPU multiplies all groups in one kernel.
#pragma once

#include "ir/Graph.h"

#include <llvm/ADT/ArrayRef.h>

namespace memopt::passes {

/// Appends such calls to a graph that is being rebuilt, and leaves them unmeasured.
class ProductWriter {
public:
  explicit ProductWriter(ir::Graph &graph) : graph(graph) {}

  /// Appends the share of `product` for the experts of one part. `right` and `out` take its operands' places.
  void append(const ir::Node &product, int64_t expertsPerPart, size_t part, const ir::Operand &right,
              const ir::Operand &out);

private:
  struct Read {
    ir::Operand ends;
    int64_t expertsPerPart;
    std::vector<ir::Operand> bounds;
  };

  llvm::ArrayRef<ir::Operand> boundsFor(const ir::Node &product, int64_t expertsPerPart);

  ir::Graph &graph;
  std::vector<Read> reads;
};

/// Whether LibTorch waits for the ends of this call's groups, and then multiplies one at a time. It does so
/// in fp32 and fp16, and before Hopper.
bool multipliesGroupByGroup(const ir::Node &call);

/// Rewrites those calls.
void groupProducts(ir::Graph &graph);

} // namespace memopt::passes
