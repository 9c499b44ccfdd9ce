/// \file
/// Gives attention its cheapest exact form while the model is captured.
///
/// A traced transformer passes an explicit mask, and repeats grouped key and value heads. A mask that follows
/// from constants alone is computed once here: if it is causal or hides nothing, the kernel is told so, and
/// dead-code elimination removes the calls that built it. A mask that depends on the batch is left alone.
#pragma once

#include "frontend/capture/Recorder.h"

namespace memopt::frontend {

/// The arguments of `scaled_dot_product_attention`.
struct Attention {
  at::Tensor query, key, value;
  std::optional<at::Tensor> mask;
  double dropout = 0;
  bool causal = false;
  std::optional<double> scale;
  bool grouped = false;

  at::Tensor run() const;
};

/// Makes the call, in that form.
at::Tensor recordAttention(Recorder &recorder, Attention attention);

} // namespace memopt::frontend
