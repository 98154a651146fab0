// The serving side of a name: it runs a function on batches of calls.
#ifndef BUFSRV_CLIENT_CPP_CALL_REPLICA_H_
#define BUFSRV_CLIENT_CPP_CALL_REPLICA_H_

#include <functional>
#include <variant>
#include <vector>

#include "bufsrv/calls.h"
#include "client/cpp/call/membership.h"

namespace bufsrv::internal {

// What a function gives for a batch: a reply for each call, or one message for them all. That one
// is split if the batch was stacked. If it is an error, the calls are tried singly.
using Results = std::variant<std::vector<Message>, Message>;
// Gets the requests of that many calls, in memory that it may keep: one for each, or one that is
// stacked. A failure ends the replica. Cancelled gives its calls back, and any other is a death.
using Handler =
    std::function<absl::StatusOr<Results>(const std::vector<Message>& requests, size_t calls)>;

// Serves the name until the client is closed, and then returns OK. It goes on after a restart of
// the daemon. Batches are stacked if `stacks` is set and there is a `max_batch`.
absl::Status Serve(const Target& target, const ServeOptions& options, bool stacks,
                   const Handler& handler);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CALL_REPLICA_H_
