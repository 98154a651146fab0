#include "server/byte_streams.h"

#include "common/status.h"

namespace bufsrv::server {
namespace {

kernels::Operand InString(std::string& bytes, const Layout& layout) {
  return {reinterpret_cast<std::byte*>(bytes.data()), layout, Device::Cpu()};
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): at most kMaxRank deep.
absl::Status ReadBytes(Store& store, const View& view, absl::FunctionRef<bool(std::string)> send) {
  constexpr int64_t kChunkBytes = 1 << 20;
  const Layout& layout = view.layout;
  if (layout.nbytes() <= kChunkBytes) {
    ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(layout.dtype(), layout.shape()));
    std::string bytes(layout.nbytes(), '\0');
    RETURN_IF_ERROR(store.Copy(AsOperand(view), InString(bytes, dense), {}));
    return send(std::move(bytes)) ? absl::OkStatus() : absl::CancelledError();
  }
  const int64_t rows = layout.shape()[0];
  const int64_t step = kChunkBytes / (layout.nbytes() / rows);
  for (int64_t row = 0; row < rows; row += std::max<int64_t>(step, 1)) {
    const Subscript part = step > 0 ? Subscript(Range{row, row + step}) : Subscript(row);
    ASSIGN_OR_RETURN(Layout smaller, layout.Index({part}));
    RETURN_IF_ERROR(ReadBytes(store, {view.block, std::move(smaller)}, send));
  }
  return absl::OkStatus();
}

absl::Status ByteWriter::Append(std::string& bytes) {
  const int64_t end = written_ + std::ssize(bytes);
  if (end > block_.layout.nbytes()) return WrongSize(end);
  ASSIGN_OR_RETURN(const Layout run, Layout::Contiguous(DType::kUint8, {std::ssize(bytes)}));
  return store_.Copy(InString(bytes, run),
                     {block_.data() + std::exchange(written_, end), run, block_.device}, {});
}

absl::Status ByteWriter::CheckFull() const {
  return written_ == block_.layout.nbytes() ? absl::OkStatus() : WrongSize(written_);
}

absl::Status ByteWriter::WrongSize(int64_t bytes) const {
  return Invalid(bytes, " bytes came, and ", DTypeName(block_.layout.dtype()),
                 FormatDims(block_.layout.shape()), " has ", block_.layout.nbytes());
}

}  // namespace bufsrv::server
