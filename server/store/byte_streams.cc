#include "server/store/byte_streams.h"

#include "common/core/chunks.h"
#include "common/util/status.h"

namespace bufsrv::server {
namespace {

kernels::Operand InString(std::string& bytes, const Layout& layout) {
  return {reinterpret_cast<std::byte*>(bytes.data()), layout, Device::Cpu()};
}

}  // namespace

absl::Status ReadBytes(Store& store, const View& view, absl::FunctionRef<bool(std::string)> send) {
  RETURN_IF_ERROR(store.EnsureMapped(view));
  return ForEachChunk(view.layout, 1 << 20, [&](const Layout& chunk) -> absl::Status {
    ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(chunk.dtype(), chunk.shape()));
    std::string bytes(chunk.nbytes(), '\0');
    RETURN_IF_ERROR(store.CopyBytes(AsOperand({view.block, chunk}), InString(bytes, dense)));
    return send(std::move(bytes)) ? absl::OkStatus() : absl::CancelledError();
  });
}

absl::Status ByteWriter::Append(std::string& bytes) {
  const int64_t end = written_ + std::ssize(bytes);
  if (end > block_.layout.nbytes()) return WrongSize(end);
  ASSIGN_OR_RETURN(const Layout run, Layout::Contiguous(DType::kUint8, {std::ssize(bytes)}));
  return store_.CopyBytes(InString(bytes, run),
                          {block_.data() + std::exchange(written_, end), run, block_.device});
}

absl::Status ByteWriter::CheckFull() const {
  return written_ == block_.layout.nbytes() ? absl::OkStatus() : WrongSize(written_);
}

absl::Status ByteWriter::WrongSize(int64_t bytes) const {
  return Invalid(bytes, " bytes came, and ", DTypeName(block_.layout.dtype()),
                 FormatDims(block_.layout.shape()), " has ", block_.layout.nbytes());
}

}  // namespace bufsrv::server
