#include "client/cpp/buffer/live_holds.h"

#include <pthread.h>
#include <sys/mman.h>

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "client/cpp/runtime/exit.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::internal {
namespace {

// One session's host holds at a fork, and the shared list of their request ids.
struct ForkList {
  size_t bytes() const { return (holds.size() + 1) * sizeof(uint64_t); }

  std::vector<HeldMemory*> holds;
  std::atomic<uint64_t>* words = nullptr;  // null if the list could not be made
};

struct LiveHolds {
  Mutex mutex;  // guards the rest, and is held across fork()
  absl::flat_hash_set<HeldMemory*> holds;
  absl::flat_hash_map<Connection*, ForkList> fork_lists;
  bool has_exit_task = false;
  bool has_started_cuda =
      true;  // If not, only threads write, and they end before the socket closes.
};

LiveHolds* forking = nullptr;

// Maps and fills the list, and returns its memfd. Invalid if that fails.
Fd MakeList(ForkList& list) {
  Fd memfd(memfd_create("bufsrv-fork", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (ftruncate(memfd.get(), static_cast<off_t>(list.bytes())) != 0) return {};
  void* const words =
      mmap(nullptr, list.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, memfd.get(), 0);
  if (words == MAP_FAILED) return {};
  list.words = static_cast<std::atomic<uint64_t>*>(words);
  for (size_t index = 0; index < list.holds.size(); ++index) {
    list.words[index + 1] = list.holds[index]->request;
  }
  return memfd;
}

void ReportFork() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  auto& live = OnePerProcess<LiveHolds>();
  live.mutex.Lock();
  forking = &live;
  for (HeldMemory* const hold : live.holds) {
    if (!hold->device.is_gpu()) live.fork_lists[&hold->session->connection()].holds.push_back(hold);
  }
  v1::SessionMessage message;
  message.set_forked(true);
  for (auto& [connection, list] : live.fork_lists) connection->Send(message, MakeList(list));
  MappingCache::BeforeFork();
  IndexedRange::BeforeFork();
}

void UnmapListsInParent() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  IndexedRange::AfterFork();
  MappingCache::AfterFork(/*in_child=*/false);
  for (const auto& [connection, list] : std::exchange(forking->fork_lists, {})) {
    if (list.words != nullptr) munmap(list.words, list.bytes());
  }
  forking->mutex.Unlock();
}

void AdoptListsInChild() {
  IndexedRange::AfterFork();
  MappingCache::AfterFork(/*in_child=*/true);
  for (const auto& [connection, list] : forking->fork_lists) {
    for (size_t index = 0; index < list.holds.size(); ++index) {
      HeldMemory& hold = *list.holds[index];
      if (list.words != nullptr) hold.inherited = {list.words, index + 1};
      if (hold.is_slot && hold.slot_uses == 0) hold.DropInherited();
    }
  }
}

void NoteWhetherCudaStarted() {
  auto& live = OnePerProcess<LiveHolds>();
  MutexLock lock(&live.mutex);
  live.has_started_cuda = live.holds.empty() || !gpu::NeverStarted();
}

void ReportUntouched() {
  auto& live = OnePerProcess<LiveHolds>();
  MutexLock lock(&live.mutex);
  for (const HeldMemory* const hold : live.holds) {
    if (live.has_started_cuda && (hold->exposed || hold->used_by_library)) continue;
    v1::SessionMessage message;
    message.set_untouched(hold->request);
    hold->session->connection().Send(message);
  }
}

}  // namespace

void HeldMemory::DropInherited() {
  range.reset();
  readonly_range.reset();
  region.reset();
  readonly_region.reset();
  const std::optional<ListEntry> entry = std::exchange(inherited, std::nullopt);
  // A grandchild shares the list, so after a second fork the memory is kept until both have gone.
  if (!entry || entry->fork.is_inherited() || entry->fork.has_forked_since()) return;
  entry->words[entry->index] = 0;
  ++entry->words[0];
}

void AddLiveHold(HeldMemory& hold) {
  // Not at start-up, since a child's handlers must run after the one that changes Generation().
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { pthread_atfork(ReportFork, UnmapListsInParent, AdoptListsInChild); });
  auto& live = OnePerProcess<LiveHolds>();
  MutexLock lock(&live.mutex);
  if (!std::exchange(live.has_exit_task, true)) {
    AddExitTask({NoteWhetherCudaStarted, ReportUntouched});
  }
  live.holds.insert(&hold);
}

void RemoveLiveHold(HeldMemory& hold) {
  auto& live = OnePerProcess<LiveHolds>();
  MutexLock lock(&live.mutex);
  live.holds.erase(&hold);
}

}  // namespace bufsrv::internal
