#include "server/channel/services.h"

#include <algorithm>

#include "common/util/clock.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::server {

using ring::CallState;

template <typename Visit>
void Services::Service::ForEachCall(const Visit& visit) const {
  for (size_t index = 0; index < is_open.size(); ++index) {
    ring::StubPage& stub = page().stubs[index];
    stub.in_use.ForEach([&](int call) { visit(ring::CallRef{&stub, &stub.calls[call]}); });
  }
}

absl::StatusOr<int> Services::Service::AddStub() {
  // A replica may still write to the slots of a stub that has gone.
  const auto is_taken = [](const ring::CallSlot& slot) {
    return slot.Load().phase == CallState::kTaken;
  };
  for (int index = 0; index < ring::kMaxStubs; ++index) {
    if (index == std::ssize(is_open)) is_open.push_back(false);
    ring::StubPage& stub = page().stubs[index];
    if (is_open[index] || std::ranges::any_of(stub.calls, is_taken)) continue;
    for (int call = 0; call < ring::kCallsPerStub; ++call) {
      stub.calls[call].state.Store(0);
      for (ring::Word& buffer : stub.calls[call].buffers) buffer.Store(0);
      stub.in_use.Erase(call);
    }
    stub.is_open.Store(1);
    is_open[index] = true;
    return index;
  }
  return Invalid("the name has ", ring::kMaxStubs, " stubs, which is the limit");
}

absl::StatusOr<int> Services::Service::AddReplica(int pid) {
  for (int index = 0; index < ring::kMaxReplicas; ++index) {
    if (!replicas.emplace(index, pid).second) continue;
    page().replicas.Store(replicas.size());
    return index;
  }
  return Invalid("the name has ", ring::kMaxReplicas, " replicas, which is the limit");
}

void Services::Service::RemoveStub(int index) {
  ring::StubPage& stub = page().stubs[index];
  page().busy.Erase(index);
  stub.in_use.ForEach([&](int call) { ring::Withdraw(stub.calls[call]); });
  stub.is_open.Store(0);
  ring::AnnounceDrop(page());
  is_open[index] = false;
}

void Services::Service::RemoveReplica(int index) {
  ForEachCall([&](ring::CallRef call) { ring::Settle(page(), call, index, CallState::kLost); });
  // The replica may have died between a change and its announcement.
  page().busy.ForEach([&](int stub) { page().stubs[stub].settled.RingAgain(); });
  page().arrivals.Increment();
  ring::AnnounceDrop(page());
  replicas.erase(index);
  page().replicas.Store(replicas.size());
}

absl::StatusOr<v1::JoinResponse> Services::Join(const RequestId& id, const std::string& name,
                                                bool is_replica) {
  RETURN_IF_ERROR(CheckName(name));
  MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const int pid, holds_.PidOfUnused(id));
  if (members_.contains(id)) return Invalid("hold_id ", id.number, " is in use");
  auto found = named_.find(name);
  if (found == named_.end()) {
    ASSIGN_OR_RETURN(auto region, HostMemory()->Allocate(sizeof(ring::ServicePage)));
    found = named_.try_emplace(name).first;
    found->second.region = std::move(region);
  }
  ASSIGN_OR_RETURN(const int index,
                   is_replica ? found->second.AddReplica(pid) : found->second.AddStub());
  members_[id] = {found, is_replica, index};
  v1::JoinResponse response;
  response.set_index(index);
  return response;
}

Fd Services::DescriptorOf(const RequestId& id) {
  MutexLock lock(&mutex_);
  const auto found = members_.find(id);
  if (found == members_.end()) return {};
  return Fd::CopyOf(found->second.service->second.region->descriptor());
}

void Services::Remove(RequestId first, RequestId last) {
  MutexLock lock(&mutex_);
  for (auto next = members_.lower_bound(first); next != members_.end() && next->first <= last;
       next = members_.erase(next)) {
    const auto& [named, is_replica, index] = next->second;
    Service& service = named->second;
    is_replica ? service.RemoveReplica(index) : service.RemoveStub(index);
    if (service.replicas.empty() && service.CountStubs() == 0) named_.erase(named);
  }
}

void Services::AddUntouchedBy(uint64_t session, absl::flat_hash_set<uint64_t>& untouched) {
  MutexLock lock(&mutex_);
  for (auto next = members_.lower_bound({session, 0});
       next != members_.end() && next->first.session == session; ++next) {
    const auto& [named, is_replica, index] = next->second;
    const Service& service = named->second;
    if (!is_replica) {
      // A stub writes host memory with its CPU alone, and GPU memory only before it submits a call.
      for (const ring::CallSlot& slot : service.page().stubs[index].calls) {
        untouched.insert(slot.buffers[ring::kHostSide].Load());
        if (slot.Load().phase != CallState::kFree) {
          untouched.insert(slot.buffers[ring::kGpuSide].Load());
        }
      }
      continue;
    }
    for (size_t stub = 0; stub < service.is_open.size(); ++stub) {
      for (const ring::CallSlot& slot : service.page().stubs[stub].calls) {
        const CallState state = slot.Load();
        if (state.phase == CallState::kTaken && std::cmp_equal(+state.replica, index)) continue;
        for (const ring::Word& buffer : slot.buffers) untouched.insert(buffer.Load());
      }
    }
  }
}

std::vector<v1::Service> Services::List(const std::string& prefix) {
  std::vector<v1::Service> list;
  const absl::Time now = MonotonicNow();
  MutexLock lock(&mutex_);
  for (auto next = named_.lower_bound(prefix);
       next != named_.end() && next->first.starts_with(prefix); ++next) {
    const Service& service = next->second;
    v1::Service& out = list.emplace_back();
    out.set_name(next->first);
    for (const auto& [index, pid] : service.replicas) out.add_replicas(pid);
    out.set_stubs(service.CountStubs());
    service.ForEachCall([&](ring::CallRef call) {
      if (call.slot->Load().phase == CallState::kWaiting && call.slot->deadline.Load() > now) {
        out.set_waiting(out.waiting() + 1);
      }
    });
    out.set_calls(service.page().calls.Load());
    out.set_failures(service.page().failures.Load());
    out.set_batches(service.page().batches.Load());
    out.set_batched_calls(service.page().batched.Load());
  }
  return list;
}

}  // namespace bufsrv::server
