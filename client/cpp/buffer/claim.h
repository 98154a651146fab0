// Lets one of several callers that race make a name.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_CLAIM_H_
#define BUFSRV_CLIENT_CPP_BUFFER_CLAIM_H_

#include <memory>
#include <string>
#include <variant>

#include "bufsrv/client.h"
#include "client/cpp/buffer/hold.h"

namespace bufsrv::internal {

// How to ask again while another request has the claim.
inline constexpr Backoff kClaimBackoff = {.shortest = std::chrono::milliseconds(2),
                                          .longest = kWaitSlice};

// One request for a name's claim. If that is granted, it lasts until this is destroyed, or the
// process dies.
class Claim {
 public:
  explicit Claim(Session& session) : session_(session.shared_from_this()) {}
  Claim(Claim&&) = delete;
  ~Claim();

  // Asks the daemon for the claim. Call it once. InvalidArgument if the calling thread has that
  // claim already, since waiting for it would never end.
  absl::StatusOr<v1::ClaimResponse> Ask(v1::ClaimRequest& request,
                                        const Interruption& interruption);

 private:
  const std::shared_ptr<Session> session_;
  uint64_t request_ = 0;
};

// Returns the name's newest version; or if it has none, the claim. While another has that, it waits
// up to `timeout`, and then gives DeadlineExceeded. InvalidArgument if the version lacks a dtype, a
// device or a trait that `wanted` asks for.
using StoredOrClaim = std::variant<Stored, std::shared_ptr<Claim>>;
absl::StatusOr<StoredOrClaim> GetOrClaim(Session& session, const std::string& name,
                                         const PutOptions& wanted, absl::Duration timeout,
                                         const Interruption& interruption);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_CLAIM_H_
