// Scales and casts the elements that a thread has in its registers.
#ifndef BUFSRV_KERNELS_GPU_CONVERT_H_
#define BUFSRV_KERNELS_GPU_CONVERT_H_

#include "kernels/gpu/parts.h"

namespace bufsrv::kernels {

// Whether the table of scales is copied from the kernel's parameters to shared memory. A warp's
// reads of different parameters are serialized, so reading the table in place would be slow.
BUFSRV_INLINE bool SharesTable(const Scaling& scaling) { return scaling.inline_words > 0; }

BUFSRV_INLINE void ShareTable(const Scaling& scaling, const Thread& thread) {
  BUFSRV_ROLLED
  for (uint32_t i = thread.index; i < scaling.inline_words; i += thread.count) {
    reinterpret_cast<uint32_t*>(thread.shared)[i] = scaling.words[i];
  }
}

// Scales consecutive elements of one row or run.
class Scaler {
 public:
  // `position` is that of any element within the row's bounds.
  BUFSRV_INLINE Scaler(const Scaling& scaling, const Thread& thread, uint32_t position)
      : table_(SharesTable(scaling) ? thread.shared : scaling.table),
        first_(scaling.item_step * thread.item) {
    if (scaling.pattern == Scaling::Pattern::kConstant && scaling.entries.divisor() > 1) {
      position = scaling.repeat.Quotient(position);
      first_ = scaling.entries.Split(position);
    }
  }

  // The elements are at kCount consecutive positions.
  template <int kCount, typename Real>
  BUFSRV_INLINE void Apply(const Scaling& scaling, uint32_t position, Real* values) const {
    using enum Scaling::Pattern;
    const auto* const table = static_cast<const Affine<Real>*>(table_);
    if (scaling.pattern == kConstant) return Repeat<kCount, 1>(table + first_, values);

    position += scaling.bias;
    if (scaling.pattern != kAny) {
      const auto* const entries = table + scaling.entries.Split(position);
      if (kCount > 4 && scaling.pattern == kPeriod3) return Repeat<kCount, 3>(entries, values);
      if (kCount > 4 && scaling.pattern == kPeriod4) return Repeat<kCount, 4>(entries, values);
      return Repeat<kCount, kCount>(entries, values);
    }
    uint32_t within = scaling.repeat.Split(position);
    const auto* entry = table + scaling.entries.Split(position);
    if (within + kCount <= scaling.repeat.divisor()) return Repeat<kCount, 1>(entry, values);
    BUFSRV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      Repeat<1, 1>(entry, values + i);
      if (++within == scaling.repeat.divisor()) {
        within = 0;
        ++entry;
      }
    }
  }

 private:
  template <int kCount, int kPeriod, typename Real>
  static BUFSRV_INLINE void Repeat(const Affine<Real>* entries, Real* values) {
    BUFSRV_UNROLL
    for (int phase = 0; phase < Min(kPeriod, kCount); ++phase) {
      const Affine<Real> affine = entries[phase];
      BUFSRV_UNROLL
      for (int i = phase; i < kCount; i += kPeriod) values[i] = affine(values[i]);
    }
  }

  const void* table_;
  uint32_t first_;
};

// CastBatch() for all of kCount elements. With kBits, it copies them, and no code to convert them
// is compiled.
template <int kFrom, int kTo, bool kBits, int kCount, typename In, typename Out, typename Scale>
BUFSRV_INLINE void CastOrCopy(const Cast& cast, const In* in, Out* out, Scale scale) {
  if constexpr (kBits) {
    BUFSRV_UNROLL
    for (int i = 0; i < kCount; ++i) out[i] = in[i];
  } else {
    CastBatch<kFrom, kTo, kCount>(cast, in, out, kCount, scale);
  }
}

// Converts kGroups groups of kCount elements. Group g lies at places[g], and scaler_of(g) gives its
// Scaler.
template <int kFrom, int kTo, bool kBits, int kGroups, int kCount, typename ScalerOf>
BUFSRV_INLINE void CastGroups(const Common& common, const Place* places, ScalerOf scaler_of,
                              const Register<kFrom>* in, Register<kTo>* out) {
  CastOrCopy<kFrom, kTo, kBits, kGroups * kCount>(common.cast, in, out, [&](auto* values) {
    BUFSRV_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const Scaler scaler = scaler_of(group);
      scaler.Apply<kCount>(common.scaling, places[group].position, values + group * kCount);
    }
  });
}

// The same for a table with at most one entry, which needs no Scaler and no shared memory.
template <int kFrom, int kTo, bool kBits, int kCount, typename In, typename Out>
BUFSRV_INLINE void CastAlike(const Common& common, const In* in, Out* out) {
  CastOrCopy<kFrom, kTo, kBits, kCount>(common.cast, in, out, [&]<typename Real>(Real* values) {
    const auto affine = *reinterpret_cast<const Affine<Real>*>(common.scaling.words);
    BUFSRV_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = affine(values[i]);
  });
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_CONVERT_H_
