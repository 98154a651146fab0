#include <algorithm>

#include "bench/frame_work.h"

namespace bufsrv::bench {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocks = kFrameWords / 4 / kThreads;

__device__ uint32_t wrong_on_gpu = 0;
uint32_t wrong_on_host = 0;

__global__ void FillKernel(uint4* frame, uint32_t value) {
  frame[blockIdx.x * kThreads + threadIdx.x] = {value, value, value, value};
}

__global__ void VerifyKernel(const uint4* frame, uint32_t value) {
  const uint4 words = frame[blockIdx.x * kThreads + threadIdx.x];
  if (words.x != value || words.y != value || words.z != value || words.w != value) {
    wrong_on_gpu = 1;
  }
}

}  // namespace

void Fill(bool gpu, void* frame, uint32_t value) {
  if (gpu) {
    FillKernel<<<kBlocks, kThreads>>>(static_cast<uint4*>(frame), value);
  } else {
    std::fill_n(static_cast<uint32_t*>(frame), kFrameWords, value);
  }
}

void Verify(bool gpu, const void* frame, uint32_t value) {
  if (gpu) {
    VerifyKernel<<<kBlocks, kThreads>>>(static_cast<const uint4*>(frame), value);
    return;
  }
  const auto* const words = static_cast<const uint32_t*>(frame);
  uint32_t wrong = 0;
  for (int64_t index = 0; index < kFrameWords; ++index) wrong |= words[index] ^ value;
  wrong_on_host |= wrong;
}

bool AllWereRight(bool gpu) {
  uint32_t wrong = wrong_on_host;
  return (!gpu || cudaMemcpyFromSymbol(&wrong, wrong_on_gpu, sizeof wrong) == cudaSuccess) &&
         wrong == 0;
}

}  // namespace bufsrv::bench
