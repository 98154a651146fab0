#include "server/rpc/get_calls.h"

#include <grpcpp/alarm.h>

#include "absl/time/clock.h"
#include "common/util/status.h"
#include "common/wire/messages.h"
#include "common/wire/rpc.h"
#include "server/rpc/messages.h"

namespace bufsrv::server {

// One Get or Hold, from before it comes until it is over. It deletes itself after its last event.
class GetCalls::Call {
 public:
  // A tag of the completion queue.
  struct Event {
    Call* call;
    void (Call::*handle)(bool ok);
  };

  static void Await(GetCalls& owner, bool is_hold) { (new Call(owner, is_hold))->Listen(); }

  static void Dispatch(const Event& event, bool ok) {
    Call* const call = event.call;
    (call->*event.handle)(ok);
    if (--call->pending_ == 0) {
      --call->owner_.calls_;
      delete call;
    }
  }

 private:
  Call(GetCalls& owner, bool is_hold) : owner_(owner), store_(owner.store_), is_hold_(is_hold) {}

  void* Expect(Event& event) {
    ++pending_;
    return &event;
  }

  void Listen() {
    ++owner_.calls_;
    context_.AsyncNotifyWhenDone(&done_);  // comes only if the call starts
    grpc::ServerCompletionQueue* queue = owner_.queue_.get();
    if (is_hold_) {
      owner_.service_.RequestHold(&context_, &request_, &stream_, queue, queue, Expect(started_));
    } else {
      owner_.service_.RequestGet(&context_, &request_, &reply_, queue, queue, Expect(started_));
    }
  }

  void OnStarted(bool ok) {
    if (!ok) return;
    Expect(done_);
    if (const absl::Status status = Look(); !status.ok()) Fail(status);
    Await(owner_, is_hold_);
  }

  absl::Status Look() {
    if (is_hold_ && request_.has_holder()) return Invalid("Hold takes no holder");
    ASSIGN_OR_RETURN(timeout_, TimeoutFromWire(request_.timeout_seconds()));
    deadline_ = MonotonicNow() + timeout_;
    wanted_ = ReadWanted(request_, ReadRequestId(request_.holder()));
    if (is_hold_) wanted_.holder = request_.pid();
    const absl::StatusOr<EntryPtr> entry = store_.Find(wanted_);
    if (entry.ok()) return Take(*entry);
    const bool is_too_old = absl::IsDeadlineExceeded(entry.status());
    const bool may_come = absl::IsNotFound(entry.status()) && !request_.must_exist();
    if (!is_too_old && !may_come) return entry.status();
    if (timeout_ == absl::ZeroDuration()) return is_too_old ? TimedOut() : entry.status();

    SetAlarm(deadline_, woken_);
    watch_ = store_.Watch(wanted_, [this](EntryPtr found) {
      found_ = std::move(found);
      Wake();
    });
    return absl::OkStatus();
  }

  // Answers with the entry, or waits for its buffer to be on the GPU.
  absl::Status Take(const EntryPtr& entry) {
    const absl::StatusOr<Granted> granted = store_.Grant(wanted_, entry);
    if (granted.status() != WouldWait()) return Answer(granted);
    owner_.service_.CatchUp();  // A release may be what makes the room.
    device_ = entry->view.block->device;
    SetAlarm(absl::InfiniteFuture(), served_);
    place_ = store_.JoinLine(entry, deadline_, [this](absl::StatusOr<EntryPtr> result) {
      found_ = std::move(result);
      Wake();
    });
    return absl::OkStatus();
  }

  // Whatever ends a wait cancels the alarm, so that the rest happens on our thread.
  void SetAlarm(absl::Time deadline, Event& event) {
    constexpr absl::Duration kLongest = absl::Hours(24 * 365 * 50);
    alarm_.emplace().Set(owner_.queue_.get(),
                         DeadlineIn(std::min(deadline - MonotonicNow(), kLongest)), Expect(event));
  }

  void Wake() {
    if (alarm_) alarm_->Cancel();
  }

  void OnWoken(bool /*ok*/) {
    store_.Unwatch(watch_);
    const EntryPtr found = std::exchange(found_, nullptr).value_or(nullptr);
    if (ended_) return;
    if (const absl::Status status = found ? Take(found) : TimedOut(); !status.ok()) Fail(status);
  }

  void OnServed(bool /*ok*/) {
    store_.LeaveLine(place_);
    const absl::StatusOr<EntryPtr> found = std::exchange(found_, nullptr);
    if (ended_) return;
    const absl::Status status = found.ok() ? Take(*found) : NotBroughtBack(found.status());
    if (!status.ok()) Fail(status);
  }

  absl::Status NotBroughtBack(const absl::Status& cause) const {
    if (absl::IsNotFound(cause)) return cause;
    const bool waited = absl::IsResourceExhausted(cause) && timeout_ > absl::ZeroDuration();
    return store_.ExplainFailure(
        device_, {waited ? absl::StatusCode::kDeadlineExceeded : cause.code(),
                  absl::StrCat(Quote(request_.name()), " is evicted, and could not come back",
                               waited ? " " + Within(timeout_) : "", ": ", cause.message())});
  }

  absl::Status TimedOut() const {
    const std::string version = request_.newer_than() > 0
                                    ? absl::StrCat(" with a version above ", request_.newer_than())
                                    : "";
    return absl::DeadlineExceededError(absl::StrCat("nothing named ", Quote(request_.name()),
                                                    version, " was published ", Within(timeout_),
                                                    "; wait longer, or check the publisher"));
  }

  absl::Status Answer(const absl::StatusOr<Granted>& granted) {
    RETURN_IF_ERROR(granted.status());
    v1::Buffer buffer;
    Describe(*granted->entry, buffer);
    if (is_hold_) {
      own_session_ = granted->session;
      stream_.Write(buffer, Expect(sent_));
    } else {
      reply_.Finish(buffer, grpc::Status::OK, Expect(sent_));
    }
    return absl::OkStatus();
  }

  void Fail(const absl::Status& status) {
    if (is_hold_) {
      stream_.Finish(ToGrpc(status), Expect(sent_));
    } else {
      reply_.FinishWithError(ToGrpc(status), Expect(sent_));
    }
  }

  void OnSent(bool /*ok*/) {}

  void OnDone(bool /*ok*/) {
    ended_ = true;
    Wake();
    // Nothing tells us that the caller's kernels have ended, so a Hold ends as a death does.
    if (own_session_ != 0) store_.EndSession(own_session_);
  }

  GetCalls& owner_;
  Store& store_;
  const bool is_hold_;
  Event started_ = {this, &Call::OnStarted};
  Event woken_ = {this, &Call::OnWoken};
  Event served_ = {this, &Call::OnServed};
  Event sent_ = {this, &Call::OnSent};
  Event done_ = {this, &Call::OnDone};
  int pending_ = 0;
  bool ended_ = false;

  grpc::ServerContext context_;
  v1::GetRequest request_;
  grpc::ServerAsyncResponseWriter<v1::Buffer> reply_{&context_};
  grpc::ServerAsyncWriter<v1::Buffer> stream_{&context_};

  Wanted wanted_;
  absl::Duration timeout_;
  absl::Time deadline_;
  std::optional<grpc::Alarm> alarm_;
  Catalog::WatchId watch_;
  RoomLine::Place place_;
  Device device_ = Device::Cpu();  // whose line it is in
  // Set by another thread, under the catalog's lock or the line's.
  absl::StatusOr<EntryPtr> found_ = nullptr;
  uint64_t own_session_ = 0;  // a Hold's, once it is granted
};

GetCalls::GetCalls(GrpcHandlers& service, std::unique_ptr<grpc::ServerCompletionQueue> queue,
                   Store& store)
    : service_(service), queue_(std::move(queue)), store_(store), thread_([this] { Run(); }) {}

GetCalls::~GetCalls() {
  thread_.join();
  queue_->Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_->Next(&tag, &ok);) {
  }
}

void GetCalls::Run() {
  Call::Await(*this, /*is_hold=*/false);
  Call::Await(*this, /*is_hold=*/true);
  void* tag = nullptr;
  for (bool ok = false; calls_ > 0 && queue_->Next(&tag, &ok);) {
    Call::Dispatch(*static_cast<Call::Event*>(tag), ok);
  }
}

}  // namespace bufsrv::server
