// Every served name, and the stubs and replicas that sessions have on them.
#ifndef BUFSRV_SERVER_CHANNEL_SERVICES_H_
#define BUFSRV_SERVER_CHANNEL_SERVICES_H_

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "bufsrv/v1/session.pb.h"
#include "common/memory/memory.h"
#include "common/ring/service.h"
#include "common/util/mutex.h"
#include "server/names/holds.h"

namespace bufsrv::server {

// Gives each name a shared page (common/ring/service.h), and repairs it when a member goes. Calls
// pass without the daemon. A member is known by the RequestId that joined, and a service lasts
// while it has a member. Its name is apart from those of buffers and channels. Thread-safe.
class Services {
 public:
  explicit Services(Holds& holds) : holds_(holds) {}

  // Adds a stub or a replica. InvalidArgument for a bad name, and at the limit on either.
  absl::StatusOr<v1::JoinResponse> Join(const RequestId& id, const std::string& name,
                                        bool is_replica);
  // A copy of the memfd of the member's page. Invalid if `id` is no member's.
  Fd DescriptorOf(const RequestId& id);

  // Remove one member, or all of a session's. A stub's calls are withdrawn, and those that a
  // replica has in hand are lost. Call each after the method of Holds that has the same name.
  void Release(const RequestId& id) { Remove(id, id); }
  void EndSession(uint64_t session) { Remove({session, 0}, {session, UINT64_MAX}); }
  // Adds the ids of the calls' buffers that no GPU work of the session's members can write to.
  void AddUntouchedBy(uint64_t session, absl::flat_hash_set<uint64_t>& untouched);

  std::vector<v1::Service> List(const std::string& prefix);

 private:
  struct Service {
    ring::ServicePage& page() const {
      return *reinterpret_cast<ring::ServicePage*>(region->data());
    }
    int64_t CountStubs() const { return std::count(is_open.begin(), is_open.end(), true); }
    // Visits the slots in use of every stub, open or not.
    template <typename Visit>
    void ForEachCall(const Visit& visit) const;
    absl::StatusOr<int> AddStub();
    absl::StatusOr<int> AddReplica(int pid);
    void RemoveStub(int index);
    void RemoveReplica(int index);

    std::unique_ptr<Region> region;
    std::vector<bool> is_open;    // by stub, up to the last that was ever used
    std::map<int, int> replicas;  // the pids, by index
  };
  using Named = std::map<std::string, Service>;
  struct Member {
    Named::iterator service;
    bool is_replica;
    int index;
  };

  void Remove(RequestId first, RequestId last);

  Holds& holds_;
  Mutex mutex_;
  Named named_ ABSL_GUARDED_BY(mutex_);
  std::map<RequestId, Member> members_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CHANNEL_SERVICES_H_
