// Names, and the requests that wait for them.
#ifndef BUFSRV_SERVER_STORE_CATALOG_H_
#define BUFSRV_SERVER_STORE_CATALOG_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/util/mutex.h"
#include "common/util/text.h"
#include "server/memory/allocator.h"

namespace bufsrv::server {

// An array in a block. The layout has been checked against the block's size.
struct View {
  std::shared_ptr<Block> block;
  Layout layout;
  bool is_bundle = false;  // It is all of a block that has table.
};

// One version of a name.
struct Entry {
  View view;
  std::string name;
  uint64_t version;
  Metadata metadata;
  std::string origin = {};  // see PublishRequest
};
using EntryPtr = std::shared_ptr<const Entry>;

// Thread-safe.
class Catalog {
 public:
  // Hears of each change to a durable name before anyone else can: its new entry, or null if it no
  // longer has a durable one. A failure prevents the change.
  using Journal = std::function<absl::Status(const std::string& name, const Entry* entry)>;

  Catalog(Counter& counter, Journal journal, int64_t max_names)
      : counter_(counter), journal_(std::move(journal)), max_names_(max_names) {}

  absl::StatusOr<EntryPtr> Publish(const std::string& name, View view, Metadata metadata,
                                   std::string origin = {});
  // Null if Publish() would fail, or might wait for the journal.
  EntryPtr PublishAtOnce(const std::string& name, View view, Metadata metadata, std::string origin);
  // Puts back an entry from before a restart.
  void Restore(Entry entry);
  absl::StatusOr<EntryPtr> Find(const std::string& name);
  absl::Status Delete(const std::string& name);
  // Up to `limit` entries with the prefix, whose names come after `after`.
  std::vector<EntryPtr> List(const std::string& prefix, const std::string& after, size_t limit);
  // The entries with the most bytes, on one device or on any, the largest first.
  std::vector<EntryPtr> Largest(size_t count, std::optional<Device> device);
  int64_t size();  // with the channels

  // Buffers and channels share one set of names.
  absl::Status CheckNoBuffer(const std::string& name);
  absl::Status ReserveForChannel(const std::string& name);
  void Unreserve(const std::string& name);

  // Calls `ready` once, now or later, with the name's first version above `newer_than`. It runs
  // under the catalog's lock, so that after Unwatch() it is neither running nor to come.
  using WatchId = std::pair<std::string, uint64_t>;
  WatchId Watch(const std::string& name, uint64_t newer_than, std::function<void(EntryPtr)> ready);
  void Unwatch(const WatchId& id);

 private:
  struct Watcher {
    uint64_t newer_than;
    std::function<void(EntryPtr)> ready;
  };

  absl::Status CheckRoomFor(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<EntryPtr> Replace(const std::string& name, View view, Metadata metadata,
                                   std::string origin)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changes_mutex_);
  bool IsDurable(const std::string& name) ABSL_LOCKS_EXCLUDED(mutex_);
  // Tells the journal, if it has to know.
  absl::Status Record(const std::string& name, const Entry* entry)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changes_mutex_) ABSL_LOCKS_EXCLUDED(mutex_);

  Counter& counter_;
  const Journal journal_;
  const int64_t max_names_;
  // Held through each change, so that the journal has them in order and readers never wait for it.
  Mutex changes_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  Mutex mutex_;
  absl::btree_map<std::string, EntryPtr> entries_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<std::string> channels_ ABSL_GUARDED_BY(mutex_);
  std::map<WatchId, Watcher> watchers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_CATALOG_H_
