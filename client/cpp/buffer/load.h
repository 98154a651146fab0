#ifndef BUFSRV_CLIENT_CPP_BUFFER_LOAD_H_
#define BUFSRV_CLIENT_CPP_BUFFER_LOAD_H_

#include "bufsrv/client.h"
#include "client/cpp/session/session.h"

namespace bufsrv::internal {

// Client::Load().
absl::StatusOr<Stored> Load(Session& session, const std::string& path, const std::string& name,
                            const LoadOptions& options, const Interruption& interruption);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_LOAD_H_
