// The RPCs that the library makes: each one's name, for the relay, and its function, for gRPC.
#ifndef BUFSRV_CLIENT_CPP_SESSION_METHODS_H_
#define BUFSRV_CLIENT_CPP_SESSION_METHODS_H_

#include <memory>

#include "client/cpp/session/rpc_link.h"

namespace bufsrv::internal::rpc {

template <typename Request, typename Response>
struct Unary {
  const char* name;
  std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Stub::*start)(grpc::ClientContext*,
                                                                            const Request&,
                                                                            grpc::CompletionQueue*);
};

// One with a stream of responses.
template <typename Request, typename Response>
struct Streaming {
  const char* name;
  std::unique_ptr<grpc::ClientAsyncReader<Response>> (Stub::*start)(grpc::ClientContext*,
                                                                    const Request&,
                                                                    grpc::CompletionQueue*, void*);
};

inline constexpr Unary<v1::AllocateRequest, v1::Buffer> kAllocate = {"Allocate",
                                                                     &Stub::AsyncAllocate};
inline constexpr Unary<v1::ClaimRequest, v1::ClaimResponse> kClaim = {"Claim", &Stub::AsyncClaim};
inline constexpr Unary<v1::ConvertRequest, v1::Buffer> kConvert = {"Convert", &Stub::AsyncConvert};
inline constexpr Unary<v1::CopyRequest, v1::CopyResponse> kCopy = {"Copy", &Stub::AsyncCopy};
inline constexpr Unary<v1::DeleteRequest, v1::DeleteResponse> kDelete = {"Delete",
                                                                         &Stub::AsyncDelete};
inline constexpr Unary<v1::EvictRequest, v1::EvictResponse> kEvict = {"Evict", &Stub::AsyncEvict};
inline constexpr Unary<v1::GetRequest, v1::Buffer> kGet = {"Get", &Stub::AsyncGet};
inline constexpr Unary<v1::OpenRequest, v1::Buffer> kOpen = {"Open", &Stub::AsyncOpen};
inline constexpr Unary<v1::OpenWriterRequest, v1::Endpoint> kOpenWriter = {"OpenWriter",
                                                                           &Stub::AsyncOpenWriter};
inline constexpr Unary<v1::PublishRequest, v1::PublishResponse> kPublish = {"Publish",
                                                                            &Stub::AsyncPublish};
inline constexpr Unary<v1::ReplaceSlotRequest, v1::ReplaceSlotResponse> kReplaceSlot = {
    "ReplaceSlot", &Stub::AsyncReplaceSlot};
inline constexpr Unary<v1::ResizeRequest, v1::Buffer> kResize = {"Resize", &Stub::AsyncResize};
inline constexpr Unary<v1::ShareRequest, v1::ShareResponse> kShare = {"Share", &Stub::AsyncShare};
inline constexpr Unary<v1::ConvertRequest, v1::Buffer> kStack = {"Stack", &Stub::AsyncStack};
inline constexpr Unary<v1::StatsRequest, v1::StatsResponse> kStats = {"Stats", &Stub::AsyncStats};
inline constexpr Unary<v1::Holder, v1::SurveyResponse> kSurvey = {"Survey", &Stub::AsyncSurvey};

inline constexpr Streaming<v1::Source, v1::Contents> kGetContents = {"GetContents",
                                                                     &Stub::AsyncGetContents};
inline constexpr Streaming<v1::ListRequest, v1::ListResponse> kList = {"List", &Stub::AsyncList};

}  // namespace bufsrv::internal::rpc

#endif  // BUFSRV_CLIENT_CPP_SESSION_METHODS_H_
