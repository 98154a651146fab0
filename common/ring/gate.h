// A gate is a Word that says whether a process has finished with a slot. It is kOpen if the process
// has, kClosed if it has not, and pending if only its queued GPU work remains.
//
// A pending gate has the number of the process's board, and a serial number. The process's GPU
// writes that serial on the board when the work ends, so peers learn of it at once. Later the
// process's CPU sees the end too, and stores kOpen. So a peer that lacks the board, or finds the
// board's word reused, is only slower.
#ifndef BUFSRV_COMMON_RING_GATE_H_
#define BUFSRV_COMMON_RING_GATE_H_

#include <array>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/ring/word.h"

namespace bufsrv::ring {

inline constexpr uint64_t kOpen = 0;
inline constexpr uint64_t kClosed = 1;

// Returns a pending gate's value, for the work that ends when `serial` shows on board number
// `board`. Neither number may be 0.
constexpr uint64_t PendingGate(uint32_t board, uint32_t serial) {
  return uint64_t{board} << 32 | serial;
}
constexpr bool IsPending(uint64_t gate) { return gate >> 32 != 0; }

// The page where one process's GPU reports finished work. Each process has its own, so that no
// later process uses the words that a dead one's GPU may yet write.
struct Board {
  static constexpr uint32_t kWords = 1024;

  // Whether the GPU has written `serial`, and no later serial has taken its word.
  bool Shows(uint32_t serial) const {
    Step();
    return words[serial % kWords].load() == serial;
  }

  // The GPU stores `serial` in words[serial % kWords].
  std::array<std::atomic<uint32_t>, kWords> words;
};

// The boards that an endpoint has mapped, by the daemon's number for each. Not thread-safe.
class Boards {
 public:
  // Whether a gate with this value is open: it is kOpen, or is pending and its board shows its
  // serial. It counts as closed if its board is not mapped; TakeMissing() then names that board.
  bool IsOpen(uint64_t gate) {
    if (!IsPending(gate)) return gate == kOpen;
    const auto found = boards_.find(gate >> 32);
    if (found == boards_.end()) {
      missing_ = gate >> 32;
      return false;
    }
    return found->second != nullptr && found->second->Shows(static_cast<uint32_t>(gate));
  }

  // Returns the number of the last board that IsOpen() lacked since the previous call, or 0.
  uint32_t TakeMissing() { return std::exchange(missing_, 0); }

  // Records a mapped board; `board` is null if its process has gone. Returns false if all the other
  // boards were dropped to make room.
  bool Add(uint32_t id, std::shared_ptr<const Board> board) {
    constexpr size_t kMostKept = 128;  // twice as many as can be in use
    const bool room = boards_.size() < kMostKept;
    if (!room) boards_.clear();
    boards_[id] = std::move(board);
    return room;
  }

 private:
  absl::flat_hash_map<uint32_t, std::shared_ptr<const Board>> boards_;
  uint32_t missing_ = 0;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_GATE_H_
