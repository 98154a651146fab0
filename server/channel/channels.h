// Every channel, and the endpoints that sessions have on them.
#ifndef BUFSRV_SERVER_CHANNEL_CHANNELS_H_
#define BUFSRV_SERVER_CHANNEL_CHANNELS_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>

#include "common/util/mutex.h"
#include "server/channel/channel.h"
#include "server/store/catalog.h"
#include "server/store/holds.h"

namespace bufsrv::server {

struct WriterRequest {
  RequestId id;
  std::string name;
  int64_t slot_bytes;
  int64_t slots;
  Mode mode;
  Device device;
  bool reset;
};

// What a new endpoint is told.
struct EndpointFacts {
  Mode mode;
  Device device;
  uint32_t page;
  uint32_t board;
  std::variant<int, RingFacts> role;  // a reader's seat, or a writer's ring
};

// An endpoint goes by its RequestId. Thread-safe.
class Channels {
 public:
  using Allocate = std::function<absl::StatusOr<View>(Device, const Layout&, uint64_t maker)>;
  // Runs under our lock, so it must not block or call back.
  using Answer = std::function<void(const absl::StatusOr<EndpointFacts>&)>;

  Channels(Catalog& catalog, Holds& holds, Allocate allocate)
      : catalog_(catalog), holds_(holds), allocate_(std::move(allocate)) {}

  void SetBoard(uint64_t session, Fd descriptor);
  Fd DescriptorOf(uint32_t page);

  absl::StatusOr<EndpointFacts> OpenWriter(const WriterRequest& request);
  absl::Status ReplaceSlot(const RequestId& writer, int index);

  // With `wait`, an absent channel's answer comes when it is made, and before its first frame.
  void OpenReader(const RequestId& id, const std::string& name, bool wait, Answer answer);
  absl::StatusOr<Survey> SurveyFor(const RequestId& reader);
  void NoteProgress(const RequestId& reader, uint64_t passed_writer);

  // Each of these ignores a id that is no endpoint. Call the last two after those of Holds.
  void Detach(const RequestId& id, EndReason reason);
  // An endpoint that had not detached is lost.
  void Release(const RequestId& id);
  void EndSession(uint64_t session);

  // False if there is no such channel.
  bool Delete(const std::string& name);
  std::vector<ChannelFacts> List(const std::string& prefix);

 private:
  struct Endpoint {
    std::shared_ptr<Channel> channel;
    uint64_t writer = 0;  // 0 for a reader
    int seat = 0;
  };
  struct Waiter {
    std::string name;
    Answer answer;
  };

  absl::StatusOr<std::shared_ptr<Block>> AllocateSlot(const RequestId& writer, Device device,
                                                      int64_t slot_bytes)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the pid of a id that may become an endpoint.
  absl::StatusOr<int> Admit(const RequestId& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckWriter(const WriterRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::shared_ptr<Channel>> FindOrMake(const WriterRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<EndpointFacts> AttachReader(const RequestId& id, std::shared_ptr<Channel> channel)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Endpoint> Find(const RequestId& id, bool writer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Removes the endpoints and the waiters with keys in this closed range.
  void Remove(RequestId first, RequestId last) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Gives up the channel's name, if it is over.
  void Collect(const Channel& channel) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Catalog& catalog_;
  Holds& holds_;
  const Allocate allocate_;

  Mutex mutex_;
  Pages pages_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_drop_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::flat_hash_map<uint64_t, PagePtr> boards_ ABSL_GUARDED_BY(mutex_);  // by session
  std::map<std::string, std::shared_ptr<Channel>> named_ ABSL_GUARDED_BY(mutex_);
  std::map<RequestId, Endpoint> endpoints_ ABSL_GUARDED_BY(mutex_);
  std::map<RequestId, Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CHANNEL_CHANNELS_H_
