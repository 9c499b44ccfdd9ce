#include "runtime/HostMemory.h"

#include "support/Failure.h"
#include "support/Parallel.h"

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

namespace memopt::runtime {
namespace {

constexpr int64_t kPage = 4096, kHugePage = 2 << 20;

/// The number after `key` in a file of "key number" lines, or the file's first number if `key` is empty.
std::optional<int64_t> numberIn(const std::filesystem::path &file, const std::string &key = {}) {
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

Bytes kibIn(const char *file, const char *key) { return {numberIn(file, key).value_or(0) * 1024}; }

struct CgroupLimit {
  Bytes limit, used;
};

/// The limits of this process's cgroup and its ancestors, in either version. File cache can be reclaimed,
/// so it does not count as used.
std::vector<CgroupLimit> cgroupLimits() {
  std::vector<CgroupLimit> limits;
  std::ifstream membership("/proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos)
      continue;
    const std::filesystem::path root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    std::filesystem::path group = std::filesystem::path(line.substr(line.rfind(':') + 1)).relative_path();
    for (;; group = group.parent_path()) {
      if (auto limit = numberIn(root / group / (unified ? "memory.max" : "memory.limit_in_bytes")))
        limits.push_back(
            {{*limit}, {numberIn(root / group / "memory.stat", unified ? "anon" : "total_rss").value_or(0)}});
      if (group.empty())
        break;
    }
  }
  return limits;
}

} // namespace

Bytes totalHostMemory() {
  Bytes total = kibIn("/proc/meminfo", "MemTotal:");
  for (const CgroupLimit &group : cgroupLimits())
    total = std::min(total, group.limit);
  return total;
}

Bytes availableHostMemory() {
  Bytes available = kibIn("/proc/meminfo", "MemAvailable:");
  for (const CgroupLimit &group : cgroupLimits())
    available = std::min(available, group.limit - group.used);
  return std::max(available, Bytes{});
}

Bytes processMemory() { return kibIn("/proc/self/status", "VmRSS:"); }
Bytes processPeakMemory() { return kibIn("/proc/self/status", "VmHWM:"); }

std::shared_ptr<std::byte> mapPages(Bytes size) {
  const int64_t alignment = size.count >= kHugePage ? kHugePage : kPage;
  const int64_t used = roundUp(std::max<int64_t>(size.count, 1), kPage);
  const int64_t length = used + alignment - kPage;
  void *mapping =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED)
    throw Failure("could not allocate " + toString(size) + " of host memory",
                  "free some memory, or raise the process's limits");
  const auto address = reinterpret_cast<intptr_t>(mapping);
  std::byte *start = static_cast<std::byte *>(mapping) + (roundUp(address, alignment) - address);
  madvise(start, used, MADV_HUGEPAGE);
  return {start, [mapping, length](std::byte *) { munmap(mapping, length); }};
}

void touchPages(std::byte *pages, Bytes size) {
  parallelFor(size.count, kHugePage, [pages](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kPage)
      pages[at] = std::byte{0};
  });
}

} // namespace memopt::runtime
