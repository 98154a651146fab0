#include "bufsrv/channel.h"

#include <exception>

#include "client/cpp/channel/reader.h"
#include "client/cpp/channel/writer.h"

namespace bufsrv {
namespace {

using internal::Parting;
using ring::Description;

absl::StatusOr<Description> Describe(absl::Span<const int64_t> shape, DType dtype,
                                     const SendOptions& options) {
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, shape));
  return Description::Of(std::move(layout), options.metadata);
}

}  // namespace

std::optional<Bundle> Frame::bundle() const {
  if (contents_ == nullptr) return std::nullopt;
  return internal::Access::MakeBundle(*this, contents_);
}

Loan::~Loan() {
  if (internal::IsForked()) internal::Abandon(std::move(sender_));
}

absl::Status Loan::Publish() && {
  const std::shared_ptr<internal::Sender> sender = std::move(sender_);
  if (sender == nullptr) return Invalid("publish: the loan has been published before");
  return sender->Named("publish", sender->Publish(std::move(*this)));
}

Writer::Writer(std::shared_ptr<internal::Sender> sender)
    : sender_(std::move(sender)), exceptions_(std::uncaught_exceptions()) {}

Writer& Writer::operator=(Writer&& other) noexcept {
  const Writer old = std::move(*this);
  sender_ = std::move(other.sender_);
  return *this;
}

Writer::~Writer() {
  if (sender_ == nullptr) return;
  if (internal::IsForked()) {
    internal::Abandon(std::move(sender_));
  } else {
    const bool unwinding = std::uncaught_exceptions() > exceptions_;
    sender_->End(unwinding ? Parting::REASON_LOST : Parting::REASON_CLOSED);
  }
}

absl::Status Writer::WaitReaders(int count, absl::Duration timeout) const {
  return sender_->Named("wait_readers", sender_->WaitReaders(count, timeout));
}

absl::Status Writer::Send(const Array& array, const SendOptions& options) const {
  return sender_->Named(
      "send", sender_->Send({&array}, Describe(array.shape(), array.dtype(), options), options));
}

absl::Status Writer::Send(const KeyedArrays& arrays, const SendOptions& options) const {
  std::vector<Field> fields;
  std::vector<const Array*> sources;
  for (const auto& [key, array] : arrays) {
    fields.push_back({key, array.shape(), array.dtype()});
    sources.push_back(&array);
  }
  return sender_->Named("send",
                        sender_->Send(sources, Description::Of(fields, options.metadata), options));
}

absl::StatusOr<Loan> Writer::Loan(absl::Span<const int64_t> shape, DType dtype,
                                  const SendOptions& options) const {
  return sender_->Named("loan", sender_->Lend(Describe(shape, dtype, options), options));
}

absl::StatusOr<Loan> Writer::Loan(absl::Span<const Field> fields,
                                  const SendOptions& options) const {
  return sender_->Named("loan", sender_->Lend(Description::Of(fields, options.metadata), options));
}

absl::Status Writer::Close() const {
  return sender_->Named("close", sender_->Close(Parting::REASON_CLOSED));
}

absl::Status Writer::Abort() const {
  return sender_->Named("abort", sender_->Close(Parting::REASON_LOST));
}

Reader& Reader::operator=(Reader&& other) noexcept {
  const Reader old = std::move(*this);
  receiver_ = std::move(other.receiver_);
  return *this;
}

Reader::~Reader() {
  if (receiver_ == nullptr) return;
  if (internal::IsForked()) {
    internal::Abandon(std::move(receiver_));
  } else {
    receiver_->End(Parting::REASON_CLOSED);
  }
}

absl::StatusOr<Frame> Reader::Recv(const RecvOptions& options) const {
  return receiver_->Named("recv", receiver_->Recv(options));
}

absl::StatusOr<bool> Reader::Wait(absl::Duration timeout) const {
  return receiver_->Named("wait", receiver_->Wait(timeout));
}

uint64_t Reader::dropped() const { return receiver_->dropped(); }

absl::Status Reader::Close() const {
  return receiver_->Named("close", receiver_->Close(Parting::REASON_CLOSED));
}

absl::Status Reader::Abort() const {
  return receiver_->Named("abort", receiver_->Close(Parting::REASON_LOST));
}

}  // namespace bufsrv
