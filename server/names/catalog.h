// Names, and the requests that wait for them.
#ifndef BUFSRV_SERVER_NAMES_CATALOG_H_
#define BUFSRV_SERVER_NAMES_CATALOG_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/util/mutex.h"
#include "common/util/text.h"
#include "server/memory/block.h"
#include "server/memory/counter.h"
#include "server/memory/text_quota.h"
#include "server/util/command_line.h"
#include "server/util/timer.h"

namespace bufsrv::server {

// An array in a block. The layout has been checked against the block's size.
struct View {
  std::shared_ptr<Block> block;
  Layout layout;
  bool is_bundle = false;  // It is all of a block that has a table.
};

// One version of a name. It never changes.
struct Entry {
  View view;
  std::string name;
  uint64_t version;
  Metadata metadata;
  std::string fingerprint = {};  // of the files that it was loaded from: PublishRequest.origin
  ProcessInfoPtr maker = {};     // the process that published it
  absl::Time published = {};     // or last renewed; on the monotonic clock
};
using EntryPtr = std::shared_ptr<const Entry>;

// Thread-safe. A change to a durable name waits for the journal, without the lock. Meanwhile
// readers see the name as it was, and only other changes to that same name wait.
class Catalog {
 public:
  // Records a change to a durable name before anyone can see it. `entry` is the new one, or null if
  // the name no longer has a durable one. A failure prevents the change. Calls for different names
  // may overlap.
  using Journal = std::function<absl::Status(const std::string& name, const Entry* entry)>;

  Catalog(Counter& counter, TextQuota& text, Timer& timer, Journal journal, int64_t max_names)
      : counter_(counter),
        text_(text),
        timer_(timer),
        journal_(std::move(journal)),
        max_names_(max_names) {}

  // Gives the entry a version and a time, and makes it its name's newest. InvalidArgument for a bad
  // name or metadata, for a channel's name, and at the limit on names. ResourceExhausted at the
  // limit on text. With `unless_durable`, a change that needs the journal is not made, and gives
  // null.
  absl::StatusOr<EntryPtr> Publish(Entry entry, bool unless_durable = false);
  // Sets the time of the name's entry to now, if it still has that version. With `unless_durable`,
  // a change that needs the journal is not made, and gives false.
  absl::StatusOr<bool> Renew(const std::string& name, uint64_t version, bool unless_durable);
  // Puts back an entry from before a restart.
  void Restore(Entry entry);
  // Both give NotFound if no buffer has the name. For a channel's, Find() gives InvalidArgument.
  absl::StatusOr<EntryPtr> Find(const std::string& name);
  // A name that was published after `published_by` stays, and gives NotFound too.
  absl::Status Delete(const std::string& name, absl::Time published_by = absl::InfiniteFuture());
  // Up to `limit` entries with the prefix, whose names come after `after`.
  std::vector<EntryPtr> List(const std::string& prefix, const std::string& after, size_t limit);
  // The entries with the most bytes, on one device or on any, the largest first.
  std::vector<EntryPtr> Largest(size_t count, std::optional<Device> device);
  // The entries that have a stand-in, in byte order.
  std::vector<EntryPtr> Evictable();
  // Tells the journal again of each name that has this stand-in, if that is durable.
  absl::Status RecordAgain(const Block& stand_in);
  // How many names there are, with those of channels.
  int64_t size();

  // Buffers and channels share one set of names. The first two refuse a name that a buffer has, or
  // is about to have. None of the three waits.
  absl::Status CheckNoBuffer(const std::string& name);
  absl::Status ReserveForChannel(const std::string& name);
  void Unreserve(const std::string& name);

  // Calls `ready` once, now or later and with no lock held: with the name's first version above
  // `newer_than`, or with null after `timeout`. `ready` must not block.
  using WatchId = std::pair<std::string, uint64_t>;
  WatchId Watch(const std::string& name, uint64_t newer_than, absl::Duration timeout,
                std::function<void(EntryPtr)> ready);
  // Drops the watch's `ready`, unless it has been called.
  void Unwatch(const WatchId& id) { TakeWatcher(id); }

 private:
  struct Watcher {
    uint64_t newer_than;
    std::function<void(EntryPtr)> ready;
    Timer::Id timeout;
  };

  // Removes a watch, and returns its `ready`; or null if it has ended.
  std::function<void(EntryPtr)> TakeWatcher(const WatchId& id) ABSL_LOCKS_EXCLUDED(mutex_);
  // Publish(), but for the watchers. Sets `old` to the entry that it replaces.
  absl::StatusOr<bool> Replace(const std::shared_ptr<Entry>& entry, bool unless_durable,
                               EntryPtr& old) ABSL_LOCKS_EXCLUDED(mutex_);
  // Whether the name is durable, or becomes so with `entry`.
  bool NeedsJournal(const std::string& name, const Entry* entry) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasBuffer(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckRoomFor(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits until no change to the name is with the journal.
  void AwaitTurn(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Tells the journal of a change, if the name is or becomes durable. It lets go of the lock
  // meanwhile. The caller has awaited its turn, and makes the change before it unlocks.
  absl::Status Record(const std::string& name, const Entry* entry)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the entry that it replaces, if any.
  EntryPtr Insert(const EntryPtr& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeWatchers(const EntryPtr& entry) ABSL_LOCKS_EXCLUDED(mutex_);

  Counter& counter_;
  TextQuota& text_;
  Timer& timer_;
  const Journal journal_;
  const int64_t max_names_;
  Mutex mutex_;
  CondVar recorded_;
  absl::btree_map<std::string, EntryPtr> entries_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<std::string, EntryPtr> evictable_ ABSL_GUARDED_BY(mutex_);  // a subset
  absl::flat_hash_set<std::string> channels_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<std::string> recording_ ABSL_GUARDED_BY(mutex_);  // with the journal now
  std::map<WatchId, Watcher> watchers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_NAMES_CATALOG_H_
