#include "client/cpp/call/membership.h"

#include <algorithm>
#include <bit>

#include "absl/time/clock.h"
#include "client/cpp/buffer/put.h"
#include "client/cpp/session/mismatch.h"

namespace bufsrv::internal {

absl::StatusOr<std::unique_ptr<Membership>> Membership::Join(const Target& target, bool is_replica,
                                                             const Interruption& interruption) {
  const absl::StatusOr<std::shared_ptr<Session>> session = target.connect(interruption);
  absl::Status status = session.status();
  if (session.ok()) {
    auto membership = std::make_unique<Membership>(*session);
    status = membership->Attach(target.name, is_replica, interruption);
    if (status.ok()) return membership;
  }
  if (!absl::IsUnavailable(status) || IsMismatch(status) ||
      (!session.ok() && target.address.has_ended())) {
    return status;
  }
  absl::SleepFor(std::min(interruption.time_left(), absl::Milliseconds(20)));
  RETURN_IF_ERROR(interruption.Check());
  return absl::DeadlineExceededError(status.message());
}

absl::Status Membership::Attach(const std::string& name, bool is_replica,
                                const Interruption& interruption) {
  v1::JoinRequest request;
  *request.mutable_holder() = holder_;
  request.set_name(name);
  request.set_is_replica(is_replica);
  const absl::StatusOr<Reply> reply =
      Exchange(session_->shared_connection(), "Join", request, interruption);
  ASSIGN_OR_RETURN(const auto response, ParseOne<v1::JoinResponse>(reply));
  if (!reply->descriptor.valid()) return NoDescriptor();
  ASSIGN_OR_RETURN(region_, MapHostMemory(reply->descriptor, sizeof(ring::ServicePage)));
  index_ = response.index();
  return absl::OkStatus();
}

absl::Status Membership::CheckKind(Message::Kind kind, Pickles pickles) const {
  if (kind != Message::kObject || pickles == Pickles::kTrusted) return absl::OkStatus();
  if (pickles == Pickles::kRefused) {
    return Invalid(
        "it is a Python object, or has one such as a number in it; C and C++ take only an array or "
        "a flat dict of arrays, so pass a number through numpy.asarray");
  }
  if (connection().is_private()) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "it is neither an array nor a flat dict of arrays, so it runs pickle, and other users can"
      " write to this daemon; if you trust them all, pass trusted=True");
}

absl::StatusOr<SharedBuffer> Membership::Allocate(const Manifest& manifest, ring::Side side,
                                                  const Interruption& interruption) const {
  // Up to an eighth more, so that messages of varying size seldom need a new buffer.
  const int64_t bytes = manifest.bytes(side);
  const int64_t step = std::clamp<int64_t>(
      static_cast<int64_t>(std::bit_floor<uint64_t>(bytes)) / 8, kLeastCallBytes, 1 << 20);
  constexpr absl::Duration kWait = absl::Milliseconds(200);
  const AllocateOptions options = {
      manifest.device(side), std::clamp(interruption.time_left(), absl::Milliseconds(1), kWait)};
  absl::StatusOr<Buffer> buffer =
      internal::Allocate(*session_, {(bytes + step - 1) / step * step}, DType::kUint8, options,
                         /*zero=*/false, interruption);
  if (absl::IsDeadlineExceeded(buffer.status())) {
    page().short_until.Store(MonotonicNow() + 2 * kWait);
  }
  RETURN_IF_ERROR(buffer.status());
  Hold::Of(*buffer).is_slot = true;  // so that no forked child inherits it
  return std::make_shared<const Buffer>(*std::move(buffer));
}

absl::StatusOr<SharedBuffer> Membership::Open(uint64_t id, const Interruption& interruption) const {
  ASSIGN_OR_RETURN(Buffer buffer, RequestSlot(*session_, id, interruption));
  return std::make_shared<const Buffer>(std::move(buffer));
}

}  // namespace bufsrv::internal
