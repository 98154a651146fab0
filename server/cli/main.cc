// The bufsrv command: reads the command line.
#include <grp.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/session/autostart.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "server/cli/commands.h"
#include "server/process/scheduling.h"
#include "server/process/startup.h"

namespace bufsrv::server {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

// Parses "30" (seconds), "500ms", "10m", "1h30m" or "7d". Returns 0 if it is none of these.
absl::Duration ParseTime(absl::string_view text) {
  absl::Duration time;
  if (absl::ParseDuration(text, &time)) return time;
  const absl::Duration unit = absl::ConsumeSuffix(&text, "d") ? absl::Hours(24) : absl::Seconds(1);
  double count = 0;
  return absl::SimpleAtod(text, &count) && count > 0 ? count * unit : absl::ZeroDuration();
}

// Adds a flag that parses a time above 0 into `value`.
CLI::Option* AddDuration(CLI::App& command, const std::string& flag, absl::Duration& value,
                         const std::string& help) {
  const auto parse = [&value, flag](const std::string& text) {
    value = ParseTime(text);
    if (value <= absl::ZeroDuration()) {
      throw CLI::ValidationError(
          flag, Quote(text) + " is not a time above 0, like 500ms, 30s, 10m or 7d");
    }
  };
  return command.add_option_function<std::string>(flag, parse, help)
      ->type_name("TIME")
      ->default_str(absl::FormatDuration(value));
}

// Adds a flag that takes a list, and may come several times. `add` gets each item.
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

// Adds the flags that `serve` and `run` share.
void AddDaemonFlags(CLI::App& serve, DaemonOptions& options) {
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
      .add_option("--metrics-port", options.metrics_port,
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
}

// Adds the flags of `serve` that say when the daemon ends.
void AddLifetimeFlags(CLI::App& serve, DaemonOptions& options) {
  AddDuration(serve, "--idle-exit", options.idle_exit,
              "Exit after this long with no clients and nothing stored");
  CLI::Option* detach = serve.add_flag("--detach", options.detach,
                                       "Return once ready, and log to ADDRESS/daemon.log");
  serve
      .add_flag("--supervised", options.supervised,
                "Print 'ready', log to ADDRESS/daemon.log, and stop when standard input closes")
      ->excludes(detach);
}

// Adds `run`. Its command never reaches CLI11, and `command` must have it already.
CLI::App& AddRun(CLI::App& app, DaemonOptions& options, const std::vector<std::string>& command) {
  CLI::App& run = *app.add_subcommand("run", "Run a command with a daemon of its own");
  run.footer(
      "The command comes last: bufsrv run [OPTIONS] -- COMMAND [ARGUMENT...]\n"
      "It gets BUFSRV_ADDRESS, and its exit status is this one's. The daemon and its\n"
      "buffers are gone when it has ended.");
  AddDaemonFlags(run, options);
  run.allow_extras()->callback([&run, &command] {
    for (const std::string& word : run.remaining()) {
      if (!word.starts_with('-')) break;
      throw CLI::ValidationError("run does not take " + Quote(word) +
                                 "; it chooses its daemon's folder, and when that daemon ends");
    }
    if (command.empty() || !run.remaining().empty()) {
      throw CLI::ValidationError("put the command after --, as in: bufsrv run -- python train.py");
    }
  });
  return run;
}

// What `rm` is to delete: either `names`, or whatever matches the other two.
struct Removal {
  std::vector<std::string> names;
  std::string prefix;
  absl::Duration older_than;
};

void AddRemoveFlags(CLI::App& rm, Removal& removal, int argc) {
  // CLI11 ends a command at "--" if its list could be complete. So it is told to expect more names
  // than there can be, and to take as many as come.
  CLI::Option* const names = rm.add_option("names", removal.names, "Buffers, bundles or channels")
                                 ->take_all()
                                 ->expected(argc, -1)
                                 ->allow_extra_args(false);
  const auto set_prefix = [&removal](const std::string& text) {
    if (text.empty()) {
      throw CLI::ValidationError("--prefix", "it is empty, and would match every name");
    }
    removal.prefix = text;
  };
  rm.add_option_function<std::string>("--prefix", set_prefix, "Delete all that start with this")
      ->excludes(names);
  AddDuration(rm, "--older-than", removal.older_than,
              "Delete names published, and channels last open, this long ago, like 90m or 7d")
      ->default_str("")
      ->check([](const std::string& text) {
        // Read as seconds, a 7 that is meant as days would delete everything.
        return text.empty() || absl::ascii_isalpha(text.back()) ? ""
                                                                : "it needs a unit: s, m, h or d";
      })
      ->excludes(names);
  rm.callback([&removal] {
    if (removal.names.empty() && removal.prefix.empty() &&
        removal.older_than == absl::ZeroDuration()) {
      throw CLI::ValidationError("rm needs names, --prefix or --older-than");
    }
  });
}

// CLI11 reads the argument "[a,b]" as a list, and some versions read "[[aa]]" as "[a]". So those
// are parsed behind a character that no argument can have, which every option then takes off.
void ParseLiterally(CLI::App& app, int argc, char** argv) {
  for (CLI::App* command : app.get_subcommands({})) {
    for (CLI::Option* option : command->get_options()) {
      option->transform(
          [](const std::string& text) { return text.substr(text.find('\0') == 0 ? 1 : 0); });
    }
  }
  std::vector<std::string> reversed;
  for (int index = argc - 1; index > 0; --index) {
    reversed.push_back(std::string(argv[index][0] == '[' ? 1 : 0, '\0') + argv[index]);
  }
  app.parse(reversed);
}

int Main(int argc, char** argv) {
  std::vector<std::string> command_to_run;
  if (argc > 1 && absl::string_view(argv[1]) == "run") {
    char** const dashes = std::find(argv, argv + argc, absl::string_view("--"));
    if (dashes != argv + argc) command_to_run.assign(dashes + 1, argv + argc);
    argc = static_cast<int>(dashes - argv);
  }
  CLI::App app("Owns GPU and host buffers, and shares them between processes.", "bufsrv");
  app.set_version_flag("--version", "bufsrv " BUFSRV_VERSION);
  app.require_subcommand(1);
  std::string folder;
  const auto add_command = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    command
        .add_option("--address", folder,
                    "The daemon's folder. Default: $BUFSRV_ADDRESS, else /tmp/bufsrv-UID, or one "
                    "for the Slurm job")
        ->type_name("FOLDER");
    return command;
  };

  DaemonOptions options;
  CLI::App& serve = add_command("serve", "Run the daemon");
  AddDaemonFlags(serve, options);
  AddLifetimeFlags(serve, options);
  const CLI::App& run = AddRun(app, options, command_to_run);
  const CLI::App& stop =
      add_command("stop", "Stop the daemon. Every buffer is lost, durable or not");
  std::string prefix;
  bool json = false;
  CLI::App& ls = add_command("ls", "List the named buffers, and the channels");
  ls.add_option("prefix", prefix, "Only names that start with this");
  std::optional<std::string> name;
  CLI::App& stat = add_command("stat", "Describe a name, or with none the daemon");
  stat.add_option_function<std::string>(
      "name", [&](const std::string& text) { name = text; }, "A buffer, a bundle or a channel");
  Removal removal;
  CLI::App& rm = add_command("rm", "Delete names. Their holders keep the memory");
  AddRemoveFlags(rm, removal, argc);
  std::string evicted;
  CLI::App& evict = add_command("evict", "Move an evictable name from its GPU to host memory");
  evict.add_option("name", evicted, "A buffer or a bundle that nobody holds")->required();
  absl::Duration interval = absl::Seconds(1);
  int64_t count = 0;
  CLI::App& top = add_command(
      "top", "Show memory by device, name and process, and the rates of channels and calls");
  top.footer("Press q to quit.");
  AddDuration(top, "--interval", interval, "The time between two views");
  top.add_option("-n,--count", count, "Stop after this many. Default: never on a terminal, else 1")
      ->check(CLI::PositiveNumber);
  CLI::App& doctor = add_command("doctor", "Check the driver, the folder and a round trip of data");
  for (CLI::App* command : {&ls, &stat, &top, &doctor}) {
    command->add_flag("--json", json, "Print JSON");
  }
  bool cflags = false;
  bool libs = false;
  CLI::App& config = *app.add_subcommand("config", "Print the flags that build against bufsrv.h");
  config.add_flag("--cflags", cflags, "The compiler's flags");
  config.add_flag("--libs", libs, "The linker's flags, with which the program finds the library");
  config.require_option();
  FileOptions file;
  CLI::App& put = add_command("put", "Load a .npy or .safetensors file, or a model's folder");
  CLI::App& get = add_command("get", "Write a name to a .npy or .safetensors file");
  for (CLI::App* command : {&put, &get}) {
    command->add_option("name", file.name, "The buffer's or bundle's name")->required();
    command->add_option("file", file.path, "The path")->required();
  }
  put.add_option("--dtype", file.dtype,
                 "Cast to this; in a bundle, the floats that are not quantized");
  put.add_option("--device", file.device, "cpu, cuda or cuda:N. Default: a GPU if there is one");
  put.add_flag("--durable", file.load.durable, "Make it outlive a crash of the daemon");
  CLI::Option* const readonly =
      put.add_flag("--readonly", file.load.readonly, "Let nobody write to it. This is the default");
  CLI::Option* const writable =
      put.add_flag("--writable{false}", file.load.readonly, "Let its holders write to it")
          ->excludes(readonly);
  put.add_flag("--evictable", file.load.evictable,
               "Let it move to host memory while nobody holds it")
      ->excludes(writable);

  try {
    ParseLiterally(app, argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::cerr << "bufsrv: " << Printable(error.what()) << "\nRun with --help for the usage.\n";
    return kWrongUsage;
  }

  const absl::Status status = [&]() -> absl::Status {
    if (config.parsed()) return PrintBuildFlags(cflags, libs);
    if (run.parsed()) return RunWithDaemon({argv + 2, argv + argc}, command_to_run);
    ASSIGN_OR_RETURN(const Address address, Address::Resolve(folder));
    if (serve.parsed()) {
      // Such a daemon serves all of the user's programs, and not only the one that came first.
      if (internal::WasStartedByLibrary(getpid(), address)) ResetScheduling();
      return RunDaemon(address, options);
    }
    if (stop.parsed()) return StopDaemon(address);
    if (stat.parsed()) return name ? PrintName(address, *name, json) : PrintDaemon(address, json);
    if (!removal.names.empty()) return RemoveNames(address, removal.names);
    if (rm.parsed()) return RemoveMatching(address, removal.prefix, removal.older_than);
    if (evict.parsed()) return EvictName(address, evicted);
    if (top.parsed()) return RunTop(address, interval, count, json);
    if (doctor.parsed()) return RunDoctor(address, json);
    if (put.parsed()) return PutFile(address, file);
    if (get.parsed()) return GetFile(address, file.name, file.path);
    return PrintNames(address, prefix, json);
  }();
  if (status.ok()) return 0;
  std::cerr << "bufsrv: " << status.message() << "\n";
  return kFailed;
}

}  // namespace
}  // namespace bufsrv::server

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws here only if our flags are ill-defined.
int main(int argc, char** argv) {
  // Debian builds Abseil with this on, and it makes every lock in gRPC several times slower.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  std::signal(SIGXFSZ, SIG_IGN);  // A write beyond `ulimit -f` then fails with EFBIG.
  return bufsrv::server::Main(argc, argv);
}
