// What a conversion does to each value, besides changing its type.
#ifndef BUFSRV_CONVERSION_H_
#define BUFSRV_CONVERSION_H_

#include <cstdint>
#include <optional>
#include <vector>

namespace bufsrv {

// How a float becomes an integer. Both saturate, and give 0 for NaN.
enum class Rounding : uint8_t { kTruncate, kNearestEven };

// With a scale or an offset, the value cast is `src * scale + offset`: one fused multiply-add in
// float32, or in float64 if either type is float64 or an integer of 32 or 64 bits.
struct Conversion {
  // `scale` and `offset` are each empty (not applied), one number for every element, or one number
  // per index of the destination's `axis`.
  std::vector<double> scale = {};
  std::vector<double> offset = {};
  std::optional<int> axis = {};
  Rounding rounding = Rounding::kTruncate;
};

}  // namespace bufsrv

#endif  // BUFSRV_CONVERSION_H_
