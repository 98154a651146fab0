#include "common/wire/address.h"

#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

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

std::string PerUserFolder() {
  // `su` and containers pass the variable on to users who cannot use the folder.
  const std::string runtime = Environment("XDG_RUNTIME_DIR");
  if (access(runtime.c_str(), W_OK | X_OK) == 0) return Normalize(runtime + "/bufsrv");
  return absl::StrCat("/tmp/bufsrv-", geteuid());
}

}  // namespace

std::optional<FileId> IdOfFile(const std::string& path) {
  struct stat facts = {};
  if (stat(path.c_str(), &facts) != 0) return std::nullopt;
  return FileId(facts.st_dev, facts.st_ino);
}

absl::StatusOr<Address> Address::Resolve(const std::string& folder) {
  const std::string named = folder.empty() ? Environment("BUFSRV_ADDRESS") : folder;
  if (absl::StrContains(named, '\0') || absl::StrContains(named, "://") ||
      absl::StartsWith(named, "unix:")) {
    return Invalid("the address ", Quote(named), " is not a path; name the daemon's folder");
  }
  Address address(named.empty() ? PerUserFolder() : Normalize(named));
  constexpr size_t kLongest = sizeof(sockaddr_un::sun_path) - 1;
  if (const size_t length = address.session_socket().size(); length > kLongest) {
    return Invalid("the address ", Quote(address.folder_), " is ", length - kLongest,
                   " bytes too long for a Unix socket; choose a shorter folder");
  }
  return address;
}

bool Address::is_per_user() const { return folder_ == PerUserFolder(); }

}  // namespace bufsrv
