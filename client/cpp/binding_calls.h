// The part of binding.h for stubs and replicas. Unlike that, it needs the protocol's headers.
#ifndef BUFSRV_CLIENT_CPP_BINDING_CALLS_H_
#define BUFSRV_CLIENT_CPP_BINDING_CALLS_H_

#include <string>

#include "client/cpp/call/caller.h"
#include "client/cpp/call/replica.h"

namespace bufsrv::binding {

// The library's own headers describe these.
using internal::Caller;
using internal::Message;
using internal::OutgoingCall;
using internal::Results;
using internal::Serve;
using internal::Target;

// A served name, for a language that loads pickles: all if they are `trusted`, and otherwise those
// from a daemon that no other user can write to.
Target TargetOf(const Client& client, std::string name, bool trusted);
// As Client::Connect(), but the first call connects.
absl::StatusOr<Client> MakeUnconnected(const ConnectOptions& options);

}  // namespace bufsrv::binding

#endif  // BUFSRV_CLIENT_CPP_BINDING_CALLS_H_
