/// \file
/// A complete search for a layout within a capacity.
#pragma once

#include "solver/PackProblem.h"

#include <optional>

namespace memopt::solver::packing {

/// About the work of placing every item once. A search needs many times this to be of any use.
int64_t descentWork(const Problem &problem);

/// Finds a layout whenever one exists, unless `work` runs out first; subtracts the work that it did.
/// A unit of work is one look at an item or a section.
std::optional<Layout> searchLayout(const Problem &problem, int64_t capacity, int64_t &work);

} // namespace memopt::solver::packing
