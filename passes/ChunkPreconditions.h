/// \file
/// What chunking assumes of a captured graph, checked for a graph that came from text.
#pragma once

#include "ir/Graph.h"

#include <llvm/Support/Error.h>

namespace memopt::passes {

/// `graph` is logical and has passed the verifier. An error reads "FILE[:LINE:COLUMN]: error: ...".
llvm::Error checkChunkable(const ir::Graph &graph, std::optional<Bytes> chunkSize, llvm::StringRef fileName);

} // namespace memopt::passes
