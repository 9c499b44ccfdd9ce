#include "frontend/files/MappedFile.h"

#include "support/Failure.h"

#include <llvm/ADT/ScopeExit.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <vector>

namespace memopt::frontend {
namespace {

using Owner = std::shared_ptr<MappedFile>;

/// Its address also marks a storage as mapped.
void dropOwner(void *owner) { delete static_cast<Owner *>(owner); }

size_t pageSize() { return static_cast<size_t>(::sysconf(_SC_PAGESIZE)); }

Failure cannotRead(const std::string &path, int error) {
  if (error == ENOENT)
    return {path + " does not exist", "check the path"};
  return Failure("cannot read " + path + ": " + std::generic_category().message(error));
}

/// Whether a write has given any of these pages a private copy; nothing if the kernel does not say. A
/// tensor's version counter would miss writes through `.data` or a raw pointer.
std::optional<bool> hasPrivatePages(const char *start, size_t count) {
  constexpr uint64_t kPresent = 1ULL << 63, kSwapped = 1ULL << 62, kFileBacked = 1ULL << 61;
  int pagemap = ::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (pagemap < 0)
    return std::nullopt;
  std::vector<uint64_t> pages(count / pageSize());
  auto wanted = static_cast<ssize_t>(pages.size() * sizeof(uint64_t));
  auto first = static_cast<off_t>(reinterpret_cast<uintptr_t>(start) / pageSize() * sizeof(uint64_t));
  ssize_t got = ::pread(pagemap, pages.data(), wanted, first);
  ::close(pagemap);
  if (got != wanted)
    return std::nullopt;
  return std::ranges::any_of(
      pages, [](uint64_t page) { return (page & (kPresent | kSwapped)) && !(page & kFileBacked); });
}

} // namespace

MappedFile::MappedFile(const std::string &path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0)
    throw cannotRead(path, errno);
  auto closeOnFailure = llvm::make_scope_exit([&] { ::close(descriptor); });

  struct stat status {};
  if (::fstat(descriptor, &status) != 0)
    throw cannotRead(path, errno);
  if (S_ISDIR(status.st_mode))
    throw Failure(path + " is a directory", "name a file");
  if (!S_ISREG(status.st_mode))
    throw Failure(path + " is not a regular file", "write its contents to a file first");
  if (status.st_size == 0)
    throw Failure(path + " is empty", "save or copy it again");

  length = static_cast<size_t>(status.st_size);
  // MAP_NORESERVE lets a file larger than the machine's memory be mapped writable.
  void *address = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  if (address == MAP_FAILED)
    throw cannotRead(path, errno);
  base = static_cast<char *>(address);
  closeOnFailure.release();
}

MappedFile::~MappedFile() {
  ::munmap(base, length);
  ::close(descriptor);
}

size_t MappedFile::read(size_t offset, void *into, size_t count) const {
  size_t done = 0;
  while (done < count) {
    ssize_t got = ::pread(descriptor, static_cast<char *>(into) + done, count - done,
                          static_cast<off_t>(offset + done));
    if (got > 0)
      done += static_cast<size_t>(got);
    else if (got == 0 || errno != EINTR)
      break;
  }
  return done;
}

c10::DataPtr MappedFile::share(size_t offset) {
  return {base + offset, new Owner(shared_from_this()), dropOwner, c10::kCPU};
}

bool MappedFile::isUnchanged(size_t offset, size_t count) const {
  if (std::optional<bool> written = hasPrivatePages(base + offset, count))
    return !*written;
  constexpr size_t kBlock = size_t{1} << 20;
  std::vector<char> original(std::min(kBlock, count));
  for (size_t at = offset, end = offset + count; at < end; at += kBlock) {
    size_t block = std::min(kBlock, end - at);
    if (read(at, original.data(), block) != block || std::memcmp(original.data(), base + at, block) != 0)
      return false;
  }
  return true;
}

void MappedFile::release(const char *start, size_t count) const {
  auto offset = static_cast<size_t>(start - base);
  size_t page = pageSize();
  size_t first = (offset + page - 1) / page * page, last = std::min(offset + count, length) / page * page;
  if (first < last && isUnchanged(first, last - first))
    ::madvise(base + first, last - first, MADV_DONTNEED);
}

void releasePages(const at::TensorBase &tensor) {
  if (!tensor.defined() || !tensor.has_storage())
    return;
  const c10::DataPtr &data = tensor.storage().data_ptr();
  if (const Owner *owner = data.cast_context<Owner>(dropOwner))
    (*owner)->release(static_cast<const char *>(data.get()), tensor.storage().nbytes());
}

} // namespace memopt::frontend
