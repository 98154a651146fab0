#ifndef BUFSRV_SERVER_NAMES_FORKED_CHILDREN_H_
#define BUFSRV_SERVER_NAMES_FORKED_CHILDREN_H_

#include <list>
#include <memory>
#include <vector>

#include "common/util/fd.h"
#include "common/util/mutex.h"
#include "server/names/holds.h"
#include "server/util/timer.h"

namespace bufsrv::server {

// Keeps the host memory that clients' forked children have inherited, so that it is not reused, and
// counts against the limit, until each child has dropped it or has gone. `forked` in session.proto
// describes the list through which a child reports. Thread-safe.
class ForkedChildren {
 public:
  ForkedChildren(Allocator& allocator, Holds& holds, Timer& timer)
      : allocator_(allocator), holds_(holds), timer_(timer) {}

  // Records a fork of the session's process. Without a valid list, nothing can report the child's
  // end, so the session's host buffers are marked for retirement.
  void Add(uint64_t session, Fd list);
  // Gives back the memory that children no longer have. Returns whether there was any. It also runs
  // ten times a second while there is a child.
  bool Collect();

 private:
  struct Child {
    Fd list;
    std::vector<std::shared_ptr<void>> memory;  // for each word of the list
    uint64_t dropped = 0;                       // the list's first word, when it was last read
  };

  void CollectPeriodically();

  Allocator& allocator_;
  Holds& holds_;
  Timer& timer_;
  Mutex mutex_;
  std::list<Child> children_ ABSL_GUARDED_BY(mutex_);
  bool has_timer_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_NAMES_FORKED_CHILDREN_H_
