#include "server/rpc/allocate_calls.h"

#include <pthread.h>

#include <atomic>

#include "absl/time/clock.h"
#include "common/util/clock.h"
#include "server/rpc/messages.h"
#include "server/rpc/requests.h"

namespace bufsrv::server {

// A tag of the completion queue. It keeps its call alive until it comes.
struct AllocateCalls::Event {
  std::shared_ptr<Call> call;
};

struct AllocateCalls::Call {
  explicit Call(AllocateCalls& owner) : owner(owner) {
    MutexLock lock(&owner.mutex_);
    ++owner.calls_;
  }
  ~Call() {
    MutexLock lock(&owner.mutex_);
    if (--owner.calls_ == 0) owner.changed_.SignalAll();
  }

  AllocateCalls& owner;
  grpc::ServerContext context;
  v1::AllocateRequest request;
  grpc::ServerAsyncResponseWriter<v1::Buffer> reply{&context};
  Event started;
  Event sent;
  Event done;  // comes only if the call starts
  absl::Time first_asked;
  std::atomic<bool> is_done = false;
};

AllocateCalls::AllocateCalls(GrpcHandlers& service,
                             std::unique_ptr<grpc::ServerCompletionQueue> queue, Store& store)
    : service_(service),
      queue_(std::move(queue)),
      store_(store),
      retrier_([this] { RetryWaiting(); }) {
  Listen();
  MutexLock lock(&mutex_);
  StartHandler();
  StartHandler();
}

AllocateCalls::~AllocateCalls() {
  {
    MutexLock lock(&mutex_);
    while (calls_ > 0) changed_.Wait(&mutex_);
    stopping_ = true;
    waiter_came_.Signal();
    queue_->Shutdown();
    while (handlers_ > 0) changed_.Wait(&mutex_);
  }
  retrier_.join();
}

void AllocateCalls::Listen() {
  const auto call = std::make_shared<Call>(*this);
  call->started.call = call->done.call = call;
  call->context.AsyncNotifyWhenDone(&call->done);
  service_.RequestAllocate(&call->context, &call->request, &call->reply, queue_.get(), queue_.get(),
                           &call->started);
}

void AllocateCalls::StartHandler() {
  const auto run = [](void* self) -> void* {
    static_cast<AllocateCalls*>(self)->HandleEvents();
    return nullptr;
  };
  // If there can be no more threads, calls queue for those that there are.
  pthread_t thread = {};
  if (pthread_create(&thread, nullptr, run, this) != 0) return;
  pthread_detach(thread);
  ++handlers_;
}

void AllocateCalls::HandleEvents() {
  constexpr int kMostIdle = 4;
  constexpr int kMostHandlers = 16;
  void* tag = nullptr;
  for (bool ok = false; queue_->Next(&tag, &ok);) {
    const std::shared_ptr<Call> call = std::move(static_cast<Event*>(tag)->call);
    if (tag == &call->done) call->is_done = true;
    if (tag != &call->started) continue;
    if (!ok) {
      call->done.call.reset();
      continue;
    }
    Listen();
    mutex_.Lock();
    if (++busy_handlers_ == handlers_ && handlers_ < kMostHandlers) StartHandler();
    mutex_.Unlock();
    service_.CatchUp();
    call->first_asked = MonotonicNow();
    const bool answered = Try(call);
    MutexLock lock(&mutex_);
    if (!answered) {
      new_waiters_.push_back(call);
      waiter_came_.Signal();
    }
    --busy_handlers_;
    if (handlers_ - busy_handlers_ > kMostIdle) {
      --handlers_;
      return;
    }
  }
  MutexLock lock(&mutex_);
  --handlers_;
  changed_.SignalAll();
}

bool AllocateCalls::Try(const std::shared_ptr<Call>& call) {
  v1::Buffer buffer;
  const absl::Status status =
      call->is_done ? absl::CancelledError("the caller has given up")
                    : HandleAllocate(store_, ReadRequestId(call->request.holder()), call->request,
                                     {.first_asked = call->first_asked}, buffer);
  if (status == WouldWait()) return false;
  call->sent.call = call;
  call->reply.Finish(buffer, service_.Conclude(status), &call->sent);
  return true;
}

void AllocateCalls::RetryWaiting() {
  // Nothing tells us when another program frees memory, so it looks this often anyway.
  constexpr absl::Duration kLongestPause = absl::Milliseconds(20);
  std::vector<std::shared_ptr<Call>> waiting;
  for (uint64_t seen = 0;;) {
    {
      MutexLock lock(&mutex_);
      while (waiting.empty() && new_waiters_.empty() && !stopping_) waiter_came_.Wait(&mutex_);
      if (stopping_) return;
      std::ranges::move(new_waiters_, std::back_inserter(waiting));
      new_waiters_.clear();
    }
    seen = store_.AwaitRoom(seen, kLongestPause);
    const absl::Time start = MonotonicNow();
    std::erase_if(waiting, [this](const std::shared_ptr<Call>& call) { return Try(call); });
    // Busy clients free memory all the time. The rounds must leave the allocator to them.
    if (!waiting.empty()) {
      absl::SleepFor(
          std::clamp(10 * (MonotonicNow() - start), absl::Milliseconds(1), kLongestPause));
    }
  }
}

}  // namespace bufsrv::server
