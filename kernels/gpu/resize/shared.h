// How the strip kernel names places in shared memory.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_SHARED_H_
#define BUFSRV_KERNELS_GPU_RESIZE_SHARED_H_

#include "kernels/gpu/parts.h"

namespace bufsrv::kernels {

// Values that one instruction loads.
template <typename T, int kCount>
struct alignas(Min<size_t>(sizeof(T) * kCount, kVectorBytes)) Aligned {
  T of[kCount];
};

// The *address* of an offset in the block's shared memory. Tables and inner loops keep addresses,
// which saves an addition for each access. An address has its offset's alignment.
BUFSRV_INLINE uint32_t SharedAddress([[maybe_unused]] const Thread& thread, uint32_t offset) {
#ifdef __CUDA_ARCH__
  return static_cast<uint32_t>(__cvta_generic_to_shared(thread.shared)) + offset;
#else
  return offset;
#endif
}

// Loads 1, 4, 8, 16 or 32 bytes that were stored before the last barrier.
template <typename T>
BUFSRV_INLINE T LoadShared([[maybe_unused]] const Thread& thread, uint32_t address) {
#ifdef __CUDA_ARCH__
  // Not through __cvta_shared_to_generic(), on which nvcc 13.0 can loop for ever.
  if constexpr (sizeof(T) >= kVectorBytes) {
    Aligned<uint64_t, sizeof(T) / 8> halves;
    BUFSRV_UNROLL
    for (int i = 0; i < sizeof(T) / 8; i += 2) {
      asm volatile("ld.shared.v2.b64 {%0, %1}, [%2];"
                   : "=l"(halves.of[i]), "=l"(halves.of[i + 1])
                   : "r"(address + 8 * i));
    }
    return BitCast<T>(halves);
  } else {
    Register<sizeof(T)> bits;
    if constexpr (sizeof(T) == 1)
      asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(address));
    if constexpr (sizeof(T) == 4)
      asm volatile("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(address));
    if constexpr (sizeof(T) == 8)
      asm volatile("ld.shared.b64 %0, [%1];" : "=l"(bits) : "r"(address));
    __builtin_assume(bits == static_cast<Word<sizeof(T)>>(bits));
    return BitCast<T>(static_cast<Word<sizeof(T)>>(bits));
  }
#else
  return *reinterpret_cast<const T*>(thread.shared + address);
#endif
}

// The part of shared memory that starts at `offset`.
template <typename T>
BUFSRV_INLINE T* Table(const Thread& thread, uint32_t offset) {
  return reinterpret_cast<T*>(thread.shared + offset);
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_SHARED_H_
