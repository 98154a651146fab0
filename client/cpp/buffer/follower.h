// Keeps a read-only name's arrays at the same addresses, from one version to the next.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_FOLLOWER_H_
#define BUFSRV_CLIENT_CPP_BUFFER_FOLLOWER_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "client/cpp/buffer/hold.h"

namespace bufsrv::internal {

// The owner of what Client::Follow() returns. It has a Window of its own, and a hold on the version
// that this shows. Asleep, it has only the Window.
//
// Thread-safe: changes take turns, but a wait for the daemon keeps no other call out. In a forked
// child, one on the host goes on by itself.
class Follower final : public Owner {
 public:
  struct Table {
    std::shared_ptr<const BundleTable> entries = nullptr;  // null unless it is a bundle
    uint64_t hash = 0;                                     // the daemon's
  };
  // One version of the name. The Buffer has no address, and is closed while the follower sleeps.
  struct Version {
    Buffer buffer;
    Table table;
  };
  // Decides whether the follower may move to a version that fits it. `read` gives the bytes of one
  // of that version's entries.
  using Read = absl::FunctionRef<absl::StatusOr<std::string>(const std::string& key)>;
  using Check = std::function<absl::Status(Read read)>;
  using Flag = std::shared_ptr<const std::atomic<bool>>;

  static absl::StatusOr<Stored> Open(Session& session, Flag client_closed, const std::string& name,
                                     absl::Duration timeout, const Interruption& interruption);

  Follower(Version first, Flag client_closed, std::unique_ptr<Window> window, int64_t window_bytes);
  ~Follower() override;

  // As the methods of Buffer. A failure of `check` is the call's, and changes nothing.
  absl::StatusOr<bool> Refresh(absl::Duration timeout, const Check& check = nullptr);
  absl::Status Sleep();
  absl::Status Wake(absl::Duration timeout, const Check& check = nullptr);

  // The version that it shows now, which has no address, and which no later change affects.
  absl::StatusOr<Buffer> ShownVersion() const;
  // For a follower or a view of one: the same view of that. Any other buffer is returned as it is.
  static absl::StatusOr<Buffer> Settle(const Buffer& buffer);

  // Of the version that it shows, or last showed.
  std::shared_ptr<const Label> label() const { return LabelOf(shown()->buffer); }
  std::shared_ptr<const BundleTable> table() const { return shown()->table.entries; }
  bool is_asleep() const { return is_asleep_; }

  absl::Status CheckUsable() const override;
  // Valid until the next change.
  const Hold* hold() const override;
  Follower* follower() override { return this; }

  // What a binding to another language keeps for as long as the follower. The binding guards it.
  std::shared_ptr<void> attachment;

 private:
  // Both are for one process, since a fork could leave them taken.
  struct Locks {
    std::atomic<bool> is_changing = false;
    Mutex mutex;  // guards `shown_` and `session_`
  };

  std::shared_ptr<const Version> shown() const;
  void SetShown(Version version);

  Interruption InterruptionFor(absl::Duration timeout) const;
  // One with the daemon that runs now.
  absl::StatusOr<std::shared_ptr<Session>> LiveSession(const Interruption& interruption);
  // Holds the newest version.
  absl::StatusOr<Version> Fetch(v1::GetRequest request, absl::Duration timeout);

  // Runs a change once the others have ended.
  absl::Status InTurn(absl::FunctionRef<absl::Status()> change);
  // Shows `next`, unless another thread has got as far. Returns whether it did. A follower that is
  // asleep stays so, unless it `wakes`.
  absl::StatusOr<bool> MoveTo(Version next, bool wakes, const Check& check,
                              const Interruption& interruption);
  absl::Status CheckFits(const Version& next) const;

  const Flag client_closed_;
  const Device device_;
  const int64_t window_bytes_;
  std::shared_ptr<Window> window_;
  std::optional<IndexedRange> range_;
  std::shared_ptr<Session> session_;
  mutable PerProcess<Locks> locks_;
  std::shared_ptr<const Version> shown_;
  std::atomic<bool> is_asleep_ = true;
};

// Runs `change` on the buffer's follower, which it keeps alive meanwhile.
template <typename Change>
auto AsFollower(const char* operation, const Buffer& buffer, Change change) {
  const std::shared_ptr<Owner> owner = OwnerOf(buffer);
  return Doing(operation, [&]() -> decltype(change(*owner->follower())) {
    if (owner == nullptr) return buffer.CheckUsable();
    if (owner->follower() == nullptr) return Invalid("it is not a follower; get it with follow");
    return change(*owner->follower());
  });
}

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_FOLLOWER_H_
