/// \file
/// For the few files that follow PyTorch's internals from release to release.
#pragma once

#include <torch/version.h>

#define MEMOPT_TORCH_SINCE(major, minor)                                                                     \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major)*100 + (minor))
