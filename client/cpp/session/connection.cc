#include "client/cpp/session/connection.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <array>

#include "absl/time/clock.h"
#include "common/util/mutex.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::internal {
namespace {

void AwaitReady(int fd, int16_t events) {
  pollfd ready = {fd, events, 0};
  poll(&ready, 1, static_cast<int>(absl::ToInt64Milliseconds(Interruption::kWaitSlice)));
}

// Sessions with one daemon share each mapping, so that the same memory has the same address.
class SharedMappings {
 public:
  using Key = std::pair<uint64_t, uint64_t>;  // daemon, allocation

  static SharedMappings& Get() {
    static auto* const instance = new SharedMappings;
    return *instance;
  }

  // Returns the mapping that there is, else `fresh`, which may be null.
  std::shared_ptr<Region> FindOrAdd(Key key, const std::shared_ptr<Region>& fresh) {
    MutexLock lock(&mutex_);
    if (regions_.size() >= prune_at_) {
      absl::erase_if(regions_, [](const auto& entry) { return entry.second.expired(); });
      prune_at_ = 2 * regions_.size() + 64;
    }
    std::weak_ptr<Region>& known = regions_[key];
    if (std::shared_ptr<Region> region = known.lock()) return region;
    known = fresh;
    return fresh;
  }

 private:
  Mutex mutex_;
  absl::flat_hash_map<Key, std::weak_ptr<Region>> regions_ ABSL_GUARDED_BY(mutex_);
  size_t prune_at_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

absl::Status DaemonGone() { return Unavailable("the daemon has stopped"); }

absl::Status NoDescriptor() {
  return absl::ResourceExhaustedError(
      "this process or the daemon has run out of file descriptors; raise `ulimit -n`");
}

Connection::Connection(Fd socket)
    : socket_(std::move(socket)), wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

Connection::~Connection() {
  shutdown(socket_.fd(), SHUT_RDWR);
  ForgetUninherited(socket_.fd());
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const Address& address,
                                                             const Interruption& interruption) {
  ASSIGN_OR_RETURN(Fd socket, OpenUninherited([&] { return SessionSocket::Connect(address); }));
  auto connection = std::make_shared<Connection>(std::move(socket));
  if (!connection->wake_.valid()) return SystemError(errno, "eventfd");
  RETURN_IF_ERROR(connection->AwaitWelcome(interruption));

  RETURN_IF_ERROR(StartThread([connection] { connection->Run(); }));
  return connection;
}

absl::Status Connection::AwaitWelcome(const Interruption& interruption) {
  v1::SessionMessage message;
  while (!message.has_welcome()) {
    if (message.at_limit()) return Invalid(message.refused());
    if (message.has_refused()) return absl::PermissionDeniedError(message.refused());
    Fd ignored;
    const absl::StatusOr<bool> received = socket_.Receive(message, ignored);
    if (!received.ok()) {
      return Unavailable("the daemon is stopping, or has run out of file descriptors");
    }
    if (*received) continue;
    AwaitReady(socket_.fd(), POLLIN);
    RETURN_IF_ERROR(interruption.Check());
  }
  welcome_ = message.welcome();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Region>> Connection::Map(const v1::Allocation& allocation,
                                                        Device device, uint64_t hold,
                                                        const Interruption& interruption) {
  {
    MutexLock lock(&mutex_);
    if (const auto found = mappings_.find(allocation.id()); found != mappings_.end()) {
      return found->second.region;
    }
  }
  const SharedMappings::Key key = {daemon_id(), allocation.id()};
  std::shared_ptr<Region> region = SharedMappings::Get().FindOrAdd(key, nullptr);
  if (region == nullptr) {
    std::shared_ptr<Region> fresh;
    if (!allocation.ipc_handle().empty()) {
      ASSIGN_OR_RETURN(fresh, MapIpcMemory(device.index(), allocation.ipc_handle()));
    } else {
      v1::SessionMessage message;
      message.set_map(hold);
      ASSIGN_OR_RETURN(Reply reply, Exchange(hold, message, interruption));
      if (!reply.descriptor.valid()) return NoDescriptor();
      const auto size = static_cast<int64_t>(allocation.size());
      ASSIGN_OR_RETURN(fresh, device.is_gpu()
                                  ? MapVmmMemory(device.index(), std::move(reply.descriptor), size)
                                  : MapHostMemory(reply.descriptor, size));
    }
    if (device.is_gpu()) GuardExit();
    region = SharedMappings::Get().FindOrAdd(key, fresh);
  }
  MutexLock lock(&mutex_);
  mappings_.emplace(allocation.id(), Mapping{region, device});
  return region;
}

absl::StatusOr<Connection::Reply> Connection::Exchange(uint64_t hold,
                                                       const v1::SessionMessage& message,
                                                       const Interruption& interruption,
                                                       absl::Time deadline) {
  mutex_.Lock();
  replies_[hold];
  mutex_.Unlock();
  Send(message);
  // The reply is usually sooner than a sleeping thread wakes, so for a moment we look for it
  // ourselves. Later we still look now and then, since our thread may be held up in an unmap.
  const absl::Time spin_until = absl::Now() + absl::Microseconds(100);
  for (absl::Status status;;) {
    ReadMessages();
    const bool spinning = absl::Now() < spin_until;
    {
      MutexLock lock(&mutex_);
      if (!spinning && status.ok() && alive_ && !replies_[hold]) {
        reply_came_.WaitWithDeadline(&mutex_,
                                     std::min(deadline, absl::Now() + Interruption::kWaitSlice));
      }
      if (!status.ok() || !alive_ || replies_[hold]) {
        std::optional<Reply> reply = std::move(replies_.extract(hold).mapped());
        RETURN_IF_ERROR(status);
        if (!reply) return DaemonGone();
        return *std::move(reply);
      }
    }
    if (spinning) {
      sched_yield();
    } else {
      status = interruption.Check();
      if (absl::Now() >= deadline) status.Update(absl::DeadlineExceededError("no reply came"));
    }
  }
}

void Connection::Send(const v1::SessionMessage& message, Fd descriptor) {
  if (!socket_.Send(message, std::move(descriptor))) Wake();
}

bool Connection::IsAliveNow() const {
  pollfd closed = {socket_.fd(), POLLRDHUP, 0};
  return alive_ && poll(&closed, 1, 0) <= 0;
}

void Connection::Wake() const { eventfd_write(wake_.get(), 1); }

void Connection::Release(uint64_t hold) {
  v1::SessionMessage message;
  message.set_release(hold);
  Send(message);
}

void Connection::ReleaseAfterWork(uint64_t hold, std::shared_ptr<Region> region, Device device,
                                  Stream stream) {
  absl::StatusOr<Fence> fence = Fence::Mark(device, stream);
  // If the context has failed, no work of ours is running. After any other failure we try again.
  const bool must_wait = fence.ok() ? fence->pending() : !absl::IsUnavailable(fence.status());
  if (!must_wait) {
    region.reset();
    return Release(hold);
  }
  MutexLock lock(&mutex_);
  if (!fence.ok()) return unfenced_.push_back({hold, std::move(region), {}});
  if (fenced_.empty()) Wake();
  fenced_.push_back({hold, std::move(region), *std::move(fence)});
}

absl::Status Connection::CatchUp(const Interruption& interruption) {
  std::vector<Pending> unfenced;
  {
    MutexLock lock(&mutex_);
    unfenced.swap(unfenced_);
  }
  for (Pending& pending : unfenced) {
    ReleaseAfterWork(pending.hold, std::move(pending.region), Device::Cpu(), {});
  }
  SendDueReleases();
  while (!socket_.Flush()) {
    AwaitReady(socket_.fd(), POLLOUT);
    RETURN_IF_ERROR(interruption.Check());
  }
  return alive_ ? absl::OkStatus() : DaemonGone();
}

bool Connection::SendDueReleases() {
  std::vector<std::shared_ptr<Region>> last_shares;  // unmapped, if need be, outside the lock
  MutexLock lock(&mutex_);
  // Marks mostly end in order, so a long backlog is not walked far.
  int unfinished = 0;
  std::erase_if(fenced_, [&](Pending& pending) {
    if (unfinished > 16 || !pending.fence.HasEnded().value_or(true)) return ++unfinished, false;
    if (!alive_) last_shares.push_back(pending.region);
    pending.region.reset();
    Release(pending.hold);
    return true;
  });
  return !fenced_.empty();
}

void Connection::Close() {
  closing_ = true;
  Wake();
  // If nothing waits for a GPU, the daemon can know at once.
  MutexLock lock(&mutex_);
  const bool on_gpu = std::any_of(mappings_.begin(), mappings_.end(),
                                  [](const auto& entry) { return entry.second.device.is_gpu(); });
  if (!on_gpu && fenced_.empty() && socket_.Flush()) shutdown(socket_.fd(), SHUT_RDWR);
}

void Connection::Run() {
  // While something waits for the GPU, we look at intervals that grow with the wait.
  constexpr absl::Duration kShortestNap = absl::Microseconds(50);
  constexpr absl::Duration kLongestNap = absl::Milliseconds(5);
  absl::Duration nap = kShortestNap;
  for (bool closed = false; !closed;) {
    const bool closing = closing_;
    if (alive_) ReadMessages();
    bool waiting = false;
    bool exiting = true;
    UnlessExiting([&] {
      exiting = false;
      waiting = SendDueReleases();
      waiting |= UnmapGivenUp(waiting);
    });
    // What is left must not be destroyed while CUDA goes down.
    while (exiting) pause();
    const bool flushed = socket_.Flush();
    closed = closing && !waiting && flushed;

    const auto events = static_cast<int16_t>(POLLIN | (flushed ? 0 : POLLOUT));
    std::array<pollfd, 2> fds = {
        {{wake_.get(), POLLIN, 0}, {alive_ ? socket_.fd() : -1, events, 0}}};
    const timespec limit = absl::ToTimespec(nap);
    if (!closed) ppoll(fds.data(), fds.size(), waiting ? &limit : nullptr, nullptr);
    eventfd_t wakes = 0;
    nap = eventfd_read(wake_.get(), &wakes) == 0 ? kShortestNap : std::min(nap * 1.25, kLongestNap);
  }
}

void Connection::ReadMessages() {
  for (v1::SessionMessage message;;) {
    Fd descriptor;
    const absl::StatusOr<bool> received = socket_.Receive(message, descriptor);
    if (received.ok() && !*received) return;
    MutexLock lock(&mutex_);
    reply_came_.SignalAll();
    if (!received.ok()) {
      alive_ = false;
      return Wake();
    }
    if (message.has_unmap()) {
      given_up_[message.unmap().allocation_id()] |= message.unmap().urgent();
      Wake();
    } else if (const auto asked = replies_.find(message.reply().hold_id());
               asked != replies_.end()) {
      asked->second = {std::move(*message.mutable_reply()), std::move(descriptor)};
    }
  }
}

bool Connection::UnmapGivenUp(bool busy) {
  mutex_.Lock();
  if (closing_ || !alive_) {
    // Nobody will ask for these again. Each view keeps its own share.
    for (const auto& [allocation, mapping] : mappings_) given_up_.emplace(allocation, false);
  }
  const absl::flat_hash_map<uint64_t, bool> given_up = given_up_;
  for (const auto& [allocation, urgent] : given_up) {
    auto mapping = mappings_.extract(allocation);
    mutex_.Unlock();
    // Unmapping waits for this process's running kernels, and meanwhile blocks its launches.
    const bool later = !mapping.empty() && mapping.mapped().device.is_gpu() && !urgent &&
                       (busy || !LooksIdle(mapping.mapped().device.index()));
    if (!later) {
      mapping = {};
      v1::SessionMessage message;
      message.set_unmapped(allocation);
      Send(message);
    }
    mutex_.Lock();
    mappings_.insert(std::move(mapping));
    if (!later) given_up_.erase(allocation);
  }
  const bool waiting = !given_up_.empty();
  mutex_.Unlock();
  return waiting;
}

}  // namespace bufsrv::internal
