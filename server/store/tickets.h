#ifndef BUFSRV_SERVER_STORE_TICKETS_H_
#define BUFSRV_SERVER_STORE_TICKETS_H_

#include <memory>
#include <thread>

#include "absl/container/btree_map.h"
#include "common/util/mutex.h"
#include "server/memory/allocator.h"

namespace bufsrv::server {

// Keeps a buffer while a reference to it travels from one process to another. Thread-safe.
class Tickets {
 public:
  Tickets(absl::Duration ttl, int64_t most, Counter& counter);
  ~Tickets();

  // How many tickets are neither used up nor expired.
  int64_t size();
  // Returns a ticket, which keeps the block until Redeem() or the end of its time. InvalidArgument
  // at the limit on tickets.
  absl::StatusOr<uint64_t> Issue(std::shared_ptr<Block> block);
  // Uses the ticket up. Does nothing if the ticket is used up, has expired, or is another block's.
  void Redeem(uint64_t ticket, const Block& block);

 private:
  struct Ticket {
    std::shared_ptr<Block> block;
    absl::Time expiry;
  };

  // The thread, which drops tickets as they expire.
  void Expire();

  const absl::Duration ttl_;
  const int64_t most_;
  Counter& counter_;
  Mutex mutex_;
  CondVar wake_;
  absl::btree_map<uint64_t, Ticket> tickets_ ABSL_GUARDED_BY(mutex_);  // the oldest first
  bool has_alarm_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread expirer_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_TICKETS_H_
