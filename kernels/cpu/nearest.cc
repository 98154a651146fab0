#include "kernels/cpu/nearest.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>

namespace bufsrv::kernels {
namespace {

uint64_t FirstBits(int64_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << std::max<int64_t>(count, 0)) - 1;
}

#ifdef __x86_64__
bool HasBytePermutes() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi");
}

// Looks each byte of `indices` up in the table of 256 `bytes`.
[[gnu::target("avx512bw,avx512vbmi")]] inline __m512i Pick(const __m512i (&bytes)[4],
                                                           __m512i indices) {
  return _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices),
                                _mm512_permutex2var_epi8(bytes[0], indices, bytes[1]),
                                _mm512_permutex2var_epi8(bytes[2], indices, bytes[3]));
}

// Turns one vector for each byte of 64 elements into those elements, in order.
template <int kSize>
[[gnu::target("avx512bw,avx512vbmi")]] inline void Zip(__m512i (&parts)[kSize]) {
  static constexpr auto kAlternating = [] {
    std::array<uint8_t, 128> indices = {};
    for (int i = 0; i < 128; ++i) indices[i] = i / 2 + i % 2 * 64;
    return indices;
  }();
  for (int round = 1; round < kSize; round *= 2) {
    __m512i zipped[kSize];
    for (int i = 0; i < kSize; ++i) {
      zipped[i] = _mm512_permutex2var_epi8(parts[i / 2],
                                           _mm512_loadu_si512(kAlternating.data() + i % 2 * 64),
                                           parts[(i + kSize) / 2]);
    }
    for (int i = 0; i < kSize; ++i) parts[i] = zipped[i];
  }
}
#else
bool HasBytePermutes() { return false; }
#endif

}  // namespace

NearestPicker::NearestPicker(const Scene& scene, const Placement& placed)
    : scene_(scene),
      picture_(placed.picture),
      y_(placed.y),
      begin_(placed.x.WindowAt(placed.x.begin()).begin) {
  columns_.reserve(placed.x.end() - placed.x.begin());
  for (int i = placed.x.begin(); i < placed.x.end(); ++i) {
    columns_.push_back(placed.x.WindowAt(i).begin - begin_);
  }
  width_ = columns_.back() + 1;
  PlanBlocks();
}

void NearestPicker::CopyRow(int row, std::byte* __restrict out) const {
  const std::byte* const src = FirstPixel(row);
  const int64_t pixel = picture_.pixel;
  const int size = ItemSize(scene_.dtype);
  const int64_t bytes = size * scene_.channels;
  const int* const columns = columns_.data();
  const int64_t down = StepDown(row);
  // Copies `length` bytes of each pixel, from its `channel` on.
  const auto copy = [&](int channel, int begin, int end, auto length, auto step) {
    const std::byte* const from = src + channel * picture_.channel;
    std::byte* const to = out + channel * size;
    const auto copy_one = [&](int64_t i) {
      std::memcpy(to + i * step, from + columns[i] * pixel, length);
    };
    constexpr int kGroup = 8;
    int64_t i = begin;
    for (; i + kGroup <= end; i += kGroup) {
      __builtin_prefetch(from + columns[i] * pixel + down);
#pragma GCC unroll 8
      for (int j = 0; j < kGroup; ++j) copy_one(i + j);
    }
    for (; i < end; ++i) copy_one(i);
  };
  const auto count = static_cast<int>(columns_.size());
  if (size == 1 && bytes >= 3 && picture_.channel == 1 && pixel >= bytes) {
    // Copy a whole word, which is faster, wherever another pixel follows.
    int words = count;
    while (words > 0 && columns[words - 1] == width_ - 1) --words;
    bytes == 3 ? copy(0, 0, words, kFixed<4>, kFixed<3>) : copy(0, 0, words, kFixed<4>, kFixed<4>);
    return copy(0, words, count, bytes, bytes);
  }
  WithSize(size, [&](auto length) {
    for (int c = 0; c < scene_.channels; ++c) copy(c, 0, count, length, bytes);
  });
}

template <int kSize, int kChannels>
void NearestPicker::LookUp(int row, const std::byte* __restrict table,
                           std::byte* __restrict out) const {
  const std::byte* const src = FirstPixel(row);
  std::array<int64_t, kChannels> places;
  std::copy_n(scene_.canvas.channels, kChannels, places.begin());
  const int64_t pixel = picture_.pixel;
  const int* const columns = columns_.data();
  const int64_t count = std::ssize(columns_);
  const int64_t down = StepDown(row);
  const auto look_up = [=](auto channel, auto step) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      const std::byte* const from = src + columns[i] * pixel;
      if (i % 4 == 0) __builtin_prefetch(from + down);
      for (int64_t c = 0; c < kChannels; ++c) {
        const auto value = std::to_integer<int64_t>(from[c * channel]);
        std::memcpy(out + places[c] + i * step, table + (c * ByteTable::kValues + value) * kSize,
                    kSize);
      }
    }
  };
  picture_.channel == 1 && scene_.canvas.pixel == kSize
      ? look_up(kFixed<1>, kFixed<kSize>)
      : look_up(picture_.channel, scene_.canvas.pixel);
}

void NearestPicker::PlanBlocks() {
  const int size = ItemSize(scene_.canvas.dtype);
  if (!HasBytePermutes() || scene_.dtype != DType::kUint8 || size > 4 ||
      scene_.canvas.pixel != size || picture_.pixel <= 0) {
    return;
  }
  // A block costs about as much as this many columns, one at a time.
  constexpr int kLeastColumns = 8;
  const auto count = static_cast<int>(columns_.size());
  if (CeilDiv(width_ * picture_.pixel, int64_t{256}) * kLeastColumns > count) return;
  for (int i = 0; i < count;) {
    Block& block = blocks_.emplace_back(Block{{}, {}, columns_[i] * picture_.pixel, 0});
    int64_t bytes = 0;
    for (; i < count && block.count < std::ssize(block.picks); ++i) {
      const int64_t pick = columns_[i] * picture_.pixel - block.offset;
      if (pick > UINT8_MAX) break;
      block.picks[block.count++] = static_cast<uint8_t>(pick);
      bytes = pick + 1;
    }
    for (int part = 0; part < 4; ++part) block.masks[part] = FirstBits(bytes - 64 * part);
  }
}

#ifdef __x86_64__
template <int kSize>
[[gnu::target("avx512bw,avx512vbmi")]] void NearestPicker::LookUpBlocks(int row,
                                                                        const std::byte* planes,
                                                                        std::byte* out) const {
  const std::byte* const src = FirstPixel(row);
  const int64_t down = StepDown(row);
  const int64_t out_down = scene_.canvas.row;
  for (int c = 0; c < scene_.channels; ++c) {
    __m512i table[kSize][4];
    std::memcpy(table, planes + c * sizeof table, sizeof table);
    const std::byte* const from = src + c * picture_.channel;
    std::byte* to = out + scene_.canvas.channels[c];
    for (const Block& block : blocks_) {
      __m512i bytes[4];
      for (int64_t part = 0; part < 4; ++part) {
        bytes[part] = _mm512_maskz_loadu_epi8(block.masks[part], from + block.offset + 64 * part);
        __builtin_prefetch(from + block.offset + 64 * part + down);
      }
      const __m512i values = Pick(bytes, _mm512_loadu_si512(block.picks.data()));
      __m512i parts[kSize];
      for (int part = 0; part < kSize; ++part) parts[part] = Pick(table[part], values);
      Zip(parts);
      const int64_t length = int64_t{block.count} * kSize;
      for (int64_t part = 0; part < kSize; ++part) {
        _mm512_mask_storeu_epi8(to + 64 * part, FirstBits(length - 64 * part), parts[part]);
        __builtin_prefetch(to + 64 * part + out_down);
      }
      to += length;
    }
  }
}
#endif

void NearestPicker::LookUpRow(int row, const ByteTable& table, std::byte* out) const {
  WithSize(ItemSize(scene_.canvas.dtype), [&](auto size) {
#ifdef __x86_64__
    if constexpr (size <= 4) {
      if (!blocks_.empty()) return LookUpBlocks<size>(row, table.planes.data(), out);
    }
#endif
    const std::byte* const elements = table.elements.data();
    if (scene_.channels == 1) return LookUp<size, 1>(row, elements, out);
    if (scene_.channels == 3) return LookUp<size, 3>(row, elements, out);
    LookUp<size, 4>(row, elements, out);
  });
}

}  // namespace bufsrv::kernels
