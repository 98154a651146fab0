#ifndef BUFSRV_COMMON_FILES_INPUT_FILE_H_
#define BUFSRV_COMMON_FILES_INPUT_FILE_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/util/fd.h"

namespace bufsrv::files {

// A regular file that is open for reading. It is never mapped, since a mapping counts as the
// process's memory, and kills it if the file shrinks. Thread-safe. No failure names the file.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::string& path);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }
  // Differs between files, and whenever one is written.
  const std::string& stamp() const { return stamp_; }

  absl::Status Read(int64_t position, int64_t bytes, void* into) const;
  absl::StatusOr<std::string> Read(int64_t position, int64_t bytes) const;
  // Fails if it has been written since it was opened.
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
