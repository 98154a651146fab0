#include "bufsrv/dtype.h"

#include <array>

#include "absl/strings/str_join.h"
#include "bufsrv/layout.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv {
namespace {

constexpr std::array<const char*, kDTypeCount> kNames = {
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
};

}  // namespace

const char* DTypeName(DType dtype) { return kNames[static_cast<int>(dtype)]; }

absl::StatusOr<DType> ParseDType(const std::string& name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (name == kNames[i]) return static_cast<DType>(i);
  }
  return Invalid("the dtype ", Quote(name), " is not supported; use one of ",
                 absl::StrJoin(kNames, ", "));
}

}  // namespace bufsrv
