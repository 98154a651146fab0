// The bufsrv command: reads the command line.
#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "absl/synchronization/mutex.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "server/cli/admin.h"
#include "server/cli/doctor.h"
#include "server/cli/get_command.h"
#include "server/cli/put_command.h"
#include "server/cli/serve_flags.h"
#include "server/cli/top.h"

namespace bufsrv::server {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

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
  AddServeFlags(serve, options);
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
  std::vector<std::string> names;
  CLI::App& rm = add_command("rm", "Delete names. Their holders keep the memory");
  // CLI11 ends a command at "--" if its list could be complete. So it is told to expect more names
  // than there can be, and to take as many as come.
  rm.add_option("names", names, "Buffers, bundles or channels")
      ->required()
      ->take_all()
      ->expected(argc, -1)
      ->allow_extra_args(false);
  std::string evicted;
  CLI::App& evict = add_command("evict", "Move an evictable name from its GPU to host memory");
  evict.add_option("name", evicted, "A buffer or a bundle that nobody holds")->required();
  TopOptions pace;
  CLI::App& top =
      add_command("top", "Show memory by device, name and process, and each channel's rate");
  AddDuration(top, "--interval", pace.interval, "The time between two views");
  top.add_option("-n,--count", pace.count,
                 "Stop after this many. Default: never on a terminal, else 1")
      ->check(CLI::PositiveNumber);
  CLI::App& doctor = add_command("doctor", "Check the driver, the folder and a round trip of data");
  for (CLI::App* command : {&ls, &stat, &top, &doctor}) {
    command->add_flag("--json", json, "Print JSON");
  }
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
  put.add_flag("--durable", file.durable, "Make it outlive a crash of the daemon");
  CLI::Option* const readonly = put.add_flag("--readonly", file.readonly, "Let nobody write to it");
  put.add_flag("--evictable", file.evictable, "Let it move to host memory while nobody holds it")
      ->needs(readonly);

  try {
    ParseLiterally(app, argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::cerr << "bufsrv: " << Printable(error.what()) << "\nRun with --help for the usage.\n";
    return kWrongUsage;
  }

  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Address address, Address::Resolve(folder));
    if (serve.parsed()) return RunDaemon(address, options);
    if (stop.parsed()) return StopDaemon(address);
    if (stat.parsed()) return name ? PrintName(address, *name, json) : PrintDaemon(address, json);
    if (rm.parsed()) return RemoveNames(address, names);
    if (evict.parsed()) return EvictName(address, evicted);
    if (top.parsed()) return RunTop(address, pace, json);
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
