#include "support/Resources.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <malloc.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

namespace memopt {
namespace {

namespace fs = std::filesystem;

/// The number after `key` in a file of "key number" lines, or the file's first number if `key` is empty.
std::optional<int64_t> numberIn(const fs::path &file, const std::string &key = {}) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    std::istringstream words(line);
    std::string word;
    int64_t number = 0;
    if ((key.empty() || (words >> word && word == key)) && words >> number)
      return number;
  }
  return std::nullopt;
}

Bytes kibIn(const fs::path &file, const char *key) { return {numberIn(file, key).value_or(0) * 1024}; }

/// The folders of the cgroups through which `controller` can limit this process. Some may not exist, because
/// a container sees its own group at the top.
std::vector<fs::path> cgroupsOf(llvm::StringRef controller, const fs::path &root) {
  std::vector<fs::path> groups;
  std::ifstream membership(root / "proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    // A line is "number:controllers:path", and in version 2 it lists no controller.
    const auto [controllers, path] = llvm::StringRef(line).split(':').second.split(':');
    llvm::SmallVector<llvm::StringRef> names;
    controllers.split(names, ',');
    if (!controllers.empty() && !llvm::is_contained(names, controller))
      continue;
    fs::path group = root / "sys/fs/cgroup" / controllers.str();
    groups.push_back(group);
    for (const fs::path &part : fs::path(path.str()).relative_path())
      groups.push_back(group /= part);
  }
  return groups;
}

/// Above `memory.high` the kernel does not kill a process, but slows it to a crawl.
Bytes memoryLimitOf(const fs::path &group) {
  int64_t limit = INT64_MAX;
  for (const char *file : {"memory.max", "memory.high", "memory.limit_in_bytes"})
    limit = std::min(limit, numberIn(group / file).value_or(limit));
  return {limit};
}

/// The kernel can reclaim file cache, but not shared memory and tmpfs, which it counts as part of that cache.
Bytes unreclaimableIn(const fs::path &group) {
  const auto count = [&](const char *key) { return numberIn(group / "memory.stat", key); };
  if (const std::optional<int64_t> anonymous = count("anon"))
    return {*anonymous + count("shmem").value_or(0)};
  return {count("total_rss").value_or(0) + count("total_shmem").value_or(0)};
}

/// The cores that one cgroup's CPU quota is worth. No quota reads as "max" or -1.
double quotaOf(const fs::path &group) {
  double quota = 0, period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

std::optional<int> coresInMaskOf(pid_t process) {
  cpu_set_t mask;
  return ::sched_getaffinity(process, sizeof mask, &mask) == 0 ? std::optional(CPU_COUNT(&mask))
                                                               : std::nullopt;
}

} // namespace

Bytes totalHostMemory(const fs::path &root) {
  Bytes total = kibIn(root / "proc/meminfo", "MemTotal:");
  for (const fs::path &group : cgroupsOf("memory", root))
    total = std::min(total, memoryLimitOf(group));
  return total;
}

Bytes availableHostMemory(const fs::path &root) {
  Bytes available = kibIn(root / "proc/meminfo", "MemAvailable:");
  for (const fs::path &group : cgroupsOf("memory", root))
    available = std::min(available, memoryLimitOf(group) - unreclaimableIn(group));
  return std::max(available, Bytes{});
}

Bytes processMemory() { return kibIn("/proc/self/status", "VmRSS:"); }
void releaseFreedMemory() { ::malloc_trim(0); }

Bytes processPeakMemory() { return kibIn("/proc/self/status", "VmHWM:"); }

std::optional<int> localRanks() {
  const char *text = std::getenv("LOCAL_WORLD_SIZE");
  int ranks = 0;
  if (!text || llvm::StringRef(text).trim().getAsInteger(10, ranks) || ranks < 1)
    return std::nullopt;
  return ranks;
}

int coresPerRank(int ranks, const fs::path &root) {
  const int own = coresInMaskOf(0).value_or(static_cast<int>(std::thread::hardware_concurrency()));
  // A launcher that binds each rank to its own cores has divided them already, so the ranks share its mask.
  double shared = std::max(own, coresInMaskOf(::getppid()).value_or(own));
  for (const fs::path &group : cgroupsOf("cpu", root))
    shared = std::min(shared, std::ceil(quotaOf(group)));
  return std::max(1, std::min(own, static_cast<int>(shared) / ranks));
}

} // namespace memopt
