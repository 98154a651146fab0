// Connecting and closing.
#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>

#include "client/c/boundary.h"
#include "client/c/handles.h"

namespace bufsrv::c {
namespace {

// The program that was installed with this library, or else the one on the PATH.
std::string FindProgram() {
  Dl_info library;
  if (dladdr(reinterpret_cast<void*>(&FindProgram), &library) == 0) return "bufsrv";
  const auto beside = std::filesystem::path(library.dli_fname).parent_path() / "../bin/bufsrv";
  return access(beside.c_str(), X_OK) == 0 ? beside.lexically_normal().string() : "bufsrv";
}

}  // namespace
}  // namespace bufsrv::c

using namespace bufsrv;
using namespace bufsrv::c;

bufsrv_status bufsrv_connect(const char* address, bufsrv_client** client) {
  return Run(__func__, {{"client", Cleared(client)}}, [&] {
    ASSIGN_OR_RETURN(Client connected,
                     Client::Connect({address != nullptr ? address : "", FindProgram()}));
    *client = new bufsrv_client{std::move(connected)};
    return absl::OkStatus();
  });
}

void bufsrv_client_close(const bufsrv_client* client) {
  if (client != nullptr) client->client.Close(/*failed=*/true);
}

void bufsrv_client_free(bufsrv_client* client) { delete client; }
