// Stands in for the CUDA driver and runtime, as far as fences use them: streams, events and stream
// writes. It checks bufsrv's logic on a host with no GPU, and says nothing about CUDA itself.
#ifndef BUFSRV_TESTS_CPP_SIMULATED_GPU_H_
#define BUFSRV_TESTS_CPP_SIMULATED_GPU_H_

#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)

namespace bufsrv::test::simulated {

uintptr_t NewStream();
// Queues work that runs when Finish() is called, and that the stream's later work follows.
void Launch(uintptr_t stream, std::function<void()> kernel);
void Finish(uintptr_t stream);

// From now on, every call fails as in a context that has faulted.
void Fault();
void SetCapturing(bool capturing);
// Call it before the first fence.
void RefusePinning();
// How many words streams have written.
int StreamWrites();

}  // namespace bufsrv::test::simulated

#pragma GCC visibility pop

#endif  // BUFSRV_TESTS_CPP_SIMULATED_GPU_H_
