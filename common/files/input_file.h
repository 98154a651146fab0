#ifndef BUFSRV_COMMON_FILES_INPUT_FILE_H_
#define BUFSRV_COMMON_FILES_INPUT_FILE_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/util/fd.h"

namespace bufsrv::files {

// A regular file that is open for reading. It is never mapped: a mapping counts as the process's
// memory, and raises SIGBUS if the file shrinks. Thread-safe. Errors leave out the path.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::string& path);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }
  // Identifies the file and its version when it was opened: its device, inode, size and times.
  const std::string& stamp() const { return stamp_; }

  // Both read exactly `bytes` bytes from `position`. InvalidArgument if the file ends sooner.
  absl::Status Read(int64_t position, int64_t bytes, void* into) const;
  absl::StatusOr<std::string> Read(int64_t position, int64_t bytes) const;
  // InvalidArgument if the file's size or modification time has changed since Open().
  absl::Status CheckUnchanged() const;

 private:
  InputFile() = default;

  std::string path_;
  Fd fd_;
  int64_t size_ = 0;
  timespec modified_ = {};
  std::string stamp_;
};

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_INPUT_FILE_H_
