// The Store's verbs that wait for a name, or for an evicted buffer to come back.
#include "common/util/status.h"
#include "server/store/store.h"

namespace bufsrv::server {
namespace {

// Returns a Done that passes a failure on to `done`, and a value through `step` first.
template <typename From, typename To, typename Step>
Done<From> Then(Done<To> done, Step step) {
  return [done = std::move(done), step = std::move(step)](absl::StatusOr<From> result) {
    done(result.ok() ? step(*std::move(result)) : absl::StatusOr<To>(result.status()));
  };
}

EntryPtr WithBlock(const Entry& entry, std::shared_ptr<Block> block) {
  const auto copy = std::make_shared<Entry>(entry);
  copy->view.block = std::move(block);
  return copy;
}

absl::Duration TimeoutOf(const v1::GetRequest& request) {
  return absl::Seconds(request.timeout_seconds());
}

absl::Status NotPublished(const v1::GetRequest& request) {
  const std::string version =
      request.newer_than() > 0 ? absl::StrCat(" with a version above ", request.newer_than()) : "";
  return absl::DeadlineExceededError(absl::StrCat("nothing named ", Quote(request.name()), version,
                                                  " was published ", Within(TimeoutOf(request)),
                                                  "; wait longer, or check the publisher"));
}

}  // namespace

void Store::MakeResident(EntryPtr entry, absl::Duration timeout, const Cancellation& cancellation,
                         Done<EntryPtr> done) {
  const Block& stand_in = *entry->view.block;
  if (stand_in.residence == nullptr) return done(std::move(entry));
  const Device device = stand_in.device;
  if (auto block = queue_.IsEmpty(device) ? stand_in.residence->on_gpu() : nullptr) {
    block->last_used = counter_.Next();
    return done(WithBlock(*entry, std::move(block)));
  }
  // A request that waits must not keep a version which has been replaced.
  const auto result = std::make_shared<EntryPtr>();
  auto attempt = [=, this, name = entry->name,
                  unnamed = entry->name.empty() ? entry : nullptr]() -> absl::Status {
    ASSIGN_OR_RETURN(EntryPtr newest, unnamed != nullptr ? unnamed : catalog_.Find(name));
    if (const Block& block = *newest->view.block;
        block.residence != nullptr && block.device == device) {
      ASSIGN_OR_RETURN(std::shared_ptr<Block> resident, evictions_.BringBack(block));
      newest = WithBlock(*newest, std::move(resident));
    }
    *result = std::move(newest);
    return absl::OkStatus();
  };
  auto finish = [=, this, done = std::move(done)](const absl::Status& status) {
    if (!status.ok()) return done(status);
    // The newest version may be on another GPU.
    MakeResident(std::move(*result), timeout, cancellation, done);
  };
  queue_.Enqueue({device, Pool::AllocationSizeFor(stand_in.layout.nbytes()), timeout,
                  std::move(attempt), std::move(finish)},
                 cancellation);
}

void Store::Resolve(const v1::Source& source, const Cancellation& cancellation, Done<View> done) {
  absl::StatusOr<View> view = Locate(source);
  if (!view.ok() || view->block->residence == nullptr) return done(std::move(view));
  const Device device = view->block->device;
  MakeResident(
      std::make_shared<const Entry>(Entry{*std::move(view), "", /*version=*/0, {}}),
      absl::ZeroDuration(), cancellation,
      [this, device, done = std::move(done)](const absl::StatusOr<EntryPtr>& entry) {
        if (entry.ok()) return done((*entry)->view);
        done(ExplainFailure(device, Annotate("bringing it back from host memory", entry.status())));
      });
}

absl::StatusOr<View> Store::Resolve(const v1::Source& source) {
  return Await<absl::StatusOr<View>>([&](const auto& done) { Resolve(source, {}, done); });
}

void Store::Share(const v1::ShareRequest& request, const Cancellation& cancellation,
                  Done<v1::ShareResponse> done) {
  // A caller with no session counts as one that has ended.
  const uint64_t session = request.session_id() != 0 ? request.session_id() : counter_.Next();
  const uint64_t opens = std::max<uint64_t>(request.opens(), 1);
  const auto issue = [this, session, opens](View view) -> absl::StatusOr<v1::ShareResponse> {
    const int pid = holds_.PidOf(session).value_or(0);
    ASSIGN_OR_RETURN(const uint64_t ticket,
                     tickets_.Issue(std::move(view.block), opens, session, pid));
    if (!holds_.CheckSession(session).ok()) tickets_.EndSession(session);
    v1::ShareResponse response;
    response.set_ticket(ticket);
    return response;
  };
  Resolve(ById(request.buffer_id()), cancellation, Then<View>(std::move(done), issue));
}

void Store::Open(const RequestId& request, const v1::Source& source, uint64_t ticket,
                 const Cancellation& cancellation, Done<View> done) {
  const auto hold = [this, request, ticket](View view) -> absl::StatusOr<View> {
    RETURN_IF_ERROR(holds_.Grant(request, view.block));
    tickets_.Redeem(ticket, *view.block);
    return view;
  };
  Resolve(source, cancellation, Then<View>(std::move(done), hold));
}

void Store::Get(const GetRequest& request, const Cancellation& cancellation, Done<Granted> done) {
  const absl::StatusOr<absl::Duration> timeout = TimeoutFromWire(request->timeout_seconds());
  if (!timeout.ok()) return done(timeout.status());
  const absl::StatusOr<EntryPtr> found = catalog_.Find(request->name());
  if (found.ok() && (*found)->version > request->newer_than()) {
    return Grant(request, *found, *timeout, cancellation, std::move(done));
  }
  const bool may_come = found.ok() || (absl::IsNotFound(found.status()) && !request->must_exist());
  if (!may_come || *timeout == absl::ZeroDuration()) {
    return done(found.ok() ? NotPublished(*request) : found.status());
  }
  const absl::Time deadline = MonotonicNow() + *timeout;
  const Catalog::WatchId watch = catalog_.Watch(
      request->name(), request->newer_than(), *timeout,
      [=, this, done = std::move(done)](EntryPtr entry) {
        if (entry == nullptr) return done(NotPublished(*request));
        Grant(request, std::move(entry), deadline - MonotonicNow(), cancellation, done);
      });
  cancellation.OnCancel([this, watch] { catalog_.Unwatch(watch); });
}

void Store::Grant(const GetRequest& request, EntryPtr entry, absl::Duration timeout,
                  const Cancellation& cancellation, Done<Granted> done) {
  auto hold = [this, request, device = entry->view.block->device](
                  absl::StatusOr<EntryPtr> resident) -> absl::StatusOr<Granted> {
    if (absl::IsNotFound(resident.status())) return resident.status();
    if (!resident.ok()) {
      return ExplainFailure(
          device, Annotate(Quote(request->name()) + " is evicted, and could not come back",
                           AfterWaiting(TimeoutOf(*request), resident.status())));
    }
    RequestId id = ReadRequestId(request->holder());
    if (!request->has_holder()) {
      ASSIGN_OR_RETURN(id.session, holds_.OpenSession(request->pid()));
    }
    RETURN_IF_ERROR(holds_.Grant(id, (*resident)->view.block, !request->unmaps_at_release()));
    return Granted{*std::move(resident), id.session};
  };
  MakeResident(std::move(entry), timeout, cancellation,
               [hold = std::move(hold), done = std::move(done)](auto resident) {
                 done(hold(std::move(resident)));
               });
}

}  // namespace bufsrv::server
