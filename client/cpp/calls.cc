#include "bufsrv/calls.h"

#include "absl/container/flat_hash_set.h"
#include "client/cpp/call/caller.h"
#include "client/cpp/call/replica.h"
#include "client/cpp/client_impl.h"

namespace bufsrv {
namespace {

using internal::Message;

// Python would keep only the last array of a repeated key.
absl::Status CheckKeysDiffer(const Arrays& arrays) {
  const auto* const keyed = std::get_if<KeyedArrays>(&arrays);
  if (keyed == nullptr) return absl::OkStatus();
  absl::flat_hash_set<absl::string_view> seen;
  for (const auto& [key, array] : *keyed) {
    if (!seen.insert(key).second) return Invalid("the key ", Quote(key), " comes twice");
  }
  return absl::OkStatus();
}

Message ToMessage(Arrays arrays) {
  if (auto* const array = std::get_if<Array>(&arrays)) {
    return {Message::kArray, {{"", std::move(*array)}}};
  }
  return {Message::kDict, std::get<KeyedArrays>(std::move(arrays))};
}

Message ToReply(absl::StatusOr<Arrays> arrays) {
  if (absl::IsUnknown(arrays.status())) {
    return Message::Error(std::string(arrays.status().message()));
  }
  const absl::Status status = arrays.ok() ? CheckKeysDiffer(*arrays) : arrays.status();
  return status.ok() ? ToMessage(*std::move(arrays)) : Message::Error(status.ToString());
}

Arrays ToArrays(const Message& message) {
  return message.kind == Message::kArray ? Arrays(message.arrays.front().second) : message.arrays;
}

}  // namespace

absl::Status Client::Serve(const std::string& name, const ServedFunction& function,
                           const ServeOptions& options) const {
  const auto handle = [&](const std::vector<Message>& requests, size_t /*calls*/) {
    return ToReply(function(ToArrays(requests.front())));
  };
  return Annotate("serve", internal::Serve(impl_->TargetAt(name, internal::Pickles::kRefused),
                                           options, /*stacks=*/true, handle));
}

absl::Status Client::ServeLists(const std::string& name, const ServedListFunction& function,
                                const ServeOptions& options) const {
  const auto handle = [&](const std::vector<Message>& requests, size_t /*calls*/) {
    std::vector<Arrays> arguments;
    std::ranges::transform(requests, std::back_inserter(arguments), ToArrays);
    std::vector<Message> replies;
    std::ranges::transform(function(arguments), std::back_inserter(replies), ToReply);
    return replies;
  };
  return Annotate("serve", internal::Serve(impl_->TargetAt(name, internal::Pickles::kRefused),
                                           options, /*stacks=*/false, handle));
}

absl::StatusOr<Stub> Client::MakeStub(const std::string& name) const {
  ASSIGN_OR_RETURN(auto caller,
                   internal::Caller::Make(impl_->TargetAt(name, internal::Pickles::kRefused)));
  return internal::Access::Make<Stub>(std::move(caller));
}

absl::StatusOr<Arrays> Stub::Call(const Arrays& request, absl::Duration timeout) const {
  RETURN_IF_ERROR(Annotate("call", CheckKeysDiffer(request)));
  ASSIGN_OR_RETURN(const auto call,
                   internal::OutgoingCall::Start(caller_, ToMessage(request), {timeout}));
  ASSIGN_OR_RETURN(const Message reply, call->Finish());
  return ToArrays(reply);
}

}  // namespace bufsrv
