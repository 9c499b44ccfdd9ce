/// \file
/// Files that appear whole or not at all. Everything here throws `Failure`.
#pragma once

#include <string>
#include <string_view>

namespace memopt {

/// Writes beside `path`, and replaces it only in `commit`. Whoever has the old file open or mapped keeps it.
/// A symbolic link is followed. A device or pipe cannot be replaced, so it is written directly.
class AtomicFile {
public:
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile &) = delete;
  AtomicFile &operator=(const AtomicFile &) = delete;
  ~AtomicFile();

  /// Leaves any error for `commit` to report, because archive writers call this from their destructors.
  void write(std::string_view bytes) noexcept;

  void commit();

private:
  std::string path;
  std::string target;    ///< `path` with its links resolved.
  std::string temporary; ///< Empty when there is nothing to rename or remove.
  int descriptor = -1;
  int firstError = 0;
};

/// Whether `path` is a device or a pipe, to which writing appends.
bool isStream(const std::string &path);

void writeFile(const std::string &path, std::string_view bytes);

/// Fails as writing `path` would, so that long work is not lost to a mistyped name. Changes nothing.
void checkWritable(const std::string &path);

} // namespace memopt
