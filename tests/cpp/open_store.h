#ifndef BUFSRV_TESTS_CPP_OPEN_STORE_H_
#define BUFSRV_TESTS_CPP_OPEN_STORE_H_

#include <future>

#include "server/store/store.h"

namespace bufsrv::test {

// Calls `start` with a Done, and returns the result that it will take.
template <typename T, typename Start>
std::future<absl::StatusOr<T>> Later(Start start) {
  const auto result = std::make_shared<std::promise<absl::StatusOr<T>>>();
  start([result](absl::StatusOr<T> value) { result->set_value(std::move(value)); });
  return result->get_future();
}

// A Store whose parts a test can reach, and whose verbs can be waited for.
class OpenStore : public server::Store {
 public:
  explicit OpenStore(Options options) : Store(std::move(options)) {}

  auto StartAllocate(const server::RequestId& request, const server::NewBuffer& buffer) {
    return Later<server::View>([&](auto done) { Store::Allocate(request, buffer, {}, done); });
  }
  auto StartGet(const server::Wanted& wanted) {
    return Later<server::Granted>([&](auto done) { Store::Get(wanted, {}, done); });
  }
  auto AllocateNow(const server::RequestId& request, const server::NewBuffer& buffer) {
    return StartAllocate(request, buffer).get();
  }
  auto GetNow(const server::Wanted& wanted) { return StartGet(wanted).get(); }
  auto ShareNow(uint64_t id) {
    return Later<uint64_t>([&](auto done) { Share(id, 0, {}, done); }).get();
  }
  auto OpenNow(const server::RequestId& request, const server::Source& source, uint64_t ticket) {
    return Later<server::View>([&](auto done) { Open(request, source, ticket, {}, done); }).get();
  }

  using Store::queue;
  using Store::tickets;
};

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_OPEN_STORE_H_
