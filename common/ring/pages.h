// The layout of a channel's shared memory: one ChannelPage, and a Ring for each writer. It is part
// of the protocol, so a change to it needs a new protocol number.
//
// A process may be killed between any two instructions. So there is no lock, each change of state
// is one store, and a reader closes its `reading` gate before it takes the frame. Any word may
// contain garbage: none is used as an index or as a loop's bound without a check.
#ifndef BUFSRV_COMMON_RING_PAGES_H_
#define BUFSRV_COMMON_RING_PAGES_H_

#include <array>
#include <bit>
#include <cstddef>
#include <span>

#include "bufsrv/mode.h"
#include "common/ring/gate.h"

namespace bufsrv::ring {

// A seat is a reader's index in its channel. It is the same in each of the channel's rings.
inline constexpr int kSeats = 64;
inline constexpr int kMaxSlots = 1024;
inline constexpr size_t kCacheLine = 64;

// A set of seats.
using Seats = uint64_t;
constexpr Seats Only(int seat) { return Seats{1} << seat; }

template <typename Visit>
void ForEachSeat(Seats seats, const Visit& visit) {
  for (; seats != 0; seats &= seats - 1) visit(std::countr_zero(seats));
}

struct ChannelPage {
  // The daemon writes these.
  alignas(kCacheLine) Word version;  // grows when a writer comes or goes, or memory is dropped
  Word deleted;
  Word attached;  // the Seats of open readers
  Word seated;    // `attached`, plus the Seats of closed readers that still have frames
  std::array<Word, kSeats> pids;

  // In queue mode, by seat: 0, or while the reader waits for a frame, 1 + the epoch that it reads.
  alignas(kCacheLine) std::array<Word, kSeats> waiting;

  alignas(kCacheLine) Word stamps;  // orders frames across the rings
  alignas(kCacheLine) Bell frames;  // readers wait here
};

// In queue mode, which reader has a slot's frame. The writer reuses the slot when the state is
// kAcknowledged and that reader's `reading` gate is open.
struct Assignment {
  enum State : uint8_t { kFree, kWaiting, kTaken, kReturned, kAcknowledged };
  static constexpr uint64_t kMostDeliveries = (1 << 20) - 1;  // `deliveries` stops growing here

  static Assignment Unpack(uint64_t word) { return std::bit_cast<Assignment>(word); }
  uint64_t Pack() const { return std::bit_cast<uint64_t>(*this); }

  // Whether the frame returns to the queue if its reader dies now. `reading` is that reader's gate:
  // an acknowledgement counts only once the GPU work on the frame has ended.
  bool MayReturn(uint64_t reading) const {
    return state == kTaken || (state == kAcknowledged && IsPending(reading));
  }

  // The sequence and the count make each value unique, so that Replace() never mistakes an old one
  // for it.
  uint64_t state : 3 = kFree;
  uint64_t is_idle : 1 = 0;  // Other readers may reach the end without waiting for this frame.
  uint64_t seat : 6 = 0;
  uint64_t deliveries : 20 = 0;
  uint64_t sequence : 34 = 0;
};

struct alignas(kCacheLine) Slot {
  Word number;      // the frame's sequence + 1, or 0 if there is none
  Word stamp;       // from ChannelPage::stamps; a frame that returns to its queue gets a new one
  Word written;     // a gate that opens when the frame's data is finished
  Word lent;        // a gate that opens when the writer's own views of the slot are gone
  Word assignment;  // queue mode: an Assignment; broadcast mode: the Seats that it was sent to
  Word buffer;      // the id of the slot's memory; 0 while it is replaced, or once it is dropped
  Word tainted;     // a failed reader or a forked child may touch it, so it needs new memory
  Word order;       // in slots[i]: which slot has the latest frame whose sequence % slots is i
};

struct RingHeader {
  alignas(kCacheLine) Word head;  // how many frames are published

  // The daemon writes these.
  alignas(kCacheLine) Word floor;  // frames from here on wait for a reader to come; or kNoFloor
  Word ended;                      // the writer has closed, or is lost
  Word gone;                       // the daemon has dropped the ring
  Word returns;                    // grows when frames return to the queue; readers write it too

  alignas(kCacheLine) Word next;  // in queue mode, no earlier frame waits for its first reader
  alignas(kCacheLine) Bell room;  // the writer waits here
};
inline constexpr uint64_t kNoFloor = UINT64_MAX;

// A view of a ring's memory: the header, the slots, the seats, and each slot's description.
class Ring {
 public:
  // Room for the largest description. Pages are taken only when touched.
  static constexpr size_t kDescriptionBytes = 60 << 10;

  static size_t BytesFor(int slots) { return DescriptionsAt(slots) + slots * kDescriptionBytes; }

  Ring(ChannelPage& channel, std::byte* memory, int slots, Mode mode)
      : channel_(&channel), memory_(memory), slots_(slots), mode_(mode) {}

  ChannelPage& channel() const { return *channel_; }
  int slots() const { return slots_; }
  Mode mode() const { return mode_; }

  RingHeader& header() const { return *reinterpret_cast<RingHeader*>(memory_); }
  Slot& slot(int index) const {
    return reinterpret_cast<Slot*>(memory_ + sizeof(RingHeader))[index];
  }
  // The index of the slot that frame `sequence` was published in. Valid only until frame
  // `sequence + slots()` is published.
  int SlotOf(uint64_t sequence) const {
    return static_cast<int>(slot(static_cast<int>(sequence % slots_)).order.Load() % slots_);
  }
  // Outside queue mode, the first frame that the reader has neither taken nor skipped.
  Word& cursor(int seat) const { return SeatAt(seat)[0]; }
  // A gate that is open unless the reader in `seat` is using slot `index`.
  Word& reading(int seat, int index) const { return SeatAt(seat)[1 + index]; }
  std::span<std::byte> description(int index) const {
    return {memory_ + DescriptionsAt(slots_) + index * kDescriptionBytes, kDescriptionBytes};
  }

 private:
  static size_t SeatsAt(int slots) { return sizeof(RingHeader) + slots * sizeof(Slot); }
  static size_t SeatBytes(int slots) {
    return ((1 + slots) * sizeof(Word) + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  static size_t DescriptionsAt(int slots) { return SeatsAt(slots) + kSeats * SeatBytes(slots); }

  Word* SeatAt(int seat) const {
    return reinterpret_cast<Word*>(memory_ + SeatsAt(slots_) + seat * SeatBytes(slots_));
  }

  ChannelPage* channel_;
  std::byte* memory_;
  int slots_;
  Mode mode_;
};

static_assert(sizeof(ChannelPage) == 1216 && sizeof(RingHeader) == 256 && sizeof(Slot) == 64 &&
              sizeof(Board) == 4096);

// The result of looking for a free slot or for a frame, which tells the caller how to wait.
enum class Readiness : uint8_t {
  kNothing,  // there is none; sleep until the bell rings
  kPending,  // one waits for GPU work; poll, since a GPU rings no bell
  kReady,
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_PAGES_H_
