/// \file
/// What goes into a checkpoint, and whether one fits a model. `memopt.h` documents these functions.
#pragma once

#include "engine/Session.h"

namespace memopt::engine {

void saveCheckpoint(Session &model, const std::string &folder, const std::string &extra,
                    std::string_view attachment);
void loadCheckpoint(Session &model, const std::string &folder, Restore restore);
std::string attachmentIn(const std::string &folder);

} // namespace memopt::engine
