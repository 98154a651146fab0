#include "bufsrv/channel.h"

#include "client/cpp/channel/reader.h"
#include "client/cpp/channel/sending.h"
#include "client/cpp/channel/slot_use.h"
#include "client/cpp/channel/writer.h"

namespace bufsrv {

std::optional<Bundle> Frame::bundle() const {
  if (table_ == nullptr) return std::nullopt;
  return internal::MakeBundle(*this, table_);
}

void Frame::Close(Stream stream, std::optional<bool> failed) {
  if (const auto delivery = internal::DeliveryOf(*this); delivery != nullptr && !failed) {
    failed = delivery->exceptions.IsFailing();
  }
  internal::CloseFrame(*this, stream,
                       failed.value_or(false) ? FrameOutcome::kFailed : FrameOutcome::kDone);
}

Loan::~Loan() {
  if (impl_ != nullptr && impl_->is_inherited()) Abandon(std::move(impl_));
}

absl::Status Loan::Publish() && {
  const std::shared_ptr<internal::WriterImpl> writer = std::move(impl_);
  if (writer == nullptr) return Invalid("publish: the loan has been published before");
  return writer->Named("publish", writer->Publish(std::move(*this)));
}

Writer& Writer::operator=(Writer&& other) noexcept {
  const Writer old = std::move(*this);
  impl_ = std::move(other.impl_);
  return *this;
}

Writer::~Writer() {
  if (impl_ != nullptr && impl_->is_inherited()) Abandon(std::move(impl_));
  if (impl_ != nullptr) impl_->End(EndReason::kLost);
}

absl::Status Writer::WaitReaders(int count, absl::Duration timeout) const {
  return impl_->Named("wait_readers", impl_->WaitReaders(count, timeout));
}

absl::Status Writer::Send(const Array& array, const SendOptions& options) const {
  return internal::Sending(*this, array, options).Finish();
}

absl::Status Writer::Send(const KeyedArrays& arrays, const SendOptions& options) const {
  return internal::Sending(*this, arrays, options).Finish();
}

absl::StatusOr<Loan> Writer::Loan(absl::Span<const int64_t> shape, DType dtype,
                                  const SendOptions& options) const {
  return impl_->Named("loan", impl_->Lend(internal::DescribeArray(shape, dtype, options), options));
}

absl::StatusOr<Loan> Writer::Loan(absl::Span<const Field> fields,
                                  const SendOptions& options) const {
  return impl_->Named("loan",
                      impl_->Lend(ring::Description::Of(fields, options.metadata), options));
}

absl::Status Writer::Close(std::optional<bool> failed) const {
  return impl_->Named("close", impl_->Close(failed));
}

absl::Status Writer::Abort() const { return impl_->Named("abort", impl_->Close(/*failed=*/true)); }

Reader& Reader::operator=(Reader&& other) noexcept {
  const Reader old = std::move(*this);
  impl_ = std::move(other.impl_);
  return *this;
}

Reader::~Reader() {
  if (impl_ != nullptr && impl_->is_inherited()) Abandon(std::move(impl_));
  if (impl_ != nullptr) impl_->Drop();
}

absl::StatusOr<Frame> Reader::Recv(const RecvOptions& options) const {
  return impl_->Named("recv", impl_->Recv(options));
}

absl::StatusOr<bool> Reader::Wait(absl::Duration timeout) const {
  return impl_->Named("wait", impl_->Wait(timeout));
}

absl::StatusOr<int> Reader::Descriptor() const {
  return impl_->Named("fileno", impl_->Descriptor());
}

uint64_t Reader::dropped() const { return impl_->dropped(); }

absl::Status Reader::Close(std::optional<bool> failed) const {
  return impl_->Named("close", impl_->Close(failed));
}

absl::Status Reader::Abort() const { return impl_->Named("abort", impl_->Close(/*failed=*/true)); }

}  // namespace bufsrv
