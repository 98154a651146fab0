#include "kernels/cpu/batch.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>

#include "kernels/cpu/to_integers.h"

namespace bufsrv::kernels {
namespace {

template <typename W>
bool IsArrayOf(const std::byte* address, int64_t stride) {
  return stride == sizeof(W) && reinterpret_cast<uintptr_t>(address) % sizeof(W) == 0;
}

template <typename W>
void Gather(const std::byte* __restrict src, int64_t stride, int count, W* __restrict out) {
  const auto gather = [&](auto step) {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) out[i] = LoadUnaligned<W>(src + i * int64_t{step});
  };
  // The compiler turns a constant stride into vector shuffles. These are the strides of pixels.
  constexpr int64_t kSize = sizeof(W);
  if (stride == 2 * kSize) return gather(std::integral_constant<int64_t, 2 * kSize>());
  if (stride == 3 * kSize) return gather(std::integral_constant<int64_t, 3 * kSize>());
  if (stride == 4 * kSize) return gather(std::integral_constant<int64_t, 4 * kSize>());
  gather(stride);
}

template <typename W>
void Scatter(const W* in, int count, std::byte* dst, int64_t stride) {
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) std::memcpy(dst + i * stride, &in[i], sizeof(W));
}

template <typename Real>
void Scale(const Loop& loop, const Batch& batch, Real* values) {
  const auto entries = static_cast<int64_t>(loop.table.size());
  const int64_t step = batch.position_step % (loop.repeat * entries);
  const int64_t whole_steps = step / loop.repeat;
  const int64_t part_step = step % loop.repeat;
  int64_t entry = batch.position / loop.repeat % entries;
  int64_t within = batch.position % loop.repeat;
  const auto current = [&] {
    const Affine<double>& affine = loop.table.data()[entry];
    return Affine<Real>{static_cast<Real>(affine.scale), static_cast<Real>(affine.offset)};
  };
  const int64_t count = batch.dim.size;
  if (within + step * (count - 1) < loop.repeat) {
    std::transform(values, values + count, values, current());
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    values[i] = current()(values[i]);
    within += part_step;
    entry += whole_steps + (within >= loop.repeat ? 1 : 0);
    if (within >= loop.repeat) within -= loop.repeat;
    if (entry >= entries) entry -= entries;
  }
}

template <int kFrom, int kTo, bool kHasAvx2 = false>
void Convert(const Loop& loop, const Batch& batch) {
  using In = Word<kFrom>;
  using Out = Word<kTo>;
  const Cast cast = loop.cast;
  const Dim dim = batch.dim;
  const auto count = static_cast<int>(dim.size);
  const bool direct_in = IsArrayOf<In>(batch.src, dim.src) && !cast.from_pair;
  const bool direct_out = IsArrayOf<Out>(batch.dst, dim.dst) && !cast.to_pair;
  const bool bits = cast.via == Cast::Via::kBits;

  In gathered[kMaxBatch];
  In* const loaded = bits && direct_out ? reinterpret_cast<In*>(batch.dst) : gathered;
  if (!direct_in) Gather(batch.src, dim.src, count, loaded);
  if (cast.from_pair) {
    // A complex number is zero only if both parts are.
    for (int i = 0; i < count; ++i) loaded[i] |= LoadUnaligned<In>(batch.src + i * dim.src + kFrom);
  }
  const In* const in = direct_in ? reinterpret_cast<const In*>(batch.src) : loaded;
  if (bits) {
    if (!direct_out) Scatter(in, count, batch.dst, dim.dst);
    return;
  }

  if constexpr (kTo == sizeof(float) && kFrom < kTo) {
    // The commonest widening needs no second pass.
    if (direct_out && cast.to == DType::kFloat32 && !cast.scaled) {
      auto* const out = reinterpret_cast<float*>(batch.dst);
      return WithFormat<kFrom, float>(cast.from, [&](auto format) {
        for (int i = 0; i < count; ++i) out[i] = decltype(format)::template Decode<float>(in[i]);
      });
    }
  }
  Out converted[kMaxBatch];
  Out* const out = direct_out ? reinterpret_cast<Out*>(batch.dst) : converted;
  int done = 0;  // stays 0 if there is a scale
  if constexpr (kHasAvx2) done = FloatsToIntegers(cast, in, out, count);
  if (done < count) {
    CastBatch<kFrom, kTo, kMaxBatch>(cast, in + done, out + done, count - done,
                                     [&](auto* values) { Scale(loop, batch, values); });
  }
  if (!direct_out) Scatter(converted, count, batch.dst, dim.dst);
  if (cast.to_pair) {
    for (int i = 0; i < count; ++i) std::memset(batch.dst + i * dim.dst + kTo, 0, kTo);
  }
}

#ifdef __x86_64__
template <int kFrom, int kTo>
[[gnu::target("avx2,fma"), gnu::flatten]] void ConvertWithAvx2(const Loop& loop,
                                                               const Batch& batch) {
  Convert<kFrom, kTo, /*kHasAvx2=*/true>(loop, batch);
}
#endif

}  // namespace

#ifdef __x86_64__
void StreamBytes(std::byte* dst, const std::byte* src, int64_t bytes) {
  // Stream only whole cache lines: a partial line costs an extra access to memory.
  int64_t done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(dst) % kCacheLine, bytes);
  if (done > 0) std::memmove(dst, src, done);
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    const auto* const from = reinterpret_cast<const __m128i_u*>(src + done);
    auto* const to = reinterpret_cast<__m128i*>(dst + done);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
  if (done < bytes) std::memmove(dst + done, src + done, bytes - done);
}

void FinishStreaming() { _mm_sfence(); }
#else
void StreamBytes(std::byte* dst, const std::byte* src, int64_t bytes) {
  std::memmove(dst, src, bytes);
}

void FinishStreaming() {}
#endif

BatchFunction ChooseBatchFunction(const Cast& cast) {
  BatchFunction function = nullptr;
  WithSize(cast.from_size, [&](auto from) {
    WithSize(cast.to_size, [&](auto to) {
      constexpr int kFrom = decltype(from)::value;
      constexpr int kTo = decltype(to)::value;
      function = Convert<kFrom, kTo>;
#ifdef __x86_64__
      if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        function = ConvertWithAvx2<kFrom, kTo>;
      }
#endif
    });
  });
  return function;
}

}  // namespace bufsrv::kernels
