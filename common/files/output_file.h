#ifndef BUFSRV_COMMON_FILES_OUTPUT_FILE_H_
#define BUFSRV_COMMON_FILES_OUTPUT_FILE_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/util/fd.h"

namespace bufsrv::files {

// A file that appears whole or not at all. Until Commit() it has no name, where the file system
// allows that, so that even a killed process leaves nothing behind. Elsewhere, as on NFS, it has a
// hidden name, and this class installs handlers that remove it on SIGINT, SIGTERM and SIGHUP. So a
// process may have only one at a time. No failure names the file.
class OutputFile {
 public:
  explicit OutputFile(std::string path) : path_(std::move(path)) {}
  OutputFile(OutputFile&&) = delete;
  ~OutputFile();

  // Creates the temporary file; call it first. InvalidArgument if the path exists and is not a
  // regular file. If the path is a symbolic link, its target is written.
  absl::Status Open();
  absl::Status Write(int64_t position, absl::string_view bytes) const;
  // Syncs the file to disk, and atomically puts it at the path, replacing any file there.
  absl::Status Commit();

 private:
  std::string path_;
  std::string draft_;  // the temporary file's path; empty while it has no name
  Fd fd_;
};

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_OUTPUT_FILE_H_
