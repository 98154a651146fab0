// A replica's side of a served name's shared memory: it takes calls, and answers them.
#ifndef BUFSRV_CLIENT_CPP_CALL_INBOX_H_
#define BUFSRV_CLIENT_CPP_CALL_INBOX_H_

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/call/membership.h"

namespace bufsrv::internal {

struct TakenCall {
  ring::CallRef ref;
  ring::CallState state;  // before it was taken
  CallBuffers buffers = {};
  std::shared_ptr<const Manifest> request = {};  // Calls that are stacked share one.
};

// Calls that are still taken when it is destroyed are lost, as at a death. A method that fails
// leaves it fit only for that, or for GiveBackAll(). Not thread-safe.
class Inbox {
 public:
  Inbox(std::unique_ptr<Membership> membership, const Target& target, size_t max_batch, bool stacks)
      : membership_(std::move(membership)),
        page_(membership_->page()),
        target_(target),
        max_batch_(max_batch),
        stacks_(stacks) {}

  const Membership& membership() const { return *membership_; }

  // Waits for a call, and takes it with those that may share its batch: those that are waiting, and
  // that come within `max_wait`. The result may be empty.
  absl::StatusOr<std::vector<TakenCall>> Take(absl::Duration max_wait);
  // Takes a batch only if a full one is waiting, and no other replica could start on it sooner.
  absl::StatusOr<std::vector<TakenCall>> TakeIfFull();
  // Gives back the calls that have been withdrawn, or are past their deadlines. Returns whether
  // there were any.
  bool GiveBackStale(std::vector<TakenCall>& calls);
  // Writes each call's reply over its request. A reply that cannot be sent becomes an error.
  absl::Status Answer(absl::Span<TakenCall> calls, absl::Span<Message> replies);
  // Gives back every call that is still taken. Then it waits briefly until the callers have opened
  // the buffers that this replica has made for replies, since those go with it.
  void GiveBackAll();

 private:
  struct Known {
    SharedBuffer buffer;
    ring::CallRef call;
    ring::Side side;
    bool is_own;  // This replica has made it.
  };

  std::vector<ring::Candidate> Choose(const std::vector<TakenCall>& begun);
  // Adds the candidates that it gets to `calls`. Returns false if the batch must end here.
  absl::StatusOr<bool> Claim(absl::Span<const ring::Candidate> candidates,
                             std::vector<TakenCall>& calls);
  // Holds the buffer on that side of the call's slot.
  absl::Status Open(TakenCall& call, ring::Side side);
  // Returns whether a call has arrived since the last Choose().
  absl::StatusOr<bool> AwaitArrival(absl::Duration timeout);
  // OK if `failure` concerns only its calls: it is not Ctrl-C, and neither the daemon nor a CUDA
  // context has died.
  absl::Status CheckGoesOn(const absl::Status& failure) const;
  // Describes the reply, and gives the call buffers that it fits in.
  absl::StatusOr<Manifest> MakeRoom(TakenCall& call, const Message& reply, absl::Time deadline);
  // Releases the buffers that have left their slots.
  void Prune();
  void Settle(ring::CallRef call, ring::CallState::Phase phase) {
    ring::Settle(page_, call, membership_->index(), phase);
  }

  const std::unique_ptr<Membership> membership_;
  ring::ServicePage& page_;
  const Target& target_;
  const size_t max_batch_;
  const bool stacks_;
  absl::flat_hash_map<uint64_t, Known> known_;  // by id
  // The page's counts, at the last Choose() and the last Prune().
  uint64_t arrivals_ = 0;
  uint64_t drops_ = 0;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CALL_INBOX_H_
