#include "bufsrv/dtype.h"

#include "absl/strings/str_join.h"
#include "bufsrv/layout.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv {

const char* DTypeName(DType dtype) { return internal::InfoOf(dtype).name; }

absl::StatusOr<DType> ParseDType(const std::string& name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (name == internal::kDTypes[i].name) return static_cast<DType>(i);
  }
  const auto append_name = [](std::string* out, const auto& info) { out->append(info.name); };
  return Invalid("the dtype ", Quote(name), " is not supported; use one of ",
                 absl::StrJoin(internal::kDTypes, ", ", append_name));
}

}  // namespace bufsrv
