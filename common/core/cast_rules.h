// Which casts there are, and which arrays of a bundle its `dtype` option casts.
#ifndef BUFSRV_COMMON_CORE_CAST_RULES_H_
#define BUFSRV_COMMON_CORE_CAST_RULES_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "bufsrv/field.h"

namespace bufsrv {

// Fails, naming both types, if they differ and either is opaque.
absl::Status CheckCast(DType from, DType to);

// Gives the dtype `wanted`, if there is one, to each of a bundle's float arrays, except for
// quantized weights and their scales. Fails, naming the key, if there is no such cast.
//
// A layer is the keys that are equal up to their last dot. A scale is an array with a name that
// only quantizers use, such as "weight_scale", or with a name like "scales" in a layer that also
// has an array of codes: fp8, fp4, or integers of up to 32 bits. A bundle with any scale keeps all
// its fp8 arrays. Without one they are plain numbers, and are cast. docs/files.md lists the names.
absl::Status CastUnquantized(absl::Span<Field> fields, std::optional<DType> wanted);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_CORE_CAST_RULES_H_
