#include "runtime/checkpoint/File.h"

#include "support/Failure.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

namespace memopt::checkpoint {
namespace {

Failure cannotRead(const std::string &path, int error) {
  return Failure("cannot read " + path + ": " + std::generic_category().message(error));
}

Failure cannotWrite(const std::string &path, int error) {
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  return {"cannot write " + path + ": " + std::generic_category().message(error),
          full ? "free some space, or choose a folder on another disk" : "choose another folder"};
}

int openFor(File::Access access, const std::string &path) {
  if (access == File::Access::Unnamed) {
    if (const int unnamed = ::open(path.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600); unnamed >= 0)
      return unnamed;
    std::string name = path + "/.mem-opt-XXXXXX"; // NFS has no such files.
    const int descriptor = ::mkostemp(name.data(), O_CLOEXEC);
    if (descriptor >= 0)
      ::unlink(name.c_str());
    return descriptor;
  }
  const int toWrite = O_RDWR | O_CREAT | (access == File::Access::Create ? O_EXCL : O_NOFOLLOW);
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  return ::open(path.c_str(), (access == File::Access::Read ? O_RDONLY : toWrite) | O_CLOEXEC | O_NONBLOCK,
                0666);
}

} // namespace

File::File(std::string path, Access access) : name(std::move(path)), descriptor(openFor(access, name)) {
  if (descriptor < 0)
    throw access == Access::Read ? cannotRead(name, errno) : cannotWrite(name, errno);
}

File::~File() { ::close(descriptor); }

int64_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor, &status) != 0)
    throw cannotRead(name, errno);
  return status.st_size;
}

void File::read(int64_t offset, void *into, int64_t count) const {
  for (int64_t done = 0; done < count;) {
    const ssize_t got = ::pread(descriptor, static_cast<char *>(into) + done, count - done, offset + done);
    if (got == 0)
      throw Failure(name + " is truncated", "save or copy it again");
    if (got > 0)
      done += got;
    else if (errno != EINTR)
      throw cannotRead(name, errno);
  }
}

std::string File::read(int64_t offset, int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, bytes.data(), count);
  return bytes;
}

void File::write(int64_t offset, const void *from, int64_t count) {
  for (int64_t done = 0; done < count;) {
    const ssize_t put =
        ::pwrite(descriptor, static_cast<const char *>(from) + done, count - done, offset + done);
    if (put >= 0)
      done += put;
    else if (errno != EINTR)
      throw cannotWrite(name, errno);
  }
}

void File::reserve(int64_t offset, int64_t count) {
  if (const int error = ::posix_fallocate(descriptor, offset, count); error != 0)
    throw cannotWrite(name, error);
}

void File::clear() {
  if (::ftruncate(descriptor, 0) != 0)
    throw cannotWrite(name, errno);
}

void File::sync() {
  if (::fsync(descriptor) != 0 && errno != EINVAL) // Some file systems cannot sync a folder.
    throw cannotWrite(name, errno);
}

// A file system without locks must not make checkpoints impossible.
bool File::tryLock() { return ::flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

} // namespace memopt::checkpoint
