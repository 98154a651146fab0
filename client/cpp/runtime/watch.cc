#include "client/cpp/runtime/watch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <list>
#include <vector>

#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "client/cpp/runtime/wait.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

struct Watch::Entry {
  using Clock = std::chrono::steady_clock;

  // Calls `look` if the entry has been poked, its bell has rung, or its time has come.
  void LookIfDue(Clock::time_point now, bool is_poked_too) {
    using ring::Readiness;
    const bool has_rung = readiness != Readiness::kReady && bell->HasRung(heard);
    if (!is_poked.exchange(false) && !is_poked_too && !has_rung && now < due) return;
    heard = bell->Listen();
    if (std::exchange(readiness, look()) != Readiness::kPending) pending_since = now;
    constexpr Backoff kPolls = {.shortest = std::chrono::microseconds(10),
                                .longest = std::chrono::milliseconds(1)};
    // A process that is killed as it rings may wake nobody, so even a quiet bell gets a look.
    constexpr std::chrono::nanoseconds kWhenQuiet = std::chrono::seconds(2);
    constexpr std::chrono::nanoseconds kWhenReady = std::chrono::milliseconds(100);
    if (readiness == Readiness::kPending) {
      due = now + kPolls.NapAfter(now - pending_since);
    } else if (readiness == Readiness::kReady) {
      due = now + kWhenReady;
    } else {
      // On a multiple, so that quiet watches share one wake-up.
      due = Clock::time_point((now.time_since_epoch() / kWhenQuiet + 1) * kWhenQuiet);
    }
  }

  std::shared_ptr<ring::Bell> bell;
  Look look;
  Watcher* watcher = nullptr;
  std::atomic<bool> is_poked = true;
  std::atomic<bool> is_over = false;

  // The rest is the watcher's thread's own.
  ring::Readiness readiness = ring::Readiness::kNothing;
  uint32_t heard = 0;
  Clock::time_point due = {};
  Clock::time_point pending_since = {};
};

// One thread, and the watches that it serves.
class Watch::Watcher {
 public:
  // False if it is full. Callers take turns, under Watchers::mutex.
  bool TryAdd(const std::shared_ptr<Entry>& entry) {
    if (live_ == ring::Bell::kMostBells - 1) return false;
    ++live_;
    {
      MutexLock lock(&mutex_);
      entry->watcher = this;
      added_.push_back(entry);
    }
    Wake();
    return true;
  }

  // Frees the entry's place at once, so that the number of threads follows the live watches however
  // far this thread lags. The thread drops the entry when it next wakes.
  void Remove(Entry& entry) {
    entry.is_over = true;
    --live_;
  }

  void Wake() { changed_.Ring(); }

  void PokeAll() {
    is_poked_ = true;
    Wake();
  }

  void Run() {
    std::vector<std::pair<ring::Bell*, uint32_t>> bells;
    for (;;) {
      bells.assign(1, {&changed_, changed_.Listen()});
      if (!UnlessExiting([this] { LookAtAll(); })) return;
      const Entry::Clock::time_point now = Entry::Clock::now();
      Entry::Clock::time_point due = now + std::chrono::hours(24);
      for (const std::shared_ptr<Entry>& entry : entries_) {
        due = std::min(due, entry->due);
        if (entry->readiness == ring::Readiness::kReady) continue;
        bells.emplace_back(entry->bell.get(), entry->heard);
      }
      if (due > now) ring::Bell::SleepOnAny(bells, due - now);
    }
  }

 private:
  void LookAtAll() {
    {
      MutexLock lock(&mutex_);
      std::ranges::move(added_, std::back_inserter(entries_));
      added_.clear();
    }
    // After the additions, so that no more entries remain than SleepOnAny() takes.
    std::erase_if(entries_, [](const auto& entry) { return entry->is_over.load(); });
    const bool is_poked = is_poked_.exchange(false);
    const Entry::Clock::time_point now = Entry::Clock::now();
    for (const std::shared_ptr<Entry>& entry : entries_) entry->LookIfDue(now, is_poked);
  }

  ring::Bell changed_ = {};
  std::atomic<bool> is_poked_ = false;
  std::atomic<size_t> live_ = 0;
  std::vector<std::shared_ptr<Entry>> entries_;  // the thread's own

  Mutex mutex_;
  std::vector<std::shared_ptr<Entry>> added_ ABSL_GUARDED_BY(mutex_);
};

struct Watch::Watchers {
  Mutex mutex;
  std::list<Watcher> all ABSL_GUARDED_BY(mutex);
};

absl::StatusOr<Watch> Watch::Start(std::shared_ptr<ring::Bell> bell, Look look) {
  auto entry = std::make_shared<Entry>();
  entry->bell = std::move(bell);
  entry->look = std::move(look);
  auto& watchers = OnePerProcess<Watchers>();
  MutexLock lock(&watchers.mutex);
  for (Watcher& watcher : watchers.all) {
    if (watcher.TryAdd(entry)) return Watch(std::move(entry));
  }
  Watcher& fresh = watchers.all.emplace_back();
  if (absl::Status status = StartThread([&fresh] { fresh.Run(); }); !status.ok()) {
    watchers.all.pop_back();
    return status;
  }
  fresh.TryAdd(entry);
  return Watch(std::move(entry));
}

void Watch::PokeAll() {
  auto& watchers = OnePerProcess<Watchers>();
  MutexLock lock(&watchers.mutex);
  for (Watcher& watcher : watchers.all) watcher.PokeAll();
}

Watch::~Watch() {
  if (entry_ != nullptr) entry_->watcher->Remove(*entry_);
}

void Watch::Poke() const {
  entry_->is_poked = true;
  entry_->watcher->Wake();
}

}  // namespace bufsrv::internal
