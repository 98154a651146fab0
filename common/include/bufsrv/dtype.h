// Element types.
#ifndef BUFSRV_DTYPE_H_
#define BUFSRV_DTYPE_H_

#include <cstdint>
#include <iterator>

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

namespace internal {

enum DTypeKind : uint8_t { kBoolean, kInteger, kFloat, kComplex, kOpaque };

// What bufsrv knows about a dtype. A format that lacks the dtype has "" for it.
struct DTypeInfo {
  const char* name;
  int size;
  DTypeKind kind;
  const char* typestr;        // in .npy files and the array interfaces
  const char* struct_format;  // in Python's buffer protocol
  const char* safetensors;
  uint8_t dlpack;  // a DLDataTypeCode
};

// One row for each DType, in that order.
inline constexpr DTypeInfo kDTypes[] = {
    {"bool", 1, kBoolean, "|b1", "?", "BOOL", 6},
    {"int8", 1, kInteger, "|i1", "b", "I8", 0},
    {"int16", 2, kInteger, "<i2", "h", "I16", 0},
    {"int32", 4, kInteger, "<i4", "i", "I32", 0},
    {"int64", 8, kInteger, "<i8", "l", "I64", 0},
    {"uint8", 1, kInteger, "|u1", "B", "U8", 1},
    {"uint16", 2, kInteger, "<u2", "H", "U16", 1},
    {"uint32", 4, kInteger, "<u4", "I", "U32", 1},
    {"uint64", 8, kInteger, "<u8", "L", "U64", 1},
    {"float16", 2, kFloat, "<f2", "e", "F16", 2},
    {"bfloat16", 2, kFloat, "", "", "BF16", 4},
    {"float32", 4, kFloat, "<f4", "f", "F32", 2},
    {"float64", 8, kFloat, "<f8", "d", "F64", 2},
    {"complex64", 8, kComplex, "<c8", "Zf", "C64", 5},
    {"complex128", 16, kComplex, "<c16", "Zd", "", 5},
    {"float8_e4m3fn", 1, kFloat, "", "", "F8_E4M3", 10},
    {"float8_e5m2", 1, kFloat, "", "", "F8_E5M2", 12},
    {"float8_e4m3fnuz", 1, kOpaque, "", "", "F8_E4M3FNUZ", 11},
    {"float8_e5m2fnuz", 1, kOpaque, "", "", "F8_E5M2FNUZ", 13},
    {"float8_e8m0fnu", 1, kOpaque, "", "", "F8_E8M0", 14},
    {"float4_e2m1fn_x2", 1, kOpaque, "", "", "F4", 17},
};

// A value that is not a DType, which Layout refuses, gets the last row.
constexpr const DTypeInfo& InfoOf(DType dtype) {
  const auto row = static_cast<std::size_t>(dtype);
  return kDTypes[row < std::size(kDTypes) ? row : std::size(kDTypes) - 1];
}

}  // namespace internal

inline constexpr int kDTypeCount = std::size(internal::kDTypes);

// The size of one element, in bytes.
constexpr int ItemSize(DType dtype) { return internal::InfoOf(dtype).size; }

// Whether the type is a signed or unsigned integer. Bool is not.
constexpr bool IsInteger(DType dtype) { return internal::InfoOf(dtype).kind == internal::kInteger; }

// Whether the type is a real floating-point type, of any width. The complex types and the opaque
// ones are not.
constexpr bool IsFloat(DType dtype) { return internal::InfoOf(dtype).kind == internal::kFloat; }

constexpr bool IsComplex(DType dtype) { return internal::InfoOf(dtype).kind == internal::kComplex; }

// Whether elements of the type are only carried, bit for bit. They can be stored, viewed and copied
// to the same type. A cast to or from it fails with InvalidArgument, as does a scale or an offset.
constexpr bool IsOpaque(DType dtype) { return internal::InfoOf(dtype).kind == internal::kOpaque; }

// NumPy's, ml_dtypes' or PyTorch's name for the type: "float32", "float8_e4m3fn".
BUFSRV_EXPORT const char* DTypeName(DType dtype);

}  // namespace bufsrv

#endif  // BUFSRV_DTYPE_H_
