#include "client/cpp/channel/attachment.h"

#include "client/cpp/channel/own_board.h"

namespace bufsrv::internal {
namespace {

absl::StatusOr<Fd> AskForPage(Session& session, uint32_t page, const Interruption& interruption) {
  v1::MapPageRequest request;
  request.set_page(page);
  ASSIGN_OR_RETURN(Reply reply,
                   Exchange(session.shared_connection(), "MapPage", request, interruption));
  return std::move(reply.descriptor);
}

template <typename T>
std::shared_ptr<T> As(const std::shared_ptr<Region>& region) {
  return {region, region != nullptr ? reinterpret_cast<T*>(region->data()) : nullptr};
}

}  // namespace

absl::StatusOr<std::shared_ptr<Attachment>> Attachment::Prepare(std::shared_ptr<Session> session) {
  // The daemon keeps only the first board that a session sends.
  ASSIGN_OR_RETURN(Fd board, OwnBoard::Get().Share());
  v1::SessionMessage message;
  message.set_board(true);
  session->connection().Send(message, std::move(board));
  return std::make_shared<Attachment>(std::move(session));
}

Attachment::Attachment(std::shared_ptr<Session> session) : session_(std::move(session)) {
  session_->NewRequest(holder_);
}

Attachment::~Attachment() {
  if (!detached_) Detach(EndReason::kOpenCancelled);
  session_->connection().Release(holder_.hold_id());
}

absl::Status Attachment::Attach(const v1::Endpoint& endpoint, const Interruption& interruption) {
  ASSIGN_OR_RETURN(mode_, FromWire(endpoint.mode()));
  ASSIGN_OR_RETURN(device_, DeviceFromWire(endpoint.device()));
  is_reader_ = endpoint.has_seat();
  board_ = endpoint.board();
  ASSIGN_OR_RETURN(const auto region,
                   MapPage(endpoint.page(), sizeof(ring::ChannelPage), interruption));
  if (region == nullptr) return NoDescriptor();
  page_ = As<ring::ChannelPage>(region);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Region>> Attachment::MapPage(
    uint32_t page, size_t bytes, const Interruption& interruption) const {
  ASSIGN_OR_RETURN(const Fd descriptor, AskForPage(*session_, page, interruption));
  if (!descriptor.valid()) return nullptr;
  return MapHostMemory(descriptor, static_cast<int64_t>(bytes));
}

absl::StatusOr<std::shared_ptr<ring::Board>> Attachment::MapBoard(
    uint32_t page, const Interruption& interruption) const {
  ASSIGN_OR_RETURN(const auto region, MapPage(page, sizeof(ring::Board), interruption));
  return As<ring::Board>(region);
}

absl::Status Attachment::Begin(const Interruption& interruption) const {
  v1::SessionMessage message;
  message.set_begin(holder_.hold_id());
  session_->connection().Send(message);
  return AwaitDaemon(*session_, interruption);
}

void Attachment::Detach(EndReason reason) {
  v1::SessionMessage message;
  message.mutable_detach()->set_request_id(holder_.hold_id());
  message.mutable_detach()->set_reason(static_cast<v1::SessionMessage::Detach::Reason>(reason));
  session_->connection().Send(message);
  detached_ = true;
}

void Attachment::ReportProgress(uint64_t passed_writer) const {
  v1::SessionMessage message;
  message.mutable_progress()->set_request_id(holder_.hold_id());
  message.mutable_progress()->set_passed_writer(passed_writer);
  session_->connection().Send(message);
}

absl::Status AwaitDaemon(Session& session, const Interruption& interruption) {
  // No page has the number 0. The daemon replies all the same, after the earlier messages.
  return AskForPage(session, 0, interruption).status();
}

}  // namespace bufsrv::internal
