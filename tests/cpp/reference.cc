#include "tests/cpp/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

namespace bufsrv::test {
namespace {

// Holds every value of every dtype exactly.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

struct FloatFormat {
  int exponent_bits;
  int fraction_bits;
  bool saturates = false;
  bool has_infinity = true;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t sign() const { return uint64_t{1} << (exponent_bits + fraction_bits); }
  uint64_t one() const { return uint64_t{1} << fraction_bits; }
  uint64_t largest() const { return has_infinity ? sign() - one() - 1 : sign() - 2; }

  Exact Decode(uint64_t bits) const {
    const uint64_t code = bits & (sign() - 1);
    const auto exponent = static_cast<int>(code / one());
    Exact size = std::ldexp(static_cast<Exact>(code % one() + (exponent > 0 ? one() : 0)),
                            std::max(exponent, 1) - bias() - fraction_bits);
    if (code > largest()) size = has_infinity && code == largest() + 1 ? INFINITY : NAN;
    return (bits & sign()) != 0 ? -size : size;
  }

  uint64_t Encode(Exact value) const {
    if (std::isnan(value)) return sign() - 1;
    const Exact size = std::min(std::fabs(value), 2 * Decode(largest()));
    const int exponent = std::max(size == 0 ? 0 : std::ilogb(size) + bias(), 1);
    const Exact steps = std::nearbyint(std::ldexp(size, fraction_bits + bias() - exponent));
    const uint64_t code = (exponent - 1) * one() + static_cast<uint64_t>(steps);
    return std::min(code, largest() + (saturates ? 0 : 1)) | (std::signbit(value) ? sign() : 0);
  }
};

std::optional<FloatFormat> FloatFormatOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3Fn:
      return FloatFormat{4, 3, true, false};
    case DType::kFloat8E5M2:
      return FloatFormat{5, 2};
    case DType::kFloat16:
      return FloatFormat{5, 10};
    case DType::kBFloat16:
      return FloatFormat{8, 7};
    case DType::kFloat32:
    case DType::kComplex64:
      return FloatFormat{8, 23};
    case DType::kFloat64:
    case DType::kComplex128:
      return FloatFormat{11, 52};
    default:
      return std::nullopt;
  }
}

int PartSize(DType dtype) { return ItemSize(dtype) / (IsComplex(dtype) ? 2 : 1); }
Exact Modulus(DType dtype) { return std::ldexp(Exact{1}, 8 * ItemSize(dtype)); }
Exact Lowest(DType dtype) { return DTypeName(dtype)[0] == 'i' ? -Modulus(dtype) / 2 : 0; }

Exact Read(const std::byte* address, DType dtype) {
  uint64_t bits = 0;
  std::memcpy(&bits, address, PartSize(dtype));
  if (const auto format = FloatFormatOf(dtype)) return format->Decode(bits);
  if (dtype == DType::kBool) return bits != 0 ? 1 : 0;
  const auto value = static_cast<Exact>(bits);
  return value >= Lowest(dtype) + Modulus(dtype) ? value - Modulus(dtype) : value;
}

// An integer wraps.
void Write(std::byte* address, DType dtype, Exact value) {
  uint64_t bits = value != 0 ? 1 : 0;
  if (const auto format = FloatFormatOf(dtype)) {
    bits = format->Encode(value);
  } else if (dtype != DType::kBool) {
    bits = static_cast<uint64_t>(value < 0 ? value + 0x1p64L : value);
  }
  std::memcpy(address, &bits, PartSize(dtype));
}

void ConvertOne(const std::byte* src, DType from, std::byte* dst, DType to, const Conversion& how,
                int64_t channel) {
  const bool scaled = !how.scale.empty() || !how.offset.empty();
  if (from == to && !scaled) {
    std::memcpy(dst, src, ItemSize(to));
    return;
  }
  Exact value = Read(src, from);
  const Exact imaginary = IsComplex(from) ? Read(src + PartSize(from), from) : 0;
  if (scaled) {
    const auto pick = [&](const std::vector<double>& values, double otherwise) {
      return values.empty() ? otherwise : values[values.size() == 1 ? 0 : channel];
    };
    const double scale = pick(how.scale, 1);
    const double offset = pick(how.offset, -0.0);
    const auto wide = [](DType t) {
      return t == DType::kFloat64 || (IsInteger(t) && ItemSize(t) > 2);
    };
    value = wide(from) || wide(to) ? std::fma(static_cast<double>(value), scale, offset)
                                   : std::fma(static_cast<float>(value), static_cast<float>(scale),
                                              static_cast<float>(offset));
  }
  if (IsInteger(to) && (scaled || FloatFormatOf(from))) {
    value = how.rounding == Rounding::kTruncate ? std::trunc(value) : std::nearbyint(value);
    value = std::isnan(value) ? 0 : std::clamp(value, Lowest(to), Lowest(to) + Modulus(to) - 1);
  }
  Write(dst, to, to == DType::kBool && imaginary != 0 ? 1 : value);
  if (IsComplex(to)) Write(dst + PartSize(to), to, imaginary);
}

}  // namespace

void ForEachIndex(const Dims& shape, const std::function<void(const Dims&)>& visit) {
  if (std::count(shape.begin(), shape.end(), 0) > 0) return;
  Dims index(shape.size(), 0);
  for (int axis = 0; axis >= 0;) {
    visit(index);
    axis = static_cast<int>(shape.size()) - 1;
    while (axis >= 0 && ++index[axis] == shape[axis]) index[axis--] = 0;
  }
}

int64_t OffsetOf(const Layout& layout, const Dims& index) {
  int64_t offset = layout.offset();
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape()[axis] == 1) continue;
    offset += index[index.size() - layout.rank() + axis] * layout.strides()[axis];
  }
  return offset;
}

void ReferenceCopy(const std::byte* src, const Layout& from, std::byte* dst, const Layout& to,
                   const Conversion& how) {
  ForEachIndex(to.shape(), [&](const Dims& index) {
    ConvertOne(src + OffsetOf(from, index), from.dtype(), dst + OffsetOf(to, index), to.dtype(),
               how, how.axis ? index[*how.axis] : 0);
  });
}

void ForgetNanPayloads(std::byte* base, const Layout& layout) {
  const DType dtype = layout.dtype();
  if (!FloatFormatOf(dtype)) return;
  ForEachIndex(layout.shape(), [&](const Dims& index) {
    for (int part = 0; part < ItemSize(dtype); part += PartSize(dtype)) {
      std::byte* address = base + OffsetOf(layout, index) + part;
      if (std::isnan(Read(address, dtype))) Write(address, dtype, NAN);
    }
  });
}

}  // namespace bufsrv::test
