// The shared memory of a served name, and the steps that each party takes in it. It is part of the
// protocol, so a change to it needs a new protocol number.
//
// As in a channel (pages.h), a process may be killed between any two instructions. So there is no
// lock, each change of a call's state is one store, and no word is used as an index.
//
// A stub writes a request into its slot's buffers, and a replica overwrites that with the reply:
//
//   kFree --Submit--> kWaiting --Take--> kTaken --Settle--> kAnswered, kLost, or kWaiting again
//
// Withdraw() leads back to kFree from every phase but kTaken.
#ifndef BUFSRV_COMMON_RING_SERVICE_H_
#define BUFSRV_COMMON_RING_SERVICE_H_

#include <array>
#include <bit>
#include <vector>

#include "absl/time/time.h"
#include "common/ring/pages.h"

namespace bufsrv::ring {

inline constexpr int kMaxStubs = 4096;
inline constexpr int kMaxReplicas = 256;
inline constexpr int kCallsPerStub = 256;

// A set of the numbers below kSize.
template <int kSize>
class BitSet {
 public:
  void Insert(int number) { words_[number / 64].SetBits(Only(number % 64)); }
  void Erase(int number) { words_[number / 64].ClearBits(Only(number % 64)); }

  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (int word = 0; word < kSize / 64; ++word) {
      ForEachSeat(words_[word].Load(), [&](int bit) { visit(word * 64 + bit); });
    }
  }

 private:
  std::array<Word, kSize / 64> words_;
};

// A Word that has a time on the monotonic clock.
class TimeWord {
 public:
  absl::Time Load() const { return absl::FromUnixNanos(static_cast<int64_t>(word_.Load())); }
  void Store(absl::Time time) { word_.Store(absl::ToUnixNanos(time)); }

 private:
  Word word_;
};

struct CallState {
  // kLost: the replica has died, and its GPU may yet write to the slot's buffers.
  enum Phase : uint8_t { kFree, kWaiting, kTaken, kAnswered, kLost };

  static CallState Unpack(uint64_t word) { return std::bit_cast<CallState>(word); }
  uint64_t Pack() const { return std::bit_cast<uint64_t>(*this); }

  bool is_settled() const { return phase == kAnswered || phase == kLost; }
  // Whether other calls may share its batch.
  bool may_have_company(bool stacks) const { return !is_suspect && (!stacks || signature != 0); }

  uint64_t phase : 3 = kFree;
  uint64_t is_withdrawn : 1 = 0;  // Its caller has given up while it was kTaken.
  uint64_t is_suspect : 1 = 0;    // It may kill its replica, so it runs alone.
  uint64_t replica : 27 = 0;      // that has taken it
  // A hash of the request's structure. Only calls with the same one are stacked, and none with 0.
  uint64_t signature : 32 = 0;
};

// Indices of a call's two buffers.
enum Side : uint8_t { kHostSide, kGpuSide };

struct alignas(kCacheLine) CallSlot {
  CallState Load() const { return CallState::Unpack(state.Load()); }

  Word state;
  TimeWord arrival;
  TimeWord deadline;
  // The buffers' ids, or 0. While the call is kTaken, its replica may put larger ones here.
  std::array<Word, 2> buffers;
  Bell settled;  // a caller's thread waits here
};

struct StubPage {
  alignas(kCacheLine) Word is_open;  // The daemon writes it.
  TimeWord since;                    // when the stub last had its turn, or became busy
  BitSet<kCallsPerStub> in_use;      // has every slot that is not kFree
  Bell settled;                      // rings with each slot's, for event loops
  std::array<CallSlot, kCallsPerStub> calls;
};

// Pages are taken only when touched.
struct ServicePage {
  alignas(kCacheLine) Word arrivals;  // grows when a call becomes kWaiting
  Word drops;                         // grows when a buffer leaves its slot
  Bell changed;                       // replicas wait here for either

  // Until then, somebody waits for memory, so stubs keep no idle buffer.
  alignas(kCacheLine) TimeWord short_until;
  Word replicas;  // how many; the daemon writes it

  alignas(kCacheLine) Word calls;  // that have had a reply or an error
  Word failures;                   // of those, the errors
  Word batches;                    // how often a function has been started
  Word batched;                    // the sum of those batches' sizes

  alignas(kCacheLine) BitSet<kMaxStubs> busy;  // has every open stub with a slot in use
  std::array<StubPage, kMaxStubs> stubs;
};

static_assert(sizeof(CallSlot) == 64 && sizeof(ServicePage) == 704 + kMaxStubs * 16448);

// One slot, and the stub that it belongs to.
struct CallRef {
  StubPage* stub;
  CallSlot* slot;
};

// The stub's steps. The daemon withdraws the calls of one that has gone.

// Makes the call in a free slot wait. The slot's other words and both bit sets must be up to date.
void Submit(ServicePage& page, CallSlot& slot, uint32_t signature, bool is_suspect);
// Frees the slot, and returns the phase that it had. If that is kTaken, it only marks the call as
// withdrawn, and must be called again later.
CallState::Phase Withdraw(CallSlot& slot);
// Tells the replicas that buffers have left their slots.
void AnnounceDrop(ServicePage& page);

// The replica's steps. The daemon settles the calls of one that has gone.

struct Candidate {
  CallRef call;
  CallState state;
  absl::Time arrival;
  bool is_oldest = false;  // of its stub's waiting calls
};
struct Criteria {
  size_t count;
  bool stacks;
  const CallState* first = nullptr;  // of a batch that has been begun
};
// Returns up to `criteria.count` waiting calls that may share a batch, and are not past their
// deadlines. Stubs take turns: each gives one call before any gives a second, and the stub that has
// waited longest for its turn comes first.
std::vector<Candidate> Choose(ServicePage& page, const Criteria& criteria, absl::Time now);
// Returns false if the call is no longer waiting.
bool Take(const Candidate& candidate, int replica, absl::Time now);
// Moves a call that `replica` has taken to `phase`, and wakes whoever waits for that. It leaves any
// other call as it is. A withdrawn call never waits again.
void Settle(ServicePage& page, CallRef call, int replica, CallState::Phase phase);

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_SERVICE_H_
