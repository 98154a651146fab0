#ifndef BUFSRV_SERVER_NAMES_TICKETS_H_
#define BUFSRV_SERVER_NAMES_TICKETS_H_

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/util/mutex.h"
#include "common/util/process_id.h"
#include "server/memory/allocator.h"
#include "server/names/holds.h"
#include "server/util/timer.h"

namespace bufsrv::server {

// Keeps a buffer while a reference to it travels from one process to another. A ticket lasts until
// it is used up, or for `ttl` after its sender's process has ended. Thread-safe.
class Tickets {
 public:
  Tickets(absl::Duration ttl, int64_t most, Counter& counter, Timer& timer)
      : ttl_(ttl), most_(most), counter_(counter), timer_(timer) {}

  // How many tickets are neither used up nor expired.
  int64_t size();
  // Returns a ticket for the block, sent by the session of the process `pid`. EndSession() must
  // follow some time. InvalidArgument at the limit on tickets.
  absl::StatusOr<uint64_t> Issue(std::shared_ptr<Block> block, uint64_t opens, uint64_t session,
                                 int pid);
  // Counts one of the ticket's `opens`. Does nothing if the ticket is used up, has expired, or is
  // another block's.
  void Redeem(uint64_t ticket, const Block& block);
  // Makes the session's tickets expire `ttl` after its process has ended.
  void EndSession(uint64_t session);

  // The processes that have sent a ticket for the block, in order.
  std::vector<int> PidsSending(const Block& block);
  // What each process's tickets keep, the largest first.
  std::vector<Holding> BySender();

 private:
  struct Ticket {
    std::shared_ptr<Block> block;
    uint64_t opens_left;
  };
  struct Sender {
    ProcessId process;
    absl::flat_hash_map<uint64_t, Ticket> tickets = {};
  };

  void Expire(uint64_t session);

  const absl::Duration ttl_;
  const int64_t most_;
  Counter& counter_;
  Timer& timer_;
  Mutex mutex_;
  absl::flat_hash_map<uint64_t, Sender> senders_ ABSL_GUARDED_BY(mutex_);       // by session
  absl::flat_hash_map<uint64_t, uint64_t> session_of_ ABSL_GUARDED_BY(mutex_);  // by ticket
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_NAMES_TICKETS_H_
