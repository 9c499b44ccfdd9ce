/// \file
/// What the ranks of a sharded model tell each other about a batch, before and after they run it.
#pragma once

#include "memopt/memopt.h"

namespace memopt::api {

/// The size of the first dimension of the first tensor that has one, or else 1.
int64_t rowsOf(const Inputs &inputs);

/// This rank's part in one batch.
struct RankShare {
  Inputs inputs;     ///< For a rank with no rows: zeros with the leader's, to plan for.
  std::string key;   ///< Equal on all ranks, and for batches that the same plans serve on each of them.
  double weight = 1; ///< Its rows over those of all ranks.
  int leader = 0;    ///< The first rank with the most rows. The others fit their plans to its plan.
  bool someAreIdle = false;

  bool isIdle() const { return weight == 0; }
};

/// `planKey` tells this rank's plans apart. Throws `Failure` on every rank if their batches differ in more
/// than their rows.
RankShare shareBatch(Ranks &ranks, const char *topic, const Inputs &inputs, const std::string &planKey);

/// The mean of the ranks' losses, weighted by their rows.
double meanLoss(Ranks &ranks, const RankShare &share, double loss);

/// A result of an idle rank: each tensor with the leader's rows has none, and any other is zero.
c10::IValue withoutRows(const c10::IValue &result, const RankShare &share);

} // namespace memopt::api
