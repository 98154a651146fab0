#ifndef BUFSRV_SERVER_MEMORY_BLOCK_H_
#define BUFSRV_SERVER_MEMORY_BLOCK_H_

#include <atomic>
#include <memory>
#include <optional>

#include "bufsrv/device.h"
#include "bufsrv/layout.h"
#include "common/core/bundle_table.h"
#include "server/memory/pool.h"

namespace bufsrv::server {

// How a buffer is to be made, beside its device and its layout.
struct Traits {
  bool durable = false;
  uint64_t maker = 0;  // the session whose limit it counts against, if any
  // On a GPU. By default the allocator's own kind, or for a durable buffer VMM.
  std::optional<MemoryKind> kind = {};
};

// The daemon's record of one buffer. Names, holds, tickets and slots share it, and its memory goes
// back to the pool with the last of them. Thread-safe.
struct Block {
  using Table = std::shared_ptr<const BundleTable>;

  ~Block() { delete shared_table.load(); }

  std::byte* data() const {
    return extent.allocation != nullptr ? extent.allocation->region->data() + extent.offset
                                        : nullptr;
  }

  // Null unless the buffer is a bundle.
  Table table() const {
    const Table* const set = shared_table;
    return set != nullptr ? *set : nullptr;
  }
  // Makes the buffer a bundle. False if it is one already.
  bool SetTable(Table table) {
    const Table* const fresh = new Table(std::move(table));
    const Table* none = nullptr;
    if (shared_table.compare_exchange_strong(none, fresh)) return true;
    delete fresh;
    return false;
  }

  const uint64_t id;
  const Device device;
  const Layout layout;  // as it was made: C order
  const Extent extent;  // with no allocation if there are no bytes
  const Traits traits;
  // Set when a client dies or forks while it holds this: its kernels, or its child, may still use
  // it.
  std::atomic<bool> retire = false;
  std::atomic<const Table*> shared_table = nullptr;  // owned; use table() and SetTable()
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_BLOCK_H_
