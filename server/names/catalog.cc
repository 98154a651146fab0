#include "server/names/catalog.h"

#include "common/util/clock.h"
#include "common/util/status.h"

namespace bufsrv::server {
namespace {

absl::Status NoSuchName(const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("nothing is named ", Quote(name), "; `bufsrv ls` shows the names"));
}

absl::Status IsChannel(const std::string& name) {
  return Invalid(Quote(name), " is a channel; use a reader or a writer, or delete it first");
}

absl::Status IsBuffer(const std::string& name) {
  return Invalid(Quote(name), " is a buffer and not a channel; use get, or delete it first");
}

bool IsDurable(const Entry* entry) { return entry != nullptr && entry->view.block->traits.durable; }

// What the entry counts against the TextQuota. A short name is left to the limit on names.
int64_t TextBytes(const Entry& entry) {
  constexpr size_t kShortName = 64;
  constexpr size_t kBytesPerPair = 96;  // the map's own
  size_t bytes =
      entry.fingerprint.size() + (entry.name.size() > kShortName ? entry.name.size() : 0);
  for (const auto& [key, value] : entry.metadata) {
    bytes += key.size() + value.size() + kBytesPerPair;
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace

void Catalog::AwaitTurn(const std::string& name) {
  while (recording_.contains(name)) recorded_.Wait(&mutex_);
}

bool Catalog::NeedsJournal(const std::string& name, const Entry* entry) const {
  const auto old = entries_.find(name);
  return IsDurable(entry) || (old != entries_.end() && IsDurable(old->second.get()));
}

absl::Status Catalog::Record(const std::string& name, const Entry* entry) {
  if (!NeedsJournal(name, entry)) return absl::OkStatus();
  recording_.insert(name);
  mutex_.Unlock();
  absl::Status status = journal_(name, IsDurable(entry) ? entry : nullptr);
  mutex_.Lock();
  recording_.erase(name);
  recorded_.SignalAll();
  return status;
}

EntryPtr Catalog::Insert(const EntryPtr& entry) {
  evictable_.erase(entry->name);
  if (entry->view.block->residence != nullptr) evictable_[entry->name] = entry;
  return std::exchange(entries_[entry->name], entry);
}

std::vector<EntryPtr> Catalog::Evictable() {
  std::vector<EntryPtr> entries;
  MutexLock lock(&mutex_);
  entries.reserve(evictable_.size());
  for (const auto& [name, entry] : evictable_) entries.push_back(entry);
  return entries;
}

absl::Status Catalog::RecordAgain(const Block& stand_in) {
  if (!stand_in.traits.durable) return absl::OkStatus();
  MutexLock lock(&mutex_);
  // A name that is with the journal now may be about to have it.
  std::vector<std::string> names(recording_.begin(), recording_.end());
  for (const auto& [name, entry] : evictable_) {
    if (entry->view.block.get() == &stand_in) names.push_back(name);
  }
  for (const std::string& name : names) {
    AwaitTurn(name);
    const auto found = evictable_.find(name);
    if (found == evictable_.end() || found->second->view.block.get() != &stand_in) continue;
    RETURN_IF_ERROR(Record(name, found->second.get()));
  }
  return absl::OkStatus();
}

void Catalog::Restore(Entry entry) {
  const auto restored = std::make_shared<const Entry>(std::move(entry));
  MutexLock lock(&mutex_);
  Insert(restored);
  text_.Add(TextBytes(*restored));
}

absl::StatusOr<EntryPtr> Catalog::Publish(Entry entry, bool unless_durable) {
  RETURN_IF_ERROR(CheckName(entry.name));
  RETURN_IF_ERROR(CheckMetadata(entry.metadata));
  if (entry.fingerprint.size() > 1 << 20) {
    return Invalid("the origin has ", entry.fingerprint.size(), " bytes, over 1 MiB");
  }
  // A large bundle takes a while to destroy, so both of these outlive the lock.
  auto fresh = std::make_shared<Entry>(std::move(entry));
  EntryPtr old;
  ASSIGN_OR_RETURN(const bool is_published, Replace(fresh, unless_durable, old));
  if (!is_published) return nullptr;
  WakeWatchers(fresh);
  return fresh;
}

absl::StatusOr<bool> Catalog::Replace(const std::shared_ptr<Entry>& entry, bool unless_durable,
                                      EntryPtr& old) {
  const std::string& name = entry->name;
  MutexLock lock(&mutex_);
  if (unless_durable && (recording_.contains(name) || NeedsJournal(name, entry.get()))) {
    return false;
  }
  AwaitTurn(name);
  if (channels_.contains(name)) return IsChannel(name);
  RETURN_IF_ERROR(CheckRoomFor(name));
  const auto replaced = entries_.find(name);
  const int64_t growth =
      TextBytes(*entry) - (replaced != entries_.end() ? TextBytes(*replaced->second) : 0);
  RETURN_IF_ERROR(text_.TryAdd(growth));
  entry->version = counter_.Next();
  entry->published = MonotonicNow();
  if (absl::Status recorded = Record(name, entry.get()); !recorded.ok()) {
    text_.Add(-growth);
    return recorded;
  }
  old = Insert(entry);
  return true;
}

absl::StatusOr<bool> Catalog::Renew(const std::string& name, uint64_t version,
                                    bool unless_durable) {
  MutexLock lock(&mutex_);
  if (unless_durable && (recording_.contains(name) || NeedsJournal(name, nullptr))) return false;
  AwaitTurn(name);
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second->version != version) return true;
  const auto renewed = std::make_shared<Entry>(*found->second);
  renewed->published = MonotonicNow();
  RETURN_IF_ERROR(Record(name, renewed.get()));
  Insert(renewed);
  return true;
}

void Catalog::WakeWatchers(const EntryPtr& entry) {
  std::vector<WatchId> satisfied;
  mutex_.Lock();
  for (auto next = watchers_.lower_bound({entry->name, 0});
       next != watchers_.end() && next->first.first == entry->name; ++next) {
    if (entry->version > next->second.newer_than) satisfied.push_back(next->first);
  }
  mutex_.Unlock();
  for (const WatchId& id : satisfied) {
    if (const auto ready = TakeWatcher(id)) ready(entry);
  }
}

absl::StatusOr<EntryPtr> Catalog::Find(const std::string& name) {
  RETURN_IF_ERROR(CheckName(name));
  MutexLock lock(&mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) return channels_.contains(name) ? IsChannel(name) : NoSuchName(name);
  return found->second;
}

absl::Status Catalog::Delete(const std::string& name, absl::Time published_by) {
  RETURN_IF_ERROR(CheckName(name));
  EntryPtr old;  // outlives the lock, as in Publish()
  MutexLock lock(&mutex_);
  AwaitTurn(name);
  if (const auto found = entries_.find(name);
      found == entries_.end() || found->second->published > published_by) {
    return NoSuchName(name);
  }
  RETURN_IF_ERROR(Record(name, nullptr));
  old = std::move(entries_.extract(name).mapped());
  evictable_.erase(name);
  text_.Add(-TextBytes(*old));
  return absl::OkStatus();
}

std::vector<EntryPtr> Catalog::List(const std::string& prefix, const std::string& after,
                                    size_t limit) {
  std::vector<EntryPtr> page;
  MutexLock lock(&mutex_);
  for (auto entry = after < prefix ? entries_.lower_bound(prefix) : entries_.upper_bound(after);
       entry != entries_.end() && entry->first.starts_with(prefix) && page.size() < limit;
       ++entry) {
    page.push_back(entry->second);
  }
  return page;
}

std::vector<EntryPtr> Catalog::Largest(size_t count, std::optional<Device> device) {
  constexpr size_t kPageEntries = 4096;  // Others may have the lock in between.
  std::multimap<int64_t, EntryPtr, std::greater<>> largest;
  for (auto page = List("", "", kPageEntries); !page.empty();
       page = List("", page.back()->name, kPageEntries)) {
    for (const EntryPtr& entry : page) {
      const int64_t bytes = entry->view.layout.nbytes();
      const bool is_outdone =
          largest.size() == count && (count == 0 || bytes <= largest.rbegin()->first);
      if (is_outdone || device.value_or(entry->view.block->device) != entry->view.block->device) {
        continue;
      }
      largest.emplace(bytes, entry);
      if (largest.size() > count) largest.erase(std::prev(largest.end()));
    }
  }
  std::vector<EntryPtr> entries;
  entries.reserve(largest.size());
  for (auto& [bytes, entry] : largest) entries.push_back(std::move(entry));
  return entries;
}

int64_t Catalog::size() {
  MutexLock lock(&mutex_);
  return std::ssize(entries_) + std::ssize(channels_);
}

bool Catalog::HasBuffer(const std::string& name) const {
  return entries_.contains(name) || recording_.contains(name);
}

absl::Status Catalog::CheckRoomFor(const std::string& name) const {
  int64_t names = std::ssize(entries_) + std::ssize(channels_);
  for (const std::string& coming : recording_) names += entries_.contains(coming) ? 0 : 1;
  if (names < max_names_ || entries_.contains(name)) return absl::OkStatus();
  return Invalid("there is no room for the name ", Quote(name), ": the limit is ", max_names_,
                 " names (see --max-names); delete some");
}

absl::Status Catalog::CheckNoBuffer(const std::string& name) {
  MutexLock lock(&mutex_);
  return HasBuffer(name) ? IsBuffer(name) : absl::OkStatus();
}

absl::Status Catalog::ReserveForChannel(const std::string& name) {
  MutexLock lock(&mutex_);
  if (HasBuffer(name)) return IsBuffer(name);
  RETURN_IF_ERROR(CheckRoomFor(name));
  channels_.insert(name);
  return absl::OkStatus();
}

void Catalog::Unreserve(const std::string& name) {
  MutexLock lock(&mutex_);
  channels_.erase(name);
}

Catalog::WatchId Catalog::Watch(const std::string& name, uint64_t newer_than,
                                absl::Duration timeout, std::function<void(EntryPtr)> ready) {
  WatchId id = {name, counter_.Next()};
  const auto expire = [this, id] {
    if (const auto expired = TakeWatcher(id)) expired(nullptr);
  };
  mutex_.Lock();
  const auto found = entries_.find(name);
  const EntryPtr entry =
      found != entries_.end() && found->second->version > newer_than ? found->second : nullptr;
  if (entry == nullptr) {
    watchers_.emplace(
        id, Watcher{newer_than, std::exchange(ready, nullptr), timer_.After(timeout, expire)});
  }
  mutex_.Unlock();
  if (ready) ready(entry);
  return id;
}

std::function<void(EntryPtr)> Catalog::TakeWatcher(const WatchId& id) {
  MutexLock lock(&mutex_);
  auto watcher = watchers_.extract(id);
  if (watcher.empty()) return nullptr;
  timer_.Cancel(watcher.mapped().timeout);
  return std::move(watcher.mapped().ready);
}

}  // namespace bufsrv::server
