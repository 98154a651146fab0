#include "client/cpp/buffer/follower.h"

#include "absl/cleanup/cleanup.h"
#include "client/cpp/buffer/likeness.h"
#include "client/cpp/buffer/private_memory.h"
#include "client/cpp/buffer/sharing.h"
#include "client/cpp/runtime/exit.h"
#include "common/util/trace.h"

namespace bufsrv::internal {
namespace {

using Table = Follower::Table;
using Version = Follower::Version;

// A window is this much larger than its first version, since a packed object's pickle may grow.
constexpr int64_t kSpareBytes = 256 << 20;

absl::StatusOr<Version> RequestVersion(Session& session, v1::GetRequest request, const Table& known,
                                       const Interruption& interruption) {
  request.set_unmaps_at_release(true);
  request.set_known_table(known.hash);
  ASSIGN_OR_RETURN(Buffer buffer, RequestGet(session, std::move(request), interruption));
  if (!buffer.readonly()) {
    return Invalid(Quote(buffer.name()), " is not read-only; put it with readonly");
  }
  const uint64_t hash = Hold::Of(buffer).table_hash;
  if (hash != 0 && hash == known.hash) return Version{std::move(buffer), known};
  ASSIGN_OR_RETURN(const Stored stored, Complete(buffer, interruption));
  const auto* const bundle = std::get_if<Bundle>(&stored);
  return Version{std::move(buffer), {bundle != nullptr ? bundle->*Access::kTable : nullptr, hash}};
}

absl::Status Asleep() { return Invalid("the follower is asleep; wake it first"); }

// Runs `check` on a version that no window shows yet. It is mapped only if the check reads it.
absl::Status Inspect(const Version& version, const Fd& descriptor, const Follower::Check& check) {
  const Device device = version.buffer.device();
  std::unique_ptr<Region> region;
  return check([&](const std::string& key) -> absl::StatusOr<std::string> {
    const BundleTable* const table = version.table.entries.get();
    const Layout* const layout = table != nullptr ? table->Find(key) : nullptr;
    if (layout == nullptr) return absl::NotFoundError("the bundle has no key " + Quote(key));
    if (region == nullptr) {
      Fd copy = Fd::CopyOf(descriptor.get());
      if (!copy.valid()) return SystemError(errno, "reading the new version");
      ASSIGN_OR_RETURN(
          region, MapByDescriptor(device, std::move(copy), Hold::Of(version.buffer).allocation_size,
                                  /*readonly=*/true));
    }
    return ReadBytes({region->data(), *layout, device});
  });
}

}  // namespace

absl::StatusOr<Stored> Follower::Open(Session& session, Flag client_closed, const std::string& name,
                                      absl::Duration timeout, const Interruption& interruption) {
  ASSIGN_OR_RETURN(v1::GetRequest request, MakeGetRequest(name, {timeout}));
  ASSIGN_OR_RETURN(const Version first,
                   RequestVersion(session, std::move(request), {}, interruption));
  const Device device = first.buffer.device();
  const int64_t bytes = Hold::Of(first.buffer).allocation_size + kSpareBytes;
  ASSIGN_OR_RETURN(auto window,
                   device.is_gpu() ? VmmWindow(device.index(), bytes) : HostWindow(bytes));
  if (device.is_gpu()) GuardExit();
  std::byte* const base = window->data();
  const auto follower =
      std::make_shared<Follower>(first, std::move(client_closed), std::move(window), bytes);
  follower->range_.emplace(follower, base, bytes);
  RETURN_IF_ERROR(follower->MoveTo(first, /*wakes=*/true, nullptr, interruption).status());
  Buffer buffer = MakeBuffer(base, first.buffer.layout(), device, follower, *follower->label());
  if (first.table.entries == nullptr) return Stored(std::move(buffer));
  return Stored(MakeBundle(std::move(buffer), first.table.entries));
}

Follower::Follower(Version first, Flag client_closed, std::unique_ptr<Window> window,
                   int64_t window_bytes)
    : client_closed_(std::move(client_closed)),
      device_(first.buffer.device()),
      window_bytes_(window_bytes),
      window_(std::move(window)),
      session_(Hold::Of(first.buffer).session),
      shown_(std::make_shared<const Version>(std::move(first))) {
  is_sealed = true;
}

Follower::~Follower() {
  range_.reset();
  locks_.Destroy();
  if (device_.is_gpu() && birth.is_inherited()) {
    Abandon(std::move(window_));
  } else if (!is_asleep_) {
    // The hold's release unmaps it, once the GPU work that may read it has ended.
    Hold& hold = Hold::OfReply(shown_->buffer);
    hold.region = std::move(window_);
    hold.exposed = exposed.load();
    hold.release_stream = release_stream;
  }
}

absl::Status Follower::CheckUsable() const {
  RETURN_IF_ERROR(CheckNotFromParent(birth, device_));
  return is_asleep_ ? Asleep() : absl::OkStatus();
}

const Hold* Follower::hold() const {
  const std::shared_ptr<const Version> version = shown();
  return OwnerOf(version->buffer) != nullptr ? &Hold::Of(version->buffer) : nullptr;
}

absl::StatusOr<Buffer> Follower::ShownVersion() const {
  RETURN_IF_ERROR(CheckUsable());
  const std::shared_ptr<const Version> version = shown();
  if (OwnerOf(version->buffer) == nullptr) return Asleep();
  return version->buffer;
}

absl::StatusOr<Buffer> Follower::Settle(const Buffer& buffer) {
  const Follower* const follower = FollowerOf(buffer);
  if (follower == nullptr) return buffer;
  ASSIGN_OR_RETURN(const Buffer version, follower->ShownVersion());
  return WithLayout(version, buffer.layout());
}

std::shared_ptr<const Version> Follower::shown() const {
  MutexLock lock(&locks_.Get().mutex);
  return shown_;
}

void Follower::SetShown(Version version) {
  auto other = std::make_shared<const Version>(std::move(version));  // released after the lock
  MutexLock lock(&locks_.Get().mutex);
  shown_.swap(other);
}

absl::Status Follower::InTurn(absl::FunctionRef<absl::Status()> change) {
  RETURN_IF_ERROR(CheckNotFromParent(birth, device_));
  std::atomic<bool>& is_changing = locks_.Get().is_changing;
  RETURN_IF_ERROR(
      WaitUntil([&] { return !is_changing.exchange(true); }, kGpuBackoff, Interruption()).status());
  const absl::Cleanup end_turn = [&] { is_changing = false; };
  return change();
}

Interruption Follower::InterruptionFor(absl::Duration timeout) const {
  const Interruption plain =
      *client_closed_ ? Interruption() : Interruption(*client_closed_, "client");
  return plain.ForCall(timeout);
}

absl::StatusOr<std::shared_ptr<Session>> Follower::LiveSession(const Interruption& interruption) {
  Mutex& mutex = locks_.Get().mutex;
  mutex.Lock();
  std::shared_ptr<Session> known = session_;
  mutex.Unlock();
  const Connection& connection = known->connection();
  if (!connection.is_inherited() && connection.IsAliveNow()) return known;
  ASSIGN_OR_RETURN(std::shared_ptr<Session> fresh,
                   Session::Shared(known->address(), connection.daemon_id(), interruption));
  MutexLock lock(&mutex);
  return session_ = std::move(fresh);
}

absl::StatusOr<Version> Follower::Fetch(v1::GetRequest request, absl::Duration timeout) {
  RETURN_IF_ERROR(CheckNotFromParent(birth, device_));
  RETURN_IF_ERROR(CheckTimeout(timeout));
  request.set_timeout_seconds(absl::ToDoubleSeconds(timeout));
  request.set_name(label()->name);
  const Interruption in_time = InterruptionFor(timeout);
  ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, LiveSession(in_time));
  // Only its table is kept, so that a sleep meanwhile releases the version.
  const Table known = shown()->table;
  return RequestVersion(*session, std::move(request), known, in_time);
}

absl::Status Follower::CheckFits(const Version& next) const {
  const std::shared_ptr<const Version> own = shown();
  if (next.buffer.device() != device_) {
    return Invalid("it is on ", next.buffer.device().ToString(), ", and was on ",
                   device_.ToString());
  }
  const BundleTable* const table = next.table.entries.get();
  if ((table != nullptr) != (own->table.entries != nullptr)) {
    return Invalid(table != nullptr ? "it is a bundle, and was one array"
                                    : "it is one array, and was a bundle");
  }
  RETURN_IF_ERROR(table != nullptr ? CheckAlike(*own->table.entries, *table)
                                   : CheckAlike(own->buffer.layout(), next.buffer.layout()));
  if (Hold::Of(next.buffer).allocation_size <= window_bytes_) return absl::OkStatus();
  return Invalid("it has grown by over ", FormatBytes(kSpareBytes));
}

absl::StatusOr<bool> Follower::MoveTo(Version next, bool wakes, const Check& check,
                                      const Interruption& interruption) {
  const auto refuse = [&](const absl::Status& why) {
    if (!absl::IsInvalidArgument(why)) return why;
    return Invalid("version ", next.buffer.version(), " of ", Quote(next.buffer.name()),
                   " cannot take the place of this one: ", why.message(), "; follow it anew");
  };
  RETURN_IF_ERROR(refuse(CheckFits(next)));
  Hold& hold = Hold::OfReply(next.buffer);
  Fd descriptor = std::move(hold.descriptor);  // which would keep the memory in a forked child
  if (!descriptor.valid() && hold.allocation_size > 0) {
    ASSIGN_OR_RETURN(descriptor, RequestDescriptor(hold.session->shared_connection(), hold.request,
                                                   interruption));
  }
  if (check != nullptr) RETURN_IF_ERROR(refuse(Inspect(next, descriptor, check)));
  bool has_moved = false;
  RETURN_IF_ERROR(InTurn([&] {
    if (is_asleep_ ? !wakes : next.buffer.version() <= label()->version) return absl::OkStatus();
    if (!is_asleep_) RETURN_IF_ERROR(AwaitWork(device_, {}));
    const Trace trace("remap");
    if (descriptor.valid()) RETURN_IF_ERROR(window_->Show(descriptor, hold.allocation_size));
    SetShown(std::move(next));
    is_asleep_ = false;
    has_moved = true;
    return absl::OkStatus();
  }));
  return has_moved;
}

absl::StatusOr<bool> Follower::Refresh(absl::Duration timeout, const Check& check) {
  RETURN_IF_ERROR(CheckUsable());
  v1::GetRequest request;
  request.set_newer_than(label()->version);
  absl::StatusOr<Version> next = Fetch(request, timeout);
  if (next.status() == NoAnswer()) return NoAnswer();
  // Only a request that does not wait tells a lack of room from the lack of a version.
  if (absl::IsDeadlineExceeded(next.status()) && timeout > absl::ZeroDuration()) {
    next = Fetch(request, absl::ZeroDuration());
  }
  if (absl::IsDeadlineExceeded(next.status()) || absl::IsNotFound(next.status())) return false;
  RETURN_IF_ERROR(next.status());
  return MoveTo(*std::move(next), /*wakes=*/false, check, InterruptionFor(timeout));
}

absl::Status Follower::Sleep() {
  return InTurn([&] {
    if (is_asleep_) return absl::OkStatus();
    RETURN_IF_ERROR(AwaitWork(device_, {}));
    is_asleep_ = true;
    window_->Clear();
    Version last = *shown();
    last.buffer.Close();
    SetShown(std::move(last));
    return absl::OkStatus();
  });
}

absl::Status Follower::Wake(absl::Duration timeout, const Check& check) {
  RETURN_IF_ERROR(CheckTimeout(timeout));
  if (!is_asleep_) {
    absl::Status status = Refresh(absl::ZeroDuration(), check).status();
    if (!absl::IsResourceExhausted(status)) return status;
    RETURN_IF_ERROR(Sleep());  // The newest version may need this one's room.
  }
  v1::GetRequest request;
  request.set_must_exist(true);
  ASSIGN_OR_RETURN(Version next, Fetch(std::move(request), timeout));
  return MoveTo(std::move(next), /*wakes=*/true, check, InterruptionFor(timeout)).status();
}

}  // namespace bufsrv::internal
