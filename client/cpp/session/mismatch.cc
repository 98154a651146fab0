#include "client/cpp/session/mismatch.h"

#include <fcntl.h>
#include <sys/file.h>

#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/cord.h"
#include "client/cpp/session/autostart.h"
#include "common/files/json.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "common/wire/session_socket.h"

namespace bufsrv::internal {
namespace {

// The key of a mismatch's payload, which is the daemon's protocol number as text.
constexpr absl::string_view kMismatchPayload = "bufsrv/protocol";

struct DaemonSummary {
  std::string version;
  bool has_clients = true;
  bool has_names = true;  // of buffers or channels
  bool has_references = true;
};

absl::StatusOr<DaemonSummary> SummarizeDaemon(const std::string& program, const Address& address) {
  ASSIGN_OR_RETURN(const std::string json,
                   RunCommand({program, "stat", "--json", "--address", address.folder()}));
  DaemonSummary daemon;
  RETURN_IF_ERROR(files::WalkJson(json, [&](files::JsonPath path, const files::JsonValue& value) {
    const std::string key = path.size() == 1 ? path.front() : "";
    const bool is_zero = value == files::JsonValue(uint64_t{0});
    if (key == "clients") daemon.has_clients = !is_zero;
    if (key == "names") daemon.has_names = !is_zero;
    if (key == "references") daemon.has_references = !is_zero;
    const auto* const text = std::get_if<std::string>(&value);
    if (key == "version" && text != nullptr) daemon.version = *text;
    return absl::OkStatus();
  }));
  return daemon;
}

absl::Status DescribeMismatch(const Address& address, absl::string_view version,
                              absl::string_view protocol) {
  return Unavailable("the daemon at ", Quote(address.folder()), " is ", version, " (protocol ",
                     protocol, "), and this library is bufsrv " BUFSRV_VERSION " (protocol ",
                     kProtocol,
                     "). Install the daemon's version here; or save its data with `bufsrv ls` and "
                     "`bufsrv get`, end it with `bufsrv stop`, and start one of this version. Give "
                     "each command `--address ",
                     Printable(address.folder()), "`");
}

}  // namespace

absl::Status Mismatch(const Address& address, uint32_t protocol) {
  const std::string number = absl::StrCat(protocol);
  absl::Status status = DescribeMismatch(address, "another version", number);
  status.SetPayload(kMismatchPayload, absl::Cord(number));
  return status;
}

bool IsMismatch(const absl::Status& status) {
  return status.GetPayload(kMismatchPayload).has_value();
}

absl::Status AddDaemonVersion(const absl::Status& mismatch, const std::string& program,
                              const Address& address) {
  const absl::StatusOr<DaemonSummary> daemon = SummarizeDaemon(program, address);
  if (!daemon.ok()) return mismatch;
  return DescribeMismatch(
      address, "bufsrv " + Printable(daemon->version),
      std::string(mismatch.GetPayload(kMismatchPayload).value_or(absl::Cord())));
}

bool DisplaceIfIdle(const std::string& program, const Address& address) {
  // Libraries take turns, so that none deletes the socket of the daemon that another has started.
  const Fd turn(open(address.pid_file().c_str(), O_RDONLY | O_CLOEXEC));
  if (!turn.valid() || flock(turn.get(), LOCK_EX | LOCK_NB) != 0) return true;
  // Closing is not enough, since a fork on another thread may copy the descriptor.
  const absl::Cleanup end_turn = [&] { flock(turn.get(), LOCK_UN); };

  const std::optional<FileId> socket = IdOfFile(address.session_socket());
  const absl::StatusOr<Greeting> greeting = ReadGreeting(address, absl::Seconds(1));
  if (!greeting.ok() || greeting->protocol == kProtocol) return true;
  if (!WasStartedByLibrary(greeting->peer, address)) return false;
  const absl::StatusOr<DaemonSummary> daemon = SummarizeDaemon(program, address);
  if (IdOfFile(address.session_socket()) != socket) return true;
  if (!daemon.ok() || daemon->has_names || daemon->has_references) return false;
  if (!daemon->has_clients) unlink(address.session_socket().c_str());
  return true;
}

}  // namespace bufsrv::internal
