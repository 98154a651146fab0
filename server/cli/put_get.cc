// `bufsrv put` and `bufsrv get`.
#include <unistd.h>

#include "absl/strings/match.h"
#include "common/files/npy.h"
#include "common/files/output_file.h"
#include "common/files/safetensors.h"
#include "common/util/spawning.h"
#include "server/cli/commands.h"
#include "server/rpc/grpc_client.h"

namespace bufsrv::server {
namespace {

// Returns a held buffer's key and layout, or those of each array in a held bundle.
absl::StatusOr<std::vector<BundleTable::Entry>> ArraysOf(const AdminClient& daemon,
                                                         const v1::Buffer& held) {
  if (held.has_arrays()) {
    ASSIGN_OR_RETURN(const auto pages, daemon.ReadAll(&Stub::GetContents, ById(held.id())));
    ASSIGN_OR_RETURN(const auto table, TableFromWire(pages));
    return table->entries();
  }
  ASSIGN_OR_RETURN(Layout layout, FromWire(held.layout()));
  return std::vector<BundleTable::Entry>{{held.name(), std::move(layout)}};
}

// Writes a view of the buffer with this id to the file, in C order.
absl::Status WriteArray(const AdminClient& daemon, uint64_t id, const Layout& layout,
                        const files::OutputFile& file, int64_t position) {
  if (layout.nbytes() == 0) return absl::OkStatus();
  v1::ReadRequest request;
  request.mutable_source()->set_id(id);
  ToWire(layout, *request.mutable_source()->mutable_layout());
  int64_t written = 0;
  const auto write = [&](const v1::ReadResponse& piece) {
    return file.Write(position + std::exchange(written, written + std::ssize(piece.data())),
                      piece.data());
  };
  RETURN_IF_ERROR(daemon.ForEach(&Stub::Read, request, write));
  if (written == layout.nbytes()) return absl::OkStatus();
  return Unavailable("the daemon sent ", written, " bytes of ", layout.nbytes());
}

absl::Status Save(const AdminClient& daemon, const v1::Buffer& held, const std::string& path,
                  bool as_npy) {
  if (as_npy && held.has_arrays()) {
    return Invalid(Quote(held.name()), " is a bundle; use .safetensors");
  }
  ASSIGN_OR_RETURN(const auto arrays, ArraysOf(daemon, held));
  files::Header header;
  for (const auto& [key, layout] : arrays) header.arrays.push_back({key, layout, 0});
  header.metadata = FromWire(held.metadata());
  ASSIGN_OR_RETURN(const std::string start, as_npy ? files::WriteNpyHeader(arrays.front().layout)
                                                   : files::WriteSafetensorsHeader(header));
  if (as_npy) header.arrays.front().position = std::ssize(start);

  files::OutputFile file(path);
  RETURN_IF_ERROR(file.Open());
  RETURN_IF_ERROR(file.Write(0, start));
  for (size_t index = 0; index < arrays.size(); ++index) {
    RETURN_IF_ERROR(
        WriteArray(daemon, held.id(), arrays[index].layout, file, header.arrays[index].position));
  }
  return file.Commit();
}

}  // namespace

absl::Status PutFile(const Address& address, FileOptions options) {
  if (!options.dtype.empty()) {
    ASSIGN_OR_RETURN(options.load.dtype, ParseDType(options.dtype));
  }
  if (!options.device.empty()) {
    ASSIGN_OR_RETURN(options.load.device, Device::Parse(options.device));
  }
  ASSIGN_OR_RETURN(const Client client, Client::Connect({address.folder(), OwnExecutable()}));
  return client.Load(options.path, options.name, options.load).status();
}

absl::Status GetFile(const Address& address, const std::string& name, const std::string& path) {
  const bool as_npy = absl::EndsWithIgnoreCase(path, ".npy");
  if (!as_npy && !absl::EndsWithIgnoreCase(path, ".safetensors")) {
    return Invalid(QuotePath(path), " must end in .npy or .safetensors");
  }
  RETURN_IF_ERROR(CheckName(name));
  // The calls last as long as the disk takes.
  ASSIGN_OR_RETURN(const AdminClient daemon, AdminClient::Open(address, absl::InfiniteDuration()));
  v1::GetRequest request;
  request.set_name(name);
  request.set_pid(getpid());
  // The hold keeps this version, even if the name is replaced or deleted meanwhile.
  absl::Status saved = Unavailable("the daemon sent no buffer");
  const absl::Status ended = daemon.ForEach(&Stub::Hold, request, [&](const v1::Buffer& held) {
    saved = Annotate(QuotePath(path), Save(daemon, held, path, as_npy));
    return absl::CancelledError();  // which ends the hold
  });
  return ended.ok() || absl::IsCancelled(ended) ? saved : ended;
}

}  // namespace bufsrv::server
