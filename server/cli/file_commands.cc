#include "server/cli/file_commands.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "bufsrv/client.h"
#include "common/core/chunks.h"
#include "common/files/npy.h"
#include "common/files/output_file.h"
#include "common/files/safetensors.h"
#include "common/util/status.h"
#include "common/wire/session_socket.h"

namespace bufsrv::server {
namespace {

absl::StatusOr<Client> Connect(const Address& address) {
  std::error_code ignored;
  return Client::Connect(
      {address.folder(), std::filesystem::read_symlink("/proc/self/exe", ignored)});
}

// In C order, a piece at a time.
absl::Status WriteArray(const Buffer& buffer, int64_t position, const files::OutputFile& file,
                        std::string& scratch) {
  if (buffer.nbytes() == 0) return absl::OkStatus();
  std::byte* const base = static_cast<std::byte*>(buffer.data()) - buffer.layout().offset();
  return ForEachChunk(buffer.layout(), 64 << 20, [&](const Layout& chunk) -> absl::Status {
    const auto bytes = static_cast<size_t>(chunk.nbytes());
    if (scratch.size() < bytes) scratch.resize(bytes);
    ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(chunk.dtype(), chunk.shape()));
    ASSIGN_OR_RETURN(const Array from, Array::Wrap(base, chunk, buffer.device()));
    ASSIGN_OR_RETURN(const Array to, Array::Wrap(scratch.data(), dense, Device::Cpu()));
    RETURN_IF_ERROR(Copy(from, to));
    return file.Write(std::exchange(position, position + chunk.nbytes()), {scratch.data(), bytes});
  });
}

absl::Status Save(const Stored& stored, const std::string& path, bool as_npy) {
  std::vector<Buffer> buffers;
  files::Header header;
  const auto add = [&](const std::string& key, const Buffer& buffer) {
    buffers.push_back(buffer);
    header.arrays.push_back({key, buffer.layout(), 0});
  };
  if (const auto* bundle = std::get_if<Bundle>(&stored)) {
    if (as_npy) return Invalid(Quote(bundle->name()), " is a bundle; use .safetensors");
    for (size_t index = 0; index < bundle->size(); ++index) {
      ASSIGN_OR_RETURN(const Buffer buffer, bundle->Get(bundle->key(index)));
      add(bundle->key(index), buffer);
    }
  } else {
    add(std::get<Buffer>(stored).name(), std::get<Buffer>(stored));
  }
  header.metadata = std::visit([](const auto& either) { return either.metadata(); }, stored);
  ASSIGN_OR_RETURN(const std::string start, as_npy ? files::WriteNpyHeader(buffers.front().layout())
                                                   : files::WriteSafetensorsHeader(header));
  if (as_npy) header.arrays.front().position = std::ssize(start);

  files::OutputFile file(path);
  RETURN_IF_ERROR(file.Open());
  RETURN_IF_ERROR(file.Write(0, start));
  std::string scratch;
  for (size_t index = 0; index < buffers.size(); ++index) {
    RETURN_IF_ERROR(WriteArray(buffers[index], header.arrays[index].position, file, scratch));
  }
  return file.Commit();
}

}  // namespace

absl::Status PutFile(const Address& address, const FileOptions& options) {
  LoadOptions how = {
      .durable = options.durable, .readonly = options.readonly, .evictable = options.evictable};
  if (!options.dtype.empty()) {
    ASSIGN_OR_RETURN(how.dtype, ParseDType(options.dtype));
  }
  if (!options.device.empty()) {
    ASSIGN_OR_RETURN(how.device, Device::Parse(options.device));
  }
  ASSIGN_OR_RETURN(const Client client, Connect(address));
  return client.Load(options.path, options.name, how).status();
}

absl::Status GetFile(const Address& address, const FileOptions& options) {
  const bool as_npy = absl::EndsWithIgnoreCase(options.path, ".npy");
  if (!as_npy && !absl::EndsWithIgnoreCase(options.path, ".safetensors")) {
    return Invalid(QuotePath(options.path), " must end in .npy or .safetensors");
  }
  // A daemon that Connect() started would have nothing to get.
  RETURN_IF_ERROR(SessionSocket::Connect(address).status());
  ASSIGN_OR_RETURN(const Client client, Connect(address));
  ASSIGN_OR_RETURN(const Stored stored, client.GetEither(options.name));
  return Annotate(QuotePath(options.path), Save(stored, options.path, as_npy));
}

}  // namespace bufsrv::server
