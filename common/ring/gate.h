// A gate is a Word that says whether a process has finished with a slot: kOpen, kHeld, or a token
// for GPU work that has yet to end.
//
// A token names a word on the board of the process that issued it. That process's GPU writes the
// word when the work ends, so peers learn of it at once. Later its CPU sees that too, and replaces
// the token with kOpen. So a peer that lacks the board, or finds the word reused, is only slower.
#ifndef BUFSRV_COMMON_RING_GATE_H_
#define BUFSRV_COMMON_RING_GATE_H_

#include <array>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/ring/word.h"

namespace bufsrv::ring {

inline constexpr uint64_t kOpen = 0;
inline constexpr uint64_t kHeld = 1;

// Returns the token for the work that ends when `mark` shows on board number `board`. Neither
// number may be 0.
constexpr uint64_t MakeToken(uint32_t board, uint32_t mark) { return uint64_t{board} << 32 | mark; }
constexpr bool IsToken(uint64_t gate) { return gate >> 32 != 0; }

// The page where one process's GPU reports finished work. Each process has its own, so that no
// later process uses the words that a dead one's GPU may yet write.
struct Board {
  static constexpr uint32_t kWords = 1024;

  // Whether the GPU has written `mark`, and no later mark has taken its word.
  bool Shows(uint32_t mark) const {
    Step();
    return words[mark % kWords].load() == mark;
  }

  // The GPU stores `mark` in words[mark % kWords].
  std::array<std::atomic<uint32_t>, kWords> words;
};

// The boards that an endpoint has mapped, by the daemon's number for each. Not thread-safe.
class Boards {
 public:
  // Whether a gate with this value is open: it is kOpen, or a token whose board shows its mark. A
  // token counts as closed if its board is not mapped; TakeMissing() then names that board.
  bool IsOpen(uint64_t gate) {
    if (!IsToken(gate)) return gate == kOpen;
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
