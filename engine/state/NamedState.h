/// \file
/// A model's weights, optimizer state and settings, by the names of its tensors. `Model` documents each
/// function.
#pragma once

#include "engine/Session.h"

namespace memopt::engine {

void loadState(Session &model, const NamedTensors &values);
std::vector<std::string> updatedNames(const Session &model);
/// The copies leave `reserve` of the host's memory free.
NamedTensors optimizerState(Session &model, Bytes reserve = {});
void loadOptimizerState(Session &model, const NamedTensors &values);
std::vector<std::string> nonFiniteTensors(Session &model);
void setHyperparameters(Session &model, const std::vector<std::string> &names, const Hyperparameters &values);
void updateOnly(Session &model, const std::vector<std::string> &names);

} // namespace memopt::engine
