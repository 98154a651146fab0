// `bufsrv config`: the flags that build a program against the C interface.
#include <filesystem>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/util/spawning.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "server/cli/commands.h"
#include "server/cli/output.h"

namespace bufsrv::server {

absl::Status PrintBuildFlags(bool compiler, bool linker) {
  const std::filesystem::path program = OwnExecutable();
  const std::string includes = (program.parent_path() / BUFSRV_INCLUDES).lexically_normal();
  const std::string libraries = (program.parent_path() / BUFSRV_LIBRARIES).lexically_normal();
  if (std::error_code ignored; !std::filesystem::exists(includes + "/bufsrv.h", ignored)) {
    return absl::NotFoundError(absl::StrCat("there is no bufsrv.h in ", Quote(includes),
                                            "; use the program of an installation or a wheel"));
  }
  std::vector<std::string> flags;
  if (compiler) flags = {"-I" + includes, "-I" + includes + "/bufsrv/third_party"};
  if (linker) {
    flags.insert(flags.end(), {"-L" + libraries, "-Wl,-rpath," + libraries, "-lbufsrv_c"});
  }
  // As pkg-config does, for make and for the shell's `eval`.
  for (std::string& flag : flags) absl::StrReplaceAll({{" ", "\\ "}}, &flag);
  return Print(absl::StrJoin(flags, " ") + "\n");
}

}  // namespace bufsrv::server
