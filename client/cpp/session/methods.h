// The methods of BufferService that the library calls, with their messages' types.
#ifndef BUFSRV_CLIENT_CPP_SESSION_METHODS_H_
#define BUFSRV_CLIENT_CPP_SESSION_METHODS_H_

#include "bufsrv/v1/bufsrv.pb.h"

namespace bufsrv::internal::rpc {

template <typename Request, typename Response>
struct Unary {
  const char* name;
};

// One with a stream of responses.
template <typename Request, typename Response>
struct Streaming {
  const char* name;
};

inline constexpr Unary<v1::AllocateRequest, v1::Buffer> kAllocate = {"Allocate"};
inline constexpr Unary<v1::ClaimRequest, v1::ClaimResponse> kClaim = {"Claim"};
inline constexpr Unary<v1::ConvertRequest, v1::Buffer> kConvert = {"Convert"};
inline constexpr Unary<v1::CopyRequest, v1::CopyResponse> kCopy = {"Copy"};
inline constexpr Unary<v1::DeleteRequest, v1::DeleteResponse> kDelete = {"Delete"};
inline constexpr Unary<v1::EvictRequest, v1::EvictResponse> kEvict = {"Evict"};
inline constexpr Unary<v1::GetRequest, v1::Buffer> kGet = {"Get"};
inline constexpr Unary<v1::OpenRequest, v1::Buffer> kOpen = {"Open"};
inline constexpr Unary<v1::OpenWriterRequest, v1::Endpoint> kOpenWriter = {"OpenWriter"};
inline constexpr Unary<v1::PublishRequest, v1::PublishResponse> kPublish = {"Publish"};
inline constexpr Unary<v1::ReplaceSlotRequest, v1::ReplaceSlotResponse> kReplaceSlot = {
    "ReplaceSlot"};
inline constexpr Unary<v1::ResizeRequest, v1::Buffer> kResize = {"Resize"};
inline constexpr Unary<v1::ShareRequest, v1::ShareResponse> kShare = {"Share"};
inline constexpr Unary<v1::ConvertRequest, v1::Buffer> kStack = {"Stack"};
inline constexpr Unary<v1::StatsRequest, v1::StatsResponse> kStats = {"Stats"};
inline constexpr Unary<v1::Holder, v1::SurveyResponse> kSurvey = {"Survey"};

inline constexpr Streaming<v1::Source, v1::Contents> kGetContents = {"GetContents"};
inline constexpr Streaming<v1::ListRequest, v1::ListResponse> kList = {"List"};

}  // namespace bufsrv::internal::rpc

#endif  // BUFSRV_CLIENT_CPP_SESSION_METHODS_H_
