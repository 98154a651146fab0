// `bufsrv doctor`.
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cpp/session/autostart.h"
#include "common/memory/cuda_driver.h"
#include "common/util/spawning.h"
#include "common/wire/session_socket.h"
#include "server/cli/commands.h"
#include "server/cli/output.h"
#include "server/cli/round_trips.h"
#include "server/process/runtime_folder.h"
#include "server/rpc/grpc_client.h"

namespace bufsrv::server {
namespace {

namespace fs = std::filesystem;

Finding CheckDriver() {
  const absl::Status status = gpu::CheckIndex(0);
  const gpu::DriverLibrary& driver = gpu::LoadedDriver();
  if (status.ok()) {
    const std::string detail = absl::StrCat(gpu::Count(), gpu::Count() == 1 ? " GPU" : " GPUs",
                                            ", CUDA ", driver.VersionText());
    if (driver.calls.ctx_record_event != nullptr) return {"driver", Finding::kOk, detail};
    return {"driver", Finding::kNote, detail + "; a call that names no stream takes longer on it",
            "pass stream=, or install driver 555 or later"};
  }
  if (const absl::Status unusable = gpu::CheckDriver(); !unusable.ok()) {
    return {"driver", Finding::kFailed, std::string(unusable.message()),
            driver.usable.ok()
                ? "check that `nvidia-smi` works; after an upgrade of the driver, reboot"
                : "upgrade the driver; bufsrv's wheel runs on 525 and later"};
  }
  const std::string detail(status.message());
  if (std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) {
    return {"driver", Finding::kNote, detail, "unset CUDA_VISIBLE_DEVICES to check the GPUs"};
  }
  const std::string remedy = absl::StrCat("install an NVIDIA driver for CUDA ", CUDA_VERSION / 1000,
                                          " or later; in a container, run it with `--gpus all`");
  if (access("/dev/nvidiactl", F_OK) == 0) return {"driver", Finding::kFailed, detail, remedy};
  return {"driver", Finding::kNote, "this host has no GPU, so only host memory is served",
          "if it should have one, " + remedy};
}

Finding CheckDescriptors(const v1::StatsResponse::Limits& limits) {
  const std::string detail = absl::StrCat("the daemon may open ", limits.descriptors());
  if (limits.descriptors() >= 16384) return {"descriptors", Finding::kOk, detail};
  return {"descriptors", Finding::kNote, detail,
          "each client takes one, and each host allocation one; start the daemon with a higher "
          "`ulimit -Hn` or LimitNOFILE"};
}

Finding CheckScheduling(const v1::StatsResponse::Limits& limits) {
  const int64_t host_cpus = sysconf(_SC_NPROCESSORS_ONLN);
  const bool is_idle = limits.scheduling_policy() == SCHED_IDLE;
  const bool is_batch = limits.scheduling_policy() == SCHED_BATCH;
  const std::string detail = absl::StrCat(
      "the daemon runs at nice ", limits.nice(), is_idle ? " under SCHED_IDLE" : "",
      is_batch ? " under SCHED_BATCH" : "", ", on ", limits.cpus(), " of ", host_cpus, " CPUs");
  if (limits.nice() > 0 || is_idle || is_batch) {
    return {"scheduling", Finding::kNote, detail,
            "it has the low priority of the process that started it, which takes privileges to "
            "undo; on a busy host, start it with `bufsrv serve --detach` from an ordinary shell"};
  }
  if (limits.cpus() == 1 && host_cpus > 1) {
    return {"scheduling", Finding::kNote, detail,
            "all its work shares one core; start it outside that taskset or cpuset"};
  }
  return {"scheduling", Finding::kOk, detail};
}

// Reports the daemon's limits, and tries each of its devices.
void CheckRunningDaemon(const Address& address, const v1::StatsResponse& stats,
                        Findings& findings) {
  findings.push_back(CheckDescriptors(stats.limits()));
  findings.push_back(CheckScheduling(stats.limits()));
  CheckRoundTrips(address, stats, findings);
}

// Adds a note if the daemon, or this process, uses a GPU through MPS.
void CheckMps(const absl::StatusOr<v1::StatsResponse>& stats, Findings& findings) {
  std::vector<std::string> users;
  if (stats.ok() && std::ranges::any_of(stats->devices(), &v1::StatsResponse::Device::mps)) {
    users.emplace_back("the daemon");
  }
  for (int index = 0; index < gpu::Count(); ++index) {
    if (!gpu::UsesMps(index)) continue;
    users.emplace_back("programs started from here");
    break;
  }
  if (users.empty()) return;
  findings.push_back(
      {"mps", Finding::kNote,
       absl::StrCat("MPS is on for ", absl::StrJoin(users, " and for "),
                    ", so one process's GPU fault reaches all that share the GPU through it"),
       "be ready to restart every client after a fault, or run without MPS; see docs/sharing.md"});
}

// `answers` is whether a trusted daemon answers at the address.
Finding CheckAddress(const Address& address, bool answers) {
  const std::string quoted = QuotePath(address.folder());
  std::error_code error;
  const fs::file_status own = fs::symlink_status(address.folder(), error);
  if (own.type() == fs::file_type::not_found) {
    fs::path parent = address.folder();
    while (!fs::exists(parent, error) && parent.has_relative_path()) parent = parent.parent_path();
    if (fs::is_directory(parent, error) && access(parent.c_str(), W_OK | X_OK) == 0) {
      return {"folder", Finding::kOk, quoted + " does not exist yet, and the daemon can make it"};
    }
    return {"folder", Finding::kFailed, quoted + " does not exist, and this user cannot make it",
            "give another --address, or set BUFSRV_ADDRESS"};
  }
  const absl::Status status = CheckFolder(address);
  if (status.ok()) return {"folder", Finding::kOk, quoted + " is private to this user"};
  const bool others_write =
      (own.permissions() & (fs::perms::group_write | fs::perms::others_write)) != fs::perms::none;
  if (answers && !others_write) {
    return {"folder", Finding::kOk, quoted + " is shared with this user"};
  }
  return {"folder", Finding::kFailed, std::string(status.message()),
          "if it is yours, `chmod go-w` it; otherwise give another --address"};
}

absl::StatusOr<v1::StatsResponse> AskDaemon(const Address& address) {
  ASSIGN_OR_RETURN(const AdminClient daemon, AdminClient::Open(address, absl::Seconds(5)));
  return daemon.Ask(&Stub::Stats, v1::StatsRequest());
}

Finding CheckDaemonState(const Address& address, const absl::StatusOr<v1::StatsResponse>& stats) {
  const std::string why(stats.status().message());
  if (absl::IsUnavailable(stats.status())) {
    return {"daemon", Finding::kNote, "none answers there, so a private one is tried",
            "start one with `bufsrv serve`"};
  }
  if (absl::IsDeadlineExceeded(stats.status())) {
    return {"daemon", Finding::kFailed, why,
            "send SIGCONT or SIGKILL to the pid in the folder's daemon.pid"};
  }
  if (absl::IsResourceExhausted(stats.status())) return {"daemon", Finding::kFailed, why};
  if (!stats.ok()) {
    return {"daemon", Finding::kFailed, why,
            "run as a user whom it serves, or give another --address"};
  }
  const std::string detail =
      absl::StrCat("version ", Printable(stats->version()), ", pid ", stats->pid());
  const absl::StatusOr<Greeting> greeting = ReadGreeting(address, absl::Seconds(5));
  if (greeting.ok() && greeting->protocol != kProtocol) {
    return {"daemon", Finding::kFailed,
            absl::StrCat(detail, ", protocol ", greeting->protocol,
                         "; this is version " BUFSRV_VERSION ", protocol ", kProtocol,
                         ", so its library cannot use that daemon"),
            "install the daemon's version; or save its data with `bufsrv ls` and `bufsrv get`, end "
            "it with `bufsrv stop`, and start one of this version"};
  }
  if (stats->version() == BUFSRV_VERSION) return {"daemon", Finding::kOk, detail};
  return {"daemon", Finding::kNote, detail,
          "this program is version " BUFSRV_VERSION ", which has the same protocol"};
}

// Reports the orphans that started at the address. At the default folder it notes this user's
// other orphans too.
void CheckOrphans(const Address& address, Findings& findings) {
  for (const auto& [orphan, home] : FindOrphanFolders()) {
    const bool is_ours = home == address.folder();
    if (!is_ours && !address.is_default()) continue;
    const absl::StatusOr<v1::StatsResponse> stats = AskDaemon(orphan);
    if (absl::IsUnavailable(stats.status())) continue;
    const std::string state = stats.ok()
                                  ? absl::StrCat("pid ", stats->pid(), ", names: ", stats->names(),
                                                 ", clients: ", stats->clients())
                                  : std::string(stats.status().message());
    findings.push_back(
        {"orphan", is_ours ? Finding::kFailed : Finding::kNote,
         absl::StrCat("a daemon's folder ", QuotePath(home), " was deleted, and it has moved to ",
                      QuotePath(orphan.folder()), ": ", state),
         absl::StrCat("save what you need with `bufsrv ls` and `bufsrv get`, each with `--address ",
                      Printable(orphan.folder()), "`; then `bufsrv stop` it the same way")});
  }
}

absl::Status CheckPrivateDaemon(Findings& findings) {
  ASSIGN_OR_RETURN(const Address address, MakeTemporaryFolder("tmp"));
  std::error_code ignored;
  const absl::Cleanup remove = [&] { fs::remove_all(address.folder(), ignored); };
  RETURN_IF_ERROR(internal::StartDaemon(OwnExecutable(), address));
  const absl::StatusOr<v1::StatsResponse> stats = AskDaemon(address);
  if (stats.ok()) CheckRunningDaemon(address, *stats, findings);
  StopDaemon(address).IgnoreError();
  return stats.status();
}

std::string Render(const Findings& findings, bool as_json) {
  Json json = Json::array();
  std::string text;
  for (const auto& [check, verdict, detail, remedy] : findings) {
    const char* const word = verdict == Finding::kOk     ? "ok"
                             : verdict == Finding::kNote ? "note"
                                                         : "failed";
    json.push_back({{"check", check},
                    {"result", word},
                    {"detail", detail},
                    {"remedy", remedy.empty() ? Json() : Json(remedy)}});
    absl::StrAppendFormat(&text, "%-7s %s: %s\n", word, check, detail);
    if (!remedy.empty()) absl::StrAppend(&text, "        -> ", remedy, "\n");
  }
  return as_json ? Format(json) : text;
}

}  // namespace

absl::Status RunDoctor(const Address& address, bool json) {
  const absl::StatusOr<v1::StatsResponse> stats = AskDaemon(address);
  const Finding daemon = CheckDaemonState(address, stats);
  Findings findings = {CheckDriver(), CheckAddress(address, stats.ok()), daemon};
  CheckMps(stats, findings);
  CheckOrphans(address, findings);
  if (stats.ok() && daemon.verdict != Finding::kFailed) {
    CheckRunningDaemon(address, *stats, findings);
  } else if (absl::IsUnavailable(stats.status())) {
    if (const absl::Status status = CheckPrivateDaemon(findings); !status.ok()) {
      findings.push_back({"a private daemon", Finding::kFailed, std::string(status.message()),
                          "run `bufsrv serve --log-level debug` to see why"});
    }
  }
  RETURN_IF_ERROR(Print(Render(findings, json)));
  const auto failed = std::ranges::count(findings, Finding::kFailed, &Finding::verdict);
  return failed == 0 ? absl::OkStatus() : Unavailable(failed, " of the checks failed");
}

}  // namespace bufsrv::server
