// Converts a batch of elements that is already in registers or in cache.
//
// Code is compiled per pair of element *sizes*, not per pair of types: 16 versions and not 289. The
// types are chosen by a switch that every thread takes the same way, once for the batch.
#ifndef BUFSRV_KERNELS_CAST_H_
#define BUFSRV_KERNELS_CAST_H_

#include "bufsrv/dtype.h"
#include "kernels/formats.h"

namespace bufsrv::kernels {

struct Cast {
  // The intermediate type that a value passes through, between `from` and `to`.
  enum class Via : uint8_t { kBits, kInteger, kFloat, kDouble };

  // Never complex. With Via::kBits the types mean nothing, and the sizes are equal.
  DType from;
  DType to;
  uint8_t from_size;
  uint8_t to_size;
  Via via;
  bool scaled;
  bool nearest;    // round to a whole number before encoding
  bool from_pair;  // complex to bool: each `from` is followed by an imaginary part
  bool to_pair;    // real to complex: a zero follows each `to`
};

template <typename Real>
struct alignas(2 * sizeof(Real)) Affine {
  Real scale;
  Real offset;

  BUFSRV_INLINE Real operator()(Real value) const { return std::fma(value, scale, offset); }
};

// Calls `visit` with the format of `dtype`, whose size is kSize. Formats whose values a `Real`
// cannot carry are never asked for, and are not compiled.
template <int kSize, typename Real, typename Visit>
BUFSRV_INLINE void WithFormat(DType dtype, Visit visit) {
  using enum DType;
  if constexpr (kSize == 1 || kSize == kAnySize) {
    if (dtype == kUint8) return visit(IntegerFormat<uint8_t>());
    if (dtype == kInt8) return visit(IntegerFormat<int8_t>());
    if (dtype == kFloat8E4M3Fn) return visit(NarrowFormat<E4M3, 1>());
    if (dtype == kFloat8E5M2) return visit(NarrowFormat<E5M2, 1>());
    if (kSize == 1 || dtype == kBool) return visit(BoolFormat());
  }
  if constexpr (kSize == 2 || kSize == kAnySize) {
    if (dtype == kFloat16) return visit(NarrowFormat<Half, 2>());
    if (dtype == kBFloat16) return visit(NarrowFormat<Brain, 2>());
    if (dtype == kInt16) return visit(IntegerFormat<int16_t>());
    if (kSize == 2 || dtype == kUint16) return visit(IntegerFormat<uint16_t>());
  }
  if constexpr (kSize == 4 || kSize == kAnySize) {
    if constexpr (sizeof(Real) == 8) {
      if (dtype == kInt32) return visit(IntegerFormat<int32_t>());
      if (dtype == kUint32) return visit(IntegerFormat<uint32_t>());
    }
    if (kSize == 4 || sizeof(Real) == 4 || dtype == kFloat32) return visit(NativeFormat<float>());
  }
  if constexpr ((kSize == 8 || kSize == kAnySize) && sizeof(Real) == 8) {
    if (dtype == kInt64) return visit(IntegerFormat<int64_t>());
    if (dtype == kUint64) return visit(IntegerFormat<uint64_t>());
    return visit(NativeFormat<double>());
  }
}

// `count` is at most kCapacity. scale(values) applies the scale and offset to the whole batch.
template <int kFrom, int kTo, int kCapacity, typename Real, typename In, typename Out,
          typename Scale>
BUFSRV_INLINE void CastVia(const Cast& cast, const In* in, Out* out, int count, Scale scale) {
  Real values[kCapacity];
  WithFormat<kFrom, Real>(cast.from, [&](auto format) {
    using Format = decltype(format);
    using Bits = typename Format::Bits;
    if constexpr (requires { Format::kMax; } && sizeof(Bits) == 8) {
      if (!cast.scaled && cast.to_size < 8) {
        using Integer = std::remove_const_t<decltype(Format::kMax)>;
        BUFSRV_UNROLL
        for (int i = 0; i < count; ++i) {
          values[i] = static_cast<Real>(RoundToOdd53(static_cast<Integer>(in[i])));
        }
        return;
      }
    }
    BUFSRV_UNROLL
    for (int i = 0; i < count; ++i) {
      values[i] = Format::template Decode<Real>(static_cast<Bits>(in[i]));
    }
  });
  if (cast.scaled) scale(values);
  if (cast.nearest) {
    BUFSRV_UNROLL
    for (int i = 0; i < count; ++i) values[i] = std::rint(values[i]);
  }
  WithFormat<kTo, Real>(cast.to, [&](auto format) {
    BUFSRV_UNROLL
    for (int i = 0; i < count; ++i) out[i] = static_cast<Out>(decltype(format)::Encode(values[i]));
  });
}

template <typename In, typename Out>
BUFSRV_INLINE void CastIntegers(const Cast& cast, const In* in, Out* out, int count) {
  if (cast.from == DType::kBool || cast.to == DType::kBool) {
    BUFSRV_UNROLL
    for (int i = 0; i < count; ++i) out[i] = in[i] != 0 ? 1 : 0;
    return;
  }
  // Sign extension: flip the sign bit, and then subtract that bit.
  const bool is_signed = cast.from <= DType::kInt64;
  const auto sign = static_cast<Out>(is_signed ? uint64_t{1} << (8 * cast.from_size - 1) : 0);
  BUFSRV_UNROLL
  for (int i = 0; i < count; ++i) {
    out[i] = static_cast<Out>((static_cast<Out>(in[i]) ^ sign) - sign);
  }
}

// In and Out are the Word or the Register of their sizes.
template <int kFrom, int kTo, int kCapacity, typename In, typename Out, typename Scale>
BUFSRV_INLINE void CastBatch(const Cast& cast, const In* in, Out* out, int count, Scale scale) {
  if constexpr (kFrom != 8 && kTo != 8) {
    if (cast.via == Cast::Via::kFloat) {
      return CastVia<kFrom, kTo, kCapacity, float>(cast, in, out, count, scale);
    }
  }
  if constexpr (sizeof(Word<kFrom>) >= 4 || sizeof(Word<kTo>) >= 4) {
    if (cast.via == Cast::Via::kDouble) {
      return CastVia<kFrom, kTo, kCapacity, double>(cast, in, out, count, scale);
    }
  }
  CastIntegers(cast, in, out, count);
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CAST_H_
