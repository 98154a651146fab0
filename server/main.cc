// The bufsrv command: reads the command line.
#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/synchronization/mutex.h"
#include "common/status.h"
#include "common/text.h"
#include "server/admin.h"
#include "server/file_commands.h"
#include "server/serve.h"

namespace bufsrv::server {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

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

void AddServeFlags(CLI::App& serve, ServeOptions& options) {
  const auto parse_limit = [&options](const std::string& text) {
    const absl::StatusOr<int64_t> bytes = ParseBytes(text);
    if (!bytes.ok()) {
      throw CLI::ValidationError("--memory-limit", std::string(bytes.status().message()));
    }
    if (*bytes < kAllocationUnit) {
      throw CLI::ValidationError("--memory-limit",
                                 Quote(text) + " is less than one allocation, 2MiB");
    }
    options.store.memory.limit_bytes = *bytes;
  };
  serve
      .add_option_function<std::string>(
          "--memory-limit", parse_limit,
          "The most to take from each device, like 8GiB. Default: all of a GPU, half of the host")
      ->type_name("SIZE");
  AddDuration(serve, "--ticket-ttl", options.store.ticket_ttl,
              "How long an unopened reference keeps its buffer");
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

int Main(int argc, char** argv) {
  CLI::App app("Owns GPU and host buffers, and shares them between processes.", "bufsrv");
  app.set_version_flag("--version", "bufsrv " BUFSRV_VERSION);
  app.require_subcommand(1);
  std::string folder;
  const auto add_command = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    command
        .add_option("--address", folder,
                    "The daemon's folder. Default: $BUFSRV_ADDRESS, else a per-user folder")
        ->type_name("FOLDER");
    return command;
  };

  ServeOptions options;
  CLI::App& serve = add_command("serve", "Run the daemon");
  AddServeFlags(serve, options);
  const CLI::App& stop =
      add_command("stop", "Stop the daemon. Every buffer is lost, durable or not");
  std::string prefix;
  bool json = false;
  CLI::App& ls = add_command("ls", "List the named buffers, and the channels");
  ls.add_option("prefix", prefix, "Only names that start with this");
  ls.add_flag("--json", json, "Print JSON");
  FileOptions file;
  CLI::App& put = add_command("put", "Load a .npy or .safetensors file, or a model's folder");
  CLI::App& get = add_command("get", "Write a name to a .npy or .safetensors file");
  for (CLI::App* command : {&put, &get}) {
    command->add_option("name", file.name, "The buffer's or bundle's name")->required();
    command->add_option("file", file.path, "The path")->required();
  }
  put.add_option("--dtype", file.dtype, "Cast to this; in a bundle, only the floats");
  put.add_option("--device", file.device, "cpu, cuda or cuda:N. Default: a GPU if there is one");
  put.add_flag("--durable", file.durable, "Make it outlive a crash of the daemon");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::cerr << "bufsrv: " << Printable(error.what()) << "\nRun with --help for the usage.\n";
    return kWrongUsage;
  }

  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Address address, Address::Resolve(folder));
    if (serve.parsed()) return Serve(address, options);
    if (stop.parsed()) return StopDaemon(address);
    if (put.parsed()) return PutFile(address, file);
    if (get.parsed()) return GetFile(address, file);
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
  return bufsrv::server::Main(argc, argv);
}
