// Tells whether one version of a name can take another's place behind the same addresses.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_LIKENESS_H_
#define BUFSRV_CLIENT_CPP_BUFFER_LIKENESS_H_

#include "absl/status/status.h"
#include "bufsrv/layout.h"
#include "common/core/bundle_table.h"

namespace bufsrv::internal {

// Both give InvalidArgument, which names the first difference, unless each array of `next` lies
// where it does in `own`, with the same shape and dtype. A packed object's pickle may change size.
absl::Status CheckAlike(const Layout& own, const Layout& next);
absl::Status CheckAlike(const BundleTable& own, const BundleTable& next);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_LIKENESS_H_
