// For a binding whose callers must not wait, or that runs the program's code in the middle of a
// call: the library's calls in steps. Like binding.h, it is not installed.
#ifndef BUFSRV_CLIENT_CPP_BINDING_STEPS_H_
#define BUFSRV_CLIENT_CPP_BINDING_STEPS_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "absl/functional/function_ref.h"
#include "bufsrv/client.h"
#include "client/cpp/channel/sending.h"

namespace bufsrv::binding {

// Called on any thread, perhaps more than once, and perhaps just after the wait has been dropped.
// It must only signal.
using Notify = std::function<void()>;

// Refuses a timeout as the calls that wait do.
absl::Status CheckTimeout(absl::Duration timeout);

// Each calls `notify` once a call on the endpoint would not wait, until the result is dropped.
absl::StatusOr<std::shared_ptr<void>> WhenReady(const Writer& writer, Notify notify);
absl::StatusOr<std::shared_ptr<void>> WhenReady(const Reader& reader, Notify notify);

// Reader::Recv() with no wait. It gives nothing if no frame is there; and unless it `may_ask`, also
// if it would have to ask the daemon.
absl::StatusOr<std::optional<Frame>> TryRecv(const Reader& reader, Stream stream, bool may_ask);
// Whether the binding has received something that the program has yet to get.
void SetHasUntold(const Reader& reader, bool has_untold);

using internal::Sending;

// Starts Client::GetEither(), and calls `notify` when its answer has come. The result finishes it,
// and may block for that; dropping the result cancels it. The result is null if the client would
// have to connect first, and may not.
using FinishGet = std::function<absl::StatusOr<Stored>()>;
absl::StatusOr<FinishGet> StartGet(const Client& client, const std::string& name,
                                   const GetOptions& options, Notify notify, bool may_connect);

}  // namespace bufsrv::binding

#endif  // BUFSRV_CLIENT_CPP_BINDING_STEPS_H_
