#include "client/cpp/binding_steps.h"

#include "client/cpp/buffer/pending_get.h"
#include "client/cpp/channel/reader.h"
#include "client/cpp/channel/writer.h"
#include "client/cpp/client_impl.h"

namespace bufsrv::binding {
namespace {

using internal::Access;
using internal::Watch;

}  // namespace

absl::Status CheckTimeout(absl::Duration timeout) { return internal::CheckTimeout(timeout); }

absl::StatusOr<std::shared_ptr<void>> WhenReady(const Writer& writer, Notify notify) {
  ASSIGN_OR_RETURN(Watch watch, (writer.*Access::kWriterImpl)->WhenReady(std::move(notify)));
  return std::make_shared<Watch>(std::move(watch));
}

absl::StatusOr<std::shared_ptr<void>> WhenReady(const Reader& reader, Notify notify) {
  struct Wait {
    explicit Wait(std::shared_ptr<internal::ReaderImpl> impl)
        : reader(std::move(impl)), waiting(*reader) {}

    std::shared_ptr<internal::ReaderImpl> reader;
    internal::ReaderImpl::Waiting waiting;
    std::optional<Watch> watch;
  };
  auto wait = std::make_shared<Wait>(reader.*Access::kReaderImpl);
  ASSIGN_OR_RETURN(Watch watch, wait->reader->WhenReady(std::move(notify)));
  wait->watch.emplace(std::move(watch));
  return wait;
}

absl::StatusOr<std::optional<Frame>> TryRecv(const Reader& reader, Stream stream, bool may_ask) {
  internal::ReaderImpl& impl = *(reader.*Access::kReaderImpl);
  return impl.Named("recv", impl.TryRecv(stream, may_ask));
}

void SetHasUntold(const Reader& reader, bool has_untold) {
  (reader.*Access::kReaderImpl)->SetHasUntold(has_untold);
}

absl::StatusOr<FinishGet> StartGet(const Client& client, const std::string& name,
                                   const GetOptions& options, Notify notify, bool may_connect) {
  const auto impl = client.*Access::kClientImpl;
  const auto start = [&](internal::Session& session,
                         const internal::Interruption& in_time) -> absl::StatusOr<FinishGet> {
    ASSIGN_OR_RETURN(v1::GetRequest request, internal::MakeGetRequest(name, options));
    ASSIGN_OR_RETURN(const std::shared_ptr<internal::PendingGet> pending,
                     internal::PendingGet::Start(session, std::move(request), notify));
    // `impl` keeps what `in_time` points to.
    return [impl, pending, in_time] { return Annotate("get", pending->Finish(in_time)); };
  };
  if (may_connect) return impl->Run("get", options.timeout, start);
  const std::shared_ptr<internal::Session> session = impl->CurrentIfAlive();
  if (session == nullptr) return FinishGet();
  return Annotate("get", start(*session, impl->interruption().ForCall(options.timeout)));
}

}  // namespace bufsrv::binding
