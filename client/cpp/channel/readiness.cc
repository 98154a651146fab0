// The ways to learn that a reader is ready without waiting in it: a descriptor, and WaitAny().
#include <list>
#include <vector>

#include "client/cpp/channel/reader.h"

namespace bufsrv {
namespace internal {

using ring::Outlook;

absl::StatusOr<Outlook> ReaderImpl::Peek(Intent intent, bool may_ask) {
  ASSIGN_OR_RETURN(const auto attachment, Enter());
  if (is_forced_ready_) return Outlook::kReady;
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
  if (known != nullptr && !is_inherited()) return known->flag->descriptor();
  RETURN_IF_ERROR(Enter().status());
  ASSIGN_OR_RETURN(const std::shared_ptr<ReadyFlag> flag, ReadyFlag::Make());
  const auto tend = [weak = weak_from_this(), flag] {
    const std::shared_ptr<Endpoint> reader = weak.lock();
    return reader ? static_cast<ReaderImpl&>(*reader).TendDescriptor(*flag) : Outlook::kNothing;
  };
  ASSIGN_OR_RETURN(Watch watch, Watch::Start(bell(), tend));
  {
    MutexLock lock(&mutex_);
    if (kept_selectable_ == nullptr) {
      kept_selectable_ = std::make_unique<Selectable>(Selectable{flag, std::move(watch)});
      selectable_ = kept_selectable_.get();
    }
  }
  Peek().IgnoreError();
  UpdateDescriptor();
  return selectable_.load()->flag->descriptor();
}

void ReaderImpl::UpdateDescriptor() {
  const Selectable* const selectable = selectable_.load(std::memory_order_acquire);
  if (selectable == nullptr) return;
  const auto look = [this] {
    return Peek(Intent::kPeek, /*may_ask=*/false).value_or(Outlook::kReady);
  };
  // While the reader was ready, its watch has not listened.
  if (selectable->flag->Update(look) != Outlook::kReady) selectable->watch.Poke();
}

Outlook ReaderImpl::TendDescriptor(ReadyFlag& flag) {
  // The question comes outside the flag's lock, which a caller of Recv() needs too.
  const bool fails = !Peek().ok();
  return flag.Update([&] {
    return fails ? Outlook::kReady
                 : Peek(Intent::kPeek, /*may_ask=*/false).value_or(Outlook::kReady);
  });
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
      const Outlook outlook = impl_of(readers[index])
                                  .Peek(ReaderImpl::Intent::kWait, /*may_ask=*/true)
                                  .value_or(Outlook::kReady);
      if (outlook == Outlook::kReady) ready.push_back(index);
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
