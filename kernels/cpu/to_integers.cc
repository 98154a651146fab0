#include "kernels/cpu/to_integers.h"

#ifdef __x86_64__
#include <immintrin.h>

#define BUFSRV_AVX2 [[gnu::target("avx2,f16c")]]

namespace bufsrv::kernels {
namespace {

constexpr int kLanes = 8;

struct EightDoubles {
  __m256d low;
  __m256d high;
};

// Returns eight elements as floats, or for float64 as doubles. NaN becomes 0.
template <DType kFrom>
BUFSRV_AVX2 auto LoadEight(const std::byte* in, bool nearest) {
  constexpr int kToEven = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  if constexpr (kFrom == DType::kFloat64) {
    EightDoubles values = {_mm256_loadu_pd(reinterpret_cast<const double*>(in)),
                           _mm256_loadu_pd(reinterpret_cast<const double*>(in) + 4)};
    if (nearest) {
      values = {_mm256_round_pd(values.low, kToEven), _mm256_round_pd(values.high, kToEven)};
    }
    return EightDoubles{
        _mm256_and_pd(values.low, _mm256_cmp_pd(values.low, values.low, _CMP_ORD_Q)),
        _mm256_and_pd(values.high, _mm256_cmp_pd(values.high, values.high, _CMP_ORD_Q))};
  } else {
    __m256 values;
    if constexpr (kFrom == DType::kFloat32) {
      values = _mm256_loadu_ps(reinterpret_cast<const float*>(in));
    } else {
      const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(in));
      values = kFrom == DType::kFloat16
                   ? _mm256_cvtph_ps(bits)
                   : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
    }
    if (nearest) values = _mm256_round_ps(values, kToEven);
    return _mm256_and_ps(values, _mm256_cmp_ps(values, values, _CMP_ORD_Q));
  }
}

// Each Truncate() saturates, and takes no NaN. These two give a 32-bit lane for each value. A
// result of under 32 bits may still be below its type's range, since packing it saturates.
template <typename Integer>
BUFSRV_AVX2 __m256i Truncate(__m256 values) {
  // The instruction gives INT32_MIN for every value outside the range of int32.
  const __m256 two_to_31 = _mm256_set1_ps(0x1p31F);
  if constexpr (sizeof(Integer) < 4) {
    return _mm256_cvttps_epi32(_mm256_min_ps(values, _mm256_set1_ps(IntegerFormat<Integer>::kMax)));
  } else if constexpr (std::is_signed_v<Integer>) {
    return _mm256_cvttps_epi32(values) ^
           _mm256_castps_si256(_mm256_cmp_ps(values, two_to_31, _CMP_GE_OQ));
  } else {
    values = _mm256_max_ps(values, _mm256_setzero_ps());
    const __m256i low = _mm256_cvttps_epi32(values);
    const __m256i excess = _mm256_cvttps_epi32(values - two_to_31) & _mm256_srai_epi32(low, 31);
    return low | excess | _mm256_srai_epi32(excess, 31);
  }
}

template <typename Integer>
BUFSRV_AVX2 __m128i TruncateTo32(__m256d values) {
  values = _mm256_min_pd(values, _mm256_set1_pd(IntegerFormat<Integer>::kMax));
  if constexpr (std::is_same_v<Integer, uint32_t>) {
    const __m256d whole = _mm256_floor_pd(_mm256_max_pd(values, _mm256_setzero_pd()));
    return _mm256_cvttpd_epi32(whole - _mm256_set1_pd(0x1p31)) ^ _mm_set1_epi32(INT32_MIN);
  } else {
    return _mm256_cvttpd_epi32(values);
  }
}

template <typename Integer>
BUFSRV_AVX2 __m256i Truncate(EightDoubles values) {
  return _mm256_set_m128i(TruncateTo32<Integer>(values.high), TruncateTo32<Integer>(values.low));
}

// AVX2 has no conversion to 64 bits, so this shifts the significand by the exponent.
template <typename Integer>
BUFSRV_AVX2 __m256i TruncateTo64(__m256d values) {
  constexpr bool kSigned = std::is_signed_v<Integer>;
  constexpr int kExponentOf2To63 = 1023 + 63;
  const __m256i bits = _mm256_castpd_si256(values);
  const __m256i top_bit = _mm256_set1_epi64x(INT64_MIN);
  const __m256i exponent = _mm256_srli_epi64(_mm256_andnot_si256(top_bit, bits), 52);
  // A shift by more than 63 gives 0, which is right for values below 1.
  const __m256i size = _mm256_srlv_epi64(_mm256_slli_epi64(bits, 11) | top_bit,
                                         _mm256_set1_epi64x(kExponentOf2To63) - exponent);
  const __m256i is_negative = _mm256_cmpgt_epi64(_mm256_setzero_si256(), bits);
  const __m256i overflows =
      _mm256_cmpgt_epi64(exponent, _mm256_set1_epi64x(kExponentOf2To63 - (kSigned ? 1 : 0)));
  if constexpr (kSigned) {
    return _mm256_blendv_epi8(size + is_negative, ~top_bit, overflows) ^ is_negative;
  } else {
    return _mm256_andnot_si256(is_negative, size | overflows);
  }
}

BUFSRV_AVX2 EightDoubles AsDoubles(EightDoubles values) { return values; }
BUFSRV_AVX2 EightDoubles AsDoubles(__m256 values) {
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(values)),
          _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))};
}

template <typename Integer, typename Values>
BUFSRV_AVX2 void StoreEight(Values values, Integer* out) {
  if constexpr (sizeof(Integer) == 8) {
    const EightDoubles doubles = AsDoubles(values);
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out), TruncateTo64<Integer>(doubles.low));
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out + 4), TruncateTo64<Integer>(doubles.high));
  } else if constexpr (sizeof(Integer) == 4) {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out), Truncate<Integer>(values));
  } else {
    const __m256i lanes = Truncate<Integer>(values);
    const __m128i low = _mm256_castsi256_si128(lanes);
    const __m128i high = _mm256_extracti128_si256(lanes, 1);
    __m128i packed = std::is_same_v<Integer, uint16_t> ? _mm_packus_epi32(low, high)
                                                       : _mm_packs_epi32(low, high);
    if (std::is_same_v<Integer, int8_t>) packed = _mm_packs_epi16(packed, packed);
    if (std::is_same_v<Integer, uint8_t>) packed = _mm_packus_epi16(packed, packed);
    std::memcpy(out, &packed, kLanes * sizeof(Integer));
  }
}

template <DType kFrom, typename Integer>
BUFSRV_AVX2 [[gnu::flatten]] int CastEights(const void* in, void* out, int count, bool nearest) {
  const int whole = count / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) {
    StoreEight(LoadEight<kFrom>(static_cast<const std::byte*>(in) + i * ItemSize(kFrom), nearest),
               static_cast<Integer*>(out) + i);
  }
  return whole;
}

template <DType kFrom>
int CastFrom(const Cast& cast, const void* in, void* out, int count) {
  using enum DType;
  if (cast.to == kInt8) return CastEights<kFrom, int8_t>(in, out, count, cast.nearest);
  if (cast.to == kUint8) return CastEights<kFrom, uint8_t>(in, out, count, cast.nearest);
  if (cast.to == kInt16) return CastEights<kFrom, int16_t>(in, out, count, cast.nearest);
  if (cast.to == kUint16) return CastEights<kFrom, uint16_t>(in, out, count, cast.nearest);
  if (cast.to == kInt32) return CastEights<kFrom, int32_t>(in, out, count, cast.nearest);
  if (cast.to == kUint32) return CastEights<kFrom, uint32_t>(in, out, count, cast.nearest);
  if (cast.to == kInt64) return CastEights<kFrom, int64_t>(in, out, count, cast.nearest);
  if (cast.to == kUint64) return CastEights<kFrom, uint64_t>(in, out, count, cast.nearest);
  return 0;
}

}  // namespace

int FloatsToIntegers(const Cast& cast, const void* in, void* out, int count) {
  using enum DType;
  if (cast.scaled) return 0;
  if (cast.from == kFloat16) return CastFrom<kFloat16>(cast, in, out, count);
  if (cast.from == kBFloat16) return CastFrom<kBFloat16>(cast, in, out, count);
  if (cast.from == kFloat32) return CastFrom<kFloat32>(cast, in, out, count);
  if (cast.from == kFloat64) return CastFrom<kFloat64>(cast, in, out, count);
  return 0;
}

}  // namespace bufsrv::kernels

#undef BUFSRV_AVX2
#endif  // __x86_64__
