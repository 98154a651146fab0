// Translates between the protocol's messages and the store's types.
#ifndef BUFSRV_SERVER_RPC_MESSAGES_H_
#define BUFSRV_SERVER_RPC_MESSAGES_H_

#include "bufsrv/v1/bufsrv.pb.h"
#include "server/store/store.h"

namespace bufsrv::server {

inline RequestId ReadRequestId(const v1::Holder& holder) {
  return {holder.session_id(), holder.hold_id()};
}
absl::StatusOr<View> ReadSource(Store& store, const v1::Source& source);
// The same for a conversion, which takes no bundle.
absl::StatusOr<View> ReadOperand(Store& store, const v1::Source& source);
absl::StatusOr<Layout> ReadShape(const std::string& dtype, absl::Span<const int64_t> shape);
absl::StatusOr<Target> ReadTarget(const v1::ConvertRequest& request, const View& first);
absl::Status CheckRingFormat(uint32_t format);
absl::StatusOr<WriterRequest> ReadWriter(const v1::OpenWriterRequest& request);

// Every device in the store is one that the daemon sees, so this cannot fail.
std::string NameOf(Device device);
void Describe(const View& view, v1::Buffer& out);
void Describe(const Entry& entry, v1::Buffer& out);
void Describe(const Entry& entry, v1::ListResponse::Entry& out);
void Describe(const EndpointFacts& endpoint, v1::Endpoint& out);
void Describe(const Survey& survey, v1::SurveyResponse& out);
void Describe(const ChannelFacts& channel, v1::Channel& out);

// `largest` is a StatsRequest's.
void Describe(Store& store, size_t largest, v1::StatsResponse& out);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_MESSAGES_H_
