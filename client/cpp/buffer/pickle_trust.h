// Whether another user can have written a packed object's pickle, which runs code when it is
// loaded.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_PICKLE_TRUST_H_
#define BUFSRV_CLIENT_CPP_BUFFER_PICKLE_TRUST_H_

#include "bufsrv/bundle.h"

namespace bufsrv::internal {

// Whether the array lies in a bundle whose table is untrusted, or in a daemon that serves a group
// or is another user's.
bool IsUntrusted(const Array& array);
// Whether the arrays have a pickle that IsUntrusted(). A bundle of their copies is untrusted too.
bool HasUntrustedPickle(const KeyedArrays& arrays);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_PICKLE_TRUST_H_
