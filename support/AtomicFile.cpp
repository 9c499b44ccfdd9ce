#include "support/AtomicFile.h"

#include "support/Failure.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <utility>

namespace memopt {
namespace {

namespace fs = std::filesystem;

Failure cannotWrite(const std::string &path, int error) {
  std::string cause = "cannot write " + path + ": ";
  if (error == ENOENT)
    return {cause + "its folder does not exist", "create the folder, or choose another path"};
  if (error == EISDIR)
    return {cause + "it is a folder", "add a file name to the path"};
  cause += std::generic_category().message(error);
  if (error == ENOSPC || error == EDQUOT)
    return {cause, "free some space, or choose a path on another disk"};
  return {cause, "choose another path"};
}

std::string resolveLinks(const std::string &path) {
  std::error_code error;
  fs::path resolved = fs::canonical(path, error);
  return error ? path : resolved.string();
}

fs::path folderOf(const fs::path &file) { return file.has_parent_path() ? file.parent_path() : "."; }

/// Makes a rename survive a power cut. Some file systems refuse, and the file is whole either way.
void syncFolder(const fs::path &folder) {
  int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0)
    return;
  ::fsync(descriptor);
  ::close(descriptor);
}

} // namespace

bool isStream(const std::string &path) {
  std::error_code ignored;
  // These lead to a regular file when the shell redirects them, and that file must not be replaced.
  return path == "/dev/stdout" || path == "/dev/stderr" || fs::is_other(path, ignored);
}

AtomicFile::AtomicFile(std::string name) : path(std::move(name)), target(resolveLinks(path)) {
  if (path.empty())
    throw Failure("the name of the file to write is empty");
  if (isStream(path)) {
    descriptor = ::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (descriptor < 0)
      throw cannotWrite(path, errno);
    return;
  }

  struct stat old {};
  bool replaces = ::stat(target.c_str(), &old) == 0;
  if (!replaces && errno != ENOENT)
    throw cannotWrite(path, errno);
  if (replaces && S_ISDIR(old.st_mode))
    throw cannotWrite(path, EISDIR);
  if (replaces && ::access(target.c_str(), W_OK) != 0)
    throw cannotWrite(path, errno);

  std::random_device random;
  temporary = folderOf(target) / (".mem-opt-" + std::to_string(random()) + std::to_string(random()) + ".tmp");
  descriptor = ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0)
    throw cannotWrite(path, errno);
  if (replaces)
    ::fchmod(descriptor, old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (descriptor >= 0)
    ::close(descriptor);
  if (!temporary.empty())
    ::unlink(temporary.c_str());
}

void AtomicFile::write(std::string_view bytes) noexcept {
  while (!bytes.empty() && firstError == 0) {
    ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written >= 0)
      bytes.remove_prefix(static_cast<size_t>(written));
    else if (errno != EINTR)
      firstError = errno;
  }
}

void AtomicFile::commit() {
  if (firstError != 0)
    throw cannotWrite(path, firstError);
  if (temporary.empty())
    return;
  if (::fsync(descriptor) != 0 || ::close(std::exchange(descriptor, -1)) != 0 ||
      ::rename(temporary.c_str(), target.c_str()) != 0)
    throw cannotWrite(path, errno);
  temporary.clear();
  syncFolder(folderOf(target));
}

void writeFile(const std::string &path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void checkWritable(const std::string &path) {
  // Opening and closing a pipe would tell its reader that the data had ended.
  if (!isStream(path))
    AtomicFile abandoned(path);
}

} // namespace memopt
