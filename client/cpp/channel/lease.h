// A process's use of one slot, and the Buffer that stands for it.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_LEASE_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_LEASE_H_

#include <memory>

#include "client/cpp/channel/mapped_ring.h"

namespace bufsrv::internal {

// A gate that this process has to open, and all that must live until it has.
struct Lease {
  enum Gate : uint8_t { kWritten, kLent, kHold };

  ring::Word& gate() const;
  // Tells the writer, and if need be the daemon, that the gate is open.
  void Announce() const;
  void Open() const {
    gate().Store(ring::kOpen);
    Announce();
  }

  std::shared_ptr<Attachment> attachment;
  std::shared_ptr<MappedRing> ring;
  std::shared_ptr<const Hold> hold;
  int slot;
  Gate kind;
  int seat = 0;                         // for kHold
  std::shared_ptr<void> farewell = {};  // for kWritten: keeps the writer from ending meanwhile
};

// A Buffer of the slot's memory, whose last view opens the gate after the work on `stream`. A
// failure opens it too.
absl::StatusOr<Buffer> MakeFrameBuffer(Lease lease, const absl::StatusOr<ring::Description>& frame,
                                       Stream stream);

// `buffer` is usable, and came from MakeFrameBuffer().
const Lease& LeaseOf(const Buffer& buffer);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_LEASE_H_
