#ifndef BUFSRV_SERVER_STORE_TICKETS_H_
#define BUFSRV_SERVER_STORE_TICKETS_H_

#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/util/mutex.h"
#include "common/util/process_id.h"
#include "server/memory/allocator.h"
#include "server/store/holds.h"

namespace bufsrv::server {

// Keeps a buffer while a reference to it travels from one process to another. A ticket lasts until
// it is redeemed, or for `ttl` after its sender's process has ended. Thread-safe.
class Tickets {
 public:
  Tickets(absl::Duration ttl, int64_t most, Counter& counter);
  ~Tickets();

  // How many tickets are neither used up nor expired.
  int64_t size();
  // Returns a ticket for the block, sent by the session of the process `pid`. EndSession() must
  // follow some time. InvalidArgument at the limit on tickets.
  absl::StatusOr<uint64_t> Issue(std::shared_ptr<Block> block, uint64_t session, int pid);
  // Uses the ticket up. Does nothing if the ticket is used up, has expired, or is another block's.
  void Redeem(uint64_t ticket, const Block& block);
  // From here on, the session's tickets last only as long as its process, and `ttl`.
  void EndSession(uint64_t session);

  // The processes that have sent a ticket for the block, in order.
  std::vector<int> PidsSending(const Block& block);
  // What each process's tickets keep, the largest first.
  std::vector<Holding> BySender();

 private:
  struct Sender {
    ProcessId process;
    absl::flat_hash_map<uint64_t, std::shared_ptr<Block>> blocks = {};  // by ticket
  };

  // The thread, which watches the processes of ended sessions, and drops tickets as they expire.
  void Expire();

  const absl::Duration ttl_;
  const int64_t most_;
  Counter& counter_;
  Mutex mutex_;
  CondVar wake_;
  absl::flat_hash_map<uint64_t, Sender> senders_ ABSL_GUARDED_BY(mutex_);       // by session
  absl::flat_hash_map<uint64_t, uint64_t> session_of_ ABSL_GUARDED_BY(mutex_);  // by ticket
  // Ended sessions: those whose process may still run, and the rest with their tickets' expiry.
  absl::flat_hash_set<uint64_t> watched_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::pair<absl::Time, uint64_t>> expiring_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread expirer_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_TICKETS_H_
