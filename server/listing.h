// What `bufsrv ls` prints.
#ifndef BUFSRV_SERVER_LISTING_H_
#define BUFSRV_SERVER_LISTING_H_

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "bufsrv/v1/bufsrv.pb.h"

namespace bufsrv::server {

absl::StatusOr<std::string> FormatListing(std::span<const v1::ListResponse> pages,
                                          std::span<const v1::Channel> channels, bool json);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_LISTING_H_
