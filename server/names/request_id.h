#ifndef BUFSRV_SERVER_NAMES_REQUEST_ID_H_
#define BUFSRV_SERVER_NAMES_REQUEST_ID_H_

#include <compare>
#include <cstdint>

namespace bufsrv::server {

// Names one request of one session. The client chooses the number, and never uses it twice. What
// the request makes (a hold, a claim or an endpoint) goes by this id until the client releases it.
// On the wire it is a Holder, and the number is a `hold_id`.
struct RequestId {
  auto operator<=>(const RequestId&) const = default;

  uint64_t session;
  uint64_t number;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_NAMES_REQUEST_ID_H_
