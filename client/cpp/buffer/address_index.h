// Finds the owner of the daemon's memory at an address, for arrays that a framework hands back.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_ADDRESS_INDEX_H_
#define BUFSRV_CLIENT_CPP_BUFFER_ADDRESS_INDEX_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>

#include "client/cpp/buffer/internals.h"

namespace bufsrv::internal {

// Lists an owner's addresses in the process's index until it is destroyed. Two ranges must begin at
// the same address, or else not overlap. A forked child inherits the index. Thread-safe.
class IndexedRange {
 public:
  struct Found {
    std::shared_ptr<Owner> owner;
    std::byte* base;
  };
  using Key = std::tuple<uintptr_t, uintptr_t, const void*>;  // begin, end, and a unique pointer

  IndexedRange(const std::shared_ptr<Owner>& owner, const std::byte* base, int64_t bytes);
  IndexedRange(IndexedRange&&) = delete;
  ~IndexedRange();

  // An owner of all these bytes. While the index is unchanged, each part of a buffer gives the
  // same one.
  static std::optional<Found> Find(const void* address, int64_t bytes);

  // Call the first before fork(), and the second after it in both processes.
  static void BeforeFork();
  static void AfterFork();

 private:
  const Key key_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_ADDRESS_INDEX_H_
