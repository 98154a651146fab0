// What the process's holds need at a fork and at exit.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_LIVE_HOLDS_H_
#define BUFSRV_CLIENT_CPP_BUFFER_LIVE_HOLDS_H_

#include <atomic>
#include <memory>
#include <optional>

#include "client/cpp/buffer/address_index.h"
#include "client/cpp/buffer/internals.h"
#include "client/cpp/session/session.h"

namespace bufsrv::internal {

// The part of a Hold that a fork or an exit looks at.
struct HeldMemory : Owner {
  HeldMemory(std::shared_ptr<Session> session, uint64_t request)
      : session(std::move(session)), request(request) {}

  // For a forked child that has inherited host memory: unmaps it unless other holds share the
  // mapping, and tells the daemon.
  void DropInherited();

  const std::shared_ptr<Session> session;
  const uint64_t request;
  Device device = Device::Cpu();
  std::shared_ptr<Region> region;           // null if the buffer has no bytes
  std::shared_ptr<Region> readonly_region;  // only with Mapping::kBothWays
  // The buffer's addresses in each of those.
  std::optional<IndexedRange> range;
  std::optional<IndexedRange> readonly_range;

  // The program sees the memory only through frames or the like, of which there are `slot_uses`. A
  // forked child inherits a slot only if it is in use.
  mutable std::atomic<bool> is_slot = false;
  mutable std::atomic<int> slot_uses = 0;
  mutable std::atomic<bool> has_counted_views = false;  // It is a slot, but no channel's.

  // In a forked child: the hold's place in the list that the daemon watches (`forked` in
  // session.proto).
  struct ListEntry {
    std::atomic<uint64_t>* words;
    size_t index;
    Birth fork = {};  // made in the child
  };
  std::optional<ListEntry> inherited;
};

// Between these two calls, a hold is reported to the daemon:
// - at a fork, if it is on the host, so that its memory is kept for the child;
// - at exit, if nothing can write to it once the process has gone, so that it is not retired.
// Thread-safe. The second does nothing for a hold that was not added.
void AddLiveHold(HeldMemory& hold);
void RemoveLiveHold(HeldMemory& hold);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_LIVE_HOLDS_H_
