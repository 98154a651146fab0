// The numeric rules, for every pair of dtypes.
#include <cmath>
#include <cstring>
#include <random>

#include "tests/cpp/reference.h"
#include "tests/cpp/routes.h"

namespace bufsrv::test {
namespace {

class ValuesTest : public RouteTest {};

template <typename T>
void Push(Bytes& bytes, T value) {
  bytes.resize(bytes.size() + sizeof value);
  std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
}

// Every value of a type of up to 16 bits. Of a wider one: the values at and beside each place where
// some narrower type ties, overflows or saturates.
Bytes HardValues(DType dtype) {
  Bytes bytes;
  if (ItemSize(dtype) <= 2) {
    for (int bits = 0; bits < 1 << (8 * ItemSize(dtype)); ++bits) {
      ItemSize(dtype) == 1 ? Push<uint8_t>(bytes, bits) : Push<uint16_t>(bytes, bits);
    }
    return bytes;
  }
  const auto push_around = [&]<typename T>(T value) {
    for (const T signed_value : {value, static_cast<T>(-value)}) {
      if constexpr (std::is_integral_v<T>) {
        for (const T step : {T(-1), T(0), T(1)}) Push<T>(bytes, signed_value + step);
      } else {
        for (const T toward : {T(-INFINITY), signed_value, T(INFINITY)}) {
          Push<T>(bytes, std::nextafter(signed_value, toward));
        }
      }
    }
  };
  const bool single = dtype == DType::kFloat32 || dtype == DType::kComplex64;
  for (int exponent = IsInteger(dtype) ? 0 : -152; exponent <= 129; ++exponent) {
    for (const int tie : {1, 2, 3, 4, 8, 11, 24, 53}) {
      for (const double halves : {-1, 0, 1, 3}) {
        const long double value = std::ldexp(1 + std::ldexp(halves * 1.0L, -tie), exponent);
        if (!IsInteger(dtype)) {
          single ? push_around(static_cast<float>(value)) : push_around(static_cast<double>(value));
        } else if (value < std::ldexp(1.0, 8 * ItemSize(dtype))) {
          ItemSize(dtype) == 4 ? push_around(static_cast<uint32_t>(value))
                               : push_around(static_cast<uint64_t>(value));
        }
      }
    }
  }
  for (const double special : {0.0, 464.0, 61440.0, 65520.0, 1e300, HUGE_VAL, std::nan("")}) {
    single ? push_around(static_cast<float>(special)) : push_around(special);
  }
  return bytes;
}

TEST_P(ValuesTest, EveryPairOfTypesFollowsTheRules) {
  const std::vector<Conversion> ways = {
      {}, {.rounding = Rounding::kNearestEven}, {.scale = {1.0 / 255}, .offset = {-0.485}}};
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto from = static_cast<DType>(i);
    const Bytes src = HardValues(from);
    const int64_t count = std::ssize(src) / ItemSize(from);
    for (int j = 0; j < kDTypeCount; ++j) {
      const auto to = static_cast<DType>(j);
      if (IsComplex(from) && !IsComplex(to) && to != DType::kBool) continue;
      if (from != to && (IsOpaque(from) || IsOpaque(to))) continue;
      for (const Conversion& how : ways) {
        if (!how.scale.empty() && (IsComplex(from) || IsComplex(to) || IsOpaque(to))) continue;
        if (how.rounding == Rounding::kNearestEven && !IsInteger(to)) continue;
        ASSERT_TRUE(Matches(
            {Must(Layout::Contiguous(from, {count})), Must(Layout::Contiguous(to, {count})), how},
            src));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, ValuesTest,
                         testing::Values(Route::kCpu, Route::kEmulatedGpu, Route::kGpu),
                         RouteTest::Name);

// Anchors the reference itself to values that are known from the formats' definitions.
TEST(ReferenceTest, GivesKnownBits) {
  const auto bits = [](double value, DType to) {
    uint64_t out = 0;
    ReferenceCopy(reinterpret_cast<const std::byte*>(&value),
                  Must(Layout::Contiguous(DType::kFloat64, {})), reinterpret_cast<std::byte*>(&out),
                  Must(Layout::Contiguous(to, {})), {});
    return out;
  };
  EXPECT_EQ(bits(1, DType::kBFloat16), 0x3F80);
  EXPECT_EQ(bits(65504, DType::kFloat16), 0x7BFF);
  EXPECT_EQ(bits(65520, DType::kFloat16), 0x7C00);
  EXPECT_EQ(bits(0x1p-24, DType::kFloat16), 1);
  EXPECT_EQ(bits(-INFINITY, DType::kFloat8E4M3Fn), 0xFE);
  EXPECT_EQ(bits(61439, DType::kFloat8E5M2), 0x7B);
  EXPECT_EQ(bits(61440, DType::kFloat8E5M2), 0x7C);
  EXPECT_EQ(bits(-INFINITY, DType::kFloat8E5M2), 0xFC);
  EXPECT_EQ(bits(-300.9, DType::kInt8), 0x80);
  EXPECT_EQ(bits(1e30, DType::kUint64), UINT64_MAX);
}

}  // namespace
}  // namespace bufsrv::test
