// Copies many arrays into one bundle or frame.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_FILL_H_
#define BUFSRV_CLIENT_CPP_BUFFER_FILL_H_

#include "kernels/copy.h"

namespace bufsrv::internal {

// As kernels::CopyEach(), for destinations that are entries of one bundle. Small host arrays whose
// entries are neighbours on a GPU go there in one transfer, which also overwrites their padding.
absl::Status FillEntries(absl::Span<const kernels::Pair> pairs,
                         absl::FunctionRef<absl::Status()> meanwhile);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_FILL_H_
