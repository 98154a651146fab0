// A ring as one process has it: the page, and a hold on each slot's memory.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_MAPPED_RING_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_MAPPED_RING_H_

#include <memory>
#include <utility>
#include <vector>

#include "client/cpp/buffer/hold.h"
#include "client/cpp/channel/attachment.h"
#include "common/ring/description.h"
#include "common/ring/reader.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// Thread-safe.
class MappedRing {
 public:
  // Null if its page does not come, as when the ring is gone. It holds no slot yet.
  static absl::StatusOr<std::shared_ptr<MappedRing>> Open(const Attachment& attachment,
                                                          const v1::Ring& facts,
                                                          const Interruption& interruption);
  MappedRing(const Attachment& attachment, std::shared_ptr<Region> page, const v1::Ring& facts);

  const ring::Ring& ring() const { return ring_; }
  // Whether both map one writer's ring. Each endpoint has its own mapping.
  bool IsSameRing(const MappedRing& other) const { return id_ == other.id_; }

  // Holds and maps the memory that each slot has now.
  absl::Status HoldSlots(Session& session, const Interruption& interruption);
  // Null if the slot has been given other memory since.
  std::shared_ptr<const Hold> HoldOf(int slot);
  // Lets go of the memory that slots no longer have, or of all of it. Frames keep their own.
  void Prune(bool all);
  // Lets go of one slot's memory.
  void Forget(int slot);

  // For a reader. These are ring::Reader::Take() and ring::GiveBack(), kept from overlapping.
  bool Take(ring::Reader& reader, const ring::Offer& offer);
  void GiveBack(int seat, int slot, bool seen);
  // Counts a failure of this reader on the slot's frame, and returns how many there have been.
  int CountFailure(int slot, uint64_t sequence);

 private:
  bool IsCurrent(int slot) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::pair<uint64_t, uint32_t> id_;  // of the daemon, and of the page
  const std::shared_ptr<ring::ChannelPage> channel_;
  const std::shared_ptr<Region> page_;
  const ring::Ring ring_;
  const Mapping mapping_;
  Mutex mutex_;
  std::vector<std::shared_ptr<const Hold>> holds_ ABSL_GUARDED_BY(mutex_);
  // By slot: a frame's sequence, and the failures on it.
  absl::flat_hash_map<int, std::pair<uint64_t, int>> failures_ ABSL_GUARDED_BY(mutex_);
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_MAPPED_RING_H_
