#include "server/cli/serve_flags.h"

#include <grp.h>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/util/text.h"

namespace bufsrv::server {
namespace {

// The flag may come several times, each with a list.
void AddList(CLI::App& command, const std::string& flag, const std::string& type,
             const std::string& help, const std::function<absl::Status(const std::string&)>& add) {
  const auto parse = [flag, add](const std::vector<std::string>& lists) {
    for (const std::string& list : lists) {
      for (const absl::string_view item : absl::StrSplit(list, ',')) {
        const absl::Status status = add(std::string(absl::StripAsciiWhitespace(item)));
        if (!status.ok()) throw CLI::ValidationError(flag, std::string(status.message()));
      }
    }
  };
  command.add_option_function<std::vector<std::string>>(flag, parse, help)
      ->type_name(type)
      ->allow_extra_args(false);
}

void AddLimits(CLI::App& serve, Store::Options& store) {
  AddList(serve, "--memory-limit", "[DEVICE=]SIZE",
          "The most to take from each device, like 8GiB, 50% or cpu=4G,cuda:0=90%. Default: all of "
          "a GPU, half of the host",
          std::bind_front(&Quota::Add, &store.memory.limit));
  AddList(serve, "--client-limit", "[DEVICE=]SIZE",
          "The most that the live buffers made by one client may have on each device",
          std::bind_front(&Quota::Add, &store.memory.client_limit));
  const auto add_count = [&](const char* flag, int64_t& most, const char* help) {
    serve.add_option(flag, most, help)
        ->check(CLI::Range(int64_t{1}, int64_t{1} << 40).description(""))
        ->capture_default_str();
  };
  add_count("--max-clients", store.max_clients, "The most connections");
  add_count("--max-names", store.max_names, "The most names of buffers and channels");
  add_count("--max-references", store.max_references,
            "The most references that are yet to be opened");
}

gid_t ParseGroup(const std::string& text) {
  if (const group* found = getgrnam(text.c_str())) return found->gr_gid;
  if (gid_t gid = 0; absl::SimpleAtoi(text, &gid) && gid != static_cast<gid_t>(-1)) return gid;
  throw CLI::ValidationError("--group", Quote(text) + " is not a group's name or number");
}

}  // namespace

void AddDuration(CLI::App& command, const std::string& flag, absl::Duration& value,
                 const std::string& help) {
  const auto parse = [&value, flag](const std::string& text) {
    double seconds = 0;
    const bool parsed = absl::SimpleAtod(text, &seconds)
                            ? (value = absl::Seconds(seconds), seconds > 0)
                            : absl::ParseDuration(text, &value);
    if (!parsed || value <= absl::ZeroDuration()) {
      throw CLI::ValidationError(flag,
                                 Quote(text) + " is not a time above 0, like 30, 500ms or 10m");
    }
  };
  command.add_option_function<std::string>(flag, parse, help)
      ->type_name("TIME")
      ->default_str(absl::FormatDuration(value));
}

void AddServeFlags(CLI::App& serve, DaemonOptions& options) {
  AddLimits(serve, options.store);
  serve
      .add_option_function<std::string>(
          "--gpu-memory",
          [&options](const std::string& kind) {
            options.store.memory.gpu_memory = kind == "vmm" ? MemoryKind::kVmm : MemoryKind::kIpc;
          },
          "How GPU buffers are shared. vmm never stalls a client's kernels, but has no IPC handle")
      ->transform(CLI::IsMember({"ipc", "vmm"}, CLI::ignore_case))
      ->default_str("ipc");
  AddList(serve, "--devices", "LIST",
          "The GPUs to serve, by index or UUID (GPU-... or MIG-...); or cpu for none. Default: all",
          [&options](const std::string& name) {
            (options.devices ? *options.devices : options.devices.emplace()).push_back(name);
            return absl::OkStatus();
          });
  serve
      .add_option_function<std::string>(
          "--group", [&options](const std::string& text) { options.group = ParseGroup(text); },
          "Also serve this group's members, who may then read and write every buffer")
      ->type_name("GROUP");
  serve
      .add_option_function<int>(
          "--metrics-port", [&options](int port) { options.metrics_port = port; },
          "Serve Prometheus metrics on 127.0.0.1. With 0, the log gives the port")
      ->check(CLI::Range(0, 65535));
  serve.add_option("--log-level", options.log_level, "What to log")
      ->transform(
          CLI::IsMember({"debug", "info", "warn", "warning", "error", "off"}, CLI::ignore_case))
      ->capture_default_str();
  AddDuration(
      serve, "--ticket-ttl", options.store.ticket_ttl,
      "How long an unopened reference keeps its buffer after its sender's process has ended");
  AddDuration(serve, "--pool-ttl", options.store.memory.pool_ttl,
              "How long unused memory is kept for reuse");
  AddDuration(serve, "--idle-exit", options.idle_exit,
              "Exit after this long with no clients and nothing stored");
  CLI::Option* detach = serve.add_flag("--detach", options.detach,
                                       "Return once ready, and log to ADDRESS/daemon.log");
  serve
      .add_flag("--supervised", options.supervised,
                "Print 'ready', log to ADDRESS/daemon.log, and stop when standard input closes")
      ->excludes(detach);
}

}  // namespace bufsrv::server
