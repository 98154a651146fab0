#include "common/memory/peers.h"

#include <array>
#include <atomic>

#include "common/memory/cuda_driver.h"

namespace bufsrv::gpu {
namespace {

// These have a bit for each GPU.
constinit std::atomic<uint64_t> allowed_peers = ~uint64_t{0};
constinit std::array<std::atomic<uint64_t>, kMaxGpus> tried_peers = {};

bool IsPeer(int from, int to) {
  int can = 0;
  return driver().device_can_access_peer(&can, from, to) == CUDA_SUCCESS && can != 0;
}

void EnableOneWay(int from, int to) {
  const uint64_t bit = uint64_t{1} << to;
  if ((tried_peers[from].fetch_or(bit) & bit) != 0 || !IsPeer(from, to)) return;
  // It fails if it is on already, or the GPU has too many peers. Copies work all the same.
  if (const auto scope = Scope::Enter(from); scope.ok()) {
    Check(cudaDeviceEnablePeerAccess(to, 0), "").IgnoreError();
  }
}

}  // namespace

absl::InlinedVector<int, 8> PeersOf(int index) {
  absl::InlinedVector<int, 8> peers;
  for (int other = 0; other < Count(); ++other) {
    if (other != index && (allowed_peers >> other & 1) != 0 && IsPeer(other, index)) {
      peers.push_back(other);
    }
  }
  return peers;
}

bool CanReach(int index, const void* pointer) {
  const auto scope = Scope::Enter(index);
  cudaPointerAttributes found = {};
  return scope.ok() && Check(cudaPointerGetAttributes(&found, pointer), "").ok() &&
         found.devicePointer == pointer;
}

void LimitPeers(const std::set<int>& gpus) {
  uint64_t allowed = 0;
  for (const int index : gpus) allowed |= uint64_t{1} << index;
  allowed_peers = allowed;
}

void EnablePeerAccess(int first, int second) {
  EnableOneWay(first, second);
  EnableOneWay(second, first);
}

}  // namespace bufsrv::gpu
