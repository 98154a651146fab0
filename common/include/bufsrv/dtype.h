// Element types.
#ifndef BUFSRV_DTYPE_H_
#define BUFSRV_DTYPE_H_

#include <cstdint>

#include "bufsrv/export.h"

namespace bufsrv {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kFloat8E4M3Fn,
  kFloat8E5M2,
  // The rest are opaque: see IsOpaque().
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
  kFloat4E2M1FnX2,  // an element is a byte that holds two 4-bit numbers, as in PyTorch
};
inline constexpr int kDTypeCount = static_cast<int>(DType::kFloat4E2M1FnX2) + 1;

// The size of one element, in bytes.
constexpr int ItemSize(DType dtype) {
  using enum DType;
  switch (dtype) {
    case kInt16:
    case kUint16:
    case kFloat16:
    case kBFloat16:
      return 2;
    case kInt32:
    case kUint32:
    case kFloat32:
      return 4;
    case kInt64:
    case kUint64:
    case kFloat64:
    case kComplex64:
      return 8;
    case kComplex128:
      return 16;
    default:
      return 1;
  }
}

// Whether the type is a signed or unsigned integer. Bool is not.
constexpr bool IsInteger(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUint64; }

// Whether the type is a real floating-point type, of any width. The complex types and the opaque
// ones are not.
constexpr bool IsFloat(DType dtype) {
  return (dtype >= DType::kFloat16 && dtype <= DType::kFloat64) || dtype == DType::kFloat8E4M3Fn ||
         dtype == DType::kFloat8E5M2;
}

constexpr bool IsComplex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

// Whether elements of the type are only carried, bit for bit. They can be stored, viewed and copied
// to the same type. A cast to or from it fails with InvalidArgument, as does a scale or an offset.
constexpr bool IsOpaque(DType dtype) { return dtype >= DType::kFloat8E4M3Fnuz; }

// NumPy's, ml_dtypes' or PyTorch's name for the type: "float32", "float8_e4m3fn".
BUFSRV_EXPORT const char* DTypeName(DType dtype);

}  // namespace bufsrv

#endif  // BUFSRV_DTYPE_H_
