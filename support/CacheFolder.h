/// \file
/// Where results that can be made again are kept between runs.
#pragma once

#include <cstdlib>
#include <filesystem>

namespace memopt {

/// The path of `name` in the user's cache, which need not exist yet. Empty if there is nowhere to cache.
inline std::filesystem::path inCache(const std::filesystem::path &name) {
  const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if (!cache && !home)
    return {};
  return (cache ? std::filesystem::path(cache) : std::filesystem::path(home) / ".cache") / "mem-opt" / name;
}

} // namespace memopt
