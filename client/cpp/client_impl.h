#ifndef BUFSRV_CLIENT_CPP_CLIENT_IMPL_H_
#define BUFSRV_CLIENT_CPP_CLIENT_IMPL_H_

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "bufsrv/client.h"
#include "client/cpp/call/membership.h"
#include "client/cpp/session/session.h"
#include "common/util/fork.h"
#include "common/util/mutex.h"

namespace bufsrv {

// What copies of a Client share: its current session. That is replaced if the daemon has died, and
// a forked child makes its own. Thread-safe.
class __attribute__((visibility("hidden"))) Client::Impl
    : public std::enable_shared_from_this<Impl> {
 public:
  using Interruption = internal::Interruption;
  using Session = internal::Session;

  // It does not connect yet.
  static absl::StatusOr<Client> Make(const ConnectOptions& options);
  Impl(Address address, std::string program)
      : address_(std::move(address)), program_(std::move(program)) {}
  Impl(Impl&&) = delete;
  ~Impl() { link_.Destroy(); }

  const Address& address() const { return address_; }
  // Whether Close() has been called, for what outlives the client.
  std::shared_ptr<const std::atomic<bool>> closed() const { return closed_; }
  const Interruption& interruption() const { return interruption_; }

  // Both run `body` with a live session, and name the operation in any failure.
  template <typename Body>
  auto Run(const char* operation, Body body) {
    return Run(operation, absl::ZeroDuration(),
               [&](Session& session, const Interruption& /*unused*/) { return body(session); });
  }
  template <typename Body>
  auto Run(const char* operation, absl::Duration timeout, Body body) {
    const Interruption in_time = interruption_.ForCall(timeout);
    return Doing(operation, [&]() -> decltype(body(std::declval<Session&>(), in_time)) {
      ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, LiveSession(in_time));
      return body(*session, in_time);
    });
  }

  // A served name, as this client reaches it. The result keeps the client.
  internal::Target TargetAt(std::string name, internal::Pickles pickles);

  // Null if a call would have to connect first.
  std::shared_ptr<Session> CurrentIfAlive();

  void Close(std::optional<bool> failed);

 private:
  struct Link {
    std::atomic<bool> connecting = false;  // One thread does, and the others wait for it.
    Mutex mutex;
    std::shared_ptr<Session> session ABSL_GUARDED_BY(mutex);
  };

  absl::StatusOr<std::shared_ptr<Session>> LiveSession(const Interruption& interruption);
  // Makes it the current session, unless the client is closed. Returns the old one.
  std::shared_ptr<Session> Replace(std::shared_ptr<Session> session);
  // At the default folder, it starts a daemon if none runs, or in the place of an idle one that has
  // another protocol.
  absl::StatusOr<std::shared_ptr<Session>> OpenOrStart(const Interruption& interruption);

  const Address address_;
  const std::string program_;
  const std::shared_ptr<std::atomic<bool>> closed_ = std::make_shared<std::atomic<bool>>();
  const Interruption interruption_{*closed_, "client"};
  PerProcess<Link> link_;
};

}  // namespace bufsrv

#endif  // BUFSRV_CLIENT_CPP_CLIENT_IMPL_H_
