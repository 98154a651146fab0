// The clients, and the buffers that each holds.
#ifndef BUFSRV_SERVER_STORE_HOLDS_H_
#define BUFSRV_SERVER_STORE_HOLDS_H_

#include <memory>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "common/util/fd.h"
#include "common/util/mutex.h"
#include "server/memory/allocator.h"

namespace bufsrv::server {

struct RequestId {
  uint64_t session;
  uint64_t number;
};

// What one process holds on one device.
struct Holding {
  int pid;
  Device device;
  int64_t buffers = 0;
  int64_t bytes = 0;
};

// Thread-safe.
class Holds {
 public:
  Holds(Allocator& allocator, Counter& counter, int64_t max_sessions)
      : allocator_(allocator), counter_(counter), max_sessions_(max_sessions) {}

  absl::StatusOr<uint64_t> OpenSession(int pid);
  // Releases what the session still holds, and marks that memory for retirement. Returns how many
  // holds there were.
  size_t EndSession(uint64_t session);
  // Unavailable if the session has ended.
  absl::Status CheckSession(uint64_t session);

  // The session's pid, unless it has ended or has used or released this hold id.
  absl::StatusOr<int> PidOfUnused(const RequestId& request);

  absl::Status Grant(const RequestId& request, const std::shared_ptr<Block>& block);
  // Makes the hold id stand for a claim on the name. False while another does.
  absl::StatusOr<bool> Claim(const RequestId& request, const std::string& name);
  // May come before the grant, from a client that gave up on its request. That grant then fails.
  void Release(const RequestId& request);

  // A copy of the descriptor of the held buffer's allocation. Invalid if there is none.
  Fd DescriptorOf(const RequestId& request);

  void ForEach(absl::FunctionRef<void(uint64_t session, int pid, const Block&)> visit);
  // For each block that is held, its holders' pids in order.
  absl::flat_hash_map<uint64_t, absl::btree_set<int>> PidsByBlock();
  // The largest first.
  std::vector<Holding> ByProcess();
  int64_t session_count();
  // Changes whenever a session opens.
  uint64_t newest_session();

 private:
  struct Session {
    int pid = 0;
    absl::flat_hash_map<uint64_t, std::shared_ptr<Block>> holds;
    absl::flat_hash_map<uint64_t, std::string> claims;
    absl::btree_set<uint64_t> abandoned;
  };

  absl::StatusOr<Session*> FindUnused(const RequestId& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Allocator& allocator_;
  Counter& counter_;
  const int64_t max_sessions_;
  Mutex mutex_;
  absl::flat_hash_map<uint64_t, Session> sessions_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<std::string> claimed_ ABSL_GUARDED_BY(mutex_);
  uint64_t newest_session_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_HOLDS_H_
