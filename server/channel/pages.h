// The small shared pages that channels coordinate through. Each is a memfd of its own, outside the
// pools, so that none is ever used twice.
#ifndef BUFSRV_SERVER_CHANNEL_PAGES_H_
#define BUFSRV_SERVER_CHANNEL_PAGES_H_

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "common/memory/memory.h"

namespace bufsrv::server {

struct Page {
  uint32_t id;
  std::unique_ptr<Region> region;  // null for a client's board, which the daemon only passes on
  Fd board;
};
using PagePtr = std::shared_ptr<const Page>;

// Makes pages, numbers them, and finds them by number. It must outlive its pages. Not thread-safe,
// and dropping the last PagePtr to a page counts as a call.
class Pages {
 public:
  // Returns a new page of `bytes` bytes, filled with zeros.
  absl::StatusOr<PagePtr> Make(int64_t bytes);
  // Makes a page of a client's board. Returns null unless `descriptor` is a memfd of a Board's size
  // that is sealed against shrinking, so that peers can safely map it.
  PagePtr AdoptBoard(Fd descriptor);
  // A copy of the page's memfd. Invalid if the page is gone.
  Fd DescriptorOf(uint32_t id) const;

 private:
  PagePtr Add(std::unique_ptr<Region> region, Fd board);

  absl::flat_hash_map<uint32_t, const Page*> pages_;
  uint32_t last_id_ = 0;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CHANNEL_PAGES_H_
