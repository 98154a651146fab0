#include "common/wire/address.h"

#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv {
namespace {

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string Normalize(const std::filesystem::path& path) {
  std::error_code ignored;
  std::string text = std::filesystem::absolute(path, ignored).lexically_normal();
  if (text.size() > 1 && text.back() == '/') text.pop_back();
  return text;
}

// The Slurm job's id, as part of a file's name. Empty outside a job.
std::string JobId() {
  std::string id = Environment("SLURM_JOB_ID");
  std::ranges::replace_if(id, std::not_fn(absl::ascii_isalnum), '_');
  return id;
}

std::string DefaultFolder() {
  const std::string job = JobId();
  return Normalize(
      absl::StrCat(FolderOfDaemons(), "/bufsrv-", geteuid(), job.empty() ? "" : "-job-", job));
}

}  // namespace

std::optional<FileId> IdOfFile(const std::string& path) {
  struct stat facts = {};
  if (stat(path.c_str(), &facts) != 0) return std::nullopt;
  return FileId(facts.st_dev, facts.st_ino);
}

std::string FolderOfDaemons() {
  const std::string chosen = Environment("BUFSRV_TMPDIR");
  return chosen.empty() ? "/tmp" : chosen;
}

std::string TemporaryPrefix(absl::string_view kind) {
  return absl::StrCat("bufsrv-", geteuid(), "-", kind, "-");
}

absl::StatusOr<Address> Address::Resolve(const std::string& folder) {
  const std::string named = folder.empty() ? Environment("BUFSRV_ADDRESS") : folder;
  if (absl::StrContains(named, '\0') || absl::StrContains(named, "://") ||
      absl::StartsWith(named, "unix:")) {
    return Invalid("the address ", Quote(named), " is not a path; name the daemon's folder");
  }
  Address address(named.empty() ? DefaultFolder() : Normalize(named));
  constexpr size_t kLongest = sizeof(sockaddr_un::sun_path) - 1;
  if (const size_t length = address.session_socket().size(); length > kLongest) {
    return Invalid("the address ", Quote(address.folder_), " is ", length - kLongest,
                   " bytes too long for a Unix socket; choose a shorter folder");
  }
  return address;
}

bool Address::is_default() const { return folder_ == DefaultFolder(); }

bool Address::has_ended() const {
  const std::string name = std::filesystem::path(folder_).filename();
  return name.starts_with(TemporaryPrefix("tmp")) && !IdOfFile(folder_);
}

}  // namespace bufsrv
