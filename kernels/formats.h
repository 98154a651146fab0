// The number formats. Each turns its bits into a float or a double, and back.
//
// The CPU and the GPU must agree bit for bit. They share the code below, except where the GPU has
// an instruction with the same result. The shared code has no branches, so that it vectorizes.
#ifndef BUFSRV_KERNELS_FORMATS_H_
#define BUFSRV_KERNELS_FORMATS_H_

#include <cmath>

#include "kernels/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace bufsrv::kernels {

inline constexpr uint32_t kFloatInfinity = 0x7F800000;
inline constexpr uint32_t kFloatMagnitude = 0x7FFFFFFF;

// Narrows a double so that a second rounding, to fewer bits, gives what one rounding would have.
BUFSRV_INLINE float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  const double error = std::fabs(static_cast<double>(nearest)) - std::fabs(value);
  const uint32_t toward_zero = BitCast<uint32_t>(nearest) - (error > 0 ? 1 : 0);
  return BitCast<float>(toward_zero | (error > 0 || error < 0 ? 1 : 0));
}
BUFSRV_INLINE float RoundToOdd(float value) { return value; }

// The same for a 64-bit integer on its way to a double.
template <typename Integer>
BUFSRV_INLINE Integer RoundToOdd53(Integer value) {
  const auto bits = static_cast<uint64_t>(value);
  const bool exact = (bits + (std::is_signed_v<Integer> ? uint64_t{1} << 52 : 0)) >> 53 == 0;
  const uint64_t sticky = ((bits & 0x7FF) + 0x7FF) & 0x800;
  return exact ? value : static_cast<Integer>((bits & ~uint64_t{0x7FF}) | sticky);
}

struct BoolFormat {
  using Bits = uint8_t;
  template <typename Real>
  static BUFSRV_INLINE Real Decode(Bits bits) {
    return bits != 0 ? 1 : 0;
  }
  template <typename Real>
  static BUFSRV_INLINE Bits Encode(Real value) {
    return value != 0 ? 1 : 0;
  }
};

template <typename Integer>
struct IntegerFormat {
  using Bits = std::make_unsigned_t<Integer>;
  static constexpr auto kMax =
      static_cast<Integer>(Bits(-1) >> (std::is_signed_v<Integer> ? 1 : 0));
  static constexpr auto kMin = static_cast<Integer>(~kMax);

  template <typename Real>
  static BUFSRV_INLINE Real Decode(Bits bits) {
    return static_cast<Real>(static_cast<Integer>(bits));
  }

  // Truncates and saturates. NaN gives 0.
  template <typename Real>
  static BUFSRV_INLINE Register<sizeof(Bits)> Encode(Real value) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Integer) < 4 && sizeof(Real) == 4) {
      uint32_t bits = 0;
      if (kMax == UINT8_MAX) asm("cvt.rzi.u8.f32 %0, %1;" : "=r"(bits) : "f"(value));
      if (kMax == INT8_MAX) asm("cvt.rzi.s8.f32 %0, %1;" : "=r"(bits) : "f"(value));
      if (kMax == UINT16_MAX) asm("cvt.rzi.u16.f32 %0, %1;" : "=r"(bits) : "f"(value));
      if (kMax == INT16_MAX) asm("cvt.rzi.s16.f32 %0, %1;" : "=r"(bits) : "f"(value));
      return bits;
    }
#endif
    const Real above = Max(std::isnan(value) ? 0 : value, static_cast<Real>(kMin));
    if constexpr (sizeof(Integer) < sizeof(Real)) {
      return static_cast<Bits>(static_cast<Integer>(Min(above, static_cast<Real>(kMax))));
    } else {
      // kMax is not a Real: it rounds up to the first value that is out of range.
      return static_cast<Bits>(above >= static_cast<Real>(kMax) ? kMax
                                                                : static_cast<Integer>(above));
    }
  }
};

template <typename Float>
struct NativeFormat {
  using Bits = Word<sizeof(Float)>;
  template <typename Real>
  static BUFSRV_INLINE Real Decode(Bits bits) {
    return static_cast<Real>(BitCast<Float>(bits));
  }
  template <typename Real>
  static BUFSRV_INLINE Bits Encode(Real value) {
    return BitCast<Bits>(static_cast<Float>(value));
  }
};

// A float with a narrower exponent than float32's. Overflow gives the code `kTop`. Codes from
// `kSpecial` up are infinity and NaN.
template <typename Bits, int kFraction, int kBias, uint32_t kTop, uint32_t kSpecial>
struct SmallFloat {
  static constexpr int kSignShift = 32 - 8 * sizeof(Bits);
  static constexpr int kShift = 23 - kFraction;
  static constexpr uint32_t kMagnitude = kFloatMagnitude >> kSignShift;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1U << 23);

  static BUFSRV_INLINE float Widen(Bits bits) {
    const uint32_t code = bits & kMagnitude;
    const uint32_t moved = code << kShift;
    const auto subnormal = BitCast<uint32_t>(BitCast<float>(moved + kSmallestNormal) -
                                             BitCast<float>(kSmallestNormal));
    const uint32_t finite = code >> kFraction == 0 ? subnormal : moved + kRebias;
    const uint32_t sign = (bits & ~kMagnitude) << kSignShift;
    return BitCast<float>(sign | (code >= kSpecial ? moved | kFloatInfinity : finite));
  }

  static BUFSRV_INLINE Bits Narrow(float value) {
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t size = bits & kFloatMagnitude;
    const uint32_t normal =
        (size - kRebias + (1U << (kShift - 1)) - 1 + (size >> kShift & 1)) >> kShift;
    // This float's ulp is one subnormal step of the narrow type, so adding it does the rounding.
    constexpr uint32_t kRuler = kSmallestNormal + (uint32_t{kShift} << 23);
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(size) + BitCast<float>(kRuler)) - kRuler;
    const uint32_t code = size < kSmallestNormal ? subnormal : Min(normal, kTop);
    return static_cast<Bits>((bits ^ size) >> kSignShift |
                             (size > kFloatInfinity ? kMagnitude : code));
  }
};

struct Half : SmallFloat<uint16_t, 10, 15, 0x7C00, 0x7C00> {
#ifdef __CUDA_ARCH__
  static __device__ float Widen(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  static __device__ uint16_t Narrow(float value) {
    return __half_as_ushort(__float2half_rn(value));
  }
#endif
};

struct Brain {
  static BUFSRV_INLINE float Widen(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }
  static BUFSRV_INLINE uint16_t Narrow(float value) {
#if __CUDA_ARCH__ >= 800
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return static_cast<uint16_t>((bits & kFloatMagnitude) > kFloatInfinity ? 0x7FFF : rounded);
#endif
  }
};

struct E4M3 : SmallFloat<uint8_t, 3, 7, 0x7E, 0x7F> {
#if __CUDA_ARCH__ >= 890
  static __device__ float Widen(uint8_t bits) {
    return Half::Widen(__nv_cvt_fp8_to_halfraw(bits, __NV_E4M3).x);
  }
  static __device__ uint8_t Narrow(float value) {
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
  }
#endif
};

struct E5M2 : SmallFloat<uint8_t, 2, 15, 0x7C, 0x7C> {
#ifdef __CUDA_ARCH__
  static __device__ float Widen(uint8_t bits) { return Half::Widen(bits << 8); }
#endif
#if __CUDA_ARCH__ >= 890
  static __device__ uint8_t Narrow(float value) {
    // The instruction saturates, and infinity is the next code after the largest finite one.
    constexpr float kLeastOverflow = 61440;  // halfway from 57,344 to 2^16
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2) +
           (std::fabs(value) >= kLeastOverflow ? 1 : 0);
  }
#endif
};

template <typename Float, int kSize>
struct NarrowFormat {
  using Bits = Word<kSize>;
  template <typename Real>
  static BUFSRV_INLINE Real Decode(Bits bits) {
    return Float::Widen(bits);
  }
  template <typename Real>
  static BUFSRV_INLINE Bits Encode(Real value) {
    return Float::Narrow(RoundToOdd(value));
  }
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_FORMATS_H_
