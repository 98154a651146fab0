#include "client/cpp/channel/ready_flag.h"

#include <sys/eventfd.h>

#include <cerrno>

#include "common/util/status.h"

namespace bufsrv::internal {

absl::StatusOr<std::unique_ptr<ReadyFlag>> ReadyFlag::Make() {
  Fd event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.valid()) return SystemError(errno, "making a descriptor");
  return std::make_unique<ReadyFlag>(std::move(event));
}

ring::Outlook ReadyFlag::Update(absl::FunctionRef<ring::Outlook()> look) {
  MutexLock lock(&mutex_);
  const bool was_raised = was_raised_.exchange(false);
  const ring::Outlook outlook = look();
  const bool is_ready = outlook == ring::Outlook::kReady;
  if (std::exchange(is_set_, is_ready) == is_ready && !was_raised) return outlook;
  eventfd_t count = 1;
  is_ready ? eventfd_write(event_.get(), count) : eventfd_read(event_.get(), &count);
  return outlook;
}

void ReadyFlag::Raise() {
  eventfd_write(event_.get(), 1);
  was_raised_ = true;
}

}  // namespace bufsrv::internal
