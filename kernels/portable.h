// What code needs in order to compile for both the GPU and the CPU.
#ifndef BUFSRV_KERNELS_PORTABLE_H_
#define BUFSRV_KERNELS_PORTABLE_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define BUFSRV_INLINE __host__ __device__ __forceinline__
#else
#define BUFSRV_INLINE inline
#endif

// On a GPU, an array stays in registers only if every index into it is a constant.
#ifdef __CUDA_ARCH__
#define BUFSRV_UNROLL _Pragma("unroll")
#define BUFSRV_ROLLED _Pragma("unroll 1")
#define BUFSRV_UNROLL_SOME _Pragma("unroll 4")
#else
#define BUFSRV_UNROLL_SOME
#define BUFSRV_UNROLL
#define BUFSRV_ROLLED
#endif

namespace bufsrv::kernels {

// As the size of an element: any size up to 8 bytes, known only at run time.
inline constexpr int kAnySize = 0;

// The bits of an element.
template <int kSize>
using Word = std::conditional_t<
    kSize == 1, uint8_t,
    std::conditional_t<kSize == 2, uint16_t, std::conditional_t<kSize == 4, uint32_t, uint64_t>>>;

// An element's bits in a register. Masking costs instructions, so the upper bits of a value that is
// about to be stored are unspecified.
template <int kSize>
using Register = Word<kSize == 1 || kSize == 2 ? 4 : kSize>;

template <typename To, typename From>
BUFSRV_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <typename T>
BUFSRV_INLINE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
BUFSRV_INLINE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
BUFSRV_INLINE constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
BUFSRV_INLINE constexpr T RoundUp(T value, T unit) {
  return CeilDiv(value, unit) * unit;
}

// A stride or a count that a generic lambda can take in place of a variable.
template <int64_t kValue>
inline constexpr std::integral_constant<int64_t, kValue> kFixed;

// Calls `visit` with `size`, which is 1, 2, 4 or 8, as a constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // Host code passes visitors that cannot run on a GPU.
#endif
template <typename Visit>
BUFSRV_INLINE void WithSize(int size, Visit visit) {
  switch (size) {
    case 1:
      return visit(std::integral_constant<int, 1>());
    case 2:
      return visit(std::integral_constant<int, 2>());
    case 4:
      return visit(std::integral_constant<int, 4>());
    default:
      return visit(std::integral_constant<int, 8>());
  }
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_PORTABLE_H_
