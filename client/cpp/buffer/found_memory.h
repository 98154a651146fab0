// The daemon's memory behind an address.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_FOUND_MEMORY_H_
#define BUFSRV_CLIENT_CPP_BUFFER_FOUND_MEMORY_H_

#include <memory>
#include <optional>

#include "client/cpp/buffer/address_index.h"

namespace bufsrv::internal {

class Session;

// A buffer, a follower or a channel's slot that this process has. It keeps that alive, but does not
// keep a slot from being reused.
class FoundMemory {
 public:
  // The one that has all these bytes. It never finds a buffer that has counted views, nor a parent
  // process's GPU memory.
  static std::optional<FoundMemory> At(const void* address, int64_t bytes);

  // The same for all parts of one buffer.
  const void* identity() const { return found_.owner.get(); }
  bool is_slot() const;
  bool is_follower() const { return found_.owner->follower() != nullptr; }
  int64_t OffsetOf(const void* address) const {
    return static_cast<const std::byte*>(address) - found_.base;
  }

  // Its bytes, from the first. A follower gives the version that it shows now, with no address.
  absl::StatusOr<Buffer> Bytes() const;
  // A session with its daemon.
  absl::StatusOr<std::shared_ptr<Session>> FindSession() const;

 private:
  explicit FoundMemory(IndexedRange::Found found) : found_(std::move(found)) {}

  IndexedRange::Found found_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_FOUND_MEMORY_H_
