#include "client/cpp/client_impl.h"

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/session/autostart.h"
#include "client/cpp/session/mismatch.h"

namespace bufsrv {

using internal::Session;

absl::StatusOr<Client> Client::Impl::Make(const ConnectOptions& options) {
  ASSIGN_OR_RETURN(Address address, Annotate("connect", Address::Resolve(options.address)));
  return Client(std::make_shared<Impl>(std::move(address), options.program));
}

internal::Target Client::Impl::TargetAt(std::string name, internal::Pickles pickles) {
  return {std::move(name), pickles, std::bind_front(&Impl::LiveSession, shared_from_this()),
          closed_, address_};
}

void Client::Impl::Close(std::optional<bool> failed) {
  *closed_ = true;
  if (const std::shared_ptr<Session> session = Replace(nullptr)) {
    session->RetryDeferred();
    session->connection().replies().NotifyAll();
    internal::Watch::PokeAll();
    internal::OpenEndpoints::Get().Close(*session, failed).IgnoreError();
  }
}

absl::StatusOr<std::shared_ptr<Session>> Client::Impl::LiveSession(
    const Interruption& interruption) {
  if (*closed_) return interruption_.Check();
  internal::CompletionQueue::Get().deferred().Retry();
  if (std::shared_ptr<Session> current = CurrentIfAlive()) return current;

  std::atomic<bool>& connecting = link_.Get().connecting;
  constexpr internal::Backoff kBackoff = {.shortest = std::chrono::microseconds(100),
                                          .longest = internal::kWaitSlice};
  ASSIGN_OR_RETURN(const bool has_turn,
                   WaitUntil([&] { return !connecting.exchange(true); }, kBackoff, interruption,
                             interruption.time_left() + absl::Milliseconds(100)));
  if (!has_turn) return internal::NoAnswer();
  const absl::Cleanup end_turn = [&] { connecting = false; };
  if (std::shared_ptr<Session> current = CurrentIfAlive()) return current;
  ASSIGN_OR_RETURN(std::shared_ptr<Session> session, OpenOrStart(interruption));
  Replace(session);
  return session;
}

std::shared_ptr<Session> Client::Impl::CurrentIfAlive() {
  Link& link = link_.Get();
  link.mutex.Lock();
  std::shared_ptr<Session> current = link.session;
  link.mutex.Unlock();
  return current != nullptr && current->connection().IsAliveNow() ? current : nullptr;
}

std::shared_ptr<Session> Client::Impl::Replace(std::shared_ptr<Session> session) {
  Link& link = link_.Get();
  MutexLock lock(&link.mutex);
  return std::exchange(link.session, *closed_ ? nullptr : std::move(session));
}

absl::StatusOr<std::shared_ptr<Session>> Client::Impl::OpenOrStart(
    const Interruption& interruption) {
  absl::StatusOr<std::shared_ptr<Session>> session = Session::Open(address_, interruption);
  // A start fails while another daemon has the folder: one that is starting, or one that is
  // leaving. Both are brief.
  for (absl::Duration pause = absl::Milliseconds(20);
       address_.is_default() && absl::IsUnavailable(session.status()); pause *= 2) {
    const bool is_mismatch = internal::IsMismatch(session.status());
    if (is_mismatch && !internal::DisplaceIfIdle(program_, address_)) break;
    absl::Status started = internal::StartDaemon(program_, address_);
    if (!started.ok()) absl::SleepFor(pause);
    RETURN_IF_ERROR(interruption_.Check());
    session = Session::Open(address_, interruption);
    // The program itself has another protocol.
    if (started.ok() && internal::IsMismatch(session.status())) break;
    if (pause > absl::Seconds(1) || interruption.time_left() < absl::ZeroDuration()) {
      if (!session.ok() && !started.ok() && !internal::IsMismatch(session.status())) return started;
      break;
    }
  }
  if (!internal::IsMismatch(session.status())) return session;
  return internal::AddDaemonVersion(session.status(), program_, address_);
}

}  // namespace bufsrv
