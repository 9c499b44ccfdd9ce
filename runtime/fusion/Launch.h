/// \file
/// What one run of a fused program works on.
#pragma once

#include <vector>

namespace memopt::fusion {

struct Launch {
  std::vector<void *> inputs, outputs;
  std::vector<float> scalars;
  void *workspace = nullptr;
};

} // namespace memopt::fusion
