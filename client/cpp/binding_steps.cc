#include "client/cpp/binding_steps.h"

#include "client/cpp/buffer/pending_get.h"
#include "client/cpp/channel/reader.h"
#include "client/cpp/channel/sending.h"
#include "client/cpp/client_impl.h"

namespace bufsrv::binding {
namespace {

using internal::Access;
using internal::Watch;

class StepsOfSending final : public SendSteps {
 public:
  static absl::StatusOr<std::unique_ptr<SendSteps>> Of(absl::StatusOr<internal::Sending> sending) {
    RETURN_IF_ERROR(sending.status());
    return std::make_unique<StepsOfSending>(*std::move(sending));
  }

  explicit StepsOfSending(internal::Sending sending) : sending_(std::move(sending)) {}
  ~StepsOfSending() override {
    if (birth_.is_inherited()) Abandon(std::move(sending_));
  }

  absl::Status Lend(absl::Duration timeout) override { return sending_.Lend(timeout); }
  bool is_quick() const override { return sending_.is_quick(); }
  absl::Status Fill() override { return sending_.Fill(); }
  absl::Status Publish() override { return sending_.Publish(); }

 private:
  const Birth birth_;
  internal::Sending sending_;
};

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

absl::StatusOr<std::unique_ptr<SendSteps>> StartSend(const Writer& writer, Array array,
                                                     SendOptions options) {
  return StepsOfSending::Of(
      internal::Sending::Of(writer.*Access::kWriterImpl, std::move(array), std::move(options)));
}

absl::StatusOr<std::unique_ptr<SendSteps>> StartSend(const Writer& writer,
                                                     const KeyedArrays& arrays, SendOptions options,
                                                     const std::string& joined_key) {
  return StepsOfSending::Of(
      internal::Sending::Of(writer.*Access::kWriterImpl, arrays, std::move(options), joined_key));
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
