#ifndef BUFSRV_CLIENT_CPP_CHANNEL_ATTACHMENT_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_ATTACHMENT_H_

#include <atomic>
#include <memory>

#include "client/cpp/session/session.h"
#include "common/ring/end_reason.h"
#include "common/ring/pages.h"

namespace bufsrv::internal {

// How long an exit, or a writer that has failed, waits for queued GPU work, which may never end.
inline constexpr absl::Duration kLongestWorkWait = absl::Seconds(5);

// An endpoint's place on its channel, as the daemon has it: its request id, and the channel's page.
// Frames share it, so it outlasts a closed Reader, whose seat is free only when the last share has
// gone. Thread-safe once attached.
class Attachment {
 public:
  // Call it before the request to attach. Destroying the result undoes that request, whether or not
  // it was answered.
  static absl::StatusOr<std::shared_ptr<Attachment>> Prepare(std::shared_ptr<Session> session);
  explicit Attachment(std::shared_ptr<Session> session);
  ~Attachment();

  // Takes the daemon's answer, and maps the channel's page.
  absl::Status Attach(const v1::Endpoint& endpoint, const Interruption& interruption);

  Session& session() const { return *session_; }
  const v1::Holder& holder() const { return holder_; }
  Mode mode() const { return mode_; }
  Device device() const { return device_; }
  bool is_reader() const { return is_reader_; }
  uint32_t board() const { return board_; }
  const std::shared_ptr<ring::ChannelPage>& page() const { return page_; }

  // Both map a page by its number. Null if no descriptor comes, as when the page is gone.
  absl::StatusOr<std::shared_ptr<Region>> MapPage(uint32_t page, size_t bytes,
                                                  const Interruption& interruption) const;
  absl::StatusOr<std::shared_ptr<ring::Board>> MapBoard(uint32_t page,
                                                        const Interruption& interruption) const;

  // Has the daemon make a writer part of the stream, and waits for that.
  absl::Status Begin(const Interruption& interruption) const;
  // Tells the daemon that the endpoint has ended. Never blocks.
  void Detach(EndReason reason);
  // Tells the daemon that a reader has got further with a writer that has ended. Never blocks.
  void ReportProgress(uint64_t passed_writer = 0) const;
  bool detached() const { return detached_; }

 private:
  const std::shared_ptr<Session> session_;
  v1::Holder holder_;
  Mode mode_ = Mode::kBroadcast;
  Device device_ = Device::Cpu();
  bool is_reader_ = false;
  uint32_t board_ = 0;
  std::shared_ptr<ring::ChannelPage> page_;
  std::atomic<bool> detached_ = false;
};

// Detaches an endpoint when it is destroyed. A writer shares it with each frame that a GPU has yet
// to finish, so that the stream cannot end before those frames.
class DetachGuard {
 public:
  explicit DetachGuard(std::shared_ptr<Attachment> attachment)
      : attachment_(std::move(attachment)) {}
  DetachGuard(DetachGuard&&) = delete;
  ~DetachGuard() { attachment_->Detach(reason_); }

  const std::shared_ptr<Attachment>& attachment() const { return attachment_; }
  void set_reason(EndReason reason) { reason_ = reason; }

 private:
  const std::shared_ptr<Attachment> attachment_;
  std::atomic<EndReason> reason_ = EndReason::kOpenCancelled;
};

// Returns when the daemon has handled all that the session has sent.
absl::Status AwaitDaemon(Session& session, const Interruption& interruption);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_ATTACHMENT_H_
