#include "server/cli/doctor.h"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "bufsrv/client.h"
#include "client/cpp/binding.h"
#include "client/cpp/session/autostart.h"
#include "common/memory/cuda_driver.h"
#include "common/wire/messages.h"
#include "server/cli/admin.h"
#include "server/cli/admin_client.h"
#include "server/cli/output.h"
#include "server/process/orphans.h"
#include "server/process/runtime_folder.h"

namespace bufsrv::server {
namespace {

namespace fs = std::filesystem;

struct Finding {
  enum Verdict : uint8_t { kOk, kNote, kFailed };

  std::string check;
  Verdict verdict;
  std::string detail;
  std::string remedy = {};
};
using Findings = std::vector<Finding>;

Finding CheckDriver() {
  const absl::Status status = gpu::CheckIndex(0);
  if (status.ok()) return {"driver", Finding::kOk, absl::StrCat(gpu::Count(), " GPUs")};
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

Finding CheckDescriptors() {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  const std::string detail = absl::StrCat("a daemon started from here may open ", files.rlim_max);
  if (files.rlim_max >= 16384) return {"descriptors", Finding::kOk, detail};
  return {"descriptors", Finding::kNote, detail,
          "each client takes two, and each host allocation one; raise `ulimit -Hn` or LimitNOFILE"};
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
  return daemon.Ask(&AdminClient::Stub::Stats, v1::StatsRequest());
}

Finding Judge(const absl::StatusOr<v1::StatsResponse>& stats) {
  const std::string why(stats.status().message());
  if (absl::IsUnavailable(stats.status())) {
    return {"daemon", Finding::kNote, "none answers there, so a private one is tried",
            "start one with `bufsrv serve`"};
  }
  if (absl::IsDeadlineExceeded(stats.status())) {
    return {"daemon", Finding::kFailed, why,
            "send SIGCONT or SIGKILL to the pid in the folder's daemon.pid"};
  }
  if (!stats.ok()) {
    return {"daemon", Finding::kFailed, why,
            "run as a user whom it serves, or give another --address"};
  }
  const std::string detail =
      absl::StrCat("version ", Printable(stats->version()), ", pid ", stats->pid());
  if (stats->version() == BUFSRV_VERSION) return {"daemon", Finding::kOk, detail};
  return {"daemon", Finding::kNote, detail,
          "this program is version " BUFSRV_VERSION "; restart the older one"};
}

// Reports the orphans that started at the address. At the per-user folder it notes all the others
// too, since that folder may differ from one login to the next.
void CheckOrphans(const Address& address, Findings& findings) {
  for (const auto& [refuge, home] : FindRefuges()) {
    const bool is_ours = home == address.folder();
    if (!is_ours && !address.is_per_user()) continue;
    const absl::StatusOr<v1::StatsResponse> stats = AskDaemon(refuge);
    if (absl::IsUnavailable(stats.status())) continue;
    const std::string state = stats.ok()
                                  ? absl::StrCat("pid ", stats->pid(), ", names: ", stats->names(),
                                                 ", clients: ", stats->clients())
                                  : std::string(stats.status().message());
    findings.push_back(
        {"orphan", is_ours ? Finding::kFailed : Finding::kNote,
         absl::StrCat("a daemon's folder ", QuotePath(home), " was deleted, and it has moved to ",
                      QuotePath(refuge.folder()), ": ", state),
         absl::StrCat("save what you need with `bufsrv ls` and `bufsrv get`, each with `--address ",
                      Printable(refuge.folder()), "`; then `bufsrv stop` it the same way")});
  }
}

// This process writes a pattern, the daemon's kernel reverses and widens it, and this process reads
// that.
absl::Status RoundTrip(const Address& address, Device device) {
  constexpr int64_t kCount = 50'000;
  std::vector<uint16_t> sent(kCount);
  std::vector<int32_t> came(kCount);
  for (int64_t index = 0; index < kCount; ++index) sent[index] = index * 40503 + getpid();
  ASSIGN_OR_RETURN(const Layout narrow, Layout::Contiguous(DType::kUint16, {kCount}));
  ASSIGN_OR_RETURN(const Layout wide, Layout::Contiguous(DType::kInt32, {kCount}));
  ASSIGN_OR_RETURN(const Array source, Array::Wrap(sent.data(), narrow, Device::Cpu()));
  ASSIGN_OR_RETURN(const Array target, Array::Wrap(came.data(), wide, Device::Cpu()));

  ASSIGN_OR_RETURN(const Client client, Client::Connect({address.folder()}));
  ASSIGN_OR_RETURN(const Buffer stored, client.Put(source, {.device = device}));
  ASSIGN_OR_RETURN(const Buffer reversed, stored.Index({Range{.step = -1}}));
  ASSIGN_OR_RETURN(const Buffer result,
                   client.Convert(reversed, {.dtype = DType::kInt32, .device = device}));
  RETURN_IF_ERROR(Copy(result, target));
  if (std::equal(came.begin(), came.end(), sent.rbegin())) return absl::OkStatus();
  return absl::DataLossError("the pattern came back wrong");
}

void CheckRoundTrips(const Address& address, const v1::StatsResponse& stats, Findings& findings) {
  static absl::Time deadline;
  binding::SetHooks({.interrupted = [] { return absl::Now() > deadline; }});
  for (const v1::StatsResponse::Device& served : stats.devices()) {
    const std::string check = "round trip on " + LocalDeviceName(served.device());
    const absl::StatusOr<Device> device = DeviceFromWire(served.device());
    if (!device.ok()) {
      findings.push_back({check, Finding::kNote, "this process does not see that GPU",
                          "check CUDA_VISIBLE_DEVICES"});
      continue;
    }
    deadline = absl::Now() + absl::Seconds(30);
    const absl::Status status = RoundTrip(address, *device);
    const bool at_limit = absl::IsResourceExhausted(status) || absl::IsInvalidArgument(status);
    findings.push_back(
        status.ok()
            ? Finding{check, Finding::kOk, "the pattern went through the daemon and came back"}
            : Finding{check, Finding::kFailed, std::string(status.message()),
                      at_limit ? "free some with `bufsrv rm`, or raise the limit; `bufsrv top` "
                                 "shows who has it"
                               : "read the daemon's log. On a GPU, both processes need the same "
                                 "driver, and the "
                                 "compute mode Default (see `nvidia-smi -q`)"});
  }
}

absl::Status CheckPrivateDaemon(Findings& findings) {
  std::string folder = "/tmp/bufsrv-doctor-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return SystemError(errno, "making a folder in /tmp");
  std::error_code ignored;
  absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Address address, Address::Resolve(folder));
    RETURN_IF_ERROR(internal::StartDaemon(fs::read_symlink("/proc/self/exe", ignored), address));
    const absl::StatusOr<v1::StatsResponse> stats = AskDaemon(address);
    if (stats.ok()) CheckRoundTrips(address, *stats, findings);
    StopDaemon(address).IgnoreError();
    return stats.status();
  }();
  fs::remove_all(folder, ignored);
  return status;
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
  Findings findings = {CheckDriver(), CheckDescriptors(), CheckAddress(address, stats.ok()),
                       Judge(stats)};
  CheckOrphans(address, findings);
  if (stats.ok()) {
    CheckRoundTrips(address, *stats, findings);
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
