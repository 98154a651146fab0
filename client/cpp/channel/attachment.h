// What the daemon knows as an endpoint, and what a frame needs of it.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_Attachment_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_Attachment_H_

#include <atomic>
#include <memory>

#include "client/cpp/session/session.h"
#include "common/ring/end_reason.h"
#include "common/ring/pages.h"

namespace bufsrv::internal {

// An endpoint's place on its channel. Frames share it, so it outlasts a closed Reader: the seat is
// free only when the last share goes. Thread-safe once attached.
class Attachment {
 public:
  // Comes before the request to attach, so that destroying it undoes that, answered or not.
  static absl::StatusOr<std::shared_ptr<Attachment>> Prepare(std::shared_ptr<Session> session);
  explicit Attachment(std::shared_ptr<Session> session);
  ~Attachment();

  // Takes the daemon's answer.
  absl::Status Attach(const v1::Endpoint& endpoint, const Interruption& interruption);

  Session& session() const { return *session_; }
  const v1::Holder& holder() const { return holder_; }
  Mode mode() const { return mode_; }
  Device device() const { return device_; }
  uint32_t board() const { return board_; }
  const std::shared_ptr<ring::ChannelPage>& page() const { return page_; }

  // Null if no descriptor comes, as when the page is gone.
  absl::StatusOr<std::shared_ptr<Region>> MapPage(uint32_t page, size_t bytes,
                                                  const Interruption& interruption) const;
  absl::StatusOr<std::shared_ptr<ring::Board>> MapBoard(uint32_t page,
                                                        const Interruption& interruption) const;

  // Neither blocks.
  void Detach(EndReason reason);
  void ReportProgress(uint64_t passed_writer = 0) const;
  bool detached() const { return detached_; }

 private:
  const std::shared_ptr<Session> session_;
  v1::Holder holder_;
  Mode mode_ = Mode::kBroadcast;
  Device device_ = Device::Cpu();
  uint32_t board_ = 0;
  std::shared_ptr<ring::ChannelPage> page_;
  std::atomic<bool> detached_ = false;
};

// Returns when the daemon has handled all that the session has sent.
absl::Status AwaitDaemon(Session& session, const Interruption& interruption);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_Attachment_H_
