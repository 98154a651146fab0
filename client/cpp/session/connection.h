// The client's end of the session socket: its mappings, its releases, and the thread that tends
// them.
#ifndef BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_
#define BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/runtime/fence.h"
#include "common/memory/memory.h"
#include "common/util/mutex.h"
#include "common/wire/session_socket.h"

namespace bufsrv::internal {

absl::Status DaemonGone();
// For a reply that should have come with a descriptor.
absl::Status NoDescriptor();

// Thread-safe. Its thread owns a share of it, so nobody ever waits for that thread.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const Address& address,
                                                          const Interruption& interruption);

  explicit Connection(Fd socket);
  ~Connection();

  uint64_t session_id() const { return welcome_.session_id(); }
  uint64_t daemon_id() const { return welcome_.daemon_id(); }
  bool alive() const { return alive_; }
  // The same, at the cost of a system call, and without waiting for our thread to notice.
  bool IsAliveNow() const;

  // Maps the allocation that a held buffer lies in, or finds it mapped.
  absl::StatusOr<std::shared_ptr<Region>> Map(const v1::Allocation& allocation, Device device,
                                              uint64_t hold, const Interruption& interruption);

  struct Reply {
    v1::SessionMessage::Reply message;
    Fd descriptor;
  };
  // Sends a message about a hold, and waits for its reply.
  absl::StatusOr<Reply> Exchange(uint64_t hold, const v1::SessionMessage& message,
                                 const Interruption& interruption,
                                 absl::Time deadline = absl::InfiniteFuture());
  // Never blocks.
  void Send(const v1::SessionMessage& message, Fd descriptor = Fd());

  // Both tell the daemon, now or once the GPU work that is queued has ended. Neither blocks.
  void Release(uint64_t hold);
  void ReleaseAfterWork(uint64_t hold, std::shared_ptr<Region> region, Device device,
                        Stream stream);

  // Sends every release that is due, so that the next request sees it.
  absl::Status CatchUp(const Interruption& interruption);
  // Returns whether any still wait for the GPU.
  bool SendDueReleases();

  // There are no holds left. The session ends when its releases are sent and its memory unmapped.
  void Close();

 private:
  struct Mapping {
    std::shared_ptr<Region> region;
    Device device;
  };
  struct Pending {
    uint64_t hold;
    std::shared_ptr<Region> region;  // outlives the work even if the daemon does not
    Fence fence;
  };

  absl::Status AwaitWelcome(const Interruption& interruption);
  void ReadMessages();
  void Wake() const;

  // The thread. Run() returns when there is nothing left to do.
  void Run();
  // Returns whether any still wait for an idle moment.
  bool UnmapGivenUp(bool busy);

  SessionSocket socket_;
  const Fd wake_;
  v1::SessionMessage::Welcome welcome_;
  std::atomic<bool> alive_ = true;
  std::atomic<bool> closing_ = false;

  Mutex mutex_;
  CondVar reply_came_;
  absl::flat_hash_map<uint64_t, Mapping> mappings_ ABSL_GUARDED_BY(mutex_);  // by allocation
  absl::flat_hash_map<uint64_t, std::optional<Reply>> replies_ ABSL_GUARDED_BY(mutex_);  // by hold
  std::vector<Pending> fenced_ ABSL_GUARDED_BY(mutex_);
  std::vector<Pending> unfenced_ ABSL_GUARDED_BY(mutex_);  // as during a graph capture

  absl::flat_hash_map<uint64_t, bool> given_up_ ABSL_GUARDED_BY(mutex_);  // allocation to urgency
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_
