#include "tools/Destinations.h"

#include "support/AtomicFile.h"
#include "tools/Commands.h"

#include <filesystem>
#include <map>

namespace memopt::tool {
namespace {

namespace fs = std::filesystem;

/// One spelling for each file, whether or not it exists yet.
fs::path placeOf(const std::string &path) {
  std::error_code error;
  const fs::path place = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error)
    return path; // Opening it will say what is wrong.
  return place.has_filename() ? place : place.parent_path();
}

} // namespace

void refuseSharedDestinations(const Arguments &arguments) {
  std::map<fs::path, std::string> flagOf;
  const auto reads = [&](const char *flag, const std::string &path) {
    if (!path.empty())
      flagOf.emplace(placeOf(path), flag);
  };
  const auto writes = [&](const char *flag, const std::string &path) {
    if (path.empty() || isStream(path))
      return;
    if (const auto [other, isNew] = flagOf.emplace(placeOf(path), flag); !isNew)
      throw UsageError(other->second + " and " + flag + " both name " + path,
                       std::string("give ") + flag + " another path");
  };

  reads("--inputs", arguments.inputs);
  reads("--machine", arguments.machine);
  // Only `run` writes something that cannot take the place of the file that it started from.
  if (arguments.command == Command::Run)
    reads("MODEL", arguments.file);
  writes(arguments.command == Command::Train ? "--save" : "-o", arguments.output);
  reads("MODEL", arguments.file);
  writes("--checkpoint", arguments.checkpoint);
  writes("--emit-ir", arguments.emitIr);
  writes("--emit-logical-ir", arguments.emitLogicalIr);
  writes("--timeline", arguments.timeline);
  writes("--report", arguments.report);
}

} // namespace memopt::tool
