#include "common/ring/service.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace bufsrv::ring {
namespace {

void AnnounceArrival(ServicePage& page) {
  page.arrivals.Increment();
  page.changed.Ring();
}

// Sets `calls` to those of the stub that wait and are in time, the oldest first.
void FindWaiting(StubPage& stub, absl::Time now, std::vector<Candidate>& calls) {
  calls.clear();
  stub.in_use.ForEach([&](int index) {
    CallSlot& slot = stub.calls[index];
    const CallState state = slot.Load();
    if (state.phase == CallState::kWaiting && slot.deadline.Load() > now) {
      calls.push_back({{&stub, &slot}, state, slot.arrival.Load()});
    }
  });
  std::ranges::sort(calls, {}, &Candidate::arrival);
  if (!calls.empty()) calls.front().is_oldest = true;
}

bool MayShareBatch(CallState first, CallState other, bool stacks) {
  return first.may_have_company(stacks) && other.may_have_company(stacks) &&
         (!stacks || first.signature == other.signature);
}

}  // namespace

void Submit(ServicePage& page, CallSlot& slot, uint32_t signature, bool is_suspect) {
  slot.state.Store(
      CallState{.phase = CallState::kWaiting, .is_suspect = is_suspect, .signature = signature}
          .Pack());
  AnnounceArrival(page);
}

CallState::Phase Withdraw(CallSlot& slot) {
  for (;;) {
    const CallState state = slot.Load();
    CallState next = state;
    next.is_withdrawn = 1;
    if (slot.state.Replace(state.Pack(), state.phase == CallState::kTaken ? next.Pack() : 0)) {
      return static_cast<CallState::Phase>(state.phase);
    }
  }
}

void AnnounceDrop(ServicePage& page) {
  page.drops.Increment();
  page.changed.Ring();
}

std::vector<Candidate> Choose(ServicePage& page, const Criteria& criteria, absl::Time now) {
  std::vector<std::pair<absl::Time, int>> turns;
  page.busy.ForEach([&](int stub) { turns.emplace_back(page.stubs[stub].since.Load(), stub); });
  std::ranges::make_heap(turns, std::greater());

  std::vector<Candidate> waiting;
  std::vector<Candidate> chosen;
  std::vector<std::pair<size_t, Candidate>> later;  // with each one's place among its stub's
  for (; !turns.empty() && chosen.size() < criteria.count; turns.pop_back()) {
    std::ranges::pop_heap(turns, std::greater());
    size_t place = 0;
    FindWaiting(page.stubs[turns.back().second], now, waiting);
    for (const Candidate& call : waiting) {
      const CallState* const first =
          criteria.first != nullptr || chosen.empty() ? criteria.first : &chosen.front().state;
      if (first != nullptr && !MayShareBatch(*first, call.state, criteria.stacks)) {
        continue;
      }
      place == 0 ? chosen.push_back(call) : later.push_back({place, call});
      if (++place == criteria.count) break;
    }
  }
  std::ranges::sort(later, {},
                    [](const auto& each) { return std::pair(each.first, each.second.arrival); });
  for (size_t next = 0; next < later.size() && chosen.size() < criteria.count; ++next) {
    chosen.push_back(later[next].second);
  }
  return chosen;
}

bool Take(const Candidate& candidate, int replica, absl::Time now) {
  CallState taken = candidate.state;
  taken.phase = CallState::kTaken;
  taken.replica = replica;
  if (!candidate.call.slot->state.Replace(candidate.state.Pack(), taken.Pack())) return false;
  // Only the oldest call uses a turn up. Otherwise younger ones of a common shape could starve it.
  if (candidate.is_oldest) candidate.call.stub->since.Store(now);
  return true;
}

void Settle(ServicePage& page, CallRef call, int replica, CallState::Phase phase) {
  CallState next;
  for (CallState state = call.slot->Load();; state = call.slot->Load()) {
    if (state.phase != CallState::kTaken || std::cmp_not_equal(+state.replica, replica)) return;
    next = state;
    next.phase = phase == CallState::kWaiting && state.is_withdrawn ? CallState::kAnswered : phase;
    if (call.slot->state.Replace(state.Pack(), next.Pack())) break;
  }
  if (next.phase == CallState::kWaiting) return AnnounceArrival(page);
  call.slot->settled.Ring();
  call.stub->settled.Ring();
}

}  // namespace bufsrv::ring
