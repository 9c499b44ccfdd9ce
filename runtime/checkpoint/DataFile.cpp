#include "runtime/checkpoint/DataFile.h"

#include "runtime/checkpoint/Folder.h"
#include "support/Failure.h"
#include "support/Units.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>

namespace memopt::checkpoint {

DataFile::DataFile(const std::string &path, File::Access access)
    : file(path, access),
      direct(::open(("/proc/self/fd/" + std::to_string(file.handle())).c_str(),
                    (access == File::Access::Read ? O_RDONLY : O_RDWR) | O_DIRECT | O_CLOEXEC)),
      isUnnamed(access != File::Access::Read) {
  ::fstat(file.handle(), &opened);
}

DataFile::~DataFile() {
  if (direct >= 0)
    ::close(direct);
}

std::shared_ptr<DataFile> DataFile::open(const std::string &path) {
  return std::make_shared<DataFile>(path, File::Access::Read);
}

std::shared_ptr<DataFile> DataFile::createIn(const std::string &folder) {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  return std::make_shared<DataFile>(folder, File::Access::Unnamed);
}

bool DataFile::isAsOpened(const struct stat &now) const {
  return now.st_ino == opened.st_ino && now.st_size == opened.st_size &&
         now.st_mtim.tv_sec == opened.st_mtim.tv_sec && now.st_mtim.tv_nsec == opened.st_mtim.tv_nsec;
}

bool DataFile::isUnchanged() const {
  struct stat now {};
  return isUnnamed || ::fstat(file.handle(), &now) != 0 || isAsOpened(now);
}

void DataFile::requireUnchanged() const {
  if (!isUnchanged())
    throw Failure(path() + " was changed while the model's weights were in it",
                  "restore it, then start again or resume from the last checkpoint");
}

bool DataFile::isInPlace() const {
  if (isUnnamed)
    return std::ranges::all_of(sources, std::mem_fn(&DataFile::isInPlace));
  struct stat now {};
  std::error_code ignored;
  return ::stat(path().c_str(), &now) == 0 && isAsOpened(now) &&
         !isCheckpointFile(std::filesystem::canonical(path(), ignored).filename().string());
}

void DataFile::read(int64_t offset, void *into, int64_t count) const {
  requireUnchanged();
  file.read(offset, into, count);
  requireUnchanged();
}

void DataFile::readDirect(int64_t offset, void *into, int64_t count) const {
  if (::pread(direct, into, roundUp(count, kDiskBlock), offset) < count)
    read(offset, into, count);
  requireUnchanged();
}

FileRange DataFile::reserve(int64_t size) {
  const int64_t offset = reserved, length = roundUp(std::max<int64_t>(size, 1), kDiskBlock);
  // A forked child shares the file, and must leave the parent's data alone.
  const auto giveBack = [self = shared_from_this(), owner = ::getpid(), offset, length](DataFile *) {
    if (::getpid() == owner)
      ::fallocate(self->descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length);
  };
  FileRange range{{this, giveBack}, offset};
  reserved += length;
  file.reserve(offset, length);
  return range;
}

void DataFile::write(int64_t offset, const void *from, int64_t count) { file.write(offset, from, count); }

void DataFile::writeDirect(int64_t offset, const void *from, int64_t count) {
  if (::pwrite(direct, from, roundUp(count, kDiskBlock), offset) < count)
    write(offset, from, count);
}

} // namespace memopt::checkpoint
