// The work on each side of a stream of frames, on the GPU or on host memory.
#ifndef BUFSRV_BENCH_FRAME_WORK_H_
#define BUFSRV_BENCH_FRAME_WORK_H_

#include <cstdint>

namespace bufsrv::bench {

inline constexpr int64_t kFrameWords = (6 << 20) / sizeof(uint32_t);

// On a GPU, these only queue a kernel on the default stream.
void Fill(bool gpu, void* frame, uint32_t value);
void Verify(bool gpu, const void* frame, uint32_t value);

// Waits for the work. False if Verify() has seen a wrong word.
bool AllWereRight(bool gpu);

}  // namespace bufsrv::bench

#endif  // BUFSRV_BENCH_FRAME_WORK_H_
