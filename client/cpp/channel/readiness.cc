// The ways to learn that a reader is ready without waiting in it: a descriptor, and WaitAny().
#include <sys/eventfd.h>

#include <cerrno>
#include <list>
#include <vector>

#include "client/cpp/channel/reader.h"

namespace bufsrv {
namespace internal {

using ring::Readiness;

absl::StatusOr<Readiness> ReaderImpl::Peek(Intent intent, bool may_ask) {
  ASSIGN_OR_RETURN(const auto attachment, Enter());
  if (is_forced_ready_) return Readiness::kReady;
  return Look(attachment, intent, nullptr, may_ask);
}

void ReaderImpl::ForceReady(bool forced) {
  if (is_inherited()) return;
  is_forced_ready_ = forced;
  if (forced) page().frames.Ring();
  UpdateDescriptor();
}

absl::StatusOr<int> ReaderImpl::Descriptor() {
  // Even once it is closed, so that an event loop can still be told to forget it.
  const Selectable* const known = selectable_;
  if (known != nullptr && !is_inherited()) return known->event.get();
  RETURN_IF_ERROR(Enter().status());
  Fd event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.valid()) return SystemError(errno, "making a descriptor");
  const auto look = [weak = weak_from_this()] {
    const auto reader = std::static_pointer_cast<ReaderImpl>(weak.lock());
    // Peek() may ask the daemon, so it runs outside the descriptor's lock, which Recv() needs too.
    return reader ? reader->SyncDescriptor(!reader->Peek().ok()) : Readiness::kNothing;
  };
  ASSIGN_OR_RETURN(Watch watch, Watch::Start(bell(), look));
  {
    MutexLock lock(&mutex_);
    if (kept_selectable_ == nullptr) {
      kept_selectable_ = std::make_unique<Selectable>(std::move(event), std::move(watch));
      selectable_ = kept_selectable_.get();
    }
  }
  Peek().IgnoreError();
  UpdateDescriptor();
  return selectable_.load()->event.get();
}

Readiness ReaderImpl::SyncDescriptor(bool has_failed) {
  Selectable* const selectable = selectable_;
  if (selectable == nullptr) return Readiness::kNothing;
  MutexLock lock(&selectable->mutex);
  const bool was_raised = selectable->was_raised.exchange(false);
  const Readiness readiness =
      has_failed ? Readiness::kReady
                 : Peek(Intent::kPeek, /*may_ask=*/false).value_or(Readiness::kReady);
  const bool is_ready = readiness == Readiness::kReady;
  if (std::exchange(selectable->is_readable, is_ready) == is_ready && !was_raised) return readiness;
  eventfd_t count = 1;
  const int event = selectable->event.get();
  is_ready ? eventfd_write(event, count) : eventfd_read(event, &count);
  return readiness;
}

void ReaderImpl::UpdateDescriptor() {
  const Selectable* const selectable = selectable_;
  // A watch does not listen to the bell while its reader is ready.
  if (selectable != nullptr && SyncDescriptor() != Readiness::kReady) selectable->watch.Poke();
}

namespace {

absl::StatusOr<std::vector<size_t>> AwaitAnyReader(absl::Span<const Reader* const> readers,
                                                   absl::Duration timeout) {
  RETURN_IF_ERROR(CheckTimeout(timeout));
  if (readers.empty() && timeout == absl::InfiniteDuration()) {
    return Invalid("there are no readers, so the wait would never end");
  }
  const auto impl_of = [](const Reader* reader) -> ReaderImpl& {
    return *(reader->*Access::kReaderImpl);
  };
  std::vector<size_t> ready;
  const auto find_ready = [&] {
    for (size_t index = 0; index < readers.size(); ++index) {
      const Readiness readiness = impl_of(readers[index])
                                      .Peek(ReaderImpl::Intent::kWait, /*may_ask=*/true)
                                      .value_or(Readiness::kReady);
      if (readiness == Readiness::kReady) ready.push_back(index);
    }
    return !ready.empty();
  };
  if (find_ready() || timeout == absl::ZeroDuration()) return ready;

  const auto news = std::make_shared<ring::Bell>();
  uint32_t heard = news->Listen();
  std::list<ReaderImpl::Waiting> waiting;
  std::vector<Watch> watches;
  watches.reserve(readers.size());
  for (const Reader* reader : readers) {
    waiting.emplace_back(impl_of(reader));
    ASSIGN_OR_RETURN(Watch watch, impl_of(reader).WhenReady([news] { news->Ring(); }));
    watches.push_back(std::move(watch));
  }
  const auto look = [&] {
    if (!news->HasRung(heard)) return false;
    heard = news->Listen();
    if (find_ready()) return true;
    // Another reader of a queue got there first.
    for (const Watch& watch : watches) watch.Poke();
    return false;
  };
  const auto pause = [&](const WaitState& state) { news->Sleep(heard, state.longest); };
  RETURN_IF_ERROR(WaitUntil(look, pause, Interruption(), timeout).status());
  return ready;
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::vector<size_t>> WaitAny(absl::Span<const Reader* const> readers,
                                            absl::Duration timeout) {
  return Annotate("wait", internal::AwaitAnyReader(readers, timeout));
}

}  // namespace bufsrv
