// Which GPUs can reach each other's memory. All of it is thread-safe.
#ifndef BUFSRV_COMMON_MEMORY_PEERS_H_
#define BUFSRV_COMMON_MEMORY_PEERS_H_

#include <set>

#include "absl/container/inlined_vector.h"

namespace bufsrv::gpu {

// Returns the other GPUs whose kernels the hardware lets reach that GPU's memory. Makes no context.
absl::InlinedVector<int, 8> PeersOf(int index);

// Whether a kernel on that GPU could use the pointer now, as far as CUDA says. Makes its context.
bool CanReach(int index, const void* pointer);

// From now on, only these GPUs count as peers, so that the process leaves the others alone.
void LimitPeers(const std::set<int>& gpus);

// Lets copies between two GPUs' cudaMalloc memory go directly, where the hardware can. Makes both
// contexts.
void EnablePeerAccess(int first, int second);

}  // namespace bufsrv::gpu

#endif  // BUFSRV_COMMON_MEMORY_PEERS_H_
