#ifndef BUFSRV_TESTS_CPP_OPEN_STORE_H_
#define BUFSRV_TESTS_CPP_OPEN_STORE_H_

#include <future>
#include <variant>

#include "server/store/store.h"

namespace bufsrv::test {

// Calls `start` with a Done, and returns the result that it will take.
template <typename T, typename Start>
std::future<absl::StatusOr<T>> Later(Start start) {
  const auto result = std::make_shared<std::promise<absl::StatusOr<T>>>();
  start([result](absl::StatusOr<T> value) { result->set_value(std::move(value)); });
  return result->get_future();
}

inline v1::Source ByName(const std::string& name) {
  v1::Source source;
  source.set_name(name);
  return source;
}

// A GetRequest's fields. The holder is a request's id, or the pid of a caller with no session.
struct Wanted {
  server::Store::GetRequest ToWire() const {
    const auto request = std::make_shared<v1::GetRequest>();
    request->set_name(name);
    request->set_newer_than(newer_than);
    if (const auto* const id = std::get_if<server::RequestId>(&holder)) {
      request->mutable_holder()->set_session_id(id->session);
      request->mutable_holder()->set_hold_id(id->number);
    } else {
      request->set_pid(std::get<int>(holder));
    }
    request->set_timeout_seconds(absl::ToDoubleSeconds(timeout));
    request->set_must_exist(must_exist);
    request->set_unmaps_at_release(unmaps_at_release);
    return request;
  }

  std::string name;
  uint64_t newer_than = 0;
  std::variant<server::RequestId, int> holder;
  absl::Duration timeout = {};
  bool must_exist = false;
  bool unmaps_at_release = false;
};

// A Store whose verbs can be waited for.
class OpenStore : public server::Store {
 public:
  explicit OpenStore(Options options) : Store(std::move(options)) {}

  auto StartAllocate(const server::RequestId& request, const server::NewBuffer& buffer) {
    return Later<server::View>(
        [&](const auto& done) { Store::Allocate(request, buffer, {}, done); });
  }
  auto StartGet(const Wanted& wanted) {
    return Later<server::Granted>([&](const auto& done) { Store::Get(wanted.ToWire(), {}, done); });
  }
  auto AllocateNow(const server::RequestId& request, const server::NewBuffer& buffer) {
    return StartAllocate(request, buffer).get();
  }
  auto GetNow(const Wanted& wanted) { return StartGet(wanted).get(); }
  absl::StatusOr<uint64_t> ShareNow(uint64_t id) {
    v1::ShareRequest request;
    request.set_buffer_id(id);
    ASSIGN_OR_RETURN(const auto response, Later<v1::ShareResponse>([&](const auto& done) {
                                            Share(request, {}, done);
                                          }).get());
    return response.ticket();
  }
  auto ClaimNow(const server::RequestId& id, const std::string& name) {
    v1::ClaimRequest request;
    request.mutable_holder()->set_session_id(id.session);
    request.mutable_holder()->set_hold_id(id.number);
    request.set_name(name);
    return Claim(request);
  }
  auto OpenNow(const server::RequestId& request, const v1::Source& source, uint64_t ticket) {
    return Later<server::View>([&](const auto& done) { Open(request, source, ticket, {}, done); })
        .get();
  }
};

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_OPEN_STORE_H_
