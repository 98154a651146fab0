// Keeps a read-only name's arrays at the same addresses, from one version to the next.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_FOLLOWER_H_
#define BUFSRV_CLIENT_CPP_BUFFER_FOLLOWER_H_

#include <atomic>
#include <memory>
#include <string>

#include "client/cpp/buffer/hold.h"

namespace bufsrv::internal {

// The owner of what Client::Follow() returns. It has a Window of its own, and a hold on the version
// that this shows. Asleep, it has only the Window.
//
// Thread-safe: changes take turns. In a forked child, one on the host goes on by itself.
class Follower final : public Owner {
 public:
  // One version of the name. The Buffer has no address, and is closed while the follower sleeps.
  struct Version {
    Buffer buffer;
    std::shared_ptr<const BundleTable> table;  // null unless it is a bundle
  };

  static absl::StatusOr<Stored> Open(Session& session, const std::string& name,
                                     absl::Duration timeout, const Interruption& interruption);

  Follower(Version first, std::unique_ptr<Window> window, int64_t window_bytes);
  ~Follower() override;

  // As the methods of Buffer.
  absl::StatusOr<bool> Refresh(absl::Duration timeout);
  absl::Status Sleep();
  absl::Status Wake(absl::Duration timeout);

  // Of the version that it shows, or last showed.
  std::shared_ptr<const Label> label() const { return LabelOf(shown()->buffer); }
  std::shared_ptr<const BundleTable> table() const { return shown()->table; }
  bool is_asleep() const { return is_asleep_; }

  absl::Status CheckUsable() const override;
  // Valid until the next change.
  const Hold* hold() const override;
  Follower* follower() override { return this; }

 private:
  // Both are for one process, since a fork could leave them taken.
  struct Locks {
    std::atomic<bool> is_changing = false;
    Mutex mutex;  // guards `shown_`
  };

  std::shared_ptr<const Version> shown() const;
  void SetShown(Version version);

  // Runs a change once the others have ended.
  absl::Status InTurn(absl::FunctionRef<absl::Status()> change);
  // The rest is for the thread that has the turn.

  // Holds the newest version, by a session with the daemon that runs now.
  absl::StatusOr<Version> Fetch(v1::GetRequest request, absl::Duration timeout);
  absl::StatusOr<bool> MoveIfNewer(absl::Duration timeout);
  absl::Status CheckFits(const Version& next) const;
  absl::Status MoveTo(Version next, const Interruption& interruption);

  const Device device_;
  const int64_t window_bytes_;
  std::shared_ptr<Window> window_;
  std::shared_ptr<Session> session_;
  mutable PerProcess<Locks> locks_;
  std::shared_ptr<const Version> shown_;
  std::atomic<bool> is_asleep_ = true;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_FOLLOWER_H_
