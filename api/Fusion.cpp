#include "api/Fusion.h"

namespace memopt::api {

void fuse(ir::Graph &, frontend::Profiler &, const Options &) {}

} // namespace memopt::api
