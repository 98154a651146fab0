// Stands in for the CUDA driver and runtime, as far as fences use them: streams, events and stream
// writes. It checks bufsrv's logic on a host with no GPU, and says nothing about CUDA itself.
#ifndef BUFSRV_TESTS_CPP_SIMULATED_GPU_H_
#define BUFSRV_TESTS_CPP_SIMULATED_GPU_H_

#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)

namespace bufsrv::test::simulated {

// There are two GPUs. The second has no context until AddGpu().
void AddGpu();
uintptr_t NewStream(int index = 0);
// Queues work that runs when Finish() is called, and that the stream's later work follows.
void Launch(uintptr_t stream, std::function<void()> kernel);
void Finish(uintptr_t stream);

// From now on, every call on the first GPU fails as in a context that has faulted.
void Fault();
// Meanwhile they fail with an error that leaves its work running.
void SetRefusing(bool refusing);
void SetCapturing(bool capturing);
// Call it before the first fence.
void RefusePinning();
int PinningsOnThisThread();
// How many words streams have written.
int StreamWrites();

}  // namespace bufsrv::test::simulated

#pragma GCC visibility pop

#endif  // BUFSRV_TESTS_CPP_SIMULATED_GPU_H_
