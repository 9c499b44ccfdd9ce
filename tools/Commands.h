/// \file
/// The commands. Each talks to people on stderr, and returns the object that `--json` prints. One with
/// an `error` ends in exit status 1.
#pragma once

#include "support/Failure.h"
#include "tools/Arguments.h"

#include <nlohmann/json_fwd.hpp>

namespace memopt::tool {

using Json = nlohmann::ordered_json;

/// Exit status 2.
class UsageError : public Failure {
public:
  using Failure::Failure;
};

/// Exit status 3.
class DoesNotFit : public Failure {
public:
  DoesNotFit(const std::string &what, Bytes minimum) : Failure(what), minimum(minimum) {}
  Bytes minimum;
};

/// `demo`, `optimize`, `train`, `run`, `trace`, `chunks` and `machine`: all that need LibTorch.
Json runModelCommand(const Arguments &arguments);

Json runPack(const Arguments &arguments);

/// Prints the rewritten graph on stdout.
void runPasses(const Arguments &arguments);

/// A line for each pass, for `--help`.
std::string listPasses();

} // namespace memopt::tool
