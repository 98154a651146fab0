// An address is a daemon's runtime folder. This names the files in it.
#ifndef BUFSRV_COMMON_WIRE_ADDRESS_H_
#define BUFSRV_COMMON_WIRE_ADDRESS_H_

#include <sys/types.h>

#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace bufsrv {

// Tells a file from one that later takes its path. No other file gets a socket's while it is bound.
using FileId = std::pair<dev_t, ino_t>;
// Gives nothing, and sets errno, if the file cannot be found.
std::optional<FileId> IdOfFile(const std::string& path);

// Returns $BUFSRV_TMPDIR, or else /tmp.
std::string FolderOfDaemons();

// Returns "bufsrv-UID-KIND-", which starts the names of this user's temporary folders of that kind.
std::string TemporaryPrefix(absl::string_view kind);

class Address {
 public:
  // Returns the address of `folder`, which need not exist. An empty one means $BUFSRV_ADDRESS, else
  // the default folder. InvalidArgument if it is not a path, or is too long for a Unix socket.
  static absl::StatusOr<Address> Resolve(const std::string& folder);

  const std::string& folder() const { return folder_; }  // absolute
  // Whether it is this process's default folder: /tmp/bufsrv-UID, or in a Slurm job
  // /tmp/bufsrv-UID-job-ID. $BUFSRV_TMPDIR, if it is set, takes the place of /tmp.
  bool is_default() const;
  // Whether it is the folder of a `bufsrv run` or a Python Server, and has been removed. Its name
  // is random, so no daemon will come there again.
  bool has_ended() const;

  std::string grpc_socket() const { return folder_ + "/grpc.sock"; }
  std::string session_socket() const { return folder_ + "/session.sock"; }
  std::string lock_file() const { return folder_ + "/daemon.lock"; }
  std::string pid_file() const { return folder_ + "/daemon.pid"; }
  std::string log_file() const { return folder_ + "/daemon.log"; }

 private:
  explicit Address(std::string folder) : folder_(std::move(folder)) {}

  std::string folder_;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_ADDRESS_H_
